"""Layers split over ranks: two gloo processes on the CPU, and NCCL with one rank. Run as a program, this is a rank."""

import copy
import datetime
import subprocess
import sys

import falchion as fc
import falchion.torch as ft
import pytest
import torch
import torch.distributed as dist
from falchion.torch._shards import check_cut, cut
from hypothesis import given
from hypothesis import strategies as st
from reference import ALL_FORMATS, relative_error, same_bits, varied
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module


def normal(mesh, *shape):
    return torch.randn(shape).to(mesh.device_type, torch.bfloat16)


def layer(mesh, n, k, **options):
    return ft.Linear(fc.quantize(normal(mesh, n, k) / 16, "nvfp4"), normal(mesh, n).requires_grad_(), **options)


def share(mesh, whole, axis):
    return whole.chunk(mesh.size(), axis)[mesh.get_local_rank()]


def assert_close(ours, expected):
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
    assert relative_error(ours.detach(), expected.detach().double()) < 1e-2


def check_mlp(mesh):
    whole = torch.nn.Sequential(layer(mesh, 256, 128, activation="swiglu"), layer(mesh, 128, 128))
    split = parallelize_module(copy.deepcopy(whole), mesh, {"0": ft.ColwiseParallel(), "1": ft.RowwiseParallel()})
    assert split[0].state_dict()["weight"].shape == (256 // mesh.size(), 64)
    assert (split[0].out_features, split[1].in_features) == (256 // mesh.size(), 128 // mesh.size())
    x, d_y = normal(mesh, 2, 3, 128).requires_grad_(), normal(mesh, 2, 3, 128)

    def results(model):
        y = model(x)
        return y, *torch.autograd.grad(y, (x, *(p for p in model.parameters() if p.requires_grad)), d_y)

    y, d_x, d_first, d_second = results(whole)
    for model in split, torch.compile(split, fullgraph=True, backend="aot_eager"):
        for ours, expected in zip(results(model), (y, d_x, share(mesh, d_first, 0), d_second), strict=True):
            assert_close(ours, expected)


def check_layouts(mesh):
    whole, x = layer(mesh, 128, 128), normal(mesh, 6, 128).requires_grad_()
    y, d_y = whole(x), normal(mesh, 6, 128)
    gathered = ft.ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate())
    assert_close(parallelize_module(copy.deepcopy(whole), mesh, gathered)(share(mesh, x, 0)), y)
    scattered = ft.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(0), use_local_output=False)
    split = parallelize_module(copy.deepcopy(whole), mesh, scattered)
    ours = split(x)
    assert isinstance(ours, DTensor)
    assert_close(ours.to_local(), share(mesh, y, 0))
    found = torch.autograd.grad(ours.to_local(), (x, split.bias), share(mesh, d_y, 0))
    for pair in zip(found, torch.autograd.grad(y, (x, whole.bias), d_y), strict=True):
        assert_close(*pair)


def check_the_source_rank(mesh):
    layers, x = [layer(mesh, 128, 128) for _ in range(mesh.size())], normal(mesh, 6, 128)
    own = layers[mesh.get_local_rank()]
    for source, expected in (0, layers[0]), (None, own):
        split = parallelize_module(copy.deepcopy(own), mesh, ft.ColwiseParallel(), src_data_rank=source)
        assert_close(split(x), share(mesh, expected(x), 1))


def check_experts(mesh):
    gate_up = fc.quantize(
        normal(mesh, 5, 256, 128) / 16, "nvfp4", global_scale=normal(mesh, 5).abs().float() / 1e3 + 1e-3
    )
    x, ids, weights = normal(mesh, 9, 128), torch.randint(-1, 5, (9, 3)).to(mesh.device_type), normal(mesh, 9, 3)
    down = normal(mesh, 5, 128, 128) / 16
    for held, down_bias in (fc.quantize(down, "nvfp4"), normal(mesh, 5, 128)), (down, normal(mesh, 128)):
        whole = ft.Experts(gate_up, held, gate_up_bias=normal(mesh, 5, 256), down_bias=down_bias)
        split = parallelize_module(copy.deepcopy(whole), mesh, ft.ExpertParallel())
        assert split.gate_up.shape[0] == split.num_experts == {1: [5], 2: [2, 3]}[mesh.size()][mesh.get_local_rank()]
        assert_close(split(x, ids, weights), whole(x, ids, weights))
    assert_close(torch.compile(split, fullgraph=True, backend="aot_eager")(x, ids, weights), whole(x, ids, weights))

    def gradients(module):
        leaves = x.requires_grad_(), weights.requires_grad_(), module.down_bias.requires_grad_()
        return torch.autograd.grad(module(x, ids, weights).sum(), leaves)

    for found, expected in zip(gradients(split), gradients(whole), strict=True):
        assert_close(found, expected)


