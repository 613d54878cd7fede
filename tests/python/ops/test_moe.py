"""moe: routing, the two products and the weighted sum."""

import falchion as fc
import numpy as np
import pytest
import torch
from falchion._ops.call import Call
from falchion._ops.native import native
from hypothesis import given
from hypothesis import strategies as st
from layers import GATED, assert_moe, moe_reference, on_every_kernel, operand
from reference import offset_copy, same_bits

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Layer:
    def __init__(self, device, kind="mxfp4", experts=8, width=96, hidden=64, out=None, activation="gpt_oss_swiglu"):
        rows = 2 * hidden if activation in GATED else hidden
        self.gate_up, self.first = operand(kind, experts, rows, width, device=device, packed=True, size=width**-0.5)
        self.down, self.second = operand(kind, experts, out or width, hidden, device=device, packed=True)
        self.biases = [torch.randn(values.shape[:2], device=device).to(BF16) for values in (self.first, self.second)]
        self.activation = activation

    def __call__(self, x, ids, weights):
        options = {"activation": self.activation, "gate_up_bias": self.biases[0], "down_bias": self.biases[1]}
        return fc.moe(x, self.gate_up, self.down, ids, weights, **options)

    def assert_matches(self, x, ids, weights):
        y = self(x, ids, weights)
        assert y.dtype == x.dtype
        assert_moe(y, moe_reference(x, self.first, self.second, ids, weights, self.activation, *self.biases))


def choose(*shape, experts, top_k, device):
    logits, ids = torch.randn(*shape, experts, device=device).topk(top_k)
    return ids, logits.softmax(-1)


def scaling_layer(x, ids, weights, experts):
    """Expert e multiplies by 1 + e % 251, so with small integers every step is exact."""
    eye = torch.eye(x.shape[-1], device=x.device)
    gains = 1.0 + torch.arange(experts, device=x.device) % 251
    y = fc.moe(x, eye.expand(experts, -1, -1), eye * gains[:, None, None], ids, weights, activation=None)
    valid = (ids >= 0) & (ids < experts)
    assert torch.equal(y, x * (weights * (1 + ids % 251)).where(valid, 0).sum(-1, keepdim=True))


def small_integers(*shape, device):
    return torch.randint(-8, 9, shape, device=device).float()


@pytest.mark.parametrize("tokens", [1, 37])
@on_every_kernel
def test_matches_fp64(any_generation, tokens):
    x = torch.randn(tokens, 96, device=any_generation).to(BF16)
    Layer(any_generation).assert_matches(x, *choose(tokens, experts=8, top_k=4, device=any_generation))


@pytest.mark.parametrize(
    ("kind", "dtype", "activation"), [("nvfp4", BF16, "swiglu"), (FP16, FP16, "swiglu"), (FP32, FP32, "gelu")]
)
def test_other_layers(device, kind, dtype, activation):
    """No width is a whole vector, there are leading dimensions, and the choices are slices."""
    layer = Layer(device, kind, width=50, hidden=22, out=37, activation=activation)
    ids, weights = choose(2, 9, experts=8, top_k=7, device=device)
    x = torch.randn(9, 2, 50, device=device).to(dtype).transpose(0, 1)
    layer.assert_matches(x, ids.int()[:, :, 1:], weights.to(dtype)[:, :, :6])


def test_rows_wider_than_a_cta_takes_at_once(device):
    layer, (ids, weights) = Layer(device, experts=2, width=4160), choose(3, experts=2, top_k=2, device=device)
    x = torch.randn(3, 4160, device=device).to(BF16)
    layer.assert_matches(x, ids, weights)
    assert same_bits(layer(offset_copy(x), ids, weights), layer(x, ids, weights))


@pytest.mark.gpu
def test_a_layer_of_gpt_oss():
    layer = Layer("cuda", experts=32, width=2880, hidden=2880)
    for tokens in (1, 64):
        x = torch.randn(tokens, 2880, device="cuda").to(BF16)
        layer.assert_matches(x, *choose(tokens, experts=32, top_k=4, device="cuda"))


