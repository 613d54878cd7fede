"""linear with scales on either side or both: every pair of operands, every main loop and plan, and their numerics."""

import falchion as fc
import pytest
import torch
from falchion._ops.plans import kernel_name, plans
from hypothesis import given
from hypothesis import strategies as st
from layers import LOOPS, grouped_reference, offsets_of, operand, spread_one_row
from operands import BF16, E4M3, FP16, FP32, SLACK, slack_for, type_name
from reference import (
    ALL_FORMATS,
    BLOCK,
    MX_FORMATS,
    Guarded,
    assert_rounded,
    finite_codes,
    normal,
    relative_error,
    same_bits,
    values_of,
)


def name_of(pair):
    return "-".join(map(type_name, pair))


def product_of(x, w, bias, slack):
    return x @ w.T + bias, slack * (x.abs() @ w.abs().T + bias.abs())


@pytest.mark.parametrize("x_kind", [BF16, FP16, *ALL_FORMATS], ids=type_name)
@pytest.mark.parametrize("w_kind", [BF16, *ALL_FORMATS], ids=type_name)
def test_every_pair_of_operands(device, x_kind, w_kind):
    for m, n, k, plain in [(13, 200, 416, True), (270, 139, 330, False)]:
        x, x_values = operand(x_kind, m, k, device=device, swizzled=not plain)
        w, w_values = operand(w_kind, n, k, device=device, packed=plain, swizzled=not plain)
        bias = torch.randn(n, device=device)
        for precision in ("exact", "fast"):
            y = fc.linear(x, w, bias, precision=precision, out_dtype=FP32)
            assert_rounded(y, *product_of(x_values, w_values, bias, slack_for(x_kind, w_kind, precision, device)))
        if device == "cuda" and (x_kind, w_kind) != (FP16, BF16):
            assert kernel_name(x, w, y).startswith("falchion_gemm_")


@given(st.sampled_from(LOOPS[4:]), st.integers(1, 3), st.integers(1, 150), st.integers(1, 300), st.integers(1, 300))
def test_any_shape_and_leading_axes(device, pair, count, m, n, half_k):
    x_kind, w_kind, precision = pair
    x, x_values = operand(x_kind, count, m, 2 * half_k, device=device)
    w, w_values = operand(w_kind, n, 2 * half_k, device=device)
    bias = torch.randn(n, device=device)
    y = fc.linear(x, w, bias, precision=precision, out_dtype=FP32)
    assert_rounded(y, *product_of(x_values, w_values, bias, slack_for(*pair, device)))


@pytest.mark.gpu
@pytest.mark.parametrize("pair", LOOPS, ids=name_of)
def test_every_plan(pair):
    """The first shape reaches every split of K. The second gives persistent CTAs several tiles, in several bands."""
    x_kind, w_kind, precision = pair
    for m, n, k in [(21, 200, 1440), (2341, 4424, 288)]:
        x, x_values = operand(x_kind, m, k, device="cuda")
        w, w_values = spread_one_row(operand(w_kind, n, k, device="cuda")[0])
        bias, result = torch.randn(n, device="cuda").to(FP16), Guarded(m, n, BF16, "cuda")
        expected = product_of(x_values, w_values, bias.double(), slack_for(*pair, "cuda"))
        every = plans(x, w, bias, result.out, precision=precision)
        assert len(every) >= 8
        for plan in every:
            print(plan.name)
            plan.run()
            assert_rounded(result.take(), *expected)


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [LOOPS[0], LOOPS[1], LOOPS[5], LOOPS[8]], ids=name_of)
@pytest.mark.parametrize("gated", [False, True])
def test_every_plan_of_groups(pair, gated):
    x_kind, w_kind, _ = pair
    sizes = torch.tensor([0, 1, 300, 0, 64, 65, 129, 96, 200, *[3, 0] * 20, 520], device="cuda")
    ends, n = sizes.cumsum(0).int(), 720
    x, x_values = operand(x_kind, int(ends[-1]) + 5, 288, device="cuda")
    w, w_values = spread_one_row(operand(w_kind, len(sizes), n, 288, device="cuda")[0])
    bias, slack = torch.randn(len(sizes), n, device="cuda"), slack_for(*pair, "cuda")
    groups = zip(x_values[:-5].split(sizes.tolist()), w_values, bias, strict=True)
    expected, error = map(torch.cat, zip(*(product_of(*group, slack) for group in groups), strict=True))
    if gated:
        gate, up = expected[:, ::2], expected[:, 1::2]
        expected = torch.nn.functional.silu(gate) * up
        error = 1.2 * error[:, ::2] * (up.abs() + 1) + error[:, 1::2] * (gate.abs() + 1)

    result = Guarded(len(x_values), expected.shape[1], BF16, "cuda")
    for plan in plans(x, w, bias, result.out, ends, activation="swiglu" if gated else None):
        print(plan.name)
        plan.run()
        y = result.take()
        assert_rounded(y[:-5], expected, error)
        assert y[-5:].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("w_kind", [BF16, "mxfp4"], ids=type_name)
