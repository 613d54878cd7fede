"""Integer formats: quantizing, packing and products, with zero points, each type of scale, and act-order."""

import itertools
import pickle

import falchion as fc
import falchion.operators as ops
import numpy as np
import pytest
import torch
from falchion._ops.native import native
from hypothesis import given
from hypothesis import strategies as st
from layers import assert_moe, moe_reference
from operands import each_operator
from reference import (
    FLOAT_TYPES,
    INTEGER_FORMATS,
    assert_rounded,
    by_columns,
    integer_codes,
    offset_copy,
    random_integers,
    same_bits,
    values_of,
    varied,
    weight_values,
)

BF16, FP16, FP32 = FLOAT_TYPES
PARTS = "data", "scale", "zero_point", "columns"

# Each format twice, and between them every pair of scale type, zero points and tokens' type.
KINDS = [
    ("int4_1x32", FP16, True, BF16),
    ("int4_1x32", BF16, False, FP16),
    ("int4_1x64", FP32, True, FP16),
    ("int4_1x64", BF16, False, BF16),
    ("int4_1x128", FP16, False, FP16),
    ("int4_1x128", BF16, True, BF16),
    ("int4_row", FP32, False, BF16),
    ("int4_row", FP16, True, FP32),
    ("int8_1x128", BF16, True, FP32),
    ("int8_1x128", FP16, False, BF16),
    ("int8_row", FP32, False, FP32),
    ("int8_row", FP16, True, FP16),
]
each_kind = pytest.mark.parametrize(
    ("device", "format", "scale_type", "zero_points", "dtype"),
    # Each takes seconds to compile for a GPU, where the sweeps have the other formats.
    [
        *(("cpu", *kind) for kind in KINDS),
        *(pytest.param("cuda", *KINDS[i], marks=pytest.mark.gpu) for i in (0, 4, 7, 9)),
    ],
    ids=str,
)


def assert_same(a, b):
    for ours, theirs in ((getattr(a, part), getattr(b, part)) for part in PARTS):
        assert (ours is None) == (theirs is None)
        assert ours is None or (
            torch.equal(ours.cpu().long(), theirs.cpu().long()) if ours is a.columns else same_bits(ours, theirs)
        )


def assert_product(y, x, q, bias=None):
    w = weight_values(q, x.dtype)
    added = 0 if bias is None else bias.double()
    assert_rounded(y, x.double() @ w.mT + added, 4e-6 * (x.double().abs() @ w.abs().mT + abs(added)))


def quantized_by_the_rule(x, format, symmetric):
    """Codes, scales and zero points, in PyTorch's FP32."""
    bits, block = INTEGER_FORMATS[format]
    largest, k = 2**bits - 1, x.shape[-1]
    blocks = torch.nn.functional.pad(x.float(), (0, -k % (block or k))).unflatten(-1, (-1, block or k))
    low, high = blocks.amin(-1, keepdim=True).clamp(max=0), blocks.amax(-1, keepdim=True).clamp(min=0)
    scale = (torch.maximum(-low, high) / (largest / 2) if symmetric else (high - low) / largest).to(x.dtype)
    zero_point = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scale).round().clamp(0, largest)
    codes = ((blocks / scale).round() + zero_point).clamp(0, largest)
    return codes.flatten(-2)[..., :k].long(), scale.squeeze(-1), zero_point.squeeze(-1).byte()


@each_kind
def test_quantize_follows_the_rule_and_dequantize_the_definition(device, format, scale_type, zero_points, dtype):
    for x in (varied(2, 5, 384, dtype=scale_type), by_columns(varied(37, 330, dtype=scale_type).abs())):
        codes, scale, zero_point = quantized_by_the_rule(x, format, not zero_points)
        q = fc.quantize(x.to(device), format, symmetric=not zero_points)
        assert torch.equal(integer_codes(q).cpu(), codes)
        assert same_bits(q.scale, scale)
        assert same_bits(q.zero_point, zero_point) if zero_points else q.zero_point is None
        assert torch.equal(fc.dequantize(q, dtype).double(), weight_values(q, dtype))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_zeros_extremes_and_nan(device, dtype, symmetric):
    info = torch.finfo(dtype)
    x = torch.zeros(5, 64, dtype=dtype, device=device)
    x[1, :2] = torch.tensor([info.max, -info.max], dtype=dtype)
    x[2, 0], x[3, 0], x[4, 0] = info.smallest_normal, float("inf"), float("nan")
    q = fc.quantize(x, "int4_1x32", symmetric=symmetric)
    back = fc.dequantize(q, dtype)
    assert not back[0].any()
    assert not back[:, 32:].any()
    assert ((back[1:3].double() - x[1:3]).abs() <= x[1:3, :1].double() / 7).all()
    assert back[3:, :32].isnan().all()
    assert dtype == torch.float16 or back[1].abs().max() < torch.finfo(torch.bfloat16).max  # nothing saturated
    assert_same(q, fc.quantize(x.cpu(), "int4_1x32", symmetric=symmetric))
    y = fc.linear(torch.eye(64, dtype=dtype, device=device)[:2], fc.pack(q))
    assert y[:, 3:].isnan().all()
    assert torch.equal(y[:, :2], back[:2, :2].T)