@given(
    tokens=st.sampled_from([0, 1, 2, 63, 256, 257, 1025]),
    top_k=st.integers(0, 5),
    experts=st.sampled_from([1, 2, 31, 33, 300]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_any_routing(device, tokens, top_k, experts, dtype):
    """Ids repeat within a token, and some are -1."""
    ids = torch.randint(-1, experts, (tokens, top_k), dtype=dtype, device=device)
    scaling_layer(small_integers(tokens, 8, device=device), ids, small_integers(tokens, top_k, device=device), experts)


@pytest.mark.parametrize(
    ("tokens", "experts", "used"), [(128, 2000, 2000), (129, 2000, 2000), (16411, 1031, 1031), (5000, 3, 1)]
)
def test_many_slots_and_experts(device, tokens, experts, used):
    ids = torch.randint(experts - used, experts, (tokens, 8), device=device)
    scaling_layer(small_integers(tokens, 8, device=device), ids, small_integers(tokens, 8, device=device), experts)


@pytest.mark.parametrize("kind", [FP16, "mxfp4"])
@pytest.mark.parametrize(
    ("gate_up", "down", "weights", "expected"),
    [
        (1, 32, [0.25], 32768),  # the expert gives 131072
        (1, 32, [1, -0.875], 16384),  # only the sum is in range
        (2048, 2**-13, [1], 1024),  # the activation is 131072
        (2**-12, 2**10, [2**10], 2**-4),  # with x of 2^-24, it is 2^-30
    ],
)
@on_every_kernel
def test_fp16_has_the_range_of_fp32_until_the_sum(any_generation, kind, gate_up, down, weights, expected):
    def full(value, *shape, dtype=FP16):
        return torch.full(shape, value, dtype=dtype, device=any_generation)

    matrices = [full(value, 2, 64, 64) for value in (gate_up, down)]
    if kind != FP16:
        matrices = [fc.pack(fc.quantize(matrix, kind)) for matrix in matrices]
    x = full(2**-24 if gate_up < 1 else 1, 3, 64)
    ids = full(1, 3, len(weights), dtype=torch.int32)
    y = fc.moe(x, *matrices, ids, torch.tensor([weights] * 3).to(any_generation, FP32), activation=None)
    assert torch.equal(y, full(expected, 3, 64))


@on_every_kernel
def test_fp16_rows_of_very_different_sizes_keep_their_biases(any_generation):
    layer = Layer(any_generation, FP16, width=50, hidden=1030, out=37, activation="relu")
    x = (torch.randn(40, 50) * 2.0 ** torch.arange(-30, 10)[:, None]).to(any_generation, FP16)
    ids, weights = choose(40, experts=8, top_k=2, device=any_generation)
    ids[::3, 0] = -1
    layer.assert_matches(x, ids, weights / 16)
    layer.assert_matches(x[:20], ids[:20], weights[:20])


def test_padded_tokens(device):
    layer, x = Layer(device), torch.randn(4, 96, device=device).to(BF16)
    nan = float("nan")
    ids = torch.tensor([[3, -1], [3, 3], [-1, -1], [5, 3]], device=device)
    weights = torch.tensor([[1, nan], [1, 1], [nan, nan], [0.5, 0.25]], device=device)
    x[1], x[2] = x[0], nan
    y = layer(x, ids, weights)
    assert torch.equal(y[1], 2 * y[0])
    assert (y[2] == 0).all()
    layer.assert_matches(x.nan_to_num(), ids, weights)
    assert same_bits(y, layer(x.nan_to_num(), ids, weights))


@pytest.mark.parametrize("tokens", [50, 700])
def test_ids_that_name_no_expert_are_skipped(device, tokens):
    choices = torch.tensor([0, 3, 4, -2, 2**31 - 1, -(2**31), 2**32 + 1, -(2**32) + 2], device=device)
    ids = choices[torch.randint(len(choices), (tokens, 3))]
    for given_ids in (ids, ids.int()):
        scaling_layer(small_integers(tokens, 8, device=device), given_ids, small_integers(tokens, 3, device=device), 4)


@pytest.mark.parametrize("tokens", [37, 400])
def test_the_same_bits_every_time(device, tokens):
    layer, x = Layer(device), torch.randn(tokens, 96, device=device).to(BF16)
    choices = choose(tokens, experts=8, top_k=4, device=device)
    first = layer(x, *choices)
    assert all(same_bits(layer(x, *choices), first) for _ in range(20))


@pytest.mark.gpu
def test_the_workspace_follows_the_slots_and_is_kept_to(monkeypatch):
    sizes = []

    def with_guards(call, name, *arguments):
        function = getattr(native, name)
        sizes.append(function(*arguments, None))
        whole = torch.full((sizes[-1] + 2002,), 255, dtype=torch.uint8, device="cuda")
        assert function(*arguments, whole[1001:-1001]) == 0
        assert (torch.cat([whole[:1001], whole[-1001:]]) == 255).all()

    monkeypatch.setattr(Call, "run_with_workspace", with_guards)
    x = torch.randn(4096, 96, device="cuda").to(BF16)
    for experts in (8, 256):
        Layer("cuda", experts=experts).assert_matches(x, *choose(4096, experts=experts, top_k=4, device="cuda"))
    assert sizes[1] < 1.1 * sizes[0] < 1.5 * 4096 * 4 * (96 + 64) * 2


def test_numpy():
    gate_up, down = np.ones((2, 4, 8), np.float32), np.ones((2, 3, 4), np.float32)
    ids, weights = np.array([[1, 0], [-1, 1]]), np.array([[1, 2], [3, 4]], np.float16)
    y = fc.moe(np.ones((2, 8), np.float32), gate_up, down, ids, weights, activation="relu")
    assert y.tolist() == [[96] * 3, [128] * 3]


@pytest.mark.parametrize(("tokens", "dtype"), [(9, BF16), (700, FP16)])
@on_every_kernel
def test_weights_on_the_input(any_generation, tokens, dtype):
    layer, x = Layer(any_generation, activation="swiglu"), torch.randn(tokens, 96, device=any_generation).to(dtype)
    ids, weights = choose(tokens, experts=8, top_k=2, device=any_generation)
    ids[0, 1], weights[0, 1] = -1, torch.nan
    y = fc.moe(x, layer.gate_up, layer.down, ids, weights, gate_up_bias=layer.biases[0], weights_on_input=True)
    inputs, ones = x.double()[:, None] * weights[..., None], torch.ones_like(weights)[..., None]
    each = moe_reference(inputs, layer.first, layer.second, ids[..., None], ones, "swiglu", layer.biases[0])
    assert_moe(y, each.sum(1))


@pytest.mark.parametrize("limit", [0.5, torch.inf])
@on_every_kernel
def test_another_limit(any_generation, limit):
    x = 8 * torch.randn(5, 64, device=any_generation).to(BF16)
    eye = torch.eye(64, device=any_generation, dtype=BF16)[None]
    ids, weights = choose(5, experts=1, top_k=1, device=any_generation)
    y = fc.moe(x, eye, eye[:, :32, :32], ids, weights, activation="gpt_oss_swiglu", swiglu_limit=limit)
    gate, up = x[:, ::2].double().clamp(max=limit), x[:, 1::2].double().clamp(-limit, limit)
    assert_moe(y, gate * torch.sigmoid(1.702 * gate) * (up + 1))


@pytest.mark.parametrize("limit", [0, -1, torch.nan])
def test_a_limit_is_positive(limit):
    eye = torch.eye(4)[None]
    with pytest.raises(ValueError, match="moe: swiglu_limit must be positive"):
        fc.moe(eye[0], eye, eye, *choose(4, experts=1, top_k=1, device="cpu"), activation=None, swiglu_limit=limit)


def test_the_options_reach_a_compiled_call(device):
    layer, x = Layer(device), torch.randn(9, 96, device=device).to(BF16)
    choices = choose(9, experts=8, top_k=2, device=device)

    def both(x):
        arguments = x, layer.gate_up, layer.down, *choices
        return [fc.moe(*arguments, activation="gpt_oss_swiglu", **more) for more in options]

    options = {"swiglu_limit": 0.5}, {"weights_on_input": True}
    assert all(map(same_bits, torch.compile(both, fullgraph=True, backend="eager")(x), both(x)))
