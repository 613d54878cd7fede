import falchion as fc
import pytest
import torch
from falchion._ops import formats
from guards import GuardedAllocations
from hypothesis import given
from hypothesis import strategies as st
from reference import (
    ALL_FORMATS,
    BLOCK,
    E8M0,
    FLOAT_TYPES,
    FORMATS,
    INTEGER_FORMATS,
    MX_FORMATS,
    SPECS,
    byte_tensor,
    constant_weight,
    half_step_of,
    offset_copy,
    random_bytes,
    raw,
    same_bits,
    same_quantized,
    values_of,
    varied,
)


def block_of(values, device):
    return torch.tensor([[*values, *[0.0] * (32 - len(values))]], dtype=torch.bfloat16, device=device)


def saturated(values, dtype):
    largest = torch.finfo(dtype).max
    return torch.where(values.isinf(), values, values.clamp(-largest, largest)).float().to(dtype)


def swizzle(scale):
    """Plain scales (R, C) in the 128x4 layout."""
    rows, columns = scale.shape
    padded = torch.nn.functional.pad(scale.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def test_the_reference_knows_every_format():
    assert {*ALL_FORMATS, *INTEGER_FORMATS} == set(formats.FORMATS)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_result_has_the_ecosystems_shapes_and_types(device, format):
    q = fc.quantize(varied(2, 3, 64, device=device), format)
    data, scale = {
        "nvfp4": (((2, 3, 32), torch.uint8), ((2, 3, 4), torch.float8_e4m3fn)),
        "mxfp4": (((2, 3, 32), torch.uint8), ((2, 3, 2), torch.float8_e8m0fnu)),
        "mxfp8": (((2, 3, 64), torch.float8_e4m3fn), ((2, 3, 2), torch.float8_e8m0fnu)),
    }[format]
    assert ((q.data.shape, q.data.dtype), (q.scale.shape, q.scale.dtype)) == (data, scale)
    assert (q.shape, q.format, q.data.device.type) == ((2, 3, 64), format, device)
    assert (q.global_scale is not None) == (format == "nvfp4")


@pytest.mark.parametrize("format", [*FORMATS, "mxfp8_e5m2"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_dequantize_rounds_the_true_value_of_any_bytes(device, format, dtype):
    q = random_bytes(format, 3, 50, 1024, device=device)
    if format == "nvfp4":
        q.global_scale = torch.tensor(0.3, device=device)
    torch.testing.assert_close(fc.dequantize(q, dtype), saturated(values_of(q), dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("source", FLOAT_TYPES)
def test_finite_values_come_back_finite(device, format, source):
    sizes = torch.cat([torch.tensor([1.0, -1.0]), torch.linspace(-1, 1, 254)])
    x = (sizes[:, None] * torch.linspace(1, 0.5, 128) * torch.finfo(source).max).to(device, source)
    options = [{"rounding": rounding} for rounding in ("floor", "even") if format in MX_FORMATS]
    options += [{"global_scale": scale} for scale in (1.0, 2.0**127) if SPECS[format].has_global_scale]
    for q in (fc.quantize(x, format, **each) for each in [{}, *options]):
        for dtype in FLOAT_TYPES:
            y = fc.dequantize(q, dtype)
            assert y.isfinite().all()
            assert same_bits(y, saturated(values_of(q), dtype))


def test_the_largest_float16_keeps_its_code_and_its_value(device):
    x = torch.full((1, 32), 65504, dtype=torch.float16, device=device)
    q = fc.quantize(x, "mxfp4")
    assert (fc.dequantize(q) == 65536).all()
    assert torch.equal(fc.dequantize(q, torch.float16), x)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_a_stored_infinity_stays_infinite(device, dtype):
    inf, codes = float("inf"), byte_tensor([[0x7C, 0xFC]], device)
    for q in (
        fc.QuantizedTensor(codes, byte_tensor([[100]], device), "mxfp8_e5m2"),
        fc.QuantizedTensor(codes, torch.tensor([[inf]], device=device), "fp8_row"),
        fc.QuantizedTensor(
            byte_tensor([[0xA2]], device),
            byte_tensor([[0x38]], device),
            "nvfp4",
            global_scale=torch.tensor(inf, device=device),
        ),
    ):
        assert fc.dequantize(q, dtype).tolist() == [[inf, -inf]]


@given(format=st.sampled_from(FORMATS), rows=st.integers(1, 40), blocks=st.integers(1, 9), size=st.integers(-90, 90))
def test_round_trip_is_within_half_a_step(device, format, rows, blocks, size):
    x = varied(rows, blocks * BLOCK[format], device=device) * 2.0**size
    error = (fc.dequantize(fc.quantize(x, format)) - x).abs().view(rows, blocks, -1).amax(-1)
    peak = x.abs().view(rows, blocks, -1).amax(-1)
    assert (error <= peak * half_step_of(format)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_cpu_and_gpu_give_the_same_bytes_for_any_bits(format, dtype):
    noise = torch.randint(256, (512, 1024), dtype=torch.uint8).view(dtype)
    ordered = noise.flatten()[noise.flatten().abs().float().argsort()].view(noise.shape)
    for x in (noise, ordered, ordered[:16], ordered[:256]):
        for global_scale in [None, 1.0, 2.0**-126] if format == "nvfp4" else [None]:
            ours, theirs = (fc.quantize(t, format, global_scale=global_scale) for t in (x, x.cuda()))
            assert same_quantized(ours, theirs)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_strides_and_alignment_do_not_change_the_bytes(device, format):
    x = varied(3, 10, 96, dtype=torch.bfloat16, device=device)
    q = fc.quantize(x, format)
    for view in (offset_copy(x), x.mT.contiguous().mT, torch.cat([x, x], 1)[:, :10], torch.cat([x, x], 2)[..., :96]):
        assert same_quantized(fc.quantize(view, format), q)
    for move in (offset_copy, lambda part: part.mT.contiguous().mT):
        data, scale = move(q.data.view(torch.uint8)), move(q.scale) if q.scale.ndim else q.scale
        moved = fc.QuantizedTensor(data, scale, format, global_scale=q.global_scale)
        assert same_bits(fc.dequantize(moved), fc.dequantize(q))
        assert format not in FORMATS or same_quantized(fc.unpack(fc.pack(moved)), q)


def test_fp4_data_may_have_its_own_type(device):
    q = fc.quantize(varied(4, 64, device=device), "mxfp4")
    typed = fc.QuantizedTensor(q.data.view(torch.float4_e2m1fn_x2), q.scale, "mxfp4")
    assert same_bits(fc.dequantize(typed), fc.dequantize(q))


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 1, 1), (3, 5), (3, 5, 1), (1, 5, 1)])
def test_a_global_scale_for_each_row_or_group(device, shape):
    x, scale = varied(3, 5, 32, device=device), torch.rand(shape, device=device) + 0.01
    q = fc.quantize(x, "nvfp4", global_scale=scale)
    each = scale.reshape(*shape, *[1] * (3 - len(shape))).expand(3, 5, 1)
    assert torch.equal(q.data[2, 4], fc.quantize(x[2, 4], "nvfp4", global_scale=each[2, 4].item()).data)
    assert torch.equal(fc.dequantize(q), values_of(q).float())


@pytest.mark.parametrize("format", FORMATS)
def test_swizzled_scales(device, format):
    x = varied(2, 130, 160, device=device)
    plain, swizzled = fc.quantize(x, format), fc.quantize(x, format, swizzled=True)
    assert torch.equal(raw(swizzled.scale), torch.cat([swizzle(matrix) for matrix in plain.scale]))
    assert same_bits(fc.dequantize(swizzled), fc.dequantize(plain))
    assert same_quantized(fc.unpack(fc.pack(swizzled)), swizzled)


def test_swizzle_padding_is_zeroed(device):
    x = torch.full((1, 80), 6.0, dtype=torch.bfloat16, device=device)
    with GuardedAllocations():  # which are full of NaN
        q = fc.quantize(x, "nvfp4", global_scale=1, swizzled=True)
    scale = raw(q.scale).tolist()
    assert (scale.count(0x38), scale.count(0)) == (5, 2 * 512 - 5)


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("other", [0.01, 0.0, 1e-38])
def test_zeros_come_back_as_zeros(device, format, other):
    x = torch.tensor([[0.0], [other]], device=device).repeat(1, 128).bfloat16()
    y = fc.dequantize(fc.quantize(x, format))
    assert not y.isnan().any()
    assert not y[0].any()


def test_tiny_values(device):
    q = fc.quantize(block_of([2.0**-120], device), "mxfp8")
    assert (raw(q.scale).item(), raw(q.data)[0].item()) == (0, 0x70)


@pytest.mark.parametrize(("format", "one"), [("mxfp4", 2), ("mxfp8", 0x38)])
def test_both_ends_of_e8m0(device, format, one):
    y = fc.dequantize(constant_weight(format, 256, 32, one, torch.arange(256)[:, None], device)).cpu()
    assert torch.equal(y[:255].double(), E8M0[:255, None].expand(255, 32))
    assert y[0, 0] == 2.0**-127
    assert y[255].isnan().all()


def test_fp4_ties_go_to_even(device):
    q = fc.quantize(block_of([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device), "mxfp4")
    assert raw(q.data)[:4].tolist() == [0x07, 0x22, 0x44, 0x66]


def test_the_first_element_is_the_low_nibble(device):
    q = fc.quantize(block_of([0.5, 6, -1, 2], device), "mxfp4")
    assert (raw(q.scale).item(), raw(q.data)[:2].tolist()) == (127, [0x71, 0x4A])


@pytest.mark.parametrize("format", ["mxfp8", "fp8_1x128", "fp8_128x128", "fp8_row"])
def test_more_rows_than_a_grid_axis_holds(device, format):
    q = fc.quantize(torch.full((65537, 128), 448.0, dtype=torch.bfloat16, device=device), format)
    assert (q.scale.float() == 1).all()
    assert (raw(q.data) == 0x7E).all()


def test_nan_rows_leave_the_others_alone(device):
    x = torch.full((5, 64), float("nan"), dtype=torch.bfloat16, device=device)
    x[2] = 6
    q = fc.quantize(x, "nvfp4", global_scale=1)
    assert (raw(q.scale[2]) == 0x38).all()
    assert (q.data[2] == 0x77).all()
    assert fc.dequantize(q)[[0, 1, 3, 4]].isnan().all()


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "mxfp8_e5m2"])
@pytest.mark.parametrize("special", [float("nan"), float("inf"), -float("inf")])
def test_an_mx_block_with_nan_or_inf_is_nan(device, format, special):
    x = torch.ones(1, 64, device=device)
    x[0, 40] = special
    y = fc.dequantize(fc.quantize(x, format))
    assert (y[0, :32] == 1).all()
    assert y[0, 32:].isnan().all()


def test_the_global_scale_multiplies(device):
    data, scale = byte_tensor([[0x77] * 8], device), byte_tensor([[0x7E]], device)
    assert (fc.dequantize(fc.QuantizedTensor(data, scale, "nvfp4", global_scale=1 / 2688), "bfloat16") == 1).all()


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("shape", [(3, 0, 2520), (0, 4096), (4, 0)])
def test_empty(device, format, shape):
    q = fc.quantize(torch.empty(shape, device=device), format)
    assert fc.dequantize(fc.unpack(fc.pack(q)) if format in FORMATS else q).cpu().shape == shape
    assert q.scale.float().isfinite().all()


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.zeros(524289, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1] = 2688
    y = fc.dequantize(fc.unpack(fc.pack(fc.quantize(x, "nvfp4"))), torch.bfloat16)
    assert torch.equal(y, x)
