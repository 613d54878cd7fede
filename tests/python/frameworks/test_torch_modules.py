"""The modules of falchion.torch, their state, and quantize_."""

import copy
import inspect
import io
import pickle

import falchion as fc
import falchion.torch as ft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import ALL_FORMATS, relative_error, same_bits, varied
from torch import nn
from torch.nn.utils import prune

BF16 = torch.bfloat16


def normal(device, *shape):
    return torch.randn(shape, device=device).to(BF16)


def linear(device, size=1.0):
    return ft.Linear(fc.quantize(normal(device, 128, 128) * size, "nvfp4"), normal(device, 128))


def experts(device):
    gate_up, down = (fc.quantize(normal(device, 2, n, 128), "nvfp4") for n in (256, 128))
    return ft.Experts(gate_up, down, gate_up_bias=normal(device, 2, 256), down_bias=normal(device, 2, 128))


def inputs(module, device):
    routing = torch.randint(-1, 2, (6, 2), device=device), normal(device, 6, 2)
    return normal(device, 6, 128), *(routing if isinstance(module, ft.Experts) else ())


def same_state(a, b):
    return a.keys() == b.keys() and all(same_bits(a[key], b[key]) for key in a)


def test_modules_are_their_functions(device):
    x, q, bias = normal(device, 6, 128), fc.quantize(normal(device, 128, 128), "nvfp4"), normal(device, 128)
    layer = ft.Linear(q, bias, activation="silu")
    assert same_bits(layer(x), fc.linear(x, fc.pack(q), bias, activation="silu"))
    assert repr(layer) == "Linear(in_features=128, out_features=128, bias=True, format=nvfp4, activation=silu)"
    norm = ft.RMSNorm(128, 1e-2, 1.0, device, BF16)
    assert same_bits(norm(x).detach(), fc.rms_norm(x, torch.zeros_like(bias), 1e-2, weight_offset=1.0))
    gate_up, down = normal(device, 2, 256, 128), fc.quantize(normal(device, 2, 128, 128), "nvfp4")
    mixture = ft.Experts(gate_up, down, down_bias=bias)
    x, *routing = inputs(mixture, device)
    assert same_bits(mixture(x, *routing), fc.moe(x, gate_up, fc.pack(down), *routing, down_bias=bias))
    assert set(mixture.state_dict()) == {"gate_up", "down", "down_scale", "down_scale_2", "down_bias"}


