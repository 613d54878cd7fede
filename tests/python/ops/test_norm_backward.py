import falchion as fc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import FLOAT_TYPES, assert_rounded, norm_gradients_reference, offset_copy, same_bits

BF16 = torch.bfloat16


def leaf(*shape, dtype=BF16, device):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def assert_gradients(found, *arguments):
    for ours, expected in zip(found, norm_gradients_reference(*arguments), strict=True):
        assert_rounded(ours, *expected)


@pytest.mark.parametrize(
    "shape", [(3000, 8), (2000, 128), (700, 576), (1100, 4096), (300, 4099), (150, 16384), (80, 32768), (40, 140_000)]
)
def test_matches_fp64(any_generation, shape):
    x, weight = leaf(*shape, device=any_generation), leaf(shape[1], device=any_generation)
    d_out = torch.randn_like(x)
    found = torch.autograd.grad(fc.rms_norm(x, weight), (x, weight), d_out)
    assert_gradients(found, x, weight, d_out)


@pytest.mark.parametrize("width", [1, 7, 200, 2500])
@given(
    rows=st.integers(1, 70),
    dtype=st.sampled_from(FLOAT_TYPES),
    weight_dtype=st.sampled_from([None, BF16, torch.float32]),
    offset=st.sampled_from([0.0, 1.0]),
)
def test_any_shape_and_type(device, rows, width, dtype, weight_dtype, offset):
    x = leaf(2, rows, width, dtype=dtype, device=device)
    weight = weight_dtype and leaf(width, dtype=weight_dtype, device=device)
    d_out = torch.randn_like(x)
    found = torch.autograd.grad(
        fc.rms_norm(x, weight, weight_offset=offset), [x, weight][: 2 if weight_dtype else 1], d_out
    )
    assert_gradients(found, x, weight, d_out, offset)


@pytest.mark.parametrize("residual_dtype", [BF16, torch.float32])
@pytest.mark.parametrize("width", [200, 4099, 16384])
def test_add_rms_norm(device, residual_dtype, width):
    x, weight = leaf(37, width, device=device), leaf(width, device=device)
    residual = leaf(37, width, dtype=residual_dtype, device=device)
    y, total = fc.add_rms_norm(x, residual, weight)
    d_out, d_total = torch.randn_like(y), torch.randn_like(total)
    d_x, d_residual, d_weight = torch.autograd.grad((y, total), (x, residual, weight), (d_out, d_total))
    (through_norm, _), (expected_weight, _) = norm_gradients_reference(total, weight, d_out)
    for ours in (d_x, d_residual):
        assert_rounded(ours, through_norm + d_total.double(), 2e-5)
    assert_rounded(d_weight, expected_weight, 1e-4)


@pytest.mark.parametrize("how", ["zero gradient", "unused", "quantized"])
def test_the_residuals_gradient(device, how):
    x = torch.ones(1, 4, device=device, requires_grad=True)
    residual = torch.zeros(1, 4, device=device, requires_grad=True)
    y, total = fc.add_rms_norm(x, residual, eps=0, quantize="mxfp8" if how == "quantized" else None)
    (total.sum() + (0 * y.sum() if how == "zero gradient" else 0)).backward()
    assert x.grad.tolist() == residual.grad.tolist() == [[1, 1, 1, 1]]


def test_the_same_bits_every_time_and_at_any_stride(device):
    x, weight = leaf(3000, 1024, device=device), leaf(1024, dtype=torch.float32, device=device)
    y, d_out = fc.rms_norm(x, weight), torch.randn_like(x)
    d_x, d_weight = torch.autograd.grad(y, (x, weight), d_out, retain_graph=True)
    for _ in range(5):
        assert same_bits(torch.autograd.grad(y, weight, d_out, retain_graph=True)[0], d_weight)
    for view in (offset_copy(d_out), d_out.T.contiguous().T):
        assert same_bits(torch.autograd.grad(y, x, view, retain_graph=True)[0], d_x)
    assert same_bits(torch.autograd.grad(fc.rms_norm(x[:5], weight.detach()), x, d_out[:5])[0][:5], d_x[:5])


@pytest.mark.parametrize("shape", [(3, 0, 2520), (0, 4096), (4, 0)])
def test_no_rows_give_a_zero_weight_gradient(device, shape):
    x, weight = leaf(*shape, device=device), leaf(shape[-1], device=device)
    torch.full_like(weight, 7)  # leaves dirty memory for the allocator to hand out
    fc.rms_norm(x, weight).sum().backward()
    assert x.grad.shape == shape
    assert weight.grad.tolist() == [0] * shape[-1]


def test_what_autograd_does_not_follow(device):
    x = leaf(2, 64, device=device)
    with torch.no_grad():
        assert not fc.rms_norm(x).requires_grad
    [d_x] = torch.autograd.grad(fc.rms_norm(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        d_x.sum().backward()


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.ones(524289, 4096, dtype=BF16, device="cuda")
    weight = torch.ones(4096, device="cuda", requires_grad=True)
    d_out = torch.zeros_like(x)
    d_out[-1, ::2] = 2
    d_x, d_weight = torch.autograd.grad(fc.rms_norm(x.requires_grad_(), weight, 0), (x, weight), d_out)
    assert d_x[-1].tolist() == [1, -1] * 2048
    assert not d_x[:-1].any()
    assert d_weight.tolist() == [2, 0] * 2048
