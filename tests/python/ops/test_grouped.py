"""grouped_linear and GroupedGemmArguments."""

import falchion as fc
import falchion.operators as ops
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import grouped_reference, offsets_of, on_both_gpu_kernels, on_every_kernel, operand
from operands import INT8, INT32, each_operator, matrix, type_name
from reference import ALL_FORMATS, FLOAT_TYPES, FORMATS, Guarded, assert_rounded, same_bits, values_of

BF16, FP32 = torch.bfloat16, torch.float32
SIZES = [3, 0, 17, 1, 0, 0, 40]


def ones(groups, n, k, device, scale=127):
    """MXFP4, with a scale byte for all the groups or for each."""
    data = torch.full((groups, n, k // 2), 0x22, dtype=torch.uint8, device=device)
    scales = torch.as_tensor(scale, device=device).to(torch.uint8).view(-1, 1, 1).expand(groups, n, k // 32)
    return fc.QuantizedTensor(data, scales.contiguous(), "mxfp4")


@pytest.mark.parametrize("kind", [*FLOAT_TYPES, *ALL_FORMATS], ids=type_name)
def test_every_kind_of_weight(device, kind):
    x = torch.randn(sum(SIZES), 192, device=device).to(kind if kind in FLOAT_TYPES else BF16)
    w, values = operand(kind, len(SIZES), 130, 192, device=device, packed=kind in FORMATS)
    bias = torch.randn(len(SIZES), 130, device=device)
    y = fc.grouped_linear(x, w, offsets_of(SIZES, device), bias)
    assert y.dtype == x.dtype
    assert_rounded(y, *grouped_reference(x, values, SIZES, bias))


@pytest.mark.parametrize(
    ("left", "right", "error"),
    [("fp8_1x128", "mxfp4", 5e-4), ("fp8_128x128", "fp8_128x128", 5e-4), ("nvfp4", "nvfp4", 4e-6)],
)
def test_quantized_tokens(device, left, right, error):
    sizes = [131, 0, 5, 20]
    x, x_values = operand(left, sum(sizes), 256, device=device, packed=left in FORMATS)
    w, values = operand(right, len(sizes), 130, 256, device=device, packed=right in FORMATS)
    y = fc.grouped_linear(x, w, offsets_of(sizes, device))
    assert y.dtype == BF16
    assert_rounded(y, *grouped_reference(x_values, values, sizes, error=error))


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@on_every_kernel
def test_global_scales_a_shared_bias_and_a_gate(any_generation, per_row, packed):
    device = any_generation
    q, _ = operand("nvfp4", len(SIZES), 130, 192, device=device)
    q.global_scale = q.global_scale * torch.rand((len(SIZES), 130)[: 1 + per_row], device=device)
    x, bias = torch.randn(sum(SIZES), 192, device=device).to(BF16), torch.randn(130, device=device).to(BF16)
    y = fc.grouped_linear(x, fc.pack(q) if packed else q, offsets_of(SIZES, device), bias, activation="swiglu")
    assert_rounded(y, *grouped_reference(x, values_of(q), SIZES, bias, "swiglu"))


@given(
    sizes=st.lists(st.sampled_from([0, 0, 1, 2, 15, 16, 17, 64, 65]), min_size=1, max_size=70),
    spare=st.integers(0, 3),
    n=st.sampled_from([1, 80, 129]),
)
def test_any_groups_write_only_their_rows(device, sizes, spare, n):
    """The spare rows after the last group hold NaN, and belong to nobody."""
    m = sum(sizes)
    x = torch.randn(m + spare, 64, device=device).to(BF16)
    x[m:] = float("nan")
    w, values = operand("mxfp4", len(sizes), n, 64, device=device, packed=True)
    result = Guarded(m + spare, n, BF16, device)
    result.out.fill_(5)
    fc.grouped_linear(x, w, offsets_of(sizes, device), out=result.out)
    y = result.take()
    assert_rounded(y[:m], *grouped_reference(x, values, sizes))
    assert (y[m:] == 5).all()


@pytest.mark.parametrize("sizes", [[3, 0, 2], [0, 0, 0]])
@on_every_kernel
def test_empty_groups(any_generation, sizes):
    x = torch.ones(5, 128, dtype=BF16, device=any_generation)
    w, offsets = fc.pack(ones(3, 128, 128, any_generation)), offsets_of(sizes, any_generation)
    y = fc.grouped_linear(x, w, offsets, out=torch.zeros_like(x))
    assert y.tolist() == [[128 if row < sum(sizes) else 0] * 128 for row in range(5)]
    assert fc.grouped_linear(x[:0], w, offsets * 0).shape == (0, 128)


def test_no_groups_and_no_k(device):
    x, out = torch.ones(3, 8, device=device), torch.zeros(3, 4, device=device)
    assert (fc.grouped_linear(x, x.new_ones(0, 4, 8), offsets_of([], device), out=out) == 0).all()
    bias = torch.randn(2, 4, device=device)
    y = fc.grouped_linear(x[:, :0], x.new_ones(2, 4, 0), offsets_of([1, 2], device), bias)
    assert torch.equal(y, bias[[0, 1, 1]])


def test_strided_arguments(device):
    """Groups start on any row, so x's columns are not aligned where a tile starts."""
    sizes = [3, 701, 0, 320]
    x, _ = matrix(BF16, (sum(sizes), 72), device, by_columns=True)
    w, values = matrix(BF16, (len(sizes), 1032, 72), device, by_columns=True)
    offsets = offsets_of(sizes, device).repeat_interleave(3)[::3]
    bias = torch.randn(1032, len(sizes), device=device).T
    assert_rounded(fc.grouped_linear(x, w, offsets, bias), *grouped_reference(x, values, sizes, bias))


def test_a_row_does_not_depend_on_its_group(device):
    x, (w, _) = torch.randn(900, 512, device=device).to(BF16), operand("mxfp4", 2, 256, 512, device=device, packed=True)
    whole = fc.grouped_linear(x, w, offsets_of([401, 499], device), batch_invariant=True)
    part = fc.grouped_linear(x[398:403], w, offsets_of([3, 2], device), batch_invariant=True)
    assert same_bits(part, whole[398:403])


def test_numpy():
    w = np.arange(3, dtype=np.float32).reshape(3, 1, 1) * np.ones((2, 4), np.float32)
    y = fc.grouped_linear(np.ones((3, 4), np.float32), w, np.array([1, 1, 3], np.int32))
    assert y.tolist() == [[0, 0], [8, 8], [8, 8]]


def test_the_same_result_every_time(device):
    width, runs = (2048, 1000) if device == "cuda" else (64, 10)
    exponents = torch.arange(64, device=device) % 8
    x, offsets = torch.ones(64 * 16, width, dtype=BF16, device=device), offsets_of([16] * 64, device)
    w = fc.pack(ones(64, width, width, device, 127 + exponents))
    expected = (width * 2**exponents).repeat_interleave(16)[:, None]
    assert sum((fc.grouped_linear(x, w, offsets) != expected).sum() for _ in range(runs)) == 0


@on_both_gpu_kernels
def test_a_group_past_32_bits(any_generation):
    q = ones(513, 2048, 4096, "cuda")
    q.data[:-1] = 0
    x, offsets = torch.ones(1, 4096, dtype=BF16, device="cuda"), offsets_of([0] * 512 + [1], "cuda")
    for w in (q, fc.pack(q)):
        assert (fc.grouped_linear(x, w, offsets) == 4096).all()


@pytest.mark.parametrize("ends", [[9, 4, 20], [-5, 7, 3], [6, 21, 2**31 - 1], [-(2**31), 2**31 - 1, 0], [-1, -1, -1]])
@on_every_kernel
def test_offsets_that_decrease_or_overrun(any_generation, ends):
    device = any_generation
    x, w = torch.ones(20, 128, dtype=BF16, device=device), fc.pack(ones(3, 128, 128, device, [127, 128, 129]))
    offsets, result = torch.tensor(ends, dtype=torch.int32, device=device), Guarded(20, 128, BF16, device)
    result.out.zero_()
    expected = torch.zeros(20, 1, device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match="grouped_linear: offsets must not"):
            fc.grouped_linear(x, w, offsets, out=result.out)
    else:
        fc.grouped_linear(x, w, offsets, out=result.out)
        for group in (2, 1, 0):
            expected[: max(0, *ends[: group + 1])] = 128 * 2**group
    assert (result.take() == expected).all()


@pytest.mark.parametrize("leading", [(), (1,)])
def test_every_operator(device, leading):
    sizes = [130, 0, 3, 70]
    a, b = torch.randn(*leading, 203, 64, device=device).to(BF16), torch.randn(4, 64, 136, device=device).to(BF16)
    result, offsets = Guarded(203, 136, FP32, device), torch.full((4,), -1, dtype=torch.int32, device=device)
    args = ops.GroupedGemmArguments(a, b, result.out.view(*leading, 203, 136), fc.Float32, offsets)
    offsets.copy_(offsets_of(sizes, device))  # they are read by a run, and no earlier
    for _ in each_operator(args):
        assert_rounded(result.take(), *grouped_reference(a.view(203, 64), b.double().mT, sizes))


def test_integers_through_an_epilogue(device):
    (a, a_values), (b, b_values) = matrix(INT8, (61, 64), device), matrix(INT8, (7, 64, 40), device, by_columns=True)
    shift, out = torch.arange(61, dtype=INT32, device=device)[:, None], torch.empty(61, 40, dtype=INT32, device=device)
    epilogue = ops.EpilogueArguments("def f(accum, shift):\n D = accum + shift\n return D", shift=shift, D=out)
    args = ops.GroupedGemmArguments(a, b, out, fc.Int32, offsets_of(SIZES, device), epilogue)
    ops.get_operators(args)[0].run(args)
    assert torch.equal(out.double(), grouped_reference(a_values, b_values.mT, SIZES)[0] + shift)


def test_an_operator_on_the_cpu_checks_the_offsets():
    out = torch.zeros(4, 8)
    args = ops.GroupedGemmArguments(torch.ones(4, 8), torch.ones(2, 8, 8), out, FP32, offsets_of([2, 3], "cpu"))
    with pytest.raises(ValueError, match=r"grouped_gemm: offsets must not pass M = 4, but offsets\[1\] is 5"):
        ops.get_operators(args)[0].run(args)
    assert (out == 0).all()


def test_compiling_with_no_memory():
    a, b, out = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(64, 64), (4, 64, 64), (64, 64)])
    args = ops.GroupedGemmArguments(a, b, out, FP32, torch.empty(4, dtype=torch.int32, device="meta"))
    [kernel] = ops.get_operators(args, target_sm="80")[0].compile(args).compiled_obj
    assert "grouped" in kernel


def test_with_no_groups_no_row_is_written(device):
    x, out = torch.ones(5, 64, dtype=BF16, device=device), torch.full((5, 8), 77, dtype=BF16, device=device)
    fc.grouped_linear(x, x.new_ones(0, 8, 64), torch.zeros(0, dtype=torch.int32, device=device), out=out)
    assert (out == 77).all()
