"""One suite for both back ends: a test that takes `device` runs on the CPU, and on the GPU where there is one."""

import os
from pathlib import Path

import hypothesis
import pytest
import torch
from falchion._ops.native import native

# JAX would take most of a GPU that other test processes share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Processes that the tests start import the same helpers.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("support")), os.getenv("PYTHONPATH")])
)

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=30)
hypothesis.settings.load_profile("seeded")

# Marks for whole folders, files and tests, by the start of their names. A test may also carry its own.
MARKED = {
    "compiles": """
        runtime/test_kernels_compile.py runtime/test_device_headers.py runtime/test_driver_abi.py
        operators/test_operators.py::test_fake_tensors operators/test_operators.py::test_an_artifact
        operators/test_epilogue_errors.py::test_names_and_numbers ops/test_grouped.py::test_compiling
        ops/test_activation.py::test_only_a_fast_product""",
    "sweep": "sweeps/",
    "slow": """
        checkpoints/test_quantizer.py frameworks/test_torch_hazards.py::test_neither ops/test_gemm_family.py
        runtime/test_precompile.py runtime/test_machines.py runtime/test_process.py
        frameworks/test_torch_compile.py frameworks/test_torch_parallel.py::test_ranks frameworks/test_jax.py
        frameworks/test_generate.py checkpoints/test_pretrained.py checkpoints/test_checkpoint_producers.py
        checkpoints/test_checkpoint_integers.py
        commands/test_cli.py::test_bench commands/test_cli.py::test_info_and_demo commands/test_cli.py::test_demo_on
        commands/test_cli.py::test_a_missing_extra project/test_docs.py::test_python_examples""",
}


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        name = f"{item.path.parent.name}/{item.path.name}::{item.name}"
        for mark, starts in MARKED.items():
            if name.startswith(tuple(starts.split())):
                item.add_marker(mark)
        if not any(map(item.get_closest_marker, (*MARKED, "gpu"))):
            item.add_marker("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_HOPPER:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", *(pytest.param(f"sm_{sm}", marks=pytest.mark.gpu) for sm in (90, 89, 80))])
def any_generation(request):
    """As `device`, and also a GPU that runs the kernels without clusters (sm_89) or FP8 conversions either (sm_80)."""
    native.pretend_sm(0 if request.param == "cpu" else int(request.param.removeprefix("sm_")))
    yield "cpu" if request.param == "cpu" else "cuda"
    native.pretend_sm(0)


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(request):
    """Keeps the tests' kernels out of the user's own cache."""
    os.environ.setdefault("FALCHION_CACHE_DIR", str(request.config.rootpath / "build" / "kernel-cache"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
