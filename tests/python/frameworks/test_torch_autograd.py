"""Gradients through linear layers and experts, eager and compiled."""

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


def stack(format, *shape, device="cpu", dtype=torch.float32):
    """A weight for Falchion, and its values."""
    dense = (torch.randn(shape, device=device) * 2 / max(shape[-1], 1) ** 0.5).to(dtype).requires_grad_()
    if format is None:
        return dense, dense
    q = fc.quantize(dense.detach(), format)
    return fc.pack(q), fc.dequantize(q)


def assert_same_gradients(y, leaves, reference, tolerance):
    """`reference` takes the leaves in FP64."""
    exact, d_y = [each.detach().double().requires_grad_() for each in leaves], torch.randn_like(y)
    expected = torch.autograd.grad(reference(*exact), exact, d_y.double(), materialize_grads=True)
    wanted = [index for index, each in enumerate(leaves) if each.requires_grad]
    for index, found in zip(wanted, torch.autograd.grad(y, [leaves[i] for i in wanted], d_y), strict=True):
        assert (found - expected[index]).norm() <= tolerance * expected[index].norm() + 1e-6, index


def check_grouped(device, dtype, format, activation, sizes, spare, shared_bias, n, k):
    offsets = torch.tensor(sizes, device=device).cumsum(0).int()
    w, values = stack(format, len(sizes), n, k, device=device, dtype=dtype)
    x = leaf(device, sum(sizes) + spare, k, dtype=dtype)
    bias = leaf(device, *([] if shared_bias else [len(sizes)]), n, dtype=dtype)

    def reference(x, w, bias):
        groups = torch.arange(len(sizes), device=device).repeat_interleave(torch.tensor(sizes, device=device))
        z = (w[groups] @ x[: len(groups), :, None])[..., 0] + (bias if shared_bias else bias[groups])
        return torch.nn.functional.pad(ACTIVATIONS[activation](z), (0, 0, 0, spare))

    y = fc.grouped_linear(x, w, offsets, bias, activation=activation)
    assert_same_gradients(y, [x, values, bias], reference, 1e-4 if dtype == torch.float32 else 1e-2)


def check_moe(device, dtype, format, activation, leading, top_k, on_input, shared_bias, n, k):
    width = ACTIVATIONS[activation](torch.zeros(n)).shape[0]
    (gate_up, first), (down, second) = (stack(format, 3, *s, device=device, dtype=dtype) for s in ((n, k), (k, width)))
    x, shares = leaf(device, *leading, k, dtype=dtype), leaf(device, *leading, top_k, dtype=dtype)
    biases = [leaf(device, *([] if shared_bias else [3]), size, dtype=dtype) for size in (n, k)]
    ids = torch.randint(-1, 4, shares.shape, device=device)  # -1 and 3 name no expert
    shares.data[(ids < 0) | (ids > 2)] = torch.nan

    def reference(x, shares, first, second, *biases):
        y = x * 0
        for expert in range(3):
            b, c = (bias if shared_bias else bias[expert] for bias in biases)
            for choice in range(top_k):
                chosen = ids[..., choice, None] == expert
                share = shares[..., choice, None].where(chosen, 0)
                result = ACTIVATIONS[activation]((x * share if on_input else x) @ first[expert].T + b)
                y = y + (result @ second[expert].T + c) * (chosen if on_input else share)
        return y

    options = {"activation": activation, "gate_up_bias": biases[0], "down_bias": biases[1]}
    y = fc.moe(x, gate_up, down, ids, shares, weights_on_input=on_input, **options)
    assert_same_gradients(y, [x, shares, first, second, *biases], reference, 1e-4 if dtype == torch.float32 else 1.5e-2)


formats, activations = st.sampled_from([None, *ALL_FORMATS]), st.sampled_from(list(ACTIVATIONS))
widths = st.integers(1, 20).map(lambda quarter: 4 * quarter)


@given(
    formats,
    activations,
    st.lists(st.integers(0, 4), min_size=1, max_size=4),
    st.integers(0, 2),
    st.booleans(),
    widths,
    widths,
)
def test_any_groups(format, activation, sizes, spare, shared_bias, n, k):
    torch.manual_seed(0)
    check_grouped("cpu", torch.float32, format, activation, sizes, spare, shared_bias, n, k)


@given(
    formats,
    activations,
    st.lists(st.integers(0, 4), max_size=2),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
    widths,
    widths,
)
def test_any_mixture(format, activation, leading, top_k, on_input, shared_bias, n, k):
    torch.manual_seed(0)
    check_moe("cpu", torch.float32, format, activation, leading, top_k, on_input, shared_bias, n, k)


@pytest.mark.parametrize(("format", "activation"), [("mxfp4", "gpt_oss_swiglu"), ("nvfp4", "swiglu"), (None, "gelu")])
def test_groups_and_mixtures_in_bf16(device, format, activation):
    check_grouped(device, BF16, format, activation, [9, 0, 40], 3, False, 256, 192)
    check_moe(device, BF16, format, activation, [2, 20], 2, activation == "swiglu", False, 256, 192)


def routed_layer(device):
    gate_up, down = (fc.pack(fc.quantize(leaf(device, 2, n, 128) / 8, "nvfp4")) for n in (256, 128))
    offsets, ids = torch.tensor([2, 5], dtype=torch.int32, device=device), torch.randint(2, (6, 2), device=device)

    def layer(x, bias):
        y = fc.moe(x, gate_up, down, ids, x[:, :2], activation="gpt_oss_swiglu", swiglu_limit=1.0, down_bias=bias)
        return fc.grouped_linear(y, down, offsets, bias, activation="silu")

    return layer, (leaf(device, 6, 128), leaf(device, 2, 128))


def test_compiled_gradients_of_experts(device):
    layer, leaves = routed_layer(device)
    found, expected = (torch.autograd.grad(run(*leaves).sum(), leaves) for run in (compiled(layer), layer))
    torch.testing.assert_close(found, expected)
    (d_x,) = torch.autograd.grad(layer(*leaves).sum(), leaves[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="the second derivative of"):
        d_x.sum().backward()


def test_the_gradient_stops_where_the_activation_clamps():
    x, identity = torch.tensor([[0.5, 0.5, 3.0, 3.0]], requires_grad=True), torch.eye(4)[None]
    routing = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1)
    fc.moe(x, identity, identity[:, :2, :2], *routing, activation="gpt_oss_swiglu", swiglu_limit=2.0).sum().backward()
    assert (x.grad != 0).tolist() == [[True, True, False, False]]


@pytest.mark.gpu
def test_the_backward_pass_of_experts_never_waits_for_the_gpu():
    layer, leaves = routed_layer("cuda")
    layer(*leaves).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(*leaves).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