WRONG = {
    "Linear: weight must be a QuantizedTensor, but is Tensor": lambda x, q: ft.Linear(x[0]),
    r"Linear: weight must be \(N, K\), but has shape \(2, 4, 32\)": lambda x, q: ft.Linear(q),
    "Linear: weight must be made of PyTorch tensors": lambda x, q: ft.Linear(fc.quantize(x[0].numpy(), "mxfp4")),
    r"Linear: bias must have shape \(4,\)": lambda x, q: ft.Linear(fc.quantize(x[0], "mxfp4"), x[0, 0]),
    "Experts: gate_up has 2 experts but down has 1": lambda x, q: ft.Experts(q, x[:1]),
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments(message):
    x = torch.ones(2, 4, 32)
    with pytest.raises((TypeError, ValueError), match=message):
        WRONG[message](x, fc.quantize(x, "mxfp4"))


@given(st.sampled_from(ALL_FORMATS), st.integers(1, 140), st.integers(1, 140), st.booleans())
def test_the_state_is_the_plain_bytes_and_survives_casts(format, n, half_k, swizzled):
    values = varied(n, 2 * half_k)
    q = fc.quantize(values, format)
    layer = ft.Linear(fc.quantize(values, format, swizzled=swizzled and format.startswith(("mx", "nv"))))
    state = layer.half().to(BF16).type(torch.float16).double().state_dict()
    expected = {"weight": q.data, "weight_scale": q.scale.view(torch.uint8) if format.startswith("mx") else q.scale}
    assert same_state(state, expected | ({"weight_scale_2": q.global_scale} if format == "nvfp4" else {}))
    other = ft.Linear(fc.quantize(torch.zeros_like(values), format))
    other.load_state_dict(state)
    assert same_bits(other.weight.packed._buffer, layer.weight.packed._buffer)


@pytest.mark.parametrize("make", [linear, experts])
def test_moving(device, make):
    module = make("cpu")
    arguments, state = inputs(module, "cpu"), module.state_dict()
    expected = module(*arguments)
    moved = module.to(device, torch.float32)(*(argument.to(device) for argument in arguments))
    assert relative_error(moved.cpu(), expected.double()) < 1e-2
    assert same_state(module.to("cpu", BF16).state_dict(), state)
    assert all(
        value.is_meta and value.shape == state[key].shape for key, value in module.to("meta").state_dict().items()
    )
    with pytest.raises(RuntimeError, match="loads only with assign=True"):
        module.load_state_dict(state)
    module.to_empty(device="cpu").load_state_dict(state)
    assert same_bits(module(*arguments), expected)
    module.to("meta").load_state_dict(state, assign=True)
    assert same_bits(module(*arguments), expected)


@pytest.mark.parametrize("make", [linear, experts])
def test_loading_is_in_place(device, make):
    def addresses():
        return [part.data_ptr() for w in module._packed().values() for part in w.packed._tensors()]

    module, other = make(device), make(device)
    arguments, before = inputs(module, device), addresses()
    assert not same_bits(module(*arguments), other(*arguments))
    module.to(device).load_state_dict({key: value.cpu() for key, value in other.state_dict().items()})
    assert same_bits(module(*arguments), other(*arguments))
    assert addresses() == before


def test_sharing_memory_after_a_call():
    layer, other, x = linear("cpu"), linear("cpu"), normal("cpu", 6, 128)
    weight = layer.weight
    layer(x)
    layer.cpu().share_memory().load_state_dict(other.state_dict())
    assert same_bits(layer(x), other(x))
    assert same_bits(fc.linear(x, weight, layer.bias), other(x))


def test_one_global_scale_fills_those_of_the_rows():
    layer = ft.Linear(fc.quantize(normal("cpu", 128, 128), "nvfp4", global_scale=torch.ones(128)), torch.zeros(128))
    other, x = linear("cpu"), normal("cpu", 6, 128)
    layer.load_state_dict(other.state_dict() | {"weight_scale_2": other.state_dict()["weight_scale_2"].view(1)})
    assert same_bits(layer(x), other(x))


BAD_STATES = {
    "is not nvfp4: .* scale has shape": lambda s: s.update(weight_scale=s["weight_scale"][1:]),
    "is not nvfp4: .* data must be": lambda s: s.update(weight=torch.ones(128, 128)),
    "is not nvfp4: .* global_scale must be float32": lambda s: s.update(weight_scale_2=s["weight_scale_2"].half()),
    r"must have logical shape \(128, 128\)": lambda s: s.update({k: s[k][1:] for k in ("weight", "weight_scale")}),
    "weight_scale_2 must be one number or have shape": lambda s: s.update(weight_scale_2=torch.ones(128)),
    "weight_scale must be a tensor, but is list": lambda s: s.update(weight_scale=[]),
    r"bias must have shape \(128,\)": lambda s: s.update(bias=s["bias"][1:]),
    "but the state dict has": lambda s: s.pop("weight_scale_2"),
}


@pytest.mark.parametrize("message", BAD_STATES)
def test_a_bad_state_changes_nothing(message):
    model, state = nn.Sequential(linear("cpu")), linear("cpu", 3).state_dict()
    before = copy.deepcopy(model.state_dict())
    BAD_STATES[message](state)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict({f"0.{key}": value for key, value in state.items()}, strict=False)
    assert same_state(model.state_dict(), before)


def test_missing_and_unexpected_keys():
    layer, state = linear("cpu"), linear("cpu").state_dict()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match="Linear has the keys"):
        layer.load_state_dict(state | {"more": state["bias"]})
    assert same_state(layer.state_dict(), before)
    found = layer.load_state_dict({"bias": state["bias"], "more": state["bias"]}, strict=False)
    assert found == (["weight", "weight_scale", "weight_scale_2"], ["more"])
    assert same_state(layer.state_dict(), before | {"bias": state["bias"]})


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("make", [linear, experts])
def test_copies(device, make):
    module = make(device)
    arguments = inputs(module, device)
    expected = module(*arguments)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)), saved_and_loaded(module, weights_only=False)]
    copies.append(make(device))
    copies[-1].load_state_dict(saved_and_loaded(module.state_dict()))
    module.load_state_dict(make(device).state_dict())
    assert all(same_bits(other(*arguments), expected) for other in copies)


