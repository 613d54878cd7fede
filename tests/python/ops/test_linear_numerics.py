"""linear's promise that every weight enters the sum with its true value."""

import falchion as fc
import pytest
import torch
from reference import (
    BLOCK,
    E4M3,
    FORMATS,
    HALF_TYPES,
    SPECS,
    assert_linear,
    constant_weight,
    finite_codes,
    linear_reference,
    relative_error,
    values_of,
    varied,
)

ONE = {format: SPECS[format].element.tolist().index(1) for format in FORMATS}
MX = ["mxfp4", "mxfp8"]


def assert_reads_back(q, dtype):
    """Rows of the identity pick out single weights, which FP32 holds exactly."""
    identity = torch.eye(q.shape[1], dtype=dtype, device=q.data.device)
    y = fc.linear(identity, fc.pack(q), out_dtype=torch.float32)
    torch.testing.assert_close(y.T.double(), values_of(q), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_nvfp4_is_exact_under_every_finite_scale(device, dtype):
    finite = torch.arange(256)[E4M3.isfinite()]
    assert_reads_back(finite_codes("nvfp4", 254, 256, finite[torch.randint(254, (254, 16))], device), dtype)
    x = torch.ones(1, 128, dtype=dtype, device=device)
    y = fc.linear(x, fc.pack(constant_weight("nvfp4", 254, 128, 2, finite[:, None], device, 1)))[0].cpu()
    assert torch.equal(y.double(), 128 * E4M3[finite])
    assert (y[0x00], y[0x01], y[0x7E]) == (0, 0.25, 57344)


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("span", [0, 7, 22, 23, 64, 65, 246])
def test_mx_is_exact_however_far_apart_a_rows_scales_are(device, format, dtype, span):
    top = torch.arange(span, 247)[:, None]  # above 246 the largest element overflows FP32
    below = torch.randint(span + 1, (len(top), 8))
    below[:, 2], below[:, 5] = span, 0
    assert_reads_back(finite_codes(format, len(top), 256, top - below, device), dtype)


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_both_ends_of_e8m0(device, format, dtype):
    assert_reads_back(constant_weight(format, 255, 32, ONE[format], torch.arange(255)[:, None], device), dtype)
    assert_reads_back(constant_weight(format, 1, 255 * 32, ONE[format], torch.arange(255), device), dtype)


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_blocks_of_zeros_may_have_any_scale(device, format, dtype):
    q = finite_codes(format, 255, 128, torch.tensor(125), device)
    q.data.view(255, 4, -1)[:, 1] = 0
    q.scale[:, 1] = torch.arange(255)
    assert_reads_back(q, dtype)


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("exponent", [-110, 110])
def test_extreme_activations_meet_opposite_weights(device, format, exponent):
    x = (torch.randn(8, 256, device=device) * 2.0**exponent).bfloat16()
    q = fc.quantize(varied(64, 256, device=device) * 2.0**-exponent, format)
    assert_linear(fc.linear(x, fc.pack(q)), x, q)


def test_nothing_is_narrowed_before_the_global_scale(device):
    w = fc.pack(constant_weight("nvfp4", 64, 256, 7, 0x7E, device, 2.0**-12))
    assert (fc.linear(torch.ones(1, 256, dtype=torch.float16, device=device), w) == 168).all()


def test_each_row_of_a_fused_layer_keeps_its_global_scale(device):
    scales = torch.tensor([1.0, 0.25] * 35, device=device)
    q = constant_weight("nvfp4", 70, 128, 2, 0x38, device, scales)
    x = torch.ones(3, 128, dtype=torch.bfloat16, device=device)
    for w in (q, fc.pack(q)):
        assert torch.equal(fc.linear(x, w).float(), (128 * scales).expand(3, 70))


@pytest.mark.parametrize("m", [1, 1088])
def test_scales_change_along_k(device, m):
    w = fc.pack(constant_weight("mxfp8", 128, 512, 0x38, torch.arange(127, 131).repeat_interleave(4), device))
    x = torch.tensor([1.0, 2, 4, 8], device=device).repeat_interleave(128).bfloat16().repeat(m, 1)
    assert (fc.linear(x, w) == 10880).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_nan_stays_in_its_row_or_column(device, format, dtype):
    q = constant_weight(format, 70, 96, ONE[format], 0x38 if format == "nvfp4" else 127, device)
    q.scale[5, 1] = 0xFF
    q.scale[66, 96 // BLOCK[format] - 1] = 0x7F if format == "nvfp4" else 0xFF
    bad_columns = [5, 66]
    if format == "mxfp8":
        q.data[20, 50] = 0xFF
        bad_columns.append(20)
    x = torch.ones(10, 96, dtype=dtype, device=device)
    x[3, 95], x[8, 0] = float("nan"), float("inf")
    expected = torch.full((10, 70), 96.0, dtype=dtype, device=device)
    expected[8] = float("inf")
    expected[3] = expected[:, bad_columns] = float("nan")
    torch.testing.assert_close(fc.linear(x, fc.pack(q)), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("positive", [False, True])
def test_error_bound_at_long_k(device, format, dtype, positive):
    m, n = (2048, 2048) if device == "cuda" else (8, 64)  # enough tiles that the GPU does not split K
    x, dense = torch.randn(m, 32768, device=device).to(dtype), varied(n, 32768, device=device)
    x, q = (x.abs() if positive else x), fc.quantize(dense.abs() if positive else dense, format)
    y = fc.linear(x, fc.pack(q), out_dtype=torch.float32)
    assert relative_error(y, linear_reference(x, q)) <= 3e-4
