"""Products through the Operator API. Each test runs every operator that takes its arguments."""

import falchion as fc
import falchion.operators as ops
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from operands import (
    BF16,
    E4M3,
    E5M2,
    E8M0,
    ELEMENT_TYPES,
    FP4,
    FP16,
    FP32,
    INT8,
    INT32,
    UINT8,
    assert_products,
    each_operator,
    each_product,
    is_hoppers,
    matrix,
    scaled,
    type_name,
)
from reference import FORMATS, assert_rounded, relative_error, values_of, varied


@pytest.mark.parametrize("a", ELEMENT_TYPES, ids=type_name)
@pytest.mark.parametrize("b", ELEMENT_TYPES, ids=type_name)
def test_every_pair_of_types(device, a, b):
    assert_products(matrix(a, (150, 352), device), matrix(b, (352, 139), device, by_columns=True))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, E4M3, FP4], ids=type_name)
@pytest.mark.parametrize("a_by_columns", [False, True])
@pytest.mark.parametrize("b_by_columns", [False, True])
@pytest.mark.parametrize("offset", [0, 1])
def test_every_order_and_alignment(device, dtype, a_by_columns, b_by_columns, offset):
    def side(shape, by_columns):
        return matrix(dtype, shape, device, by_columns, -shape[-2 if by_columns else -1] % 32, offset)

    for count, m, n, k in [(2, 264, 136, 200), (1, 130, 74, 78), (3, 2, 2, 2)]:
        assert_products(side((count, m, k), a_by_columns), side((count, k, n), b_by_columns))


LAYOUTS = st.fixed_dictionaries(
    {"by_columns": st.booleans(), "pad": st.integers(0, 8), "offset": st.sampled_from([0, 0, 1, 8])}
)


@given(st.integers(1, 3), st.integers(1, 300), st.integers(1, 300), st.integers(1, 300), LAYOUTS, LAYOUTS)
def test_any_size_and_strides(device, count, m, n, k, a, b):
    assert_products(matrix(BF16, (count, m, k), device, **a), matrix(BF16, (count, k, n), device, **b), BF16)


def test_many_tiles_in_several_bands(device):
    assert_products(matrix(BF16, (2, 1400, 72), device), matrix(BF16, (2, 72, 520), device), BF16)


def test_broadcast_and_strided_operands_and_a_column_major_result(device):
    a = torch.randn(40, 3, 128, device=device).to(FP16).permute(1, 0, 2)[..., ::2]
    b = torch.randn(64, 1, device=device).to(FP16).expand(3, 64, 50)
    out = torch.empty(50, 3, 40, device=device).permute(1, 2, 0)
    for _ in each_operator(ops.GemmArguments(a, b, out, FP32)):
        assert_rounded(out, a.double() @ b.double(), 1e-4)
        out.zero_()


@pytest.mark.parametrize("a_type", [INT8, UINT8], ids=type_name)
@pytest.mark.parametrize("b_type", [INT8, UINT8], ids=type_name)
@pytest.mark.parametrize(("by_columns", "k"), [(True, 2048), (True, 520), (False, 333)])
def test_integer_sums_are_exact(device, a_type, b_type, by_columns, k):
    (a, a_values), (b, b_values) = matrix(a_type, (140, k), device), matrix(b_type, (k, 70), device, by_columns)
    for result in each_product(a, b, (140, 70), device, INT32, INT32):
        assert torch.equal(result.double(), a_values @ b_values)


def test_integer_sums_wrap(device):
    ones = torch.full((1, 40000), 255, dtype=UINT8, device=device)
    for result in each_product(ones, ones.T, (1, 1), device, INT32, INT32):
        assert result.item() == 40000 * 255 * 255 - 2**32


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=type_name)
def test_a_narrow_accumulator_rounds_the_complete_sum(device, dtype):
    ones = torch.ones(1, 5001, dtype=dtype, device=device)
    for result in each_product(ones, ones.T, (1, 1), device, FP32, dtype):
        assert result.item() == torch.tensor(5001.0).to(dtype).item()


