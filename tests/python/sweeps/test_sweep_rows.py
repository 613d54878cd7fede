"""Random sweeps over the operations that take a row at a time: norms, quantizers and packing."""

import falchion as fc
import torch
from falchion._ops.norm_backward import gradients
from reference import (
    ALL_FORMATS,
    FLOAT_TYPES,
    ROW_FORMATS,
    assert_norm,
    assert_rounded,
    half_step_of,
    norm_gradients_reference,
    varied,
)
from sweep import LAYOUTS, assert_same_bytes, contiguous_copy, mix, quantize_by, sweep

# The widest row of each class: part of a warp, a warp, a CTA, a cluster, and one that is read twice.
NORM_WIDTHS = [32, 128, 768, 3072, 4096, 8192, 32768, 600_000]
BACKWARD_WIDTHS = [*NORM_WIDTHS[:-1], 140_000]
STRIP_WIDTHS = [64, 256, 1024, 8192]
ANY_ROWS = {"dtype": FLOAT_TYPES, "layout": LAYOUTS, "ragged": [False, True]}
ANY_NORM = {**ANY_ROWS, "width": NORM_WIDTHS, "weight": [None, *FLOAT_TYPES]}
RESIDUALS = [None, None, None, *FLOAT_TYPES]


def shape_of(case, v, format=None, fewest_axes=0):
    """The width stays in a range that one kernel serves."""
    least = 1 if v.width <= 64 else v.width - min(v.width // 8 - 1, 1000)
    rows = case.size(0, min(3000, 2 + 400_000 // v.width))
    return *case.axes(rows, fewest_axes), case.width(least, v.width, v.ragged, even="fp4" in (format or ""))


def weight_of(case, v, shape):
    return v.weight and case.lay_out(torch.randn(shape[-1]).to(v.weight), always=True)


def norm_options(case):
    return {"eps": case.choice([1e-6, 0.5]), "weight_offset": case.choice([0.0, 1.0])}


@sweep(mix(24, **ANY_NORM))
def test_rms_norm(case, v):
    shape, options = shape_of(case, v), norm_options(case)
    x, weight = case.operand(v.dtype, *shape)[0], weight_of(case, v, shape)
    results = case.on_both(fc.rms_norm, x, weight, **options, out=case.choice([None, case.out(shape, v.dtype)]))
    for y in results:
        assert_norm(y, x, weight, **options)
    assert_same_bytes(case.on_device(fc.rms_norm, contiguous_copy(x), weight, **options), results[0])


@sweep(mix(18, **ANY_NORM, residual=FLOAT_TYPES))
def test_add_rms_norm(case, v):
    shape, options = shape_of(case, v), norm_options(case)
    x, weight = case.operand(v.dtype, *shape)[0], weight_of(case, v, shape)
    residual = case.lay_out(varied(*shape, dtype=v.residual))
    for y, total in case.on_both(fc.add_rms_norm, x, residual, weight, **options):
        assert_same_bytes(total, (x.float() + residual.float()).to(v.residual))
        assert_norm(y, total, weight, **options)


@sweep(mix(18, **ANY_NORM, format=ROW_FORMATS, residual=RESIDUALS))
def test_a_norm_that_quantizes(case, v):
    shape, options = shape_of(case, v, v.format), norm_options(case)
    x, weight = case.operand(v.dtype, *shape)[0], weight_of(case, v, shape)
    recipe = case.recipe(v.format, shape[:-1])
    if v.residual:
        inputs = x, case.lay_out(varied(*shape, dtype=v.residual)), weight
        y, total = case.on_device(fc.add_rms_norm, *inputs, **options)
        assert_norm(y, total, weight, **options)
        q, fused_total = case.on_both(fc.add_rms_norm, *inputs, **options, quantize=recipe)[0]
        assert_same_bytes(fused_total, total)
    else:
        y = case.on_device(fc.rms_norm, x, weight, **options)
        assert_norm(y, x, weight, **options)
        q = case.on_both(fc.rms_norm, x, weight, **options, quantize=recipe, out=case.quantized_out(shape, recipe))[0]
    assert_same_bytes(q, quantize_by(y, recipe))


@sweep(mix(24, **ANY_NORM | {"width": BACKWARD_WIDTHS}, residual=RESIDUALS, of_weight=[True, True, True, False]))
def test_backward(case, v):
    """Called directly, since autograd would allocate the gradients in a thread of its own, with no guards."""
    shape, offset = shape_of(case, v), case.choice([0.0, 1.0])
    total = case.lay_out(torch.randn(shape).to(v.residual or v.dtype), broadcast=False)
    d_out = case.lay_out(torch.empty(shape, dtype=v.dtype).uniform_(-1, 1), always=True)
    d_total = v.residual and case.lay_out(torch.empty(shape, dtype=v.residual).uniform_(-1, 1))
    weight = weight_of(case, v, shape)
    (through_norm, slack), *for_weight = norm_gradients_reference(total, weight, d_out, offset)
    arguments = total, weight, 1e-6, offset, d_out, d_total
    for *d_inputs, d_weight in case.on_both(gradients, *arguments, of_weight=v.of_weight):
        for gradient in d_inputs:
            assert_rounded(gradient, through_norm + (d_total.double() if v.residual else 0), slack)
        if v.weight and v.of_weight:
            assert_rounded(d_weight, *for_weight[0])


def with_extremes(case, x):
    """Rows from far below the type's range to past its end, and a few zeros, infinities and NaNs."""
    reach = 30 if x.dtype == torch.float16 else 140
    x = (x.double() * torch.exp2(torch.randint(-reach, reach, (*x.shape[:-1], 1)).double())).to(x.dtype)
    for special in case.sample([0.0, -0.0, torch.inf, -torch.inf, torch.nan], case.randint(0, 2)):
        x[torch.rand(x.shape) < 1e-3] = special
    return x


@sweep(mix(24, **ANY_ROWS, width=STRIP_WIDTHS, format=ALL_FORMATS))
def test_quantize(case, v):
    shape, extreme = shape_of(case, v, v.format), case.random() < 0.3
    x = varied(*shape, dtype=v.dtype)
    x = case.lay_out(with_extremes(case, x) if extreme else x, always=True)
    recipe = case.recipe(v.format, shape[:-1])
    options = vars(recipe) | case.choice([{}, {"global_scale": None}])
    ours, theirs = case.on_both(fc.quantize, x, **options)
    assert_same_bytes((ours.data, ours.scale), (theirs.data, theirs.scale))
    torch.testing.assert_close(ours.global_scale, theirs.global_scale, rtol=0, atol=0, equal_nan=True)
    if x.numel() and not extreme and recipe.rounding == "up":
        # A row far below the tensor's peak has subnormal codes or scales.
        peak = x.double().abs().amax(-1, keepdim=True).clamp(min=0.01 * x.abs().max().item() + 0.01)
        half_step = half_step_of(v.format)
        assert ((fc.dequantize(ours) - x.double()).abs() <= half_step * peak).all()


@sweep(mix(24, **ANY_ROWS, width=STRIP_WIDTHS, format=ALL_FORMATS))
def test_dequantize(case, v):
    q, values = case.operand(v.format, *shape_of(case, v, v.format), own_scales=True)
    for y in case.on_both(fc.dequantize, q, v.dtype):
        assert torch.equal(y, values.float().to(v.dtype))


def pack_and_unpack(q):
    w = fc.pack(q)
    return w._buffer, fc.unpack(w)


@sweep([{"format": format, "layout": layout} for format in ALL_FORMATS for layout in LAYOUTS], cases=12)
def test_pack_and_unpack(case, v):
    k = case.choice([32 * case.size(0, 40), case.size(0, 600) * (2 if "fp4" in v.format else 1)])
    rows = case.size(0, 700)
    q, _ = case.operand(v.format, *case.axes(rows, fewest=1), k, own_scales=True)
    (buffer, back), theirs = case.on_both(pack_and_unpack, q)
    assert_same_bytes((buffer, back), theirs)
    assert_same_bytes(back, q)
