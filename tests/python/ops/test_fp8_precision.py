"""precision="fp8": its error bounds, the kernels that it reaches, and the values that they round to."""

import re

import falchion as fc
import pytest
import torch
from falchion._ops.kernel_set import KernelSet, quantized_sketch
from falchion._ops.plans import kernel_name, plans
from layers import capture, grouped_reference, layer_reference, moe_reference, offsets_of, operand, spread_one_row
from reference import ALL_FORMATS, offset_copy, relative_error, same_bits

BF16, FP16 = torch.bfloat16, torch.float16
FP8 = {"precision": "fp8"}


def normal(kind, *shape, device="cuda", size=1.0):
    return operand(kind, *shape, device=device, packed=True, size=size, draw=torch.randn)


def one_of_each_loop(x, w, bias, out, offsets=None, **options):
    """The best plan for each pair of types that the tensor cores are fed, and for each kind of tile."""
    found = {}
    for plan in plans(x, w, bias, out, offsets, **FP8, **options):
        types, tokens, orientation = re.match(r"(.*)_(\d+)x\d+(t?)_[dsr]", plan.name).groups()
        long_sums = "_long" in plan.name and ("wide" if int(tokens) > 160 else "narrow")
        found.setdefault((types, orientation, "streamed" in plan.name, long_sums), plan)
    return found.values()


def test_the_cpu_is_exact():
    x, (w, _) = torch.randn(40, 128).to(BF16), normal("nvfp4", 64, 128, device="cpu")
    assert same_bits(fc.linear(x, w, **FP8), fc.linear(x, w))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_row", "fp8_128x128"])
def test_many_tokens_reach_the_fp8_tensor_cores_and_few_do_not(format):
    w, values = normal(format, 4096, 4096)
    for m, tokens in (1, "bfloat16"), (4096, "float8_e4m3fn"):
        x = torch.randn(m, 4096, device="cuda").to(BF16)
        y = fc.linear(x, w, **FP8)
        assert kernel_name(x, w, y, **FP8).startswith(f"falchion_gemm_{tokens}_")
        assert (0.01 if m > 1 else 0) < relative_error(y, x.double() @ values.T) < (0.04 if m > 1 else 0.004)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_every_way_is_within_the_bound(format):
    dtype = FP16 if format in ("mxfp8", "fp8_tensor") else BF16
    (x, tokens), (w, values) = normal(dtype, 3, 211, 1000), normal(format, 330, 1000)
    bias = torch.randn(330, device="cuda")
    expected, out = layer_reference(tokens, values, bias)[0], x.new_empty(3, 211, 330)
    ways = one_of_each_loop(x, w, bias, out)
    assert any("gemm_float8_e4m3fn" in plan.name for plan in ways)
    for plan in ways:
        out.fill_(torch.nan)
        plan.run()
        assert relative_error(out, expected) < 0.04, plan.name


@pytest.mark.gpu
def test_nvfp4_is_rounded_once_under_a_power_of_two():
    """Tokens that are an identity matrix bring out the weights that the tensor cores saw."""
    codes = torch.randint(256, (200, 128), device="cuda", dtype=torch.uint8)
    top = torch.randint(1, 127, (200, 1), device="cuda")
    scales = (torch.rand(200, 16, device="cuda") * top).to(torch.uint8)
    scales[:, 5:6], scales[::3, 2] = top, scales[::3, 2] | 0x80
    scales[7, 3] = 0x7F
    per_row = 2.0 ** torch.randint(-4, 4, (200,), device="cuda")
    q = fc.QuantizedTensor(codes, scales, "nvfp4", global_scale=per_row)
    factor = 2.0 ** (12 - (top >> 3).clamp(min=1)) / per_row[:, None]
    expected = (fc.dequantize(q) * factor).to(torch.float8_e4m3fn).float() / factor
    expected[7] = torch.nan
    x, out = fc.quantize(448 * torch.eye(256, device="cuda"), "fp8_row"), torch.empty(256, 200, device="cuda")
    w = fc.pack(q)
    ways = [plan for plan in one_of_each_loop(x, w, None, out) if "nvfp4" not in plan.name]
    assert ways
    for plan in ways:
        out.zero_()
        plan.run()
        torch.testing.assert_close(out.T, 448 * expected, rtol=0, atol=0, equal_nan=True, msg=plan.name)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_a_row_of_very_different_blocks(format):
    dense, x = torch.randn(128, 512, device="cuda"), torch.randn(300, 512, device="cuda").to(BF16)
    dense[3, 64:96] *= 2.0**-60
    q, out = fc.quantize(dense, format), x.new_empty(300, 128)
    w = fc.pack(q)
    for plan in one_of_each_loop(x, w, None, out):
        plan.run()
        assert relative_error(out[:, 3], x.double() @ fc.dequantize(q)[3].double()) < 0.04, plan.name


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "fp8_row", "fp8_128x128"])
def test_batch_invariance(format):
    (x, _), (w, _) = normal(BF16, 4096, 1024), normal(format, 1024, 1024)
    whole = fc.linear(x, w, batch_invariant=True, **FP8)
    for m in (1, 33, 300):
        assert same_bits(fc.linear(x[:m], w, batch_invariant=True, **FP8), whole[:m])


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "fp8_row", "fp8_128x128"])
def test_groups(format):
    sizes = [300, 0, 1, 170]
    (x, tokens), (w, values) = normal(BF16, 500, 512), normal(format, 4, 256, 512)
    x[471:] = torch.nan
    out, offsets = x.new_empty(500, 128), offsets_of(sizes, "cuda")
    ways = one_of_each_loop(x, w, None, out, offsets, activation="swiglu")
    assert any("gemm_float8_e4m3fn" in plan.name for plan in ways)
    for plan in ways:
        out.fill_(7)
        plan.run()
        assert relative_error(out[:471], grouped_reference(tokens, values, sizes, None, "swiglu")[0]) < 0.06, plan.name
        assert (out[471:] == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "fp8_row"])