@pytest.mark.parametrize(("dtype", "largest"), [(E4M3, 448), (E5M2, 57344)], ids=type_name)
def test_an_fp8_result_saturates(device, dtype, largest):
    a, b = torch.tensor([[1e6], [-1e6], [3.0]], device=device), torch.ones(1, 1, device=device)
    out = torch.empty(3, 1, dtype=dtype, device=device)
    for _ in each_operator(ops.GemmArguments(a, b, out, FP32)):
        assert out.float().flatten().tolist() == [largest, -largest, 3]


@pytest.mark.parametrize("shape", [(0, 5, 6, 7), (2, 0, 6, 7), (2, 5, 0, 7), (2, 5, 6, 0)])
def test_empty_axes(device, shape):
    count, m, n, k = shape
    a, b = torch.ones(count, m, k, device=device).to(BF16), torch.ones(count, k, n, device=device).to(BF16)
    for result in each_product(a, b, (count, m, n), device):
        assert torch.equal(result, torch.zeros(count, m, n, device=device))


@pytest.mark.parametrize(("m", "n"), [(0, 8), (8, 0), (0, 0)])
def test_empty_quantized_operands_have_operators_for_hopper(m, n):
    a, b = (fc.quantize(torch.ones(rows, 128), "nvfp4") for rows in (m, n))
    args = ops.GemmArguments(a, b, torch.empty(m, n, dtype=BF16), FP32)
    assert is_hoppers(ops.get_operators(args, target_sm="90a")[0])


SCALINGS = [
    (FP4, E4M3, (1, 1, 16)),
    (FP4, E8M0, (1, 1, 32)),
    (E4M3, E8M0, (1, 1, 32)),
    (E5M2, E8M0, (1, 1, 32)),
    (E4M3, FP32, (1, 1, 128)),
    (E4M3, FP32, (1, 128, 128)),
    (E4M3, BF16, (1, 1, 10**12)),
    (INT8, FP16, (2, 50, 24)),
    (BF16, FP32, (10**6, 10**6, 10**6)),
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: "-".join(map(type_name, scaling)))
@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize(("by_columns", "k"), [(False, 288), (False, 150), (True, 288)])
def test_scales_on_both_sides(device, scaling, swizzled, by_columns, k):
    a = scaled(*scaling, (3, 134, k), device, False, swizzled, by_columns=by_columns)
    b = scaled(*scaling, (3, 262, k), device, True, swizzled, by_columns=by_columns)
    assert_products(a, b)


@pytest.mark.parametrize("scaling", SCALINGS[:3], ids=lambda scaling: "-".join(map(type_name, scaling)))
@pytest.mark.parametrize("swizzled", [False, True])
def test_a_scaled_operand_of_some_format_is_a_weight_for_hopper(device, scaling, swizzled):
    a, b = matrix(BF16, (1, 70, 160), device), scaled(*scaling, (1, 200, 160), device, True, swizzled)
    assert_products(a, b, BF16)
    args = ops.GemmArguments(a[0], b[0], a[0].new_empty(1, 70, 200), FP32)
    assert ops.get_operators(args, target_sm="90a")[0].metadata.design.mma_instruction_type == "wgmma"


@pytest.mark.parametrize("block_rows", [1, 128, 1000])
@pytest.mark.parametrize("swizzled", [False, True])
def test_many_fp8_tokens_by_weights_that_are_not_packed(device, block_rows, swizzled):
    a = scaled(E4M3, FP32, (1, block_rows, 128), (1, 1000, 256), device, False, swizzled)
    assert_products(a, scaled(*SCALINGS[0], (1, 64, 256), device, True))


def test_a_block_that_splits_a_run_of_eight_is_for_the_cpu_alone():
    a, b = scaled(E4M3, FP32, (1, 1, 12), (1, 5, 36), "cpu"), matrix(BF16, (1, 36, 7), "cpu")
    assert_products(a, b)
    args = ops.GemmArguments(a[0], b[0], torch.empty(1, 5, 7), FP32)
    assert ops.get_operators(args, target_sm="90a") == []
    assert any("a multiple of 8 along K" in str(status) for status in ops.explain(args, target_sm="90a").values())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("form", ["plain", "swizzled", "packed"])
