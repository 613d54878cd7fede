"""Type names, TensorWrapper, and what makes a GEMM's arguments well formed."""

import itertools
import math
import pickle

import falchion as fc
import falchion.operators as ops
import ml_dtypes
import numpy as np
import pytest
import torch
from falchion.operators.utils.tensor import TensorWrapper
from hypothesis import given
from hypothesis import strategies as st
from operands import BF16, E4M3, E8M0, FP4, FP32, INT32, assert_products, matrix, scaled, swizzle
from torch._subclasses import FakeTensorMode

PLAIN, SWIZZLED = ops.ScaleSwizzleMode.SwizzleNone, ops.ScaleSwizzleMode.Swizzle32x4x4


@pytest.mark.parametrize(
    ("ours", "theirs", "numpys", "width"),
    [
        (fc.Float32, torch.float32, np.float32, 32),
        (fc.Float16, torch.float16, np.float16, 16),
        (fc.BFloat16, BF16, ml_dtypes.bfloat16, 16),
        (fc.Float8E4M3FN, E4M3, ml_dtypes.float8_e4m3fn, 8),
        (fc.Float8E5M2, torch.float8_e5m2, ml_dtypes.float8_e5m2, 8),
        (fc.Float8E8M0FNU, E8M0, ml_dtypes.float8_e8m0fnu, 8),
        (fc.Float4E2M1FN, FP4, ml_dtypes.float4_e2m1fn, 4),
        (fc.Int8, torch.int8, np.int8, 8),
        (fc.Uint8, torch.uint8, np.uint8, 8),
        (fc.Int32, INT32, np.int32, 32),
    ],
)
def test_every_spelling_of_a_type(ours, theirs, numpys, width):
    assert issubclass(ours, fc.Numeric)
    assert ours.width == width
    assert pickle.loads(pickle.dumps(ours)) is ours
    assert TensorWrapper(torch.empty(4, dtype=theirs)).dtype is TensorWrapper(np.empty(4, numpys), 1).dtype is ours
    for spelling in (ours, theirs, numpys, np.dtype(numpys)):
        assert ops.metadata.DenseTensorConstraints(spelling).dtype is ours


def test_the_plain_functions_take_the_type_names():
    assert fc.dequantize(fc.quantize(torch.ones(1, 32), "mxfp4"), fc.BFloat16).dtype == BF16


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("fake", [False, True])
def test_packed_fp4_is_described_in_elements(order, fake):
    tensor = torch.empty(3, 5, 8, dtype=FP4, device="meta" if fake else "cpu").permute(order)
    logical = torch.empty(3, 5, 16).permute(order)
    wrapper = TensorWrapper(tensor)
    assert (wrapper.shape, wrapper.stride) == (logical.shape, logical.stride())


def test_alignment_is_checked_for_real_and_fake_tensors():
    with FakeTensorMode():
        fake = torch.empty(64, dtype=BF16)[2:]
    for tensor in (torch.empty(64, dtype=BF16)[2:], fake):
        assert TensorWrapper(tensor, 4).shape == (62,)
        with pytest.raises(ValueError, match="aligned to 16 bytes, but starts 4 past that"):
            TensorWrapper(tensor)
    with pytest.raises(ValueError, match="a power of two"):
        TensorWrapper(torch.empty(4), 12)


@given(st.tuples(*[st.integers(1, 300)] * 3), st.tuples(*[st.sampled_from([1, 2, 16, 128])] * 3))
def test_scales_are_counted_along_each_axis(shape, mode):
    grid = [math.ceil(size / block) for size, block in zip(shape, mode, strict=True)]
    assert ops.ScaledOperand.numel_scale(shape, mode, PLAIN) == math.prod(grid)
    assert ops.ScaledOperand.numel_scale(shape, mode, SWIZZLED) == swizzle(torch.empty(grid, dtype=E4M3)).numel()


def test_a_square_block_is_not_counted_by_its_area():
    assert ops.ScaledOperand.numel_scale((130, 130), ops.ScaleMode.Blockwise128x128, PLAIN) == 4


def test_bs_scale_may_be_transposed_with_it_but_is_never_guessed():
    a, (b, values) = matrix(BF16, (1, 5, 64), "cpu"), scaled(E4M3, FP32, (1, 1, 32), (1, 6, 64), "cpu", as_b=True)
    grid = b.scale.tensor.view(1, 6, 2)
    for scale in (grid, grid.mT):
        assert_products(a, (ops.ScaledOperand(b.quantized, scale, b.mode), values))
    with pytest.raises(ValueError, match="can be read in two ways"):
        assert_products(a, (ops.ScaledOperand(b.quantized, grid.mT.contiguous(), b.mode), values))


def test_problem_size():
    a, b, out = torch.empty(2, 3, 4, dtype=FP4), torch.empty(2, 5, 4, dtype=FP4).mT, torch.empty(2, 3, 5)
    assert ops.GemmArguments(a, b, out, FP32).problem_size == ops.GemmProblemSize(M=3, N=5, K=8, L=2)
    assert ops.GemmArguments(a[0], b[0], out[0], fc.Float32).problem_size.L == 1


@pytest.mark.parametrize(
    ("a", "b", "out", "message"),
    [
        ((3, 4), (5, 6), (3, 6), "A has K = 4 but B has K = 5"),
        ((2, 3, 4), (3, 4, 6), (2, 3, 6), "A has L = 2 but B has L = 3"),
        ((2, 3, 4), (4, 6), (2, 3, 6), "A is of rank 3 but B is of rank 2"),
        ((1, 1, 3, 4), (1, 1, 4, 6), (1, 1, 3, 6), "A must be of rank 2 or 3"),
        ((3, 4), (4, 6), (6, 3), r"out must have shape \(3, 6\)"),
    ],
)
def test_shapes_that_do_not_multiply(a, b, out, message):
    with pytest.raises(ValueError, match=f"gemm: {message}"):
        ops.GemmArguments(torch.ones(a), torch.ones(b), torch.ones(out), FP32)


@pytest.mark.parametrize(
    ("count", "mode", "swizzled", "message"),
    [
        (5, (1, 1, 32), PLAIN, "take 6 scales, but its scale has 5"),
        (6, (1, 1, 32), SWIZZLED, "take 512 scales, but its scale has 6"),
        (6, (1, 0, 32), PLAIN, "positive sizes"),
        (6, (1, 1, 32), True, "must be a ScaleSwizzleMode"),
    ],
)
def test_scales_that_do_not_fit(count, mode, swizzled, message):
    with pytest.raises(ValueError, match=message):
        a = ops.ScaledOperand(torch.empty(3, 64, dtype=E4M3), torch.empty(count, dtype=E8M0), mode, swizzled)
        ops.GemmArguments(a, torch.ones(64, 2), torch.ones(3, 2), FP32)


def test_a_result_may_not_overlap_a_factor_or_itself():
    square = torch.ones(4, 4)
    with pytest.raises(ValueError, match="out is written to, but overlaps A"):
        ops.GemmArguments(square, square.clone(), square, FP32)
    with pytest.raises(ValueError, match="gemm: out"):
        ops.GemmArguments(square, square, torch.ones(4).expand(4, 4), FP32)


def test_global_options_are_one_and_can_be_put_back():
    saved = ops.GlobalOptions().save()
    ops.GlobalOptions().use_tvm_ffi = False
    assert not ops.GlobalOptions().use_tvm_ffi
    ops.GlobalOptions().restore(saved)
    assert ops.GlobalOptions().use_tvm_ffi
    with pytest.raises(AttributeError):
        ops.GlobalOptions().use_tvm = False
