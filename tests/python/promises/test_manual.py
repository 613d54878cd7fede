"""The manual of 0.1.0 still holds: its names and options exist, and what no other test uses works as it says."""

import json
import os
import subprocess
import sys
from pathlib import Path

import falchion as fc
import falchion.operators as ops
import falchion.torch as ft
import numpy as np
import pytest
import surface
import torch
from checkpoint_files import save
from falchion.cli import main
from machines import Machine, needs_cc
from safetensors.torch import load_file
from torch import nn

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_bytes())


@pytest.mark.parametrize("name", [name for name in RELEASED if ":" in name])
def test_a_released_call_still_fits(name):
    (old_positions, old_keywords), (positions, keywords) = RELEASED[name], surface.parameters(name)
    assert positions[: len(old_positions)] == old_positions
    assert set(old_keywords) <= {*positions, *keywords}
    assert all("=" in new for new in {*positions, *keywords} - {*old_positions, *old_keywords})


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_a_released_command_has_its_options(command):
    assert set(RELEASED[command]) <= set(surface.options(command))


def test_quantize_knows_projections_by_name(tmp_path):
    alone = "wo", "w2", "fc1", "fc2", "dense_h_to_4h", "qkv", "query_key_value"
    fused = ("wq", "wk", "wv"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa")
    groups = [*zip(alone), *fused, ("gate", "router")]
    keys = {name: f"h.{block}.{name}.weight" for block, group in enumerate(groups) for name in group}
    names = list(keys)
    weights = {keys[name]: torch.full((8, 32), index + 1.0) for index, name in enumerate(names)}
    assert main(["quantize", str(save(tmp_path / "model", weights)), "-o", str(tmp_path / "out")]) == 0
    written = load_file(tmp_path / "out" / "model.safetensors")
    scales = {name: written[key].item() for name in names if (key := f"{keys[name]}_global_scale") in written}
    assert list(scales) == names[:-2]
    assert all(len({scales[name] for name in group}) == 1 for group in fused)
    assert len(set(scales.values())) == len(alone) + len(fused)


@pytest.mark.parametrize("name", ["gate", "router", "shared_expert_gate"])
def test_a_router_is_swapped_only_if_the_filter_says_so(name):
    model = nn.ModuleDict({name: nn.Linear(32, 4), "experts": nn.Linear(32, 32)})
    ft.quantize_(model, "mxfp8")
    assert type(model[name]) is nn.Linear and isinstance(model["experts"], ft.Linear)
    ft.quantize_(model, "mxfp8", filter=lambda module, path: path == name)
    assert isinstance(model[name], ft.Linear)


def test_a_weight_norm_is_refused_by_name():
    with pytest.warns(FutureWarning):
        model = nn.Sequential(nn.Linear(32, 32), nn.utils.weight_norm(nn.Linear(32, 32)))
    with pytest.raises(ValueError, match=r"1\.weight"):
        ft.quantize_(model, "nvfp4")
    assert type(model[0]) is nn.Linear


@pytest.mark.gpu
def test_reduce_overhead():
    w = fc.pack(fc.quantize(torch.randn(128, 256, device="cuda"), "nvfp4"))
    layer = torch.compile(lambda x: fc.linear(fc.rms_norm(x), w), mode="reduce-overhead", fullgraph=True)
    for x in torch.randn(4, 8, 256, device="cuda").bfloat16():  # it warms up, captures and replays
        assert torch.equal(layer(x), fc.linear(fc.rms_norm(x), w))


def test_a_weight_moves_with_device_put():
    pytest.importorskip("jax_tvm_ffi")
    import jax

    w = fc.pack(fc.quantize(jax.numpy.full((8, 32), 3.0), "mxfp4"))
    x, w = jax.device_put((jax.numpy.ones((1, 32)), w), jax.devices("cpu")[0])
    assert fc.linear(x, w).tolist() == [[96.0] * 8]


def test_dense_tensors_and_workspace_sizes():
    a, b, out = np.ones((2, 8), np.float32), np.ones((8, 4), np.float32), np.empty((2, 4), np.float32)
    args = ops.GemmArguments(ops.DenseTensor(a), b, out, fc.Float32)
    [operator] = ops.get_operators(args)
    size = operator.get_workspace_size(args)
    assert isinstance(size, ops.workspace.AllocationRequirement) and isinstance(size, int) and size == 0
    operator.run(args)
    assert args.A.tensor.runtime_tensor is a and (out == 8).all()


def without_torch(program, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("FALCHION_", "CUDA_"))}
    command = [sys.executable, "-c", f"import sys; sys.modules |= dict.fromkeys(['torch', 'nvidia'])\n{program}"]
    return subprocess.check_output(command, env=environment | variables, text=True)


@needs_cc
@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_the_compiler_is_found_in_a_toolkit(variable, tmp_path):
    (tmp_path / "lib64").mkdir()
    nvrtc = Machine(tmp_path / "lib64").add_nvrtc(13, 7)
    assert f"NVRTC 13.7 at {nvrtc}" in without_torch(
        "from falchion.cli import main; main(['info'])", **{variable: tmp_path}
    )


def test_omp_num_threads():
    program = """
import os, falchion as fc, numpy as np
before = len(os.listdir("/proc/self/task"))
fc.linear(np.ones((256, 1024), np.float32), np.ones((256, 1024), np.float32))
print(len(os.listdir("/proc/self/task")) - before + 1)
"""
    assert without_torch(program, OMP_NUM_THREADS="3") == "3\n"