@pytest.mark.parametrize("left", [BF16, FP16, FP32, "same"], ids=type_name)
def test_quantized_tensors_and_packed_weights(device, format, form, left):
    def side(rows):
        dense = varied(rows, 416, device=device)
        scale = torch.rand(rows, device=device) + 0.01 if format == "nvfp4" else None
        q = fc.quantize(dense, format, global_scale=scale, swizzled=form == "swizzled")
        return fc.pack(q) if form == "packed" else q, values_of(fc.quantize(dense, format, global_scale=scale))

    b, values = side(203)
    assert_products(side(77) if left == "same" else matrix(left, (77, 416), device), (b, values.T))


@pytest.mark.parametrize("packed", [False, True])
def test_a_batch_of_quantized_weights(device, packed):
    scales = torch.tensor([0.01, 0.02, 0.04], device=device)
    q = fc.quantize(varied(3, 70, 96, device=device), "nvfp4", global_scale=scales)
    assert_products(matrix(BF16, (3, 20, 96), device), (fc.pack(q) if packed else q, values_of(q).mT))


def assert_same_numbers(result, expected):
    torch.testing.assert_close(result, expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [BF16, FP16, E4M3, E5M2], ids=type_name)
@pytest.mark.parametrize("other", [BF16, FP16, FP32], ids=type_name)
def test_every_code_keeps_its_value_and_its_row(device, dtype, other):
    codes = torch.arange(256**dtype.itemsize, device=device).to(UINT8 if dtype.itemsize == 1 else torch.int16)
    a = torch.nn.functional.pad(codes[:, None], (0, 15)).view(dtype)
    for result in each_product(a, torch.ones(16, 1, dtype=other, device=device), (len(codes), 1), device):
        assert_same_numbers(result, a[:, :1])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("code", [1, 3, 7])
def test_every_scale_byte(device, format, packed, code):
    """The other side is chosen so that every product is a normal FP32 number."""
    for bytes, x in [(torch.arange(128), 2.0**40), (torch.arange(128, 256), 2.0**-40)]:
        bytes = bytes[(bytes < 250) | (bytes == 255) | (format == "nvfp4")]  # the rest overflow FP32 with a code
        q = reference.constant_weight(format, len(bytes), 64, code, bytes[:, None], device)
        a = torch.full((1, 64), x, dtype=BF16, device=device)
        for result in each_product(a, fc.pack(q) if packed else q, (1, len(bytes)), device):
            assert_same_numbers(result, a.double() @ values_of(q).T)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, E4M3], ids=type_name)
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_error_at_the_longest_k(device, dtype, draw):
    a, b = draw(24, 32768, device=device).to(dtype), draw(40, 32768, device=device).to(dtype).T
    for result in each_product(a, b, (24, 40), device):
        assert relative_error(result, a.double() @ b.double()) <= (5e-4 if result.in_fp8 else 3e-4)


@pytest.mark.parametrize("x_kind", [BF16, FP16, FP32, "nvfp4", "mxfp8"], ids=type_name)
@pytest.mark.parametrize("w_kind", [BF16, FP32, "mxfp4"], ids=type_name)
def test_linear_takes_dense_or_quantized_on_either_side(device, x_kind, w_kind):
    def side(kind, *shape):
        dense = varied(*shape, device=device)
        operand = fc.quantize(dense, kind) if kind in FORMATS else dense.to(kind)
        return operand, values_of(operand) if kind in FORMATS else operand.double()

    (x, x_values), (w, w_values), bias = side(x_kind, 2, 3, 21, 96), side(w_kind, 50, 96), torch.randn(50).to(device)
    y = fc.linear(x, w, bias)
    assert y.dtype == (BF16 if x_kind in FORMATS else x_kind)
    assert_rounded(y, x_values @ w_values.T + bias, 4e-6 * (x_values.abs() @ w_values.abs().T + 1))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    a = torch.zeros(2**19 + 1, 4096, dtype=BF16, device="cuda")
    a[-1] = 1
    out = torch.empty_like(a)
    b = torch.ones(4096, 4096, dtype=BF16, device="cuda")
    args = ops.GemmArguments(a, b, out, FP32)
    ops.get_operators(args)[0].run(args)
    assert (out[-1] == 4096).all()
    assert not out[:-1].any()