def test_a_few_grouped_tokens_split_k(w_kind):
    sizes = [0, 1, *[0] * 40, 9, 2, 0]
    (x, x_values), (w, w_values) = operand(BF16, 14, 1440, device="cuda"), operand(w_kind, 45, 100, 1440, device="cuda")
    bias, result = torch.randn(45, 100, device="cuda"), Guarded(14, 100, BF16, "cuda")
    split = [plan for plan in plans(x, w, bias, result.out, offsets_of(sizes, "cuda")) if "_reduce" in plan.name]
    assert len(split) >= 7
    for plan in split:
        plan.run()
        y = result.take()
        assert_rounded(y[:12], *grouped_reference(x_values, w_values, sizes, bias))
        assert y[12:].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [LOOPS[0], LOOPS[1], LOOPS[4], LOOPS[5], LOOPS[8]], ids=name_of)
def test_every_batch_invariant_plan_gives_the_same_bits(pair):
    x, w = operand(pair[0], 300, 1440, device="cuda")[0], operand(pair[1], 200, 1440, device="cuda", packed=True)[0]
    bias, out = torch.randn(200, device="cuda"), torch.empty(300, 200, dtype=BF16, device="cuda")
    results = []
    for plan in plans(x, w, bias, out.zero_(), batch_invariant=True):
        plan.run()
        results.append(out.clone())
    assert len(results) >= 8
    assert all(same_bits(result, results[0]) for result in results)


@pytest.mark.gpu
def test_every_plan_of_a_gated_product():
    (x, x_values), (w, w_values) = operand(BF16, 150, 640, device="cuda"), operand(BF16, 528, 640, device="cuda")
    sums = x_values @ w_values.T
    result = Guarded(150, 264, BF16, "cuda")
    for plan in plans(x, w, None, result.out, activation="swiglu"):
        print(plan.name)
        plan.run()
        assert relative_error(result.take(), torch.nn.functional.silu(sums[:, ::2]) * sums[:, 1::2]) < 3e-3


def identity(size, device):
    return fc.QuantizedTensor(torch.eye(size, device=device).to(E4M3), torch.ones((), device=device), "fp8_tensor")


