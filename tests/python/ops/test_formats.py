"""What all eight formats share, and the four with FP32 scales."""

import falchion as fc
import falchion.operators as ops
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import (
    ALL_FORMATS,
    BLOCK,
    FLOAT_TYPES,
    FORMATS,
    Guarded,
    assert_linear,
    raw,
    same_bits,
    same_quantized,
    values_of,
    varied,
)

FP8_BLOCKS = {"fp8_1x128": (1, 128), "fp8_128x128": (128, 128), "fp8_row": (1, 10**6), "fp8_tensor": (10**6, 10**6)}


def deepseek_recipe(x, rows, columns):
    """Codes and scales of a matrix, block by block in plain PyTorch."""
    blocks = [band.split(columns, 1) for band in x.float().split(rows)]
    scales = torch.tensor([[block.abs().max().clamp(1e-4) / 448 for block in band] for band in blocks])
    bands = [torch.cat([b / s for b, s in zip(*pair, strict=True)], 1) for pair in zip(blocks, scales, strict=True)]
    return torch.cat(bands).to(torch.float8_e4m3fn), scales


@pytest.mark.parametrize("format", FP8_BLOCKS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("shape", [(256, 512), (130, 201)])
def test_fp8_follows_deepseeks_recipe(device, format, dtype, shape):
    x = varied(*shape, dtype=dtype)
    x[3] *= 1e-6
    data, scale = deepseek_recipe(x, *FP8_BLOCKS[format])
    q = fc.quantize(x.to(device), format)
    assert (q.scale.shape, q.scale.dtype) == (() if format == "fp8_tensor" else scale.shape, torch.float32)
    assert torch.equal(q.scale.cpu().flatten(), scale.flatten())
    assert same_bits(q.data, data)
    assert torch.equal(fc.dequantize(q), values_of(q).float())


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_every_generation_gives_the_same_bytes(any_generation, format):
    x = varied(130, 1000, dtype=torch.bfloat16)
    x[0, :6] = torch.tensor([0.0, -0.0, 1e-30, 448, -57344, 2**-10])
    q = fc.quantize(x.to(any_generation), format)
    assert same_quantized(q, fc.quantize(x, format))
    assert torch.equal(fc.dequantize(q), values_of(q).float())


@pytest.mark.parametrize("format", ALL_FORMATS)
@given(rows=st.integers(1, 200), half=st.integers(1, 300), border=st.sampled_from([1, 16]))
def test_a_partial_block_is_as_if_padded_with_zeros_and_stays_in_bounds(device, format, rows, half, border):
    width = 2 * half - ("fp4" not in format and rows % 2)
    x = varied(rows, width, dtype=torch.bfloat16, device=device)
    whole = fc.quantize(torch.nn.functional.pad(x.cpu(), (0, -width % BLOCK.get(format, 1))), format)

    q = fc.quantize(x, format)
    framed = torch.full((rows + 2, q.data.shape[1] + 2 * border), 77, dtype=torch.uint8, device=device)
    q.data = framed[1:-1, border:-border]
    arguments = ops.QuantizeArguments(x, q)
    ops.get_operators(arguments)[0].run(arguments)
    assert same_bits(q.data, whole.data[:, : q.data.shape[1]])
    assert same_bits(q.scale, whole.scale)
    assert same_bits(fc.dequantize(q), fc.dequantize(whole)[:, :width])
    q.data.fill_(77)
    assert (framed == 77).all()


@pytest.mark.parametrize("format", [name for name in ALL_FORMATS if name != "fp8_tensor"])
def test_each_matrix_of_a_stack_is_quantized_alone(device, format):
    x = varied(2, 3, 130, 200, dtype=torch.bfloat16, device=device)
    global_scale = 1.0 if format == "nvfp4" else None
    q, alone = (fc.quantize(part, format, global_scale=global_scale) for part in (x, x[1, 2]))
    assert same_bits(q.data[1, 2], alone.data)
    assert same_bits(q.scale[1, 2], alone.scale)
    assert same_bits(fc.dequantize(q)[1, 2], fc.dequantize(alone))


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_vector_is_one_row(device, format):
    x = varied(200, device=device)
    assert same_quantized(fc.quantize(x, format), fc.quantize(x[None], format))
    assert fc.dequantize(fc.quantize(x, format)).shape == (200,)


@pytest.mark.parametrize("width", [70000, 600_000])
def test_a_long_row_under_one_scale(device, width):
    x = varied(2, width, dtype=torch.bfloat16)
    assert same_bits(fc.quantize(x.to(device), "fp8_row").data, deepseek_recipe(x, 1, width)[0])


@pytest.mark.parametrize("format", FP8_BLOCKS)
@pytest.mark.parametrize("special", [float("nan"), -float("inf")])
def test_nan_or_inf_makes_all_that_shares_its_scale_nan(device, format, special):
    x = torch.full((130, 256), 448.0, device=device)
    x[1, 3] = special
    expected = torch.full_like(x, 448)
    rows, columns = FP8_BLOCKS[format]
    expected[slice(1, 2) if rows == 1 else slice(rows), :columns] = float("nan")
    torch.testing.assert_close(fc.dequantize(fc.quantize(x, format)), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("format", "shape"),
    [("fp8_row", (5,)), ("fp8_row", (5, 1)), ("fp8_tensor", (1,)), ("fp8_tensor", (1, 1)), ("fp8_128x128", (1, 2))],
)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_scales_as_checkpoints_store_them(device, format, shape, dtype):
    q = fc.quantize(varied(5, 200, device=device), format)
    q.scale = q.scale.to(dtype).float()
    stored = fc.QuantizedTensor(q.data, q.scale.to(dtype).reshape(shape), format)
    assert same_bits(fc.dequantize(stored), fc.dequantize(q))
    x = torch.randn(3, 200, device=device).bfloat16()
    assert_linear(fc.linear(x, stored, out_dtype=torch.float32), x, q)


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("k", [256, 200, 74])
def test_linear_takes_every_format_and_partial_blocks(device, format, k):
    x, q = torch.randn(5, k, device=device).bfloat16(), fc.quantize(varied(136, k, device=device), format)
    for w in [q, fc.pack(q)] if format in FORMATS else [q]:
        result = Guarded(5, 136, torch.float32, device)
        fc.linear(x, w, out=result.out)
        assert_linear(result.take(), x, q)


@pytest.mark.parametrize("format", FORMATS)
def test_pack_keeps_a_partial_block(device, format):
    q = fc.quantize(varied(70, 74, device=device), format)
    assert same_quantized(fc.unpack(fc.pack(q)), q)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_a_graph_finds_the_tensors_scale_anew(format):
    x = varied(64, 256, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = fc.quantize(x, format)
    for factor in (100, 1e-3):
        x *= factor
        graph.replay()
        assert torch.equal(raw(fc.dequantize(q)), raw(fc.dequantize(fc.quantize(x, format))))
