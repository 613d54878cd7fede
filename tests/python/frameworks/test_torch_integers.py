"""Integer weights in modules, state dicts, gradients and compiled code."""

import copy
import io

import falchion as fc
import falchion.torch as ft
import pytest
import torch
from falchion.torch._shards import check_cut, cut
from reference import random_integers, relative_error, same_bits, weight_values

BF16 = torch.bfloat16


def layer(device, **options):
    return ft.Linear(random_integers("int4_1x32", 48, 96, device=device, **{"ordered": True} | options))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_weight_reads_as_its_values_in_the_tokens_order(device):
    q = random_integers("int4_1x32", 48, 96, device=device, ordered=True)
    module, x = ft.Linear(q).to(BF16), torch.randn(5, 96, device=device, dtype=BF16)
    assert torch.equal(module.weight.dequantize().double(), weight_values(q, BF16))
    for other in (module, copy.deepcopy(module), saved_and_loaded(module), copy.deepcopy(module).cpu().to(device)):
        assert same_bits(other(x), fc.linear(x, fc.pack(q)))


def test_state_dicts_hold_every_part(device):
    source, x = layer(device), torch.randn(5, 96, device=device)
    state = saved_and_loaded(source.state_dict())
    assert list(state) == ["weight", "weight_scale", "weight_zero_point", "weight_columns"]
    assert state["weight_scale"].dtype == torch.float16

    in_place, plain, hollow = layer(device), layer(device, zero_points=False, ordered=False), layer(device).to("meta")
    address = in_place.weight.packed._buffer.data_ptr()
    in_place.load_state_dict(state)
    assert in_place.weight.packed._buffer.data_ptr() == address
    with pytest.raises(RuntimeError, match=r"has bfloat16 scales.* but the state dict has float16 .*assign=True"):
        layer(device, scale_type=BF16).load_state_dict(state)
    with pytest.raises(RuntimeError, match="columns must name each of 0 to 95 once"):
        in_place.load_state_dict(state | {"weight_columns": state["weight_columns"] // 2})

    torch.nn.Sequential(plain).load_state_dict({f"0.{key}": value for key, value in state.items()}, assign=True)
    hollow.load_state_dict(state, assign=True)
    assert all(same_bits(module(x), source(x)) for module in (in_place, plain, hollow))


def test_gradients_pass_through_act_order(device):
    first, second = (
        random_integers("int4_1x32", 4, *shape, device=device, ordered=True) for shape in ((128, 96), (96, 64))
    )
    dense = [weight_values(q, torch.float32).float() for q in (first, second)]
    weights, ids = torch.rand(9, 4, device=device).topk(2)
    one = first._map(lambda part: part[0])
    for ours, theirs, rest in (
        (ft.Linear(one), lambda x: x @ dense[0][0].T, ()),
        (ft.Experts(first, second), ft.Experts(*dense), (ids, weights)),
    ):
        x = torch.randn(9, 96, device=device, requires_grad=True)
        found, expected = (torch.autograd.grad(f(x, *rest).square().sum(), x)[0] for f in (ours, theirs))
        assert relative_error(found, expected.double()) < 1e-5


def test_shards_keep_their_zero_points_and_columns():
    for ordered in (False, True):
        q = random_integers("int4_1x32", 4, 6, 128, device="cpu", ordered=ordered)
        for axis, start, stop in [(0, 2, 4), (1, 3, 6), (2, 64, 128)][: 2 if ordered else 3]:
            share = fc.dequantize(fc.unpack(cut(fc.pack(q), axis, start, stop)))
            assert torch.equal(share, fc.dequantize(q).narrow(axis, start, stop - start))
    with pytest.raises(ValueError, match="K cannot be cut"):
        check_cut("RowwiseParallel", fc.pack(q), 2, 2)


def test_quantize_a_model(device):
    model = torch.nn.Sequential(torch.nn.Linear(128, 64, device=device, dtype=BF16))
    x, q = torch.randn(3, 128, device=device, dtype=BF16), fc.quantize(model[0].weight, "int8_1x128")
    ft.quantize_(model, "int8_1x128")
    assert same_bits(model(x), fc.linear(x, fc.pack(q), model[0].bias))


@pytest.mark.slow
def test_compiled_and_exported(device):
    def everything(x, dense, order):
        q = fc.quantize(dense, "int4_1x32", symmetric=False)
        w = fc.pack(q, columns=order)
        back = fc.unpack(w)
        return *back._tensors(), fc.dequantize(back), fc.linear(x, w), fc.linear(x, q), module(x)

    torch.compiler.reset()
    module = layer(device)
    x, dense = (torch.randn(rows, 96, device=device, dtype=BF16) for rows in (5, 48))
    inputs = x, dense, torch.randperm(96, device=device)
    found = torch.compile(everything, fullgraph=True, backend="aot_eager")(*inputs)
    assert all(same_bits(a, b) for a, b in zip(found, everything(*inputs), strict=True))
    assert same_bits(torch.export.export(module, (x,)).module()(x), module(x))