def check_refusals(mesh):
    with pytest.raises(TypeError, match=r"must be a falchion\.torch\.Linear, but is a torch\.nn\."):
        parallelize_module(torch.nn.Linear(2, 2), mesh, ft.ColwiseParallel())
    with pytest.raises(ValueError, match="can have no activation, but has 'relu'"):
        parallelize_module(layer(mesh, 128, 128, activation="relu"), mesh, ft.RowwiseParallel())
    once = parallelize_module(layer(mesh, 128, 128), mesh, ft.RowwiseParallel())
    with pytest.raises(ValueError, match="can be split only once"):
        parallelize_module(once, mesh, ft.ColwiseParallel())
    if mesh.size() == 2:
        odd = layer(mesh, 6, 48, activation="swiglu")
        with pytest.raises(ValueError, match="N = 6 does not divide into 2 equal shares of whole pairs"):
            parallelize_module(odd, mesh, ft.ColwiseParallel())
        odd.activation = None
        with pytest.raises(ValueError, match="RowwiseParallel: K = 48 does not divide"):
            parallelize_module(odd, mesh, ft.RowwiseParallel())
        assert odd(normal(mesh, 1, 48)).shape == (1, 6)


def run_rank(backend, store, rank, ranks):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=ranks, timeout=timeout)
    try:
        mesh = init_device_mesh("cuda" if backend == "nccl" else "cpu", (ranks,))
        torch.manual_seed(0)
        torch.compiler.reset()
        for check in check_mlp, check_layouts, check_the_source_rank, check_experts, check_refusals:
            check(mesh)
    finally:
        torch.compiler.reset()
        dist.destroy_process_group()


@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), pytest.param("nccl", 1, marks=pytest.mark.gpu)])
def test_ranks(backend, ranks, tmp_path, monkeypatch):
    for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.setenv(variable, "lo")
    store = str(tmp_path / "store")
    others = [
        subprocess.Popen([sys.executable, __file__, backend, store, str(rank), str(ranks)]) for rank in range(1, ranks)
    ]
    try:
        run_rank(backend, store, 0, ranks)
        assert not any(process.wait(120) for process in others)
    finally:
        for process in others:
            process.kill()


@given(st.sampled_from(ALL_FORMATS), st.sampled_from([(2, 0), (2, 1), (3, 0)]), st.integers(1, 3), st.booleans())
def test_shares_hold_the_values_of_the_whole(format, place, ranks, special):
    rank, axis = place
    shape = [3, 130, 144][-rank:]
    size = 128 if rank == 2 else 2
    shape[axis] = ranks * size
    options = {"swizzled": special and format.startswith("mx")}
    if special and format == "nvfp4":
        options["global_scale"] = torch.rand(shape[:-1]) + 0.1
    q = fc.quantize(varied(*shape), format, **options)
    shares = [cut(fc.pack(q), axis, i * size, (i + 1) * size) for i in range(ranks)]
    assert same_bits(torch.cat([fc.dequantize(fc.unpack(w)) for w in shares], axis), fc.dequantize(q))


@pytest.mark.parametrize(
    ("format", "axis", "ranks", "message"),
    [
        ("mxfp4", 1, 4, "K = 2880 .* mxfp4 blocks of 32; it does for 1, 2, 3, 5, 6, 9, .* take K = 2816 or 2944"),
        ("fp8_128x128", 0, 2, "N = 384 .* blocks of 128; it does for 1, 3 ranks, and 2 ranks take N = 256 or 512"),
        ("fp8_row", 0, 5, "N = 384 does not divide into 5 equal shares; it does for 1, 2, 3, 4, 6, "),
    ],
)
def test_a_refused_cut_names_the_sizes_that_work(format, axis, ranks, message):
    with pytest.raises(ValueError, match=message):
        check_cut("split", fc.pack(fc.quantize(torch.ones(384, 2880), format)), axis, ranks)


if __name__ == "__main__":
    run_rank(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
