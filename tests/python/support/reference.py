"""Inputs, and FP64 references that share no code with the library."""

from typing import NamedTuple

import falchion as fc
import ml_dtypes
import numpy as np
import torch

HALF_TYPES = [torch.bfloat16, torch.float16]
FLOAT_TYPES = [*HALF_TYPES, torch.float32]

# What each code of a narrow type stands for.
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
E4M3, E5M2, E8M0 = (
    torch.from_numpy(np.arange(256, dtype=np.uint8).view(kind).astype(np.float64))
    for kind in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu)
)


class Spec(NamedTuple):
    """A scale of None is FP32, and a block's side of None is the tensor's."""

    element: torch.Tensor
    scale: torch.Tensor | None
    block: int | None
    block_rows: int | None = 1
    has_global_scale: bool = False


SPECS = {
    "nvfp4": Spec(E2M1, E4M3, 16, has_global_scale=True),
    "mxfp4": Spec(E2M1, E8M0, 32),
    "mxfp8": Spec(E4M3, E8M0, 32),
    "mxfp8_e5m2": Spec(E5M2, E8M0, 32),
    "fp8_1x128": Spec(E4M3, None, 128),
    "fp8_row": Spec(E4M3, None, None),
    "fp8_128x128": Spec(E4M3, None, 128, 128),
    "fp8_tensor": Spec(E4M3, None, None, None),
}

# The bits of each integer format's codes, and its block.
INTEGER_FORMATS = {
    "int4_1x32": (4, 32),
    "int4_1x64": (4, 64),
    "int4_1x128": (4, 128),
    "int4_row": (4, None),
    "int8_1x128": (8, 128),
    "int8_row": (8, None),
}

ALL_FORMATS = list(SPECS)
"""All but the integer ones, which are only for weights."""
ROW_FORMATS = [format for format, spec in SPECS.items() if spec.block_rows == 1]
FP8_FORMATS = [format for format, spec in SPECS.items() if spec.scale is None]
MX_FORMATS = [format for format, spec in SPECS.items() if spec.scale is E8M0]
BLOCK = {format: spec.block for format, spec in SPECS.items() if spec.block}
FORMATS = [format for format, spec in SPECS.items() if spec.scale is not None and spec.element is not E5M2]
"""Those that have a packed layout and no code for infinity."""


def raw(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(raw(a).cpu(), raw(b).cpu())


def same_quantized(a, b):
    return torch.equal(raw(a.data).cpu(), raw(b.data).cpu()) and torch.equal(raw(a.scale).cpu(), raw(b.scale).cpu())


def byte_tensor(values, device="cpu"):
    return torch.tensor(values, dtype=torch.uint8, device=device)


def is_four_bit(format):
    return len(SPECS[format].element) == 16


def half_step_of(format):
    """The most that quantizing moves a value, as a share of its block's largest magnitude."""
    if is_four_bit(format):
        return 0.25 if format in MX_FORMATS else 0.18
    return 0.125 if SPECS[format].element is E5M2 else 0.0625


def data_width(format, k):
    return k // 2 if is_four_bit(format) else k


def integer_codes(q):
    codes = q.data.long()
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2) if INTEGER_FORMATS[q.format][0] == 4 else codes


def integer_values(q):
    (bits, block), codes = INTEGER_FORMATS[q.format], integer_codes(q)

    def spread(part):
        return (
            part.repeat_interleave(block, -1)[..., : codes.shape[-1]] if block else part.reshape(*codes.shape[:-1], 1)
        )

    zero_points = 2 ** (bits - 1) if q.zero_point is None else spread(q.zero_point.long())
    values = (codes - zero_points) * spread(q.scale.double())
    if q.columns is None:
        return values
    return torch.empty_like(values).scatter_(-1, q.columns.long().unsqueeze(-2).expand_as(values), values)


def weight_values(q, dtype):
    """What an integer weight multiplies tokens of a type by, in FP64."""
    largest = torch.finfo(dtype).max
    return integer_values(q).clamp(-largest, largest).float().to(dtype).double()


def values_of(q):
    """What an unswizzled quantized tensor stands for, in FP64."""
    if q.format in INTEGER_FORMATS:
        return integer_values(q)
    spec, codes = SPECS[q.format], q.data.view(torch.uint8).long()
    if is_four_bit(q.format):
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    elements = spec.element.to(codes.device)[codes]
    scales = q.scale.double() if spec.scale is None else spec.scale.to(codes.device)[q.scale.view(torch.uint8).long()]
    if spec.block_rows not in (1, None) and codes.ndim > 1:
        scales = scales.repeat_interleave(spec.block_rows, -2)[..., : codes.shape[-2], :]
    if spec.block:
        scales = scales.repeat_interleave(spec.block, -1)[..., : codes.shape[-1]]
    values = elements * scales
    if q.global_scale is not None:
        values *= q.global_scale.reshape(*q.global_scale.shape, *[1] * (values.ndim - q.global_scale.ndim))
    return values


def random_bytes(format, *shape, device):
    """Every byte is possible, NaN included."""
    data = torch.randint(256, (*shape[:-1], data_width(format, shape[-1])), dtype=torch.uint8)
    scale = torch.randint(256, (*shape[:-1], -(-shape[-1] // BLOCK[format])), dtype=torch.uint8)
    return fc.QuantizedTensor(data.to(device), scale.to(device), format)


def random_integers(format, *shape, device, scale_type=torch.float16, zero_points=True, ordered=False):
    """Any codes and zero points, under scales of either sign and of several sizes, so that a misplaced one shows."""
    bits, block = INTEGER_FORMATS[format]
    grid = (*shape[:-1], -(-shape[-1] // block) if block else 1)
    parts = {
        "data": torch.randint(256, (*shape[:-1], shape[-1] * bits // 8), dtype=torch.uint8),
        "scale": (torch.randn(grid) * torch.randint(-3, 2, grid).exp2() / 2**bits).to(scale_type),
        "zero_point": torch.randint(2**bits + (bits == 4), grid, dtype=torch.uint8) if zero_points else None,
        "columns": torch.rand(*shape[:-2], shape[-1]).argsort(-1) if ordered else None,
    }
    return fc.QuantizedTensor(
        format=format, **{name: part.to(device) for name, part in parts.items() if part is not None}
    )


def finite_codes(format, n, k, scale, device, special=0x7F):
    """Random codes under given scale bytes. None of 8 bits has all the bits of `special`, which for E5M2 is 0x7C."""
    q = random_bytes(format, n, k, device=device)
    if not is_four_bit(format):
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
    data = torch.full((n, data_width(format, k)), code * (0x11 if is_four_bit(format) else 1), dtype=torch.uint8)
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
