"""Quantized bytes against torchao's, which it computes on the CPU."""

import falchion as fc
import pytest
import torch
from reference import raw, varied

mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")

ELEMENTS = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2}
MODES = {"up": "RCEIL", "floor": "FLOOR", "even": "EVEN"}


def sample(dtype):
    """Rows of very different sizes, with ties, zeros of both signs, and block maxima at every BF16 mantissa."""
    x = varied(192, 256) * torch.exp2(torch.randint(-8, 9, (192, 1)).float())
    x[0], x[1] = 0.0, -0.0
    x[2:10] = torch.randint(-24, 25, (8, 256)) / 4
    x[64:] = torch.rand(128, 256)
    x[64:, ::16] = 1 + torch.arange(128)[:, None] / 128
    return x.to(dtype)


@pytest.mark.parametrize("format", ELEMENTS)
@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("swizzled", [False, True])
def test_mx(device, format, rounding, dtype, swizzled):
    x = sample(dtype)
    scale, data = mx.to_mx(x, ELEMENTS[format], 32, mx.ScaleCalculationMode[MODES[rounding]], swizzled)
    q = fc.quantize(x.to(device), format, rounding=rounding, swizzled=swizzled)
    assert (q.data.shape, q.scale.shape) == (data.shape, scale.shape)
    assert torch.equal(raw(q.scale).cpu(), raw(scale))
    assert torch.equal(raw(q.data).cpu(), raw(data))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("given", [None, 1.0, 0.0123])
def test_nvfp4(device, dtype, given):
    x = sample(dtype)
    global_scale = nvfp4.per_tensor_amax_to_scale(x.abs().max()) if given is None else torch.tensor(given)
    scale, data = nvfp4.nvfp4_quantize(x, 16, global_scale)
    q = fc.quantize(x.to(device), "nvfp4", global_scale=given)
    assert q.global_scale.item() == global_scale.item()
    assert torch.equal(raw(q.scale).cpu(), raw(scale))
    assert torch.equal(raw(q.data).cpu(), raw(data))


@pytest.mark.parametrize("format", ["nvfp4", *ELEMENTS])
def test_fp16_which_torchao_refuses_gives_the_bytes_of_its_fp32_values(device, format):
    x = varied(64, 256, dtype=torch.float16, device=device)
    ours, widened = fc.quantize(x, format), fc.quantize(x.float(), format)
    assert torch.equal(raw(ours.scale), raw(widened.scale))
    assert torch.equal(raw(ours.data), raw(widened.data))
