"""linear's options: activations, a quantized result, precision and batch invariance."""

import falchion as fc
import falchion.operators as ops
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import ACTIVATIONS, GATED, layer_reference, on_every_kernel, operand
from reference import (
    ROW_FORMATS,
    Guarded,
    assert_rounded,
    constant_weight,
    relative_error,
    same_bits,
    same_quantized,
    values_of,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NAMES = [name for name in ACTIVATIONS if name]


@pytest.mark.parametrize("activation", NAMES)
@on_every_kernel
def test_matches_fp64(any_generation, activation):
    device = any_generation
    x, bias = torch.randn(3, 7, 192, device=device).to(BF16), torch.randn(202, device=device)
    w, values = operand("nvfp4", 202, 192, device=device, packed=True, size=0.25)
    y = fc.linear(x, w, bias, activation=activation)
    assert y.dtype == BF16
    assert_rounded(y, *layer_reference(x, values, bias, activation))


@pytest.mark.parametrize("activation", NAMES)
def test_the_whole_range(device, activation):
    """Under an identity every sum is exact, which leaves the activation's own error."""
    steps = torch.cat([torch.linspace(-12, 12, 4088), torch.tensor([0, -0.0, 7, -7, 90, -90, 3e4, -3e4])])
    x = steps[torch.randperm(4096)].view(64, 64).to(device)
    y = fc.linear(x, torch.eye(64, device=device), activation=activation)
    expected = ACTIVATIONS[activation](x.double())
    up = x[:, 1::2].abs().clamp(min=1) if "geglu" in activation else 1  # which multiplies GELU's absolute error
    assert_rounded(y, expected, 1e-5 * expected.abs() + 1e-6 * up)


@pytest.mark.parametrize("activation", NAMES)
def test_nan_stays_in_its_row(device, activation):
    x = torch.ones(64, 64, device=device)
    x[1, 5] = float("nan")
    y = fc.linear(x, torch.ones(64, 64, device=device), activation=activation)
    assert y[1].isnan().all()
    assert y.isnan().sum() == y.shape[1]


@given(m=st.integers(0, 70), width=st.integers(0, 140), k=st.sampled_from([8, 64, 200]), border=st.sampled_from([3, 8]))
def test_a_gate_at_any_size_writes_only_its_result(device, m, width, k, border):
    x, bias = torch.randn(m, k, device=device).to(BF16), torch.randn(4 * width, device=device).to(FP16)[::2]
    w, values = operand(BF16, 2 * width, k, device=device)
    result = Guarded(m, width, BF16, device, border)
    fc.linear(x, w, bias, activation="swiglu", out=result.out)
    assert_rounded(result.take(), *layer_reference(x, values, bias, "swiglu"))


@pytest.mark.parametrize(("m", "n"), [(300, 1536), (2100, 2050)])
@on_every_kernel
def test_a_gate_in_larger_tiles(any_generation, m, n):
    x, bias = torch.randn(m, 64, device=any_generation).to(BF16), torch.randn(n, device=any_generation).to(BF16)
    w, values = operand("mxfp4", n, 64, device=any_generation, packed=True)
    y = fc.linear(x, w, bias, activation="gpt_oss_swiglu")
    assert_rounded(y, *layer_reference(x, values, bias, "gpt_oss_swiglu"))


@on_every_kernel
def test_global_scales_come_before_the_gate(any_generation):
    """All ones, with the gate's global scale 1 and up's 0.25: 128 and 32 before the activation."""
    scales = torch.tensor([1, 0.25], device=any_generation).repeat(101)
    w = fc.pack(constant_weight("nvfp4", 202, 128, 2, 0x38, any_generation, scales))
    y = fc.linear(torch.ones(21, 128, dtype=BF16, device=any_generation), w, activation="swiglu")
    assert y.shape == (21, 101)
    assert (y == 128 * 32).all()


@pytest.mark.parametrize(("left", "right", "error"), [("nvfp4", "nvfp4", 4e-6), ("fp8_1x128", "fp8_128x128", 5e-4)])
def test_both_sides_quantized(device, left, right, error):
    (x, x_values), (w, values) = operand(left, 2, 9, 256, device=device), operand(right, 130, 256, device=device)
    y = fc.linear(x, w, activation="swiglu")
    assert y.dtype == BF16
    assert_rounded(y, *layer_reference(x_values, values, None, "swiglu", error))


def test_the_short_way_gives_what_the_long_one_does(device):
    w, _ = operand("nvfp4", 202, 192, device=device, packed=True)
    rows, bias = torch.randn(22, 193, device=device).to(BF16), torch.randn(202, device=device)
    for x in (rows[:, :192].contiguous(), rows[:, 1:], rows[0, :192], rows[:, :192].view(2, 11, 192), rows[:0, :192]):
        for options in ({}, {"bias": bias}, {"activation": "swiglu"}):
            assert same_bits(fc.linear(x, w, **options), fc.linear(x, w, out_dtype=BF16, **options))


def test_numpy():
    x, w = np.ones((2, 32), np.float16), fc.pack(fc.quantize(np.full((6, 32), 0.5, np.float32), "mxfp4"))
    assert fc.linear(x, w, activation="swiglu").tolist() == [[256] * 3] * 2
    assert fc.dequantize(fc.linear(x, w, quantize="mxfp8")).tolist() == [[16] * 6] * 2


@pytest.mark.parametrize("format", ROW_FORMATS)
def test_a_quantized_result_is_the_dense_one_quantized(device, format):
    x, bias = torch.randn(3, 7, 192, device=device).to(BF16), torch.randn(404, device=device)
    w, _ = operand("nvfp4", 404, 192, device=device, packed=True)
    global_scale = 0.5 if format == "nvfp4" else None
    q = fc.linear(x, w, bias, activation="swiglu", quantize=fc.Recipe(format, global_scale=global_scale))
    assert q.shape == (3, 7, 202)
    assert same_quantized(q, fc.quantize(fc.linear(x, w, bias, activation="swiglu"), format, global_scale=global_scale))


def test_a_quantized_result_with_a_whole_recipe_into_out(device):
    (x, _), (w, _) = operand("nvfp4", 2, 9, 256, device=device), operand("nvfp4", 130, 256, device=device)
    expected = fc.quantize(fc.linear(x, w), "mxfp8", rounding="floor", swizzled=True)
    out = fc.quantize(torch.ones(2, 9, 130, dtype=BF16, device=device), "mxfp8", swizzled=True)
    assert fc.linear(x, w, quantize=fc.Recipe("mxfp8", rounding="floor", swizzled=True), out=out) is out
    assert same_quantized(out, expected)


def test_a_quantized_result_of_no_rows(device):
    w, _ = operand("nvfp4", 64, 192, device=device, packed=True)
    assert fc.linear(torch.ones(3, 0, 192, dtype=BF16, device=device), w, quantize="mxfp8").shape == (3, 0, 64)


@pytest.mark.parametrize("positive", [False, True])
def test_precision_of_fp32(device, positive):
    """Positive data would show a TF32 that is cut off and not rounded."""
    x, w = (torch.rand if positive else torch.randn)(2, 64, 1024, device=device)
    expected = x.double() @ w.double().T
    assert relative_error(fc.linear(x, w), expected) < 2e-6
    fast = fc.linear(x, w, precision="fast")
    assert relative_error(fast, expected) < (1e-4 if positive else 5e-4)

    args = ops.GemmArguments(x, w.T, torch.empty_like(fast), FP32, precision="fast")
    ops.get_operators(args)[0].run(args)
    assert same_bits(args.out.tensor.runtime_tensor, fast)


def test_only_a_fast_product_of_fp32_is_in_tf32():
    def kernel(precision):
        args = ops.GemmArguments(*(torch.empty(64, 64) for _ in range(3)), FP32, precision=precision)
        return ops.get_operators(args, target_sm="80")[0].compile(args).compiled_obj[0]

    assert "tf32" in kernel("fast")
    assert "tf32" not in kernel("exact")


@on_every_kernel
def test_a_row_does_not_depend_on_its_batch(any_generation):
    x = torch.randn(1100, 1024, device=any_generation).to(BF16)
    q = fc.quantize(torch.randn(1536, 1024, device=any_generation), "mxfp4")
    w, options = fc.pack(q), {"activation": GATED[1], "batch_invariant": True, "out_dtype": FP32}
    whole = fc.linear(x, w, **options)
    assert_rounded(whole, *layer_reference(x, values_of(q), None, GATED[1]))
    for first, count in [(0, 1), (5, 2), (383, 7), (1, 64), (700, 300)]:
        assert same_bits(fc.linear(x[first : first + count], w, **options), whole[first : first + count])
