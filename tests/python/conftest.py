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
