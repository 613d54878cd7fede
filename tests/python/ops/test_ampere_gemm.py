"""The GEMM for sm_80 and later, which Hopper runs as an earlier GPU would: its plans, decoders and partial sums."""

import os
import subprocess
import sys

import falchion as fc
import falchion.operators as ops
import pytest
import torch
from falchion._ops.native import native
from falchion._ops.plans import kernel_name, linear_arguments, plans
from layers import as_generation, capture, grouped_reference, layer_reference, offsets_of, operand, spread_one_row
from operands import BF16, E4M3, E5M2, FP16, FP32, type_name
from reference import INTEGER_FORMATS, Guarded, assert_rounded, finite_codes, offset_copy, same_bits, values_of


def name_of(case):
    return "-".join(map(type_name, case))


@pytest.fixture
def ampere():
    with as_generation(80):
        yield


def weight(kind, dtype, *shape):
    """Packed, with its values. Integers have zero points, and one MX row takes the slower loop."""
    if kind not in INTEGER_FORMATS:
        return spread_one_row(operand(kind, *shape, device="cuda")[0])
    q = fc.quantize(torch.randn(shape, device="cuda").to(dtype), kind, symmetric=False)
    return fc.pack(q), fc.dequantize(q, dtype).double()


def first_choice(x, w, **options):
    arguments = ops.GemmArguments(x, w, torch.empty(len(x), w.shape[-1]), fc.Float32, **options)
    return ops.get_operators(arguments, target_sm="80")[0].metadata.operator_name


def test_it_takes_16_bit_tokens_and_leaves_the_rest_to_the_portable_kernel():
    x, w = torch.ones(4, 256, dtype=BF16), torch.ones(64, 256, dtype=BF16)
    assert first_choice(x, w.T).startswith("ampere_gemm_16x")
    assert first_choice(offset_copy(x), w.T).startswith("ampere_gemm")
    assert first_choice(x.half(), w.to(E5M2).T).startswith("ampere_gemm")
    for other in [(x.float(), w.T), (x.half(), w.T), (x, w.T.contiguous()), (x[:, :250], w.T[:250])]:
        assert first_choice(*other).startswith("portable_gemm")


# One for each way in which weights are copied and read.
FEEDS = [(80, BF16, BF16), (89, BF16, "nvfp4"), (80, FP16, "mxfp4"), (89, FP16, "fp8_128x128"), (80, BF16, "int4_1x32")]


@pytest.mark.gpu
@pytest.mark.parametrize("feed", FEEDS, ids=name_of)
def test_every_plan(feed):
    """The first shape has many CTAs on one tile. The second has whole tiles, in several bands, then shared ones."""
    sm, dtype, kind = feed
    kinds = set()
    for m, n, k in [(21, 200, 4512), (1141, 9028, 416)]:
        (x, x_values), (w, w_values) = operand(dtype, m, k, device="cuda"), weight(kind, dtype, n, k)
        bias, result = torch.randn(n, device="cuda").to(FP16), Guarded(m, n, dtype, "cuda")
        expected = layer_reference(x_values, w_values, bias)
        with as_generation(sm):
            for plan in plans(x, w, bias, result.out):
                print(plan.name)
                kinds.add(plan.name.split()[-1].partition("=")[0])
                plan.run()
                assert_rounded(result.take(), *expected)
    assert kinds == {"whole", "split", "streamed"}


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[0, 1, 300, 0, 64, 65, 129, *[3, 0] * 20, 200], [0, 1, 0, 0, 2]], ids=len)
def test_every_plan_of_groups(ampere, sizes):
    (x, x_values), (w, w_values) = (
        operand(BF16, sum(sizes) + 2, 1440, device="cuda"),
        weight("mxfp4", BF16, len(sizes), 360, 1440),
    )
    bias, result = torch.randn(len(sizes), 360, device="cuda"), Guarded(len(x), 180, BF16, "cuda")
    expected = grouped_reference(x_values, w_values, sizes, bias, "swiglu")
    found = plans(x, w, bias, result.out, offsets_of(sizes, "cuda"), activation="swiglu")
    assert len(sizes) > 5 or any("split" in plan.name for plan in found)
    for plan in found:
        print(plan.name)
        plan.run()
        y = result.take()
        assert_rounded(y[:-2], *expected)
        assert y[-2:].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("feed", FEEDS[:3], ids=name_of)
def test_every_batch_invariant_plan_gives_the_same_bits(feed):
    sm, dtype, kind = feed
    x, (w, _) = operand(dtype, 300, 1440, device="cuda")[0], weight(kind, dtype, 600, 1440)
    results, out = [], torch.empty(300, 600, device="cuda")
    with as_generation(sm):
        for plan in plans(x, w, None, out, batch_invariant=True):
            plan.run()
            results.append(out.clone())
        assert same_bits(fc.linear(offset_copy(x[7:8]), w, batch_invariant=True, out_dtype=FP32), out[7:8])
    assert len(results) >= 2
    assert all(same_bits(result, out) for result in results)