def kinds(model):
    return {name for name, module in model.named_modules() if isinstance(module, (ft.Linear, ft.RMSNorm, ft.Experts))}


def test_what_quantize_swaps():
    def model():
        shared, embedding, head = nn.Linear(32, 32), nn.Embedding(8, 32), nn.Linear(32, 8)
        head.weight = embedding.weight
        mixture = nn.ModuleDict({"gate": nn.Linear(32, 2), "experts": nn.ModuleList([nn.Linear(32, 32)])})
        swapped = {"a": shared, "b": shared, "gate": nn.Linear(32, 32), "norm": nn.RMSNorm(32), "mixture": mixture}
        others = {"embedding": embedding, "head": head, "plane": nn.RMSNorm((2, 32))}
        return nn.ModuleDict(swapped | others | {"encoder": nn.TransformerEncoderLayer(32, 2, 32)}).eval()

    ft.quantize_(usual := model(), "mxfp8")
    assert kinds(usual) == {"a", "gate", "norm", "mixture.experts.0"}
    assert usual.a is usual.b
    assert not usual.a.training
    ft.quantize_(chosen := model(), "mxfp8", lambda module, name: name in ("head", "embedding", "mixture.gate"))
    assert kinds(chosen) == {"head", "mixture.gate"}


@pytest.mark.parametrize("options", [{}, {"eps": 1e-3, "elementwise_affine": False}])
def test_a_swapped_norm_keeps_its_epsilon_and_weight(options):
    model, x = nn.Sequential(nn.RMSNorm(32, **options)), torch.randn(3, 32) * 1e-3
    expected, weight = model(x), model[0].weight
    ft.quantize_(model, "nvfp4")
    assert model[0].weight is weight
    torch.testing.assert_close(model(x), expected)


def test_a_refused_model_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(32, 33), nn.Linear(33, 2))
    with pytest.raises(ValueError, match=r"quantize_: 1\.weight: nvfp4 holds two codes in a byte"):
        ft.quantize_(model, "nvfp4")
    with pytest.raises(ValueError, match="quantize_: format must be one of"):
        ft.quantize_(model, "int4")
    with pytest.raises(ValueError, match="is itself a Linear"):
        ft.quantize_(model[0], "nvfp4")
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, but is list"):
        ft.quantize_(list(model), "nvfp4")
    model[1].double()
    with pytest.raises(TypeError, match=r"quantize_: 1\.weight must be float32, float16 or bfloat16, but is float64"):
        ft.quantize_(model, "mxfp8")
    assert not kinds(model)


@pytest.mark.parametrize("hook", [nn.utils.spectral_norm, lambda layer: prune.identity(layer, "weight")])
def test_a_weight_that_a_hook_computes_is_refused(hook):
    model = nn.Sequential(nn.Linear(32, 32), hook(nn.Linear(32, 2)))
    with pytest.raises(ValueError, match=r"quantize_: 1\.weight must be a parameter, but a hook computes it"):
        ft.quantize_(model, "mxfp8")
    assert not kinds(model)


def language_model(architecture):
    transformers = pytest.importorskip("transformers")
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"), 64)
    counts = dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts_per_tok"), 2)
    more = {"num_local_experts": 4, "num_hidden_layers": 1, "head_dim": 32, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(architecture, **sizes, **counts, **more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_a_transformers_model_matches_its_dequantized_self(architecture):
    model = language_model(architecture)
    for name, parameter in model.named_parameters():
        parameter.normal_(std=0.3)
        if name.endswith(("proj", "proj.weight")):  # values that MXFP8 holds exactly, along either axis
            parameter.mul_(16).round_().clamp_(-15, 15).div_(16)
    tokens = torch.randint(64, (2, 7))
    expected, before = model(tokens).logits, dict(model.named_modules())
    ft.quantize_(model, "mxfp8")
    torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=1e-4)
    assert kinds(model) == {name for name in before if name.endswith(("proj", "norm", "experts"))}
    for name in kinds(model):
        old, new = (inspect.signature(module.forward) for module in (before[name], model.get_submodule(name)))
        assert list(new.parameters) == list(old.parameters)
