"""Random sweeps over linear, grouped_linear and moe."""

import falchion as fc
import pytest
import torch
from guards import as_integers
from layers import (
    ACTIVATIONS,
    GATED,
    as_generation,
    assert_moe,
    grouped_reference,
    layer_reference,
    moe_reference,
    offsets_of,
)
from operands import BF16, FP16, FP32, SLACK, slack_for
from reference import ALL_FORMATS, FLOAT_TYPES, ROW_FORMATS, assert_rounded, normal, relative_error
from sweep import LAYOUTS, assert_same_bytes, mix, quantize_by, sweep

KINDS = [*FLOAT_TYPES, *ALL_FORMATS]

# One for each main loop, feed and detour of Hopper's kernel, and the last two for the portable one.
PAIRS = [
    "bfloat16*bfloat16",
    "bfloat16*nvfp4",
    "bfloat16*mxfp4",
    "float16*mxfp8",
    "float16*float16",
    "bfloat16*fp8_128x128",
    "fp8_1x128*fp8_128x128",
    "fp8_row*fp8_tensor",
    "fp8_1x128*mxfp4",
    "mxfp8*mxfp8_e5m2",
    "nvfp4*nvfp4",
    "float32*float32",
    "float16*bfloat16",
]

# The ranges of M, N and K. Each is narrow where that keeps the tiles few.
SIZES = {
    "decode": ((0, 8), (1, 700), (513, 1024)),
    "shallow": ((1, 8), (1, 300), (1, 128)),
    "batch": ((17, 64), (1, 400), (257, 512)),
    "prompt": ((65, 700), (1, 300), (257, 512)),
    "tall": ((1280, 4000), (65, 200), (129, 256)),
    "wide": ((33, 64), (9000, 18000), (129, 256)),
    "waves": ((2050, 2300), (2100, 2300), (129, 256)),
    "long": ((1, 16), (200, 300), (2048, 20000)),
}
USUAL_SIZES = ["decode", "shallow", "shallow", "batch", "prompt", "tall"]
OPTIONS = {"layout": LAYOUTS, "ragged": [False, True], "activation": [None, None, *ACTIVATIONS]}


def kinds_of(pair):
    return [name if name in ALL_FORMATS else getattr(torch, name) for name in pair.split("*")]


def sizes_of(case, v, even=False):
    """M, N, K and the width of the result."""
    m, n, k = SIZES[v.size]
    width = case.size(*n)
    width += -width % (2 if even else 1) if v.ragged else -width % 8
    return case.size(*m), width * (2 if v.activation in GATED else 1), case.width(*k, v.ragged, "fp4" in v.pair), width


def bias_of(case, *shape):
    dtype = case.choice([None, *FLOAT_TYPES])
    return dtype and case.lay_out(torch.randn(shape).to(dtype))


def precision_of(case, pair):
    """With FP32, "fast" means TF32, whose bound is on the whole result."""
    return "exact" if "float32" in pair else case.choice(["exact", "fast"])


def packed(w):
    return fc.pack(w) if isinstance(w, fc.QuantizedTensor) else w


def packed_linear(x, w, *args, **options):
    return fc.linear(x, packed(w), *args, **options)


def packed_grouped_linear(x, w, *args, **options):
    return fc.grouped_linear(x, packed(w), *args, **options)


def packed_moe(x, gate_up, down, *args, **options):
    return fc.moe(x, packed(gate_up), packed(down), *args, **options)


class Layer:
    """One call of linear, as yet with no place for its result."""

    def __init__(self, case, v, even=False, flat=False, **draw):
        self.kinds = kinds_of(v.pair)
        m, n, k, width = sizes_of(case, v, even)
        rows = (m,) if flat else case.axes(m)
        self.x, self.x_values = case.operand(self.kinds[0], *rows, k, **draw)
        self.w, self.w_values = case.operand(self.kinds[1], n, k, size=k**-0.5, own_scales=True, **draw)
        self.bias, self.shape = bias_of(case, n), (*rows, width)
        self.call = case.choice([fc.linear, packed_linear, packed_linear]), self.x, self.w, self.bias
        self.options = {"activation": v.activation, "precision": precision_of(case, v.pair)}

    def assert_matches(self, result, device):
        activation, slack = self.options["activation"], slack_for(*self.kinds, self.options["precision"], device)
        assert_rounded(result, *layer_reference(self.x_values, self.w_values, self.bias, activation, slack))


