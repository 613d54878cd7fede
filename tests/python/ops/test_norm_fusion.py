"""A fused norm gives the very bytes of its steps."""

import falchion as fc
import falchion.operators as ops
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import FLOAT_TYPES, ROW_FORMATS, assert_norm, offset_copy, same_bits, same_quantized, varied

BF16 = torch.bfloat16


def options_for(format, **more):
    return {"global_scale": 0.01 if format == "nvfp4" else None, **more}


@pytest.mark.parametrize("width", [1, 24, 576, 4099])
@given(
    rows=st.integers(1, 40),
    dtype=st.sampled_from(FLOAT_TYPES),
    residual_dtype=st.sampled_from(FLOAT_TYPES),
)
def test_the_sum_is_rounded_before_it_is_normalised(device, rows, width, dtype, residual_dtype):
    x, residual = (varied(rows, width, dtype=kind, device=device) for kind in (dtype, residual_dtype))
    weight = torch.randn(width, device=device)
    y, total = fc.add_rms_norm(x, residual, weight, weight_offset=1)
    assert same_bits(total, (x.float() + residual.float()).to(residual_dtype))
    assert y.dtype == dtype
    assert_norm(y, total, weight, weight_offset=1)


@pytest.mark.parametrize("format", ROW_FORMATS)
@pytest.mark.parametrize("width", [2, 48, 200, 2880, 4098, 40000, 600_000])
def test_both_norms_into_every_format(device, format, width):
    x, residual = varied(2, 3, width, dtype=BF16, device=device)
    weight = torch.randn(width, device=device).to(BF16)
    recipe = fc.Recipe(format, **options_for(format))
    expected = fc.quantize(fc.rms_norm(x + residual, weight).cpu(), format, **options_for(format))
    q, total = fc.add_rms_norm(x, residual, weight, quantize=recipe)
    assert same_bits(total, x + residual)
    assert (q.shape, q.format) == (x.shape, format)
    assert same_quantized(q, expected)
    assert same_quantized(fc.rms_norm(total, weight, quantize=recipe), expected)


@pytest.mark.parametrize("format", ROW_FORMATS)
def test_swizzled_scales_on_every_generation(any_generation, format):
    x = varied(2, 130, 576, dtype=BF16, device=any_generation)
    options = options_for(format, swizzled=True)
    q = fc.rms_norm(x, quantize=fc.Recipe(format, **options))
    assert q.swizzled
    assert same_quantized(q, fc.quantize(fc.rms_norm(x).cpu(), format, **options))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_roundings_and_types(device, format, dtype):
    x = varied(9, 320, dtype=dtype, device=device)
    for rounding in ("up", "floor", "even"):
        q = fc.rms_norm(x, quantize=fc.Recipe(format, rounding=rounding))
        assert same_quantized(q, fc.quantize(fc.rms_norm(x), format, rounding=rounding))


def test_strides_and_alignment_do_not_change_the_bytes(device):
    x, residual = varied(2, 6, 1024, dtype=BF16, device=device)
    q, total = fc.add_rms_norm(x, residual, quantize="mxfp4")
    for move in (offset_copy, lambda part: part.T.contiguous().T):
        for pair in ((move(x), residual), (x, move(residual))):
            moved_q, moved_total = fc.add_rms_norm(*pair, quantize="mxfp4")
            assert same_quantized(moved_q, q)
            assert same_bits(moved_total, total)


def test_into_a_given_quantized_tensor(device):
    x = varied(4, 64, dtype=BF16, device=device)
    out = fc.quantize(torch.zeros_like(x), "nvfp4")
    assert fc.rms_norm(x, quantize=fc.Recipe("nvfp4", global_scale=0.5), out=out) is out
    assert same_quantized(out, fc.quantize(fc.rms_norm(x), "nvfp4", global_scale=0.5))
    fc.rms_norm(x, quantize=fc.Recipe("nvfp4", global_scale=0.25), out=out)
    assert same_bits(fc.dequantize(out), fc.dequantize(fc.quantize(fc.rms_norm(x), "nvfp4", global_scale=0.25)))


@pytest.mark.parametrize("format", ROW_FORMATS)
def test_nan_stays_in_its_row(device, format):
    x = torch.ones(3, 256, dtype=BF16, device=device)
    x[1, 7] = float("nan")
    y = fc.dequantize(fc.rms_norm(x, quantize=fc.Recipe(format, **options_for(format))))
    assert y[1].isnan().all()
    assert ((y[::2] - 1).abs() < 0.05).all()


@pytest.mark.parametrize("format", [None, "mxfp8", "fp8_row"])
@pytest.mark.parametrize("shape", [(3, 0, 2520), (4, 0)])
def test_empty(device, format, shape):
    x = torch.empty(shape, dtype=BF16, device=device)
    y, total = fc.add_rms_norm(x, x, quantize=format)
    assert tuple(y.shape) == total.cpu().shape == shape


def test_the_operator_api_updates_the_residual_in_place(device):
    x, residual = varied(2, 5, 4099, dtype=BF16, device=device)
    expected, total = fc.add_rms_norm(x, residual, quantize="fp8_1x128")
    out = fc.quantize(x, "fp8_1x128")
    arguments = ops.RmsNormArguments(x, out, residual=residual, total=residual)
    ops.get_operators(arguments)[0].run(arguments)
    assert same_quantized(out, expected)
    assert same_bits(residual, total)


def test_numpy():
    x = np.ones((2, 64), np.float32)
    q, total = fc.add_rms_norm(x, x, eps=0, quantize="mxfp8_e5m2")
    assert (total == 2).all()
    assert (fc.dequantize(q) == 1).all()