def decoded(w, dtype):
    """The weights as the kernel has them, sixteen columns at a time, which is one kernel."""
    parts = torch.eye(w.shape[-1], device="cuda", dtype=dtype).split(16)
    assert kernel_name(parts[0], w, torch.empty(16, w.shape[0], device="cuda")).startswith("falchion_ampere_gemm")
    return torch.cat([fc.linear(x, w, out_dtype=FP32) for x in parts]).T.double()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=type_name)
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "mxfp8_e5m2"])
def test_mx_weights_are_exact_however_far_apart_their_scales_are(ampere, format, dtype):
    for span in (0, 8, 9, 22, 23, 64, 65):
        top = torch.arange(span + 20, 238)[:, None]
        below = torch.randint(span + 1, (len(top), 8))
        below[:, 2], below[:, 5] = span, 0
        q = finite_codes(format, len(top), 256, top - below, "cuda", special=0x7C)
        q.data.view(torch.uint8)[:, :16] = 0
        if format == "mxfp4":  # a block of zeros may have any scale
            q.scale.view(torch.uint8)[:, 0] = 0
        assert torch.equal(decoded(fc.pack(q), dtype), values_of(q)), span


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=type_name)
@pytest.mark.parametrize("element", [E4M3, E5M2], ids=type_name)
def test_every_fp8_code_is_widened_exactly_with_no_instruction_for_it(ampere, element, dtype):
    codes = torch.zeros(512, 16, dtype=torch.uint8, device="cuda")
    codes[:256, 4] = codes[256:, 7] = torch.arange(256)
    w, x, out = codes.view(element), torch.ones(1, 16, dtype=dtype, device="cuda"), torch.empty(1, 512, device="cuda")
    arguments = ops.GemmArguments(x, w.T, out, fc.Float32)
    ops.get_operators(arguments, target_sm="80")[0].run(arguments)
    torch.testing.assert_close(out[0], w.float().sum(1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [("int4_1x128", FP16, BF16), ("int4_1x64", FP16, FP16), ("int4_row", FP32, BF16), ("int8_row", BF16, FP16)],
    ids=name_of,
)
def test_an_integer_weight_is_rounded_once(ampere, case):
    format, scale_type, dtype = case
    q = fc.quantize(torch.randn(150, 416, device="cuda").to(scale_type), format, symmetric=format == "int4_1x64")
    assert torch.equal(decoded(fc.pack(q), dtype), fc.dequantize(q, dtype).double())


@pytest.mark.gpu
def test_an_integer_weight_saturates_in_fp16(ampere):
    q = fc.quantize(torch.randn(300, 128, device="cuda").to(FP16), "int4_1x64")
    q.scale[200] = 30000
    assert values_of(q).min() < -65504
    assert torch.equal(decoded(fc.pack(q), FP16), fc.dequantize(q, FP16).double())


@pytest.mark.gpu
@pytest.mark.parametrize("feed", FEEDS[1:4], ids=name_of)
def test_nan_stays_in_its_row_or_column(feed):
    sm, dtype, kind = feed
    x, w = torch.ones(10, 256, device="cuda", dtype=dtype), torch.ones(300, 256, device="cuda")
    x[3, 200] = w[299, 5] = torch.nan
    q = fc.quantize(w, kind, **({"global_scale": 1.0} if kind == "nvfp4" else {}))
    with as_generation(sm):
        y = fc.linear(x, fc.pack(q))
    assert torch.equal(y.isnan(), (x.double() @ values_of(q).T).isnan())
    assert y[4, :256].isfinite().all()


@pytest.fixture
def layer():
    x, (w, values) = torch.randn(16, 8192, device="cuda").to(BF16), weight("nvfp4", BF16, 1024, 8192)
    with as_generation(89):
        assert not kernel_name(x, w, x.new_empty(16, 1024)).endswith("whole")
        yield x, w, values


@pytest.mark.gpu
def test_the_workspace_may_hold_anything_or_be_too_small(layer):
    x, w, values = layer
    expected, out = fc.linear(x, w), x.new_empty(16, 1024)
    arguments = linear_arguments(x, w, None, out)
    whole = torch.empty(native.linear(*arguments, None) + 2, dtype=torch.uint8, device="cuda")
    for byte in (0, 255):
        whole.fill_(byte)
        assert native.linear(*arguments, whole[1:-1]) == 0
        assert same_bits(out, expected)
        assert whole[0] == whole[-1] == byte
    arguments = ops.GemmArguments(x, w, out.zero_(), fc.Float32)
    ops.get_operators(arguments, target_sm="89")[0].run(arguments, workspace=whole[:1])
    assert_rounded(out, *layer_reference(x, values))


@pytest.mark.gpu
def test_results_are_the_same_in_graphs_and_beside_other_kernels(layer):
    x, w, _ = layer
    graph, replayed = capture(lambda: [fc.linear(x, w) for _ in range(3)])
    streams = [torch.cuda.Stream(priority=-i) for i in range(3)]
    for _ in range(20):
        x.normal_()
        torch.cuda.synchronize()
        graph.replay()
        results = list(replayed)
        for stream in streams * 4:
            with torch.cuda.stream(stream):
                results.append(fc.linear(x, w))
        torch.cuda.synchronize()
        assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize(("setting", "expected"), [("89", "falchion_ampere_gemm"), ("90", "must be 80, 86 or 89")])
def test_the_environment_can_ask_for_it(setting, expected):
    program = (
        "import torch; from falchion._ops.plans import kernel_name;"
        "x = torch.ones(64, 64, dtype=torch.bfloat16, device='cuda'); print(kernel_name(x, x, x.clone()))"
    )
    environment = {**os.environ, "FALCHION_AS_SM": setting}
    child = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=False
    )
    assert expected in child.stdout + child.stderr