def check_linear(case, v):
    layer = Layer(case, v)
    results = case.on_both(*layer.call, **layer.options, out=case.out(layer.shape, v.out))
    for result, device in zip(results, (case.device, "cpu"), strict=True):
        layer.assert_matches(result, device)


EVERY_PAIR = [f"{x}*{w}".replace("torch.", "") for x in KINDS for w in KINDS]
PLAIN = {"size": "decode", "layout": "contiguous", "ragged": False, "activation": None, "out": FP32}


@sweep([{"pair": pair, **PLAIN} for pair in EVERY_PAIR], cases=12)
def test_every_pair(case, v):
    check_linear(case, v)


@sweep(mix(39, pair=PAIRS, size=USUAL_SIZES, **OPTIONS, out=FLOAT_TYPES), cases=36)
def test_linear(case, v):
    check_linear(case, v)


@sweep(mix(3, pair=["fp8_1x128*mxfp4", "fp8_row*mxfp8", "mxfp8*mxfp4"], size=["tall"], **OPTIONS, out=FLOAT_TYPES))
def test_enough_tokens_to_fold_the_weights_first(case, v):
    check_linear(case, v)


@sweep(mix(6, pair=PAIRS[:2] + PAIRS[6:10], size=["wide", "waves"], **OPTIONS, out=[BF16, BF16, FP32]), cases=6)
def test_more_tiles_than_sms(case, v):
    check_linear(case, v)


@sweep(mix(11, pair=PAIRS[:-2], size=["long"], **OPTIONS | {"activation": [None]}), cases=12)
def test_long_k(case, v):
    """The tensor cores' error grows with K, so here the bound is the documented one, on the whole result."""
    layer = Layer(case, v, draw=normal, broadcast=False)
    expected, _ = layer_reference(layer.x_values, layer.w_values, layer.bias)
    results = case.on_both(*layer.call, **layer.options, out_dtype=FP32)
    for result, device in zip(results, (case.device, "cpu"), strict=True):
        in_fp8 = slack_for(*layer.kinds, layer.options["precision"], device) != SLACK
        assert relative_error(result, expected) <= (5e-4 if in_fp8 else 3e-4)


@sweep(mix(2, pair=["float32*float32"], layout=["padded", "shifted"], ragged=[False, True]))
def test_tf32(case, v):
    k = case.width(64, 512, v.ragged)
    x, w = (case.operand(FP32, rows, k, draw=normal)[0] for rows in (case.size(8, 16), case.size(200, 500)))
    for result in case.on_both(fc.linear, x, w, precision="fast"):
        assert relative_error(result, x.double() @ w.double().T) < 5e-4


@sweep(mix(6, pair=[*PAIRS[:4], PAIRS[8], PAIRS[10]], size=["shallow", "batch"], **OPTIONS, format=ROW_FORMATS))
def test_a_linear_that_quantizes(case, v):
    layer = Layer(case, v, even="fp4" in v.format)
    recipe = case.recipe(v.format, layer.shape[:-1])
    dense = case.on_device(*layer.call, **layer.options)
    layer.assert_matches(dense, case.device)
    q, _ = case.on_both(*layer.call, **layer.options, quantize=recipe, out=case.quantized_out(layer.shape, recipe))
    assert_same_bytes(q, quantize_by(dense, recipe))


def some_rows(x, rows):
    return x._with(data=x.data[rows], scale=x.scale[rows]) if isinstance(x, fc.QuantizedTensor) else x[rows]


def check_batch_invariance(case, v):
    layer = Layer(case, v, flat=True)
    call, x, w, bias = layer.call
    options = {**layer.options, "batch_invariant": True, "out_dtype": FP32}
    whole, _ = case.on_both(call, x, w, bias, **options)
    layer.assert_matches(whole, case.device)
    # Swizzled scales can be cut only between their tiles.
    if not getattr(x, "swizzled", False):
        first = case.randrange(len(whole))
        rows = slice(first, first + case.randint(1, 8))
        assert_same_bytes(case.on_device(call, some_rows(x, rows), w, bias, **options), whole[rows])


@sweep(mix(6, pair=[*PAIRS[:3], *PAIRS[8:10], PAIRS[-1]], size=["prompt"], **OPTIONS))
def test_batch_invariance(case, v):
    check_batch_invariance(case, v)


