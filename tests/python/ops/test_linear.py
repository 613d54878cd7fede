"""linear with quantized weights, over shapes and layouts."""

import falchion as fc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import (
    ALL_FORMATS,
    BLOCK,
    FLOAT_TYPES,
    FORMATS,
    HALF_TYPES,
    Guarded,
    assert_linear,
    constant_weight,
    offset_copy,
    same_bits,
    varied,
)

BF16 = torch.bfloat16


def problem(format, m, n, k, device, dtype=BF16):
    x = torch.randn(m, k, device=device).to(dtype)
    return x, fc.quantize(varied(n, k, device=device), format), torch.randn(n, device=device).to(dtype)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 576, 1536), (16, 2880, 576), (33, 464, 2880), (100, 80, 192), (300, 192, 64), (1100, 1536, 576)],
)
def test_matches_fp64(device, format, dtype, m, n, k):
    x, q, bias = problem(format, m, n, k, device, dtype)
    y = fc.linear(x, fc.pack(q), bias)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert_linear(y, x, q, bias)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_tensor_parallel_widths_need_no_padding(device, format):
    widths = [64, 80, 192, 464, 576, 2880]
    for n, k in zip(widths, reversed(widths), strict=True):
        x, q, bias = problem(format, 5, n, k, device)
        assert_linear(fc.linear(x, fc.pack(q), bias), x, q, bias)


@pytest.mark.parametrize("k", [16, 80, 464])
def test_nvfp4_with_an_odd_number_of_blocks(device, k):
    x, q, _ = problem("nvfp4", 9, 64, k, device)
    assert_linear(fc.linear(x, fc.pack(q)), x, q)


@given(
    format=st.sampled_from(FORMATS),
    m=st.integers(1, 300),
    n=st.integers(1, 300),
    blocks=st.integers(1, 40),
    dtype=st.sampled_from(HALF_TYPES),
    out_dtype=st.sampled_from(FLOAT_TYPES),
    bias_dtype=st.sampled_from([None, *FLOAT_TYPES]),
    border=st.sampled_from([1, 8]),
    packed=st.booleans(),
)
def test_any_shape_is_right_and_stays_in_bounds(
    device, format, m, n, blocks, dtype, out_dtype, bias_dtype, border, packed
):
    x, q, bias = problem(format, m, n, blocks * BLOCK[format], device, dtype)
    bias = bias_dtype and bias.to(bias_dtype)
    result = Guarded(m, n, out_dtype, device, border)
    assert fc.linear(x, fc.pack(q) if packed else q, bias, out=result.out) is result.out
    assert_linear(result.take(), x, q, bias)


@pytest.mark.parametrize("format", FORMATS)
def test_awkward_layouts_do_not_change_the_bits(device, format):
    x, q, bias = problem(format, 24, 72, 96, device)
    x, w = x.view(2, 3, 4, 96), fc.pack(q)
    expected = fc.linear(x, w, bias)
    layouts = [
        offset_copy,
        lambda t: t.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0),
        lambda t: torch.cat([t, t], 2)[:, :, :4],
        lambda t: torch.cat([t, t], 3)[..., : t.shape[3]],
        lambda t: torch.cat([t, t[..., :1]], 3)[..., :-1],
    ]
    for layout in layouts:
        assert same_bits(fc.linear(layout(x), w, bias), expected)
        assert same_bits(fc.linear(x, w, bias, out=layout(torch.zeros_like(expected))), expected)
    assert same_bits(fc.linear(x, w, bias.repeat_interleave(3)[::3]), expected)
    assert same_bits(fc.linear(x, q, offset_copy(bias)), expected)
    assert_linear(fc.linear(x[0, 0, 0].expand(5, 96), w), x[0, 0, 0].expand(5, 96), q)
    assert_linear(fc.linear(x[0, 0, 0], w), x[0, 0, 0], q)


def test_swizzled_scales(device):
    x, dense = torch.randn(5, 96, device=device).to(BF16), varied(130, 96, device=device)
    expected = fc.linear(x, fc.quantize(dense, "nvfp4"))
    swizzled = fc.quantize(dense, "nvfp4", swizzled=True)
    assert same_bits(fc.linear(x, swizzled), expected)
    assert same_bits(fc.linear(x, fc.pack(swizzled)), expected)


@pytest.mark.parametrize(("rows", "n", "k"), [((3, 0), 64, 2520), ((0,), 64, 4096), ((4,), 0, 128)])
def test_empty_results(device, rows, n, k):
    w = fc.pack(fc.quantize(torch.ones(n, k, device=device), "nvfp4"))
    assert fc.linear(torch.ones(*rows, k, dtype=BF16, device=device), w).cpu().shape == (*rows, n)


def test_k_of_zero_gives_the_bias(device):
    w, x = fc.pack(fc.quantize(torch.ones(5, 0, device=device), "mxfp4")), torch.ones(3, 0, dtype=BF16, device=device)
    bias = torch.arange(5.0, device=device)
    assert torch.equal(fc.linear(x, w, bias), bias.to(BF16).expand(3, 5))
    assert not fc.linear(x, w, out=x.new_ones(3, 5)).any()


def test_fp32_activations_on_the_cpu():
    x, q, bias = problem("nvfp4", 7, 50, 64, "cpu", torch.float32)
    assert_linear(fc.linear(x, fc.pack(q), bias), x, q, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 64, 256, 2048])
def test_a_large_layer_gives_the_same_right_bits_every_time(m):
    x, q, bias = problem("nvfp4", m, 4096, 4096, "cuda")
    w = fc.pack(q)
    first = fc.linear(x, w, bias)
    assert_linear(first, x, q, bias)
    assert all(torch.equal(y, first) for y in [fc.linear(x, w, bias) for _ in range(200)])


@pytest.mark.gpu
def test_no_widened_copy_is_held():
    x, q, _ = problem("nvfp4", 512, 4096, 4096, "cuda")
    w, out = fc.pack(q), x.new_empty(512, 4096)
    for weight, most in ((w, 0), (q, 1.02 * q.nbytes)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        fc.linear(x, weight, out=out)
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= most


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.zeros(524289, 4096, dtype=BF16, device="cuda")
    x[-1] = 1
    y = fc.linear(x, fc.pack(constant_weight("mxfp4", 4096, 4096, 2, 127, "cuda")))
    assert (y[-1] == 4096).all()
    assert not y[:-1].any()

    data = torch.zeros(513 * 4096, 2048, dtype=torch.uint8, device="cuda")
    data[-1] = 0x22
    scale = torch.full((513 * 4096, 128), 127, dtype=torch.uint8, device="cuda")
    y = fc.linear(x[-1], fc.pack(fc.QuantizedTensor(data, scale, "mxfp4")))
    assert y[-1] == 4096
    assert not y[:-1].any()


@pytest.mark.parametrize("leading", [(2, 1), (3, 1), (3, 2), (2, 3)], ids=str)
def test_on_the_cpu_strides_that_cut_tokens_into_batches_change_no_bit(leading):
    w = fc.pack(fc.quantize(torch.randn(70, 256), "nvfp4"))
    x = torch.randn(leading[0], leading[1] + 1, 256)[:, 1:]
    out = torch.empty(leading[0], leading[1] + 2, 70)[:, 2:]
    assert torch.equal(fc.linear(x, w, out=out), fc.linear(x.contiguous(), w))
