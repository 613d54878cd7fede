"""Random sweeps over integer weights, whose parts each lie in memory in a way of their own."""

import falchion as fc
import torch
from layers import offsets_of
from operands import SLACK
from reference import FLOAT_TYPES, INTEGER_FORMATS, assert_rounded, random_integers, varied, weight_values
from sweep import LAYOUTS, assert_same_bytes, mix, sweep

CHOICES = {
    "format": list(INTEGER_FORMATS),
    "layout": LAYOUTS,
    "dtype": FLOAT_TYPES,
    "zero_points": [False, True],
    "ragged": [False, True],
}


def weight(case, v, *shape, ordered=False):
    q = random_integers(v.format, *shape, device="cpu", scale_type=v.scale, zero_points=v.zero_points, ordered=ordered)
    return q._map(lambda part: case.lay_out(part, always=part is q.data, broadcast=part is not q.columns))


def check_codecs(case, v):
    shape = (*case.axes(case.size(1, 200), fewest=1), case.width(2, 700, v.ragged, even=True))
    x = case.lay_out(varied(*shape, dtype=v.dtype), always=True)
    assert_same_bytes(*case.on_both(fc.quantize, x, v.format, symmetric=not v.zero_points))
    assert_same_bytes(*case.on_both(fc.dequantize, weight(case, v, *shape), v.dtype))
    w, theirs = case.on_both(fc.pack, weight(case, v, *shape, ordered=case.random() < 0.5))
    assert_same_bytes(w, theirs)
    assert_same_bytes(*case.on_both(fc.unpack, w))


test_codecs = sweep(mix(6, scale=FLOAT_TYPES, **CHOICES), cases=12)(check_codecs)


def check_groups(case, v):
    sizes = [case.size(0, 12) for _ in range(case.size(1, 5))]
    n, k = case.size(1, 200), case.width(257, 512, v.ragged, even=True)
    q = weight(case, v, len(sizes), n, k, ordered=v.weight == "ordered")
    x = case.lay_out(varied(sum(sizes), k, dtype=v.dtype), always=True)
    w = q if v.weight == "plain" else fc.pack(q)
    values = weight_values(q, v.dtype).repeat_interleave(torch.tensor(sizes), 0)
    terms = values * x.double()[:, None]
    for y in case.on_both(fc.grouped_linear, x, w, offsets_of(sizes, "cpu")):
        assert_rounded(y, terms.sum(-1), SLACK * terms.abs().sum(-1))


test_groups = sweep(mix(6, scale=FLOAT_TYPES, weight=["plain", "packed", "ordered"], **CHOICES), cases=12)(check_groups)
