"""Gradients through linear layers, eager and compiled, and the operations that have none."""

import falchion as fc
import falchion.torch as ft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import ACTIVATIONS
from reference import ALL_FORMATS, relative_error, same_bits
from torch.distributed._functional_collectives import AsyncCollectiveTensor

BF16 = torch.bfloat16


def leaf(device, *shape, dtype=BF16):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_gradients(x, w, bias, activation, tolerance):
    """Compares the gradient of each dense argument with that of FP64 PyTorch on the dequantized values."""
    arguments = x, w, bias
    values = [fc.dequantize(fc.unpack(a)) if isinstance(a, fc.PackedWeight) else a for a in arguments]
    values = [fc.dequantize(a) if isinstance(a, fc.QuantizedTensor) else a for a in values]
    exact = [value.detach().double().requires_grad_() for value in values]
    y = fc.linear(x, w, bias, activation=activation)
    d_y = torch.randn_like(y)
    y.backward(d_y)
    ACTIVATIONS[activation](torch.nn.functional.linear(*exact)).backward(d_y.double())
    for ours, expected in zip(arguments, exact, strict=True):
        if torch.is_tensor(ours):
            assert (ours.grad.shape, ours.grad.dtype) == (ours.shape, ours.dtype)
            assert (ours.grad - expected.grad).norm() <= tolerance * expected.grad.norm() + 1e-6


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_through_a_packed_weight(device, activation):
    w = fc.pack(fc.quantize(torch.randn(128, 128, device=device) / 2, "nvfp4"))  # large enough to reach the clamps
    assert_gradients(leaf(device, 2, 3, 128), w, leaf(device, 128), activation, 1e-2)


def test_a_dense_weight_gets_its_gradient(device):
    assert_gradients(leaf(device, 2, 3, 128), leaf(device, 128, 128), leaf(device, 128), "silu", 1e-2)
    x = fc.quantize(leaf(device, 2, 3, 128).detach(), "mxfp8")
    assert_gradients(x, leaf(device, 128, 128), leaf(device, 128), None, 1e-2)


@given(
    st.sampled_from([None, *ALL_FORMATS]),
    st.booleans(),
    st.sampled_from(list(ACTIVATIONS)),
    st.lists(st.integers(0, 4), max_size=3),
    st.integers(0, 70),
    st.integers(0, 70),
)
def test_any_shape_format_and_activation(format, packed, activation, leading, half_n, half_k):
    torch.manual_seed(0)
    n, k = 2 * half_n, 2 * half_k
    x, w, bias = (leaf("cpu", *shape, dtype=torch.float32) for shape in ((*leading, k), (n, k), (n,)))
    if format:
        w = fc.pack(fc.quantize(w, format)) if packed else fc.quantize(w, format)
    assert_gradients(x, w, bias, activation, 1e-4)


def test_only_the_bias_needs_a_gradient(device):
    w, bias = fc.pack(fc.quantize(leaf(device, 128, 128), "nvfp4")), leaf(device, 128)
    fc.linear(leaf(device, 6, 128).detach(), w, bias).sum().backward()
    assert bias.grad.tolist() == [6] * 128


def test_a_weight_that_was_packed_in_inference_mode(device):
    x, q = leaf(device, 6, 128), fc.quantize(leaf(device, 128, 128), "nvfp4")
    with torch.inference_mode():
        w = fc.pack(q)
    assert same_bits(*(torch.autograd.grad(fc.linear(x, each).sum(), x)[0] for each in (w, fc.pack(q))))


def test_a_collectives_result_as_input_and_as_gradient():
    x, d_y, w = leaf("cpu", 6, 128), leaf("cpu", 6, 128).detach(), fc.pack(fc.quantize(leaf("cpu", 128, 128), "nvfp4"))
    for function in fc.rms_norm, lambda x: fc.linear(x, w):
        assert same_bits(function(AsyncCollectiveTensor(d_y)), function(d_y))
        assert same_bits(*(torch.autograd.grad(function(x), x, d)[0] for d in (AsyncCollectiveTensor(d_y), d_y)))


def test_a_changed_input_is_noticed(device):
    x = leaf(device, 6, 128) * 1
    y = fc.linear(x, fc.pack(fc.quantize(leaf(device, 128, 128), "nvfp4")), activation="silu")
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_compiled_gradients_are_the_eager_ones(device):
    w = fc.pack(fc.quantize(leaf(device, 128, 128), "nvfp4"))

    def block(x, residual, gain, bias, dense):
        y, total = fc.add_rms_norm(x, residual, gain)
        y = fc.linear(fc.rms_norm(fc.linear(y, w, bias, activation="silu")), dense)
        return y, total, fc.add_rms_norm(bias, dense[0], quantize="mxfp8")[1]

    ours = compiled(block, dynamic=True)
    for m in (6, 3):
        leaves = [leaf(device, *shape) for shape in ((m, 128), (m, 128), (128,), (128,), (128, 128))]
        d_results = [torch.randn_like(result) for result in block(*leaves)]
        found, expected = (torch.autograd.grad(run(*leaves), leaves, d_results) for run in (ours, block))
        assert all(map(same_bits, found, expected))


class LoRA(torch.nn.Module):
    def __init__(self, frozen, device):
        super().__init__()
        self.frozen = frozen
        self.a = torch.nn.Parameter(torch.randn(128, 4, device=device) / 11)
        self.b = torch.nn.Parameter(torch.zeros(4, 128, device=device))

    def forward(self, x):
        return self.frozen(x) + (x.float() @ self.a @ self.b).to(x.dtype)


@pytest.mark.parametrize("compile", [False, True])
def test_lora_learns_through_a_frozen_layer(device, compile):
    first, second = (ft.Linear(fc.quantize(leaf(device, 128, 128) / 11, "nvfp4")) for _ in range(2))
    student, teacher = (torch.nn.Sequential(LoRA(first, device), second) for _ in range(2))
    x = leaf(device, 6, 128).detach()
    with torch.no_grad():
        teacher[0].b.normal_(std=0.3)
        target = teacher(x).double()
    model = compiled(student) if compile else student
    optimizer, before = torch.optim.Adam(student.parameters(), 0.02), relative_error(student(x).detach(), target)
    for _ in range(60):
        optimizer.zero_grad()
        (model(x).float() - target.float()).square().mean().backward()
        optimizer.step()
    assert relative_error(student(x).detach(), target) < before / 3


def test_a_compiled_layer_saves_nothing_of_the_weights_size(device):
    layer, saved = ft.Linear(fc.quantize(leaf(device, 128, 128), "nvfp4"), activation="silu"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes) or tensor, lambda t: t):
        compiled(layer)(leaf(device, 6, 128))
    assert max(saved) <= layer.weight.nbytes


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("operation", ["grouped_linear", "moe"])
def test_a_missing_gradient_is_an_error_in_the_backward_pass(device, operation, compile):
    gate_up, down = (fc.pack(fc.quantize(leaf(device, 2, n, 128), "nvfp4")) for n in (256, 128))
    offsets = torch.tensor([2, 6], dtype=torch.int32, device=device)
    ids, x = torch.randint(2, (6, 2), device=device), leaf(device, 6, 128)

    def layer(x):
        if operation == "moe":  # only the routing weights need a gradient
            return x + fc.moe(x.detach(), gate_up, down, ids, x[:, :2])
        return x + fc.grouped_linear(x, down, offsets)

    y = (compiled(layer) if compile else layer)(x)
    assert same_bits(y.detach(), layer(x.detach()))
    with pytest.raises(NotImplementedError, match=f"{operation}: there is no backward pass"):
        y.sum().backward()
