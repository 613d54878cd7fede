"""Rounding one matrix by its inputs' Hessian, in every format."""

import falchion as fc
import pytest
import torch
from falchion._ops.formats import FORMATS
from falchion.torch._calibration import feedback
from falchion.torch._calibration.feedback import Moments, Stack, rounded
from falchion.torch._calibration.grid import Grid
from hypothesis import given, settings
from hypothesis import strategies as st


def inputs(tokens, k):
    """Correlated, and stronger in some columns."""
    return (torch.randn(tokens, k) + torch.randn(tokens, 8) @ torch.randn(8, k)) * torch.randn(k).mul(0.5).exp()


def calibrated(weights, format, hessians, tokens, device="cpu", **options):
    """Of (G, N, K), and rounded to nearest."""
    nearest = [fc.quantize(each, format, **options) for each in weights]
    held = (name for name in nearest[0]._TENSORS if getattr(nearest[0], name) is not None)
    nearest = nearest[0]._with(**{name: torch.stack([getattr(q, name) for q in nearest]) for name in held})
    stack = Stack(weights.to(device), nearest._map(lambda part: part.to(device)))
    (q,), reasons = rounded([stack], Moments(hessians.to(device), tokens), format)
    q = q._map(lambda part: part.cpu())
    assert [(t.shape, t.dtype) for t in q._tensors()] == [(t.shape, t.dtype) for t in nearest._tensors()]
    return q, nearest, reasons


def cost(q, weights, hessians):
    errors = fc.dequantize(q).double() - weights
    return (errors @ hessians.double() * errors).sum((1, 2))


@pytest.mark.parametrize(
    ("format", "symmetric"), [*((each, True) for each in FORMATS), ("int4_1x64", False), ("int8_row", False)]
)
def test_the_error_on_other_inputs_falls(format, symmetric, device):
    weights, x = torch.randn(1, 130, 208), inputs(4096, 208)
    seen, unseen = (half.T @ half for half in x.chunk(2))
    q, nearest, reasons = calibrated(weights, format, seen[None], [2048], device, symmetric=symmetric)
    assert reasons == [None] and cost(q, weights, unseen) < 0.35 * cost(nearest, weights, unseen)
    assert q.global_scale == nearest.global_scale
    assert FORMATS[format].block_rows == 1 or torch.equal(q.scale, nearest.scale)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2"])
def test_elements_round_as_quantize_does(format):
    x = torch.cat((torch.randn(64, 32) * torch.randn(64, 32).mul(3).exp(), torch.arange(-64, 64).view(4, 32) / 4))
    q = fc.quantize(x, format, global_scale=1.0 if format == "nvfp4" else None)
    scales = q.scale.float().repeat_interleave(FORMATS[format].block, 1)
    exact = scales.log2().frac() == 0  # where dividing and multiplying by the reciprocal agree
    grid = Grid(format, q.scale.dtype, False, "cpu")
    data = grid.encoded(grid.nearest(x / scales, None), None).view(q.data.dtype)
    assert exact.any() and torch.equal(fc.dequantize(q._with(data=data))[exact], fc.dequantize(q)[exact])


@settings(max_examples=25)
@given(
    format=st.sampled_from(list(FORMATS)),
    n=st.integers(1, 5),
    k=st.sampled_from([2, 6, 16, 34, 130]),
    size=st.sampled_from([0, 1e-30, 1e-6, 1, 1e4, 1e30]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_the_scale_search_alone_is_no_worse_than_nearest(format, n, k, size, dtype):
    torch.manual_seed(k)
    largest = torch.finfo(dtype).max
    weights = (torch.randn(2, n, k) * size).clamp(-largest, largest).to(dtype)
    q, nearest, reasons = calibrated(weights, format, torch.zeros(2, k, k), [0, 0])
    assert reasons == [feedback.UNSEEN] * 2
    # Rounding to nearest may be lucky with a scale that is not among the candidates.
    rounding = (0.02 * weights.double()).square().sum((1, 2))
    assert (cost(q, weights, torch.eye(k)) <= 1.2 * cost(nearest, weights, torch.eye(k)) + rounding).all()


def test_each_expert_falls_back_by_itself(device):
    k, x = 256, inputs(2048, 256)
    seen = [x, x[:0], x[:40], x[:1].repeat(2048, 1), x * 0, x * torch.inf, x * (torch.arange(k) % 4 == 0)]
    hessians = torch.stack([each.T @ each for each in seen])
    weights = torch.randn(1, 32, k).expand(len(seen), -1, -1)
    q, nearest, reasons = calibrated(weights, "nvfp4", hessians, list(map(len, seen)), device)
    singular = [feedback.SINGULAR] * 2
    assert reasons == [None, feedback.UNSEEN, feedback.FEW_TOKENS, *singular, feedback.NOT_FINITE, None]
    gains = cost(q, weights, hessians[0]) / cost(nearest, weights, hessians[0])
    assert gains[0] < 0.2 and (gains[1:6] > 0.4).all() and (gains[1:6] < 1).all()
