"""The weights that Hopper's tensor cores see, brought out by tokens that are an identity matrix."""

import itertools
import re

import falchion as fc
import pytest
import torch
from falchion._ops.plans import plans
from operands import BF16, FP16, FP32, type_name
from reference import relative_error

pytestmark = pytest.mark.gpu

BLOCKS = {"int4_1x32": 32, "int4_1x64": 64, "int4_1x128": 128, "int4_row": 0, "int8_1x128": 128, "int8_row": 0}
# Each type of scale meets each type of tokens in both widths, and with zero points or none.
INTEGERS = [
    (format, scale, tokens, (turn + turn // 6) % 2 == 0)
    for turn, (format, scale, tokens) in enumerate(itertools.product(BLOCKS, [BF16, FP16, FP32], [BF16, FP16]))
    if format in ("int4_1x128", "int8_1x128") or turn % 5 < 2
]
N, K = 150, 416


def integers(format, scale_type, has_zero_points):
    """A weight with every code and zero point, and its values in FP64."""
    torch.manual_seed(0)
    top, block = 16 if "int4" in format else 256, BLOCKS[format] or K
    codes = torch.randint(top, (N, K), device="cuda", dtype=torch.uint8)
    shape = N, -(-K // block)
    scale = (torch.randn(shape, device="cuda") * 2.0 ** torch.randint(-12, 3, (N, 1), device="cuda")).to(scale_type)
    scale[5, 0] = 0
    zero_point = torch.randint(min(top + 1, 256), shape, device="cuda", dtype=torch.uint8) if has_zero_points else None
    zeros = zero_point if has_zero_points else torch.full_like(scale, top // 2)
    values = (codes.double() - zeros.repeat_interleave(block, 1)[:, :K]) * scale.repeat_interleave(block, 1)[:, :K]
    data = codes[:, ::2] | codes[:, 1::2] << 4 if top == 16 else codes
    return fc.QuantizedTensor(data, scale, format, zero_point=zero_point), values


def with_tiles(found, *tiles):
    """One plan for each tile, by its tokens and weight rows."""
    return [next(plan for plan in found if re.search(f"_{tile}_[a-z]", plan.name)) for tile in tiles]


@pytest.mark.parametrize("case", INTEGERS, ids=lambda case: "-".join(map(type_name, case)))
def test_an_integer_weight_is_rounded_once(case):
    """The wide tile's stages hold one step of a unit, and the narrow one's both."""
    format, scale_type, dtype, has_zero_points = case
    q, values = integers(format, scale_type, has_zero_points)
    x, out = torch.eye(K, device="cuda", dtype=dtype), torch.empty(K, N, device="cuda")
    for plan in with_tiles(plans(x, fc.pack(q), None, out), "16x64", "256x128"):
        out.fill_(torch.nan)
        plan.run()
        assert torch.equal(out.T, values.float().to(dtype).float()), plan.name


def test_an_integer_weight_saturates_in_fp16():
    codes = torch.randint(256, (64, 64), device="cuda", dtype=torch.uint8)
    q = fc.QuantizedTensor(codes, torch.full((64, 1), 9000, device="cuda", dtype=FP16), "int4_1x128")
    y = fc.linear(torch.eye(128, device="cuda", dtype=FP16), fc.pack(q))
    assert y.min() == -65504
    assert torch.equal(y.T, fc.dequantize(q, FP16))


@pytest.mark.parametrize(("format", "scale_type"), list(zip(BLOCKS, [BF16, FP16, FP32] * 2, strict=True)), ids=str)
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_integers_reach_fp8_in_the_loop_and_through_the_prepass(format, scale_type, has_zero_points):
    q, values = integers(format, scale_type, has_zero_points)
    x, out = torch.eye(K, device="cuda", dtype=BF16), torch.empty(K, N, device="cuda")
    found = [plan for plan in plans(x, fc.pack(q), None, out, precision="fp8") if "gemm_float8" in plan.name]
    for in_loop in (True, False):
        plan = next(plan for plan in found if (format in plan.name) == in_loop)
        out.fill_(torch.nan)
        plan.run()
        errors = (out.T - values).abs() - values.abs().amax(1, keepdim=True) * 2**-10
        assert (errors <= values.abs() * 2**-4 * 1.01).all(), plan.name
        assert relative_error(out.T, values) < 0.03, plan.name


@pytest.mark.parametrize("format", ["fp8_1x128", "fp8_128x128"])
def test_fp8_scales_of_any_size_follow_each_other(format):
    """BF16 tokens rescale their sums from one block's scale to the next."""
    sizes = torch.tensor([3e-3, 0, -7.7, 1e-37, 1e20, 1e-41, 0.3, 1], device="cuda")
    rows = 256 if format == "fp8_1x128" else 2
    scale = torch.stack([sizes.roll(row * 3) for row in range(rows)])
    q = fc.QuantizedTensor(fc.quantize(torch.randn(256, 1024, device="cuda"), format).data, scale, format)
    values = q.data.double() * scale.double().repeat_interleave(256 // rows, 0).repeat_interleave(128, 1)
    x, out = torch.eye(1024, device="cuda", dtype=BF16), torch.empty(1024, 256, device="cuda")
    for plan in with_tiles(plans(x, fc.pack(q), None, out), "16x64", "192x128"):
        out.fill_(torch.nan)
        plan.run()
        torch.testing.assert_close(out.T.double(), values, rtol=2e-6, atol=1e-43, msg=plan.name)