@given(
    st.sampled_from(KINDS), st.integers(0, 2), st.integers(0, 140), st.integers(0, 200), st.booleans(), st.booleans()
)
def test_any_weight_survives_packing_whatever_its_strides(kind, experts, n, half_k, ordered, strided):
    format, scale_type, zero_points, _ = kind
    shape = (experts, n, 2 * half_k) if experts else (n, 2 * half_k)
    q = random_integers(
        format, *shape, device="cpu", scale_type=scale_type, zero_points=zero_points, ordered=ordered and n > 0
    )
    w = fc.pack(q._map(by_columns if strided else offset_copy))
    assert_same(fc.unpack(w), q)
    other = fc.pack(q._map(torch.clone))
    other._buffer.fill_(0xA5)
    assert torch.equal(fc.pack(q, out=other)._buffer, w._buffer), "a byte is not written"


@each_kind
def test_a_packed_weight_is_within_a_percent_of_its_parts(device, format, scale_type, zero_points, dtype):
    q = random_integers(format, 128, 1024, device=device, scale_type=scale_type, zero_points=zero_points)
    assert q.nbytes <= fc.pack(q).nbytes <= 1.01 * q.nbytes


@each_kind
def test_linear(device, format, scale_type, zero_points, dtype):
    for m, n, k, prepared in ((3, 130, 512, fc.pack), (5, 67, 330, fc.pack), (5, 67, 330, lambda q: q)):
        q = random_integers(format, n, k, device=device, scale_type=scale_type, zero_points=zero_points)
        x, bias = varied(m, k, dtype=dtype, device=device), torch.randn(n, device=device)
        assert_product(fc.linear(x, prepared(q), bias), x, q, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("sm", [80, 90])
def test_many_tokens(sm):
    native.pretend_sm(sm)
    try:
        q = random_integers("int4_1x128", 1024, 2048, device="cuda", ordered=True)
        for m in (100, 2000):
            x = varied(m, 2048, dtype=BF16, device="cuda")
            assert_product(fc.linear(x, fc.pack(q)), x, q)
    finally:
        native.pretend_sm(0)


def test_quantized_tokens_meet_the_weight_in_bfloat16(device):
    q, x = random_integers("int4_1x64", 40, 256, device=device), fc.quantize(varied(4, 256, device=device), "fp8_row")
    w = weight_values(q, BF16)
    y = fc.linear(x, fc.pack(q), out_dtype=FP32)
    assert_rounded(y, values_of(x) @ w.T, 4e-6 * values_of(x).abs() @ w.abs().T)


@pytest.mark.parametrize(("k", "dtype"), [(256, BF16), (330, BF16), (256, FP32), (25000, FP32)], ids=str)
def test_act_order_is_a_product_of_gathered_tokens(device, k, dtype):
    q, order = random_integers("int4_1x32", 10, k, device=device), torch.randperm(k, device=device)
    w = fc.pack(q, columns=order)
    for x in (varied(5, k, dtype=dtype, device=device), varied(2, 4, k, dtype=dtype, device=device)[:, 1:]):
        assert_product(fc.linear(x, w), x[..., order], q)
    back = pickle.loads(pickle.dumps(w))
    assert same_bits(back._buffer, w._buffer)
    assert torch.equal(fc.dequantize(fc.unpack(w))[:, order], fc.dequantize(q))


@pytest.mark.parametrize("ordered", [False, True])
def test_groups_and_experts(device, ordered):
    gate_up = random_integers("int4_1x32", 40, 128, 96, device=device, ordered=ordered)
    down = random_integers("int8_row", 40, 96, 64, device=device, ordered=ordered)
    x = varied(90, 96, dtype=BF16, device=device)
    ends = torch.randint(80, (40,)).sort().values.int()
    y = fc.grouped_linear(x, fc.pack(gate_up), ends.to(device))
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        assert_product(y[start:end], x[start:end], gate_up._map(lambda part, group=group: part[group]))
    assert not y[ends[-1] :].any()

    weights, ids = torch.rand(90, 40, device=device).topk(3)
    expected = moe_reference(x, weight_values(gate_up, BF16), weight_values(down, BF16), ids, weights, "swiglu")
    assert_moe(fc.moe(x, fc.pack(gate_up), fc.pack(down), ids, weights), expected)


def test_one_order_may_serve_every_expert(device):
    q, order = random_integers("int4_row", 3, 8, 64, device=device), torch.randperm(64, device=device)
    assert same_bits(fc.pack(q, columns=order.int())._buffer, fc.pack(q, columns=order.expand(3, 64))._buffer)


def test_the_operator_api(device):
    q = random_integers("int4_1x128", 2, 72, 256, device=device, ordered=True)
    x, out = varied(2, 9, 256, dtype=FP16, device=device), torch.empty(2, 9, 72, device=device)
    for _ in each_operator(ops.GemmArguments(x, fc.pack(q), out, FP32)):
        assert_product(out, x, q)
        out.fill_(float("nan"))
    result = fc.quantize(x * 0, "int8_row", symmetric=False)
    for _ in each_operator(ops.QuantizeArguments(x, result)):
        assert_same(result, fc.quantize(x, "int8_row", symmetric=False))


def test_numpy():
    q = fc.quantize(np.random.default_rng(0).standard_normal((2, 8, 64), np.float32), "int4_1x32", symmetric=False)
    for order in (np.arange(64)[::-1], np.stack([np.arange(64)[::-1]] * 2)):
        assert np.array_equal(fc.dequantize(q._with(columns=order)), fc.dequantize(q)[..., ::-1])
        assert np.array_equal(fc.unpack(fc.pack(q, columns=order)).columns[1], np.arange(64)[::-1])


def test_errors(device):
    x, order = varied(8, 64, dtype=BF16, device=device), torch.arange(64, device=device)
    q, fp4 = fc.quantize(x, "int4_1x32", symmetric=False), fc.quantize(x, "mxfp4")
    w = fc.pack(q, columns=order)
    refused = {
        "only for integer formats, but the format is mxfp4": lambda: fc.quantize(x, "mxfp4", symmetric=False),
        "columns can be given only for integer formats": lambda: fc.pack(fp4, columns=order),
        "mxfp4 has no zero points": lambda: fc.QuantizedTensor(fp4.data, fp4.scale, "mxfp4", zero_point=q.zero_point),
        "codes are unsigned, but is int8": lambda: fc.QuantizedTensor(q.data.view(torch.int8), q.scale, q.format),
        "zero_point must be uint8": lambda: fc.QuantizedTensor(q.data, q.scale, q.format, zero_point=q.scale),
        "the shape of scale": lambda: fc.QuantizedTensor(q.data, q.scale, q.format, zero_point=q.zero_point[1:]),
        "no swizzled layout": lambda: fc.quantize(x, "int8_row", swizzled=True),
        "has no global scale": lambda: fc.quantize(x, "int8_row", global_scale=1.0),
        "has 0 again at index 1": lambda: fc.pack(q, columns=order // 2),
        "each of 0 to 63 once, but has 4294967296": lambda: fc.pack(q, columns=order + 2**32),
        r"columns must have shape \(64,\)": lambda: fc.pack(q, columns=order[1:]),
        "columns must be int32 or int64": lambda: fc.pack(q, columns=order.float()),
        "has its own": lambda: fc.pack(fc.unpack(w), columns=order),
        "zero points and columns, but q has bfloat16 scales, zero points and no": lambda: fc.pack(q, out=w),
        r"takes only from pack\(\)": lambda: fc.linear(x, fc.unpack(w)),
        "needs x to be float32, float16 or bfloat16": lambda: fc.linear(fp4, w),
        "x is int4_1x32, but integer formats are only for weights": lambda: fc.linear(q, x),
        "a norm cannot write it": lambda: fc.rms_norm(x, quantize="int8_row"),
        "linear cannot write it": lambda: fc.linear(x, q, quantize="int8_row"),
    }
    for message, call in refused.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
