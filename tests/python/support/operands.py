"""GEMM operands of any type and order, each with the FP64 values that it stands for."""

import falchion as fc
import falchion.operators as ops
import torch
from reference import E2M1, FP8_FORMATS, MX_FORMATS, assert_rounded

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
INT8, UINT8, INT32 = torch.int8, torch.uint8, torch.int32
ELEMENT_TYPES = [BF16, FP16, FP32, E4M3, E5M2, FP4, INT8, UINT8]

# What a sum may be off by, in proportion to its terms: in FP32, and where 128 at a time are summed on FP8 tensor cores.
SLACK, FP8_SLACK = 4e-6, 2e-3


def slack_for(x_kind, w_kind, precision, device):
    """For `linear` on operands of these types or formats."""
    x_is_fp8 = x_kind in FP8_FORMATS or (precision == "fast" and x_kind in MX_FORMATS)
    return FP8_SLACK if device == "cuda" and x_is_fp8 and w_kind in FP8_FORMATS + MX_FORMATS else SLACK


def type_name(value):
    return str(value).removeprefix("torch.")


def matrix(dtype, shape, device, by_columns=False, pad=0, offset=0):
    """Lines of memory are `pad` items apart, and the first starts `offset` items into its buffer."""
    if by_columns:
        tensor, values = matrix(dtype, (*shape[:-2], shape[-1], shape[-2]), device, False, pad, offset)
        return tensor.mT, values.mT
    if dtype == FP4:
        codes = torch.randint(16, shape, dtype=UINT8)
        items, values = codes[..., ::2] | codes[..., 1::2] << 4, E2M1[codes.long()]
    else:
        integers = torch.randint(256, shape, dtype=UINT8)
        items = torch.randn(shape).to(dtype) if dtype.is_floating_point else integers.view(dtype)
        values = items.double()

    # All ones is NaN in most types, so a read of the padding shows.
    padded = torch.Size((*items.shape[:-1], items.shape[-1] + pad))
    bits = {1: UINT8, 2: torch.int16, 4: INT32}[dtype.itemsize]
    buffer = ~torch.zeros(padded.numel() + offset, dtype=bits, device=device)
    view = buffer[offset:].view(padded)[..., : items.shape[-1]].copy_(items.view(bits))
    return view.view(dtype), values.to(device)


def swizzle(scale):
    """(L, rows, blocks) to tiles of 128 rows by 4 blocks, with NaN in the padding."""
    bits = scale.view({1: UINT8, 2: torch.int16, 4: INT32}[scale.itemsize])
    count, rows, blocks = scale.shape
    padded = ~bits.new_zeros(count, rows + -rows % 128, blocks + -blocks % 4)
    padded[:, :rows, :blocks] = bits
    return padded.view(count, -1, 4, 32, padded.shape[2] // 4, 4).permute(0, 1, 4, 3, 2, 5).flatten().view(scale.dtype)


def scaled(dtype, scale_type, mode, shape, device, as_b=False, swizzled=False, **layout):
    """For `shape` (L, rows, K). As B, the operand and its values are transposed."""
    tensor, values = matrix(dtype, shape, device, **layout)
    grid = [-(-size // block) for size, block in zip(shape, mode, strict=True)]
    scale = (torch.rand(grid) * 4 - 2).exp2().to(scale_type)
    factors = scale.double()
    for axis, block in enumerate(mode):
        factors = factors.repeat_interleave(min(block, shape[axis]), axis).narrow(axis, 0, shape[axis])
    values = values * factors.to(device)
    operand = ops.ScaledOperand(
        tensor.mT if as_b else tensor,
        (swizzle(scale) if swizzled else scale.flatten()).to(device),
        mode,
        ops.ScaleSwizzleMode.Swizzle32x4x4 if swizzled else ops.ScaleSwizzleMode.SwizzleNone,
    )
    return operand, values.mT if as_b else values


def is_hoppers(operator):
    return operator.metadata.operator_name.startswith("hopper")


def each_operator(args):
    """Runs the operators that take the arguments, and yields after each.

    Hopper's many tiles each take a second to compile, so of those only the first choice and the largest run here,
    and of Ampere's only the first choice.
    """
    operators = ops.get_operators(args)
    assert operators, ops.explain(args)
    hopper = [operator for operator in operators if is_hoppers(operator)]
    kept = hopper[:1] + sorted(hopper, key=lambda operator: min(operator.metadata.design.tile_shape))[-1:]
    ampere = [operator for operator in operators if operator.metadata.operator_name.startswith("ampere")]
    kept += ampere[:1]
    for operator in (operator for operator in operators if operator in kept or operator not in hopper + ampere):
        operator.run(args)
        yield operator


def is_fp8(operand):
    """Whether the elements are FP8 under no scales or floating-point ones."""
    if isinstance(operand, ops.ScaledOperand):
        return operand.scale.dtype is not fc.Float8E8M0FNU and is_fp8(operand.quantized)
    return getattr(operand, "dtype", None) in (fc.Float8E4M3FN, fc.Float8E5M2)


def each_product(a, b, shape, device, dtype=FP32, accumulator=FP32):
    """Every operator's result, once the border around it is seen to be intact."""
    whole = torch.full((*shape[:-2], shape[-2] + 2, shape[-1] + 16), 77, dtype=dtype, device=device)
    out = whole[..., 1:-1, 8:-8]
    args = ops.GemmArguments(a, b, out, accumulator)
    for operator in each_operator(args):
        result = out.clone()
        result.in_fp8 = is_hoppers(operator) and is_fp8(args.A) and is_fp8(args.B)
        out.fill_(77)
        assert (whole == 77).all(), "something was written outside the result"
        yield result


def assert_products(a, b, dtype=FP32):
    """Each side is an operand with its values."""
    expected, terms = a[1] @ b[1], a[1].abs() @ b[1].abs()
    for result in each_product(a[0], b[0], expected.shape, expected.device, dtype):
        assert_rounded(result, expected, (FP8_SLACK if result.in_fp8 else SLACK) * terms)
