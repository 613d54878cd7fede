"""Inputs, and FP64 references that share no code with the library."""

import falchion as fc
import ml_dtypes
import numpy as np
import torch

FORMATS = ["nvfp4", "mxfp4", "mxfp8"]
"""Those that have a packed layout."""

ROW_FORMATS = [*FORMATS, "mxfp8_e5m2", "fp8_1x128", "fp8_row"]
ALL_FORMATS = [*ROW_FORMATS, "fp8_128x128", "fp8_tensor"]
FP8_FORMATS = [format for format in ALL_FORMATS if format.startswith("fp8")]
MX_FORMATS = [format for format in ALL_FORMATS if format.startswith("mx")]
BLOCK = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "mxfp8_e5m2": 32, "fp8_1x128": 128, "fp8_128x128": 128}
HALF_TYPES = [torch.bfloat16, torch.float16]
FLOAT_TYPES = [*HALF_TYPES, torch.float32]

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
E4M3, E5M2, E8M0 = (
    torch.from_numpy(np.arange(256, dtype=np.uint8).view(kind).astype(np.float64))
    for kind in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu)
)


def raw(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(raw(a).cpu(), raw(b).cpu())


def same_quantized(a, b):
    return torch.equal(raw(a.data).cpu(), raw(b.data).cpu()) and torch.equal(raw(a.scale).cpu(), raw(b.scale).cpu())


def byte_tensor(values, device="cpu"):
    return torch.tensor(values, dtype=torch.uint8, device=device)


def data_width(format, k):
    return k // 2 if "fp4" in format else k


def values_of(q):
    """What an unswizzled quantized tensor stands for, in FP64."""
    data = q.data.view(torch.uint8).long()
    if "fp4" in q.format:
        elements = E2M1.to(data.device)[torch.stack([data & 15, data >> 4], -1).flatten(-2)]
    else:
        elements = (E5M2 if "e5m2" in q.format else E4M3).to(data.device)[data]
    if q.format.startswith("fp8"):
        scales = q.scale.double()
    else:
        scales = (E4M3 if q.format == "nvfp4" else E8M0).to(data.device)[q.scale.view(torch.uint8).long()]
    if q.format == "fp8_128x128" and data.ndim > 1:
        scales = scales.repeat_interleave(128, -2)[..., : data.shape[-2], :]
    if q.format in BLOCK:
        scales = scales.repeat_interleave(BLOCK[q.format], -1)[..., : elements.shape[-1]]
    values = elements * scales
    if q.global_scale is not None:
        values *= q.global_scale.reshape(*q.global_scale.shape, *[1] * (values.ndim - q.global_scale.ndim))
    return values


def random_bytes(format, *shape, device):
    """Every byte is possible, NaN included."""
    data = torch.randint(256, (*shape[:-1], data_width(format, shape[-1])), dtype=torch.uint8)
    scale = torch.randint(256, (*shape[:-1], -(-shape[-1] // BLOCK[format])), dtype=torch.uint8)
    return fc.QuantizedTensor(data.to(device), scale.to(device), format)


def finite_codes(format, n, k, scale, device, special=0x7F):
    """Random codes under given scale bytes. None of 8 bits has all the bits of `special`, which for E5M2 is 0x7C."""
    q = random_bytes(format, n, k, device=device)
    if "fp8" in format:
        q.data[q.data & special == special] = 0x81
    q.scale.copy_(scale)
    return q


def normal(*shape, device="cpu"):
    return torch.randn(shape, device=device)


def varied(*shape, dtype=torch.float32, device="cpu"):
    """Normal values whose size changes every 16 columns, so that a misplaced scale shows."""
    size = torch.exp2(torch.randint(-4, 3, (*shape[:-1], -(-shape[-1] // 16)), device=device).float())
    return (torch.randn(shape, device=device) * size.repeat_interleave(16, -1)[..., : shape[-1]]).to(dtype)


def constant_weight(format, n, k, code, scale, device, global_scale=None):
    """Every element has one code. `scale` is a byte, or bytes that broadcast to (n, blocks)."""
    data = torch.full((n, data_width(format, k)), code * (0x11 if "fp4" in format else 1), dtype=torch.uint8)
    scales = torch.as_tensor(scale).to(torch.uint8).expand(n, k // BLOCK[format]).contiguous()
    return fc.QuantizedTensor(data.to(device), scales.to(device), format, global_scale=global_scale)


def linear_reference(x, q, bias=None):
    return x.double() @ values_of(q).T + (0 if bias is None else bias.double())


def rms_norm_reference(x, weight=None, eps=1e-6, weight_offset=0.0):
    y = x.double() * torch.rsqrt(x.double().square().mean(-1, keepdim=True) + eps)
    return y if weight is None else y * (weight.double() + weight_offset)


def norm_gradients_reference(total, weight, d_out, offset=0.0):
    """Those of the input and of any weight, each with the slack for FP32 arithmetic on terms that may cancel."""
    leaves = [part.detach().double().requires_grad_() for part in (total, weight) if part is not None]
    gradients = torch.autograd.grad(rms_norm_reference(*leaves, weight_offset=offset), leaves, d_out.double())
    gain = 1 if weight is None else weight.detach().double().abs().max() + offset
    rms = total.detach().double().square().mean(-1, keepdim=True).sqrt()
    return list(zip(gradients, [2e-5 * gain / rms, 2e-6 * total.numel() / total.shape[-1]], strict=False))


def relative_error(result, expected):
    return ((result.double() - expected).norm() / expected.norm()).item()


def assert_rounded(result, expected, slack):
    """Each element is within one rounding to its type, plus `slack`, of the FP64 value."""
    assert result.shape == expected.shape
    info = torch.finfo(result.dtype)
    allowed = (expected.abs() + info.smallest_normal) * info.eps / 2 + slack
    wrong = ~((result.double() - expected).abs() <= allowed)
    assert not wrong.any(), (
        f"{wrong.sum()} wrong, from {wrong.nonzero()[0]}: {result[wrong][0]} vs {expected[wrong][0]}"
    )


def assert_linear(result, x, q, bias=None):
    """The slack is for FP32 sums, in proportion to the size of their terms."""
    terms = x.double().abs() @ values_of(q).abs().T + (0 if bias is None else bias.double().abs())
    assert_rounded(result, linear_reference(x, q, bias), 4e-6 * terms)


def assert_norm(result, x, *args, **kwargs):
    expected = rms_norm_reference(x, *args, **kwargs)
    assert_rounded(result, expected, 1e-6 * expected.abs())


def by_columns(tensor):
    return tensor.mT.contiguous().mT if tensor.ndim >= 2 else tensor


def offset_copy(tensor, elements=1):
    """The same values, contiguous, starting `elements` into their buffer."""
    return tensor.new_empty(tensor.numel() + elements)[elements:].view(tensor.shape).copy_(tensor)


class Guarded:
    """A result with a border of known values all round it."""

    def __init__(self, rows, columns, dtype, device, border=8):
        self.whole = torch.full((rows + 2, columns + 2 * border), 77.0, dtype=dtype, device=device)
        self.out = self.whole[1:-1, border : border + columns]
        self.out.fill_(float("nan"))

    def take(self):
        """The result, once the border is seen to be intact."""
        result = self.out.clone()
        self.out.fill_(77.0)
        assert (self.whole == 77).all(), "something was written outside the result"
        self.out.fill_(float("nan"))
        return result