def test_every_plan_of_groups_with_long_sums(format):
    """No operand needs rounding. Groups end on both sides of every tile's width, and CTAs take several tiles."""
    sizes = [0, 1, 47, 49, 79, 81, 97, 127, 129, 159, 161, 193, 225, 257, 0, 520] * 2
    x, tokens = operand("fp8_row", sum(sizes), 544, device="cuda", draw=torch.randn)
    w, values = spread_one_row(operand(format, len(sizes), 720, 544, device="cuda", draw=torch.randn)[0])
    bias, out = torch.randn(len(sizes), 720, device="cuda"), torch.empty(sum(sizes), 720, device="cuda", dtype=BF16)
    expected = grouped_reference(tokens, values, sizes, bias)[0]
    every = [plan for plan in plans(x, w, bias, out, offsets_of(sizes, "cuda"), **FP8) if "_long" in plan.name]
    assert len(every) >= 10
    for plan in every:
        out.fill_(torch.nan)
        plan.run()
        assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.005, plan.name


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_128x128"])
def test_moe_in_a_graph(format):
    x = torch.randn(4096, 2048, device="cuda").to(BF16)
    (gate_up, first), (down, second) = normal(format, 4, 4096, 2048, size=0.02), normal(format, 4, 2048, 2048)
    logits, ids = torch.randn(4096, 4, device="cuda").topk(2)
    graph, y = capture(lambda: fc.moe(x, gate_up, down, ids, logits, **FP8))
    graph.replay()
    error = relative_error(y[:64], moe_reference(x[:64], first, second, ids[:64], logits[:64], "swiglu"))
    assert (0.01 if format == "fp8_128x128" else 0) < error < 0.08


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "top_k", "k"), [(1, 1, 16), (7, 3, 272), (700, 3, 272), (700, 1, 4112)])
def test_moe_rounds_tokens_before_it_routes_them_and_gives_the_same_bits(tokens, top_k, k):
    """Batch invariance makes it round any number of tokens. Rows that are off their alignment are routed first."""
    sizes = 2.0 ** torch.randint(-9, 9, (2, tokens, 1), device="cuda")
    x = (torch.randn(2, tokens, k + 8, device="cuda") * sizes).to(BF16)[..., :k]
    (gate_up, first), (down, second) = normal("fp8_row", 5, 128, k), normal("fp8_row", 5, 48, 128)
    ids = torch.randint(-1, 5, (2, tokens, top_k), device="cuda")
    ids[0, 0, 0] = 2
    arguments = gate_up, down, ids, torch.rand(ids.shape, device="cuda")
    y, routed_first = (
        fc.moe(each, *arguments, activation=None, batch_invariant=True, **FP8) for each in (x, offset_copy(x))
    )
    assert same_bits(y, routed_first)
    assert 0.01 < relative_error(y / sizes, moe_reference(x, first, second, *arguments[2:], None) / sizes) < 0.08


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8_row", "mxfp4"])
def test_long_sums_of_positive_numbers(format):
    """The tensor cores truncate, so errors add up where all terms have one sign. These operands need no rounding."""
    for draw in torch.rand, lambda *shape, device: torch.randn(shape, device=device).abs():
        x, tokens = operand("fp8_row", 256, 28672, device="cuda", draw=draw)
        w, values = operand(format, 256, 28672, device="cuda", packed=True, draw=draw)
        out = torch.empty(256, 256, device="cuda")
        ways = [plan for plan in one_of_each_loop(x, w, None, out) if "_long" in plan.name]
        assert ways
        for plan in ways:
            plan.run()
            assert relative_error(out, tokens @ values.T) < 0.005, plan.name


@pytest.mark.parametrize("format", ["nvfp4", "fp8_row"])
def test_precompiling_lists_the_tiles_that_only_rounded_operands_have(format):
    kernels = KernelSet(90)
    kernels.linear("bfloat16", kernels.pack(quantized_sketch((4096, 4096), format)), None, None, "fp8")
    names = {kernel[0] for kernel in kernels.kernels}
    product = "falchion_gemm_float8_e4m3fn_float8_e4m3fn_to_bfloat16"
    assert {f"{product}_256x128_staged", f"{product}_128x256t_staged", f"{product}_128x128t_staged_long"} <= names