def check_grouped_linear(case, v):
    """M's range is that of a group, of which a third are empty."""
    kinds, (_, n, k, width) = kinds_of(v.pair), sizes_of(case, v)
    groups = case.size(1, 40 if v.size == "shallow" else 6)
    sizes = [case.size(*SIZES[v.size][0]) if case.random() < 2 / 3 else 0 for _ in range(groups)]
    m = sum(sizes) + case.randint(0, 2)
    x, x_values = case.operand(kinds[0], m, k)
    w, w_values = case.operand(kinds[1], groups, n, k, size=k**-0.5, own_scales=True)
    offsets = case.lay_out(offsets_of(sizes, "cpu"), broadcast=False)
    bias = bias_of(case, *case.choice([[n], [groups, n]]))
    options = {"activation": v.activation, "precision": precision_of(case, v.pair)}
    options["batch_invariant"] = case.random() < 0.5
    call = case.choice([fc.grouped_linear, packed_grouped_linear])
    results = case.on_both(call, x, w, offsets, bias, **options, out=case.out((m, width), v.out))
    for y, device in zip(results, (case.device, "cpu"), strict=True):
        slack = slack_for(*kinds, options["precision"], device)
        assert_rounded(y[: sum(sizes)], *grouped_reference(x_values, w_values, sizes, bias, v.activation, slack))
        assert (as_integers(y[sum(sizes) :]) == -1).all(), "a row of no group was written"


@sweep(mix(13, pair=PAIRS, size=["shallow", "batch", "prompt"], **OPTIONS, out=FLOAT_TYPES), cases=36)
def test_grouped_linear(case, v):
    check_grouped_linear(case, v)


def check_moe(case, v):
    (dtype, kind), experts, top_k = kinds_of(v.pair), case.size(1, 24), case.size(1, 6)
    k, hidden, width = (case.width(32, 200, v.ragged, even="fp4" in v.pair) for _ in range(3))
    rows = case.axes(case.randint(0, v.tokens), fewest=1)
    n = hidden * (2 if v.activation in GATED else 1)
    x, _ = case.operand(dtype, *rows, k, draw=normal)
    gate_up, first = case.operand(kind, experts, n, k, size=k**-0.5, broadcast=False, own_scales=True)
    down, second = case.operand(kind, experts, width, hidden, size=hidden**-0.5, broadcast=False)
    ids = case.lay_out(torch.randint(-1, experts, (*rows, top_k), dtype=case.choice([torch.int32, torch.int64])))
    weights = case.lay_out(torch.empty(*rows, top_k, dtype=case.choice([BF16, FP16, FP32])).uniform_(0.1, 1))
    options = {"activation": v.activation, "gate_up_bias": bias_of(case, experts, n), "down_bias": bias_of(case, width)}
    expected = moe_reference(x, first, second, ids, weights, **options)
    for y in case.on_both(case.choice([fc.moe, packed_moe]), x, gate_up, down, ids, weights, **options):
        assert_moe(y, expected)


@sweep(mix(7, pair=[*PAIRS[:6], PAIRS[-2]], tokens=[4, 40, 700], **OPTIONS), cases=36)
def test_moe(case, v):
    check_moe(case, v)


# Pairs that the GEMM for sm_80 and later takes, if K is not ragged.
EARLIER = {"sm": [80, 89], **OPTIONS, "ragged": [False], "out": FLOAT_TYPES}
EARLIER["pair"] = [*PAIRS[:6], "float16*fp8_row", "bfloat16*fp8_1x128"]
CHECKS = {"linear": check_linear, "invariance": check_batch_invariance, "grouped": check_grouped_linear}


@pytest.mark.gpu
@sweep(
    mix(12, **EARLIER, size=["decode", "shallow", "batch"], check=["linear", "linear", "grouped"])
    + mix(2, **EARLIER, size=["prompt"], check=["invariance"])
)
def test_earlier_gpus(case, v):
    with as_generation(v.sm):
        CHECKS[v.check](case, v)


@pytest.mark.gpu
@sweep(mix(2, **EARLIER | {"pair": PAIRS[2:4]}, tokens=[4, 40]))
def test_moe_on_earlier_gpus(case, v):
    with as_generation(v.sm):
        check_moe(case, v)
