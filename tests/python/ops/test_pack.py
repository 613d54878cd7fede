import copy
import pickle

import falchion as fc
import pytest
import torch
from falchion._ops.native import native
from falchion.bench._linear import FIVE_LAYERS
from hypothesis import given
from hypothesis import strategies as st
from reference import (
    ALL_FORMATS,
    BLOCK,
    FORMATS,
    FP8_FORMATS,
    assert_linear,
    by_columns,
    is_four_bit,
    offset_copy,
    raw,
    same_bits,
    same_quantized,
    varied,
)


def any_bytes(format, *shape, device="cpu"):
    """Every code is possible, and every scale of one byte, NaN included."""
    like = fc.quantize(torch.zeros(shape), format)
    data = torch.randint(256, like.data.shape, dtype=torch.uint8)
    if format in FP8_FORMATS:
        scale = torch.randn(like.scale.shape)
    else:
        scale = torch.randint(256, like.scale.shape, dtype=torch.uint8)
    return fc.QuantizedTensor(data.to(device), scale.to(device), format)


def with_gaps(tensor):
    """Rows that are aligned, whatever their width, with other bytes between them."""
    if tensor.ndim == 0:
        return tensor
    wide = tensor.new_ones(*tensor.shape[:-1], tensor.shape[-1] // 16 * 16 + 32)
    return wide[..., : tensor.shape[-1]].copy_(tensor)


def stacked_inside(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1) if tensor.ndim >= 3 else tensor


@given(
    format=st.sampled_from(ALL_FORMATS),
    stack=st.sampled_from([(), (1,), (3,), (2, 2)]),
    n=st.integers(1, 200),
    k=st.integers(1, 20).map(lambda blocks: 32 * blocks) | st.integers(1, 300).map(lambda pairs: 2 * pairs),
)
def test_any_bytes_survive_the_round_trip(device, format, stack, n, k):
    q = any_bytes(format, *stack, n, k, device=device)
    w = fc.pack(q)
    back = fc.unpack(w)
    assert (w.shape, w.format, back.shape, back.global_scale) == (q.shape, format, q.shape, None)
    assert back.scale.shape == q.scale.shape
    assert same_quantized(back, q)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2"])
def test_every_code_byte_survives_under_every_scale_byte(device, format):
    q = any_bytes(format, 256, 512, device=device)
    q.data[:] = torch.arange(q.data.shape[1], device=device).to(torch.uint8)
    q.scale[:] = torch.arange(256, device=device).to(torch.uint8)[:, None]
    assert same_quantized(fc.unpack(fc.pack(q)), q)


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("layout", [torch.clone, by_columns, with_gaps, stacked_inside, offset_copy])
@pytest.mark.parametrize("shape", [(70, 1216), (3, 131, 330)])
def test_the_buffer_depends_on_neither_strides_nor_device(device, format, layout, shape):
    q = any_bytes(format, *shape)
    moved = fc.QuantizedTensor(layout(q.data.to(device)), layout(q.scale.to(device)), format)
    assert same_bits(fc.pack(moved)._buffer, fc.pack(q)._buffer)


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("shape", [(1, 2), (70, 1216), (3, 131, 330)])
def test_every_byte_of_the_buffer_is_written(device, format, shape):
    q = any_bytes(format, *shape, device=device)
    first, second = fc.pack(q), fc.pack(q)
    for byte, w in ((0, first), (255, second)):
        w._buffer.fill_(byte)
        fc.pack(q, out=w)
    assert same_bits(first._buffer, second._buffer)


@pytest.mark.parametrize("format", [*FORMATS, "mxfp8_e5m2", "fp8_1x128", "fp8_row"])
@pytest.mark.parametrize("shape", [(128, 512), (2, 131, 330)])
def test_swizzled_scales_pack_alike_and_come_back_swizzled(device, format, shape):
    x = varied(*shape, device=device)
    plain, swizzled = (fc.quantize(x, format, swizzled=flag) for flag in (False, True))
    w = fc.pack(swizzled)
    assert same_bits(w._buffer, fc.pack(plain)._buffer)
    assert fc.unpack(w).swizzled
    assert same_quantized(fc.unpack(w), swizzled)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("format", "scale_shape"),
    [
        ("fp8_1x128", (2, 3, 130, 2)),
        ("fp8_128x128", (2, 3, 2, 2)),
        *(("fp8_row", shape) for shape in [(2, 3, 130), (2, 3, 130, 1)]),
        *(("fp8_tensor", shape) for shape in [(), (1,), (2,), (1, 3), (2, 3, 1, 1)]),
    ],
)
def test_float_scales_come_back_as_fp32_in_their_own_shape(device, format, scale_shape, dtype):
    data = any_bytes(format, 2, 3, 130, 131, device=device).data
    q = fc.QuantizedTensor(data, torch.randn(scale_shape, device=device).to(dtype), format)
    back = fc.unpack(fc.pack(q))
    assert same_bits(back.scale, q.scale.float())
    assert torch.equal(raw(back.data), raw(data))


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("shape", [(0, 64), (5, 0), (0, 5, 64), (2, 0, 64)])
def test_an_empty_weight_packs(device, format, shape):
    assert fc.unpack(fc.pack(any_bytes(format, *shape, device=device))).shape == shape


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize(("n", "k"), [(136, 384), (131, 202)])
def test_linear_takes_every_packed_format(device, format, n, k):
    x, q = varied(5, k, dtype=torch.bfloat16, device=device), fc.quantize(varied(n, k, device=device), format)
    assert_linear(fc.linear(x, fc.pack(q), out_dtype=torch.float32), x, q)


def test_a_packed_weight_is_independent_of_its_source(device):
    q = fc.quantize(varied(8, 64, device=device), "nvfp4", global_scale=torch.rand(8, 1, device=device) + 0.1)
    expected, w = fc.dequantize(q), fc.pack(q)
    q.data.zero_()
    q.global_scale.zero_()
    fc.unpack(w).global_scale.zero_()
    assert same_bits(fc.dequantize(fc.unpack(w)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_cpu_and_gpu_write_the_same_layout(format):
    x = varied(100, 352) * torch.exp2(torch.randint(-60, 60, (100, 11)).float()).repeat_interleave(32, 1)
    x[3, :32], x[5, 100] = 0, float("nan")
    options = {"global_scale": 1.0} if format == "nvfp4" else {}
    q = fc.quantize(x, format, **options)
    moved = fc.QuantizedTensor(q.data.cuda(), q.scale.cuda(), format)
    assert same_bits(fc.pack(moved)._buffer, fc.pack(q)._buffer)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("n", "k"), FIVE_LAYERS)
def test_packing_adds_under_two_percent(format, n, k):
    plain = n * k // (2 if is_four_bit(format) else 1) + n * k // BLOCK[format]
    assert plain <= native.packed_bytes((n, k), format) <= 1.02 * plain


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_copies_and_pickles_hold_no_packed_bytes(device, format):
    w = fc.pack(fc.quantize(varied(70, 72, device=device), format))
    assert isinstance(w.__reduce__()[1][0], fc.QuantizedTensor)
    for other in (copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert same_bits(other._buffer, w._buffer)
        assert same_bits(fc.dequantize(fc.unpack(other)), fc.dequantize(fc.unpack(w)))


@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 64), (5, 0)])
def test_an_empty_tensor_keeps_its_one_scale(device, shape):
    codes = torch.empty(shape, dtype=torch.uint8, device=device)
    q = fc.QuantizedTensor(codes, torch.tensor(3.25, device=device), "fp8_tensor")
    assert fc.unpack(fc.pack(q)).scale.tolist() == 3.25