@pytest.mark.parametrize("format", MX_FORMATS)
@pytest.mark.parametrize("span", [0, 1, 6, 26, 27, 200])
def test_fp8_tokens_meet_the_true_mx_weights_however_far_apart_their_scales_are(device, format, span):
    top = torch.arange(span + 20, 238)[:, None]
    below = torch.randint(span + 1, (len(top), 256 // BLOCK[format]))
    below[:, 2], below[:, 5] = span, 0
    q = finite_codes(format, len(top), 256, top - below, device, special=0x7C)
    y = fc.linear(identity(256, device), fc.pack(q), out_dtype=FP32)
    assert torch.equal(y.T.double(), values_of(q))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=type_name)
@pytest.mark.parametrize("span", [0, 8, 9, 64, 65])
def test_e5m2_weights_are_exact_in_sixteen_bits(device, dtype, span):
    top = torch.arange(span + 8, 238)[:, None]
    below = torch.randint(span + 1, (len(top), 8))
    below[:, 2], below[:, 5] = span, 0
    q = finite_codes("mxfp8_e5m2", len(top), 256, top - below, device, special=0x7C)
    y = fc.linear(torch.eye(256, dtype=dtype, device=device), fc.pack(q), out_dtype=FP32)
    assert torch.equal(y.T.double(), values_of(q))


@pytest.mark.parametrize("x_kind", [BF16, "fp8_1x128", "mxfp8"], ids=type_name)
@pytest.mark.parametrize("w_kind", ["mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_1x128"])
def test_nan_stays_in_its_row_or_column(device, x_kind, w_kind):
    x, w = torch.ones(10, 256, device=device), torch.ones(70, 256, device=device)
    x[3, 200] = w[66, 5] = float("nan")
    x = x.to(x_kind) if x_kind == BF16 else fc.quantize(x, x_kind)
    y = fc.linear(x, fc.pack(fc.quantize(w, w_kind)), precision="fast")
    expected = torch.full_like(y, 256)
    expected[3] = expected[:, 66] = float("nan")
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("x_kind", [BF16, "fp8_1x128"], ids=type_name)
def test_an_infinite_e5m2_weight_stays_infinite(device, x_kind):
    w = fc.quantize(torch.ones(70, 128, device=device), "mxfp8_e5m2")
    w.data.view(torch.uint8)[9, 40] = 0xFC
    x = torch.ones(3, 128, device=device)
    y = fc.linear(x.to(x_kind) if x_kind == BF16 else fc.quantize(x, x_kind), fc.pack(w), precision="fast")
    assert y.tolist() == [[128] * 9 + [float("-inf")] + [128] * 60] * 3


@pytest.mark.parametrize("m", [1, 1088])
def test_fp8_scales_change_along_k_and_down_the_rows(device, m):
    along, down = torch.tensor([1.0, 2, 4, 8], device=device), torch.arange(1.0, m + 1, device=device)[:, None]
    ones = torch.ones(1088, 512, device=device).to(E4M3)
    w = fc.QuantizedTensor(ones[:256], along.repeat(2, 1), "fp8_128x128")
    x = fc.QuantizedTensor(ones[:m], along * down, "fp8_1x128")
    y = fc.linear(x, w, out_dtype=FP32)
    assert torch.equal(y, (10880 * down).expand(m, 256))
    split_or_not = {"_reduce " in plan.name: plan for plan in reversed(plans(x, w, None, y))}
    assert len(split_or_not) == (2 if device == "cuda" else 0)
    for plan in split_or_not.values():
        y.zero_()
        plan.run()
        assert (y == 10880 * down).all()


def positive(*shape, device):
    return torch.rand(shape, device=device) + 0.5


def with_outliers(*shape, device):
    return normal(*shape, device=device) * torch.where(torch.rand(shape, device=device) < 1e-3, 1e4, 1)


@pytest.mark.parametrize("pair", [*LOOPS, ("nvfp4", "nvfp4", "exact"), ("mxfp4", "mxfp4", "fast")], ids=name_of)
@pytest.mark.parametrize("draw", [normal, positive, with_outliers])
def test_error_bound_at_the_longest_k(device, pair, draw):
    x_kind, w_kind, precision = pair
    x, x_values = operand(x_kind, 16, 32768, device=device, draw=draw)
    w, w_values = operand(w_kind, 64, 32768, device=device, packed=True, draw=draw)
    y = fc.linear(x, w, precision=precision, batch_invariant=True, out_dtype=FP32)  # so that K is not split
    assert relative_error(y, x_values @ w_values.T) <= (3e-4 if slack_for(*pair, device) == SLACK else 5e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [torch.rand, lambda *shape, device: normal(*shape, device=device).abs()])
def test_fp8_on_positive_data_that_reaches_zero_is_as_close_as_cublas(draw):
    """Here the tensor cores drop the most of each 128 products: up to 6.4e-4, in cuBLAS as well."""
    x, w = (fc.quantize(draw(128, 32768, device="cuda"), "fp8_tensor") for _ in range(2))
    expected = values_of(x) @ values_of(w).T
    rival = torch._scaled_mm(x.data, w.data.T, x.scale, w.scale, out_dtype=FP32)
    assert relative_error(fc.linear(x, w, out_dtype=FP32), expected) <= 1.001 * relative_error(rival, expected)


@pytest.mark.parametrize("x_kind", ["fp8_1x128", "fp8_row", "mxfp8"])
@pytest.mark.parametrize("w_kind", MX_FORMATS)
@pytest.mark.parametrize("spread", [False, True])
def test_many_fp8_tokens_meet_weights_that_all_fold_or_do_not(device, x_kind, w_kind, spread):
    x, x_values = operand(x_kind, 2, 705, 620, device=device)
    q = operand(w_kind, 1403, 620, device=device, draw=normal)[0]
    q.scale.view(torch.uint8)[9, 2] = 255
    w, w_values = spread_one_row(q) if spread else (fc.pack(q), values_of(q))
    bias = torch.randn(1403, device=device)
    y = fc.linear(x, w, bias, precision="fast", out_dtype=FP32)
    expected, slack = product_of(x_values, w_values, bias, slack_for(x_kind, w_kind, "fast", device))
    assert y[..., 9].isnan().all()
    assert_rounded(*(each[..., torch.arange(1403) != 9] for each in (y, expected, slack)))


def test_fp32_is_true_fp32_unless_tf32_is_asked_for(device):
    x, w = torch.randn(150, 300, device=device), torch.randn(264, 300, device=device)
    expected = x.double() @ w.double().T
    assert relative_error(fc.linear(x, w), expected) < 1e-6
    y = fc.linear(x, w, precision="fast")
    assert relative_error(y, expected) < 5e-4
    assert device == "cpu" or kernel_name(x, w, y, precision="fast").startswith("falchion_gemm_float32_float32")


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("x_format", "format", "precision"),
    [
        *((format, "nvfp4", "exact") for format in ("nvfp4", "fp8_1x128", "fp8_128x128", "fp8_row", "fp8_tensor")),
        *(("mxfp8", "mxfp8", precision) for precision in ("exact", "fast")),
    ],
)
@pytest.mark.parametrize(("m", "n"), [(4096, 4096), (3000, 2048), (512, 512), (16, 4096)])
def test_workspace_is_at_most_one_widened_operand(x_format, format, precision, packed, m, n):
    x, x_values = operand(x_format, m, 1024, device="cuda", swizzled=m == 3000 and x_format == format)
    w, w_values = operand(format, n, 1024, device="cuda", packed=packed)
    out = torch.empty(m, n, dtype=BF16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    fc.linear(x, w, precision=precision, out=out)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= 2 * max(m, n) * 1024 + 256
    assert relative_error(out, x_values @ w_values.T) < 3e-3
