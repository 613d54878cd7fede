"""quantize_ on models of many architectures, tiny and real. Each must equal its dense self with the same values."""

import copy
import inspect
import logging
import statistics

import falchion as fc
import falchion.torch as ft
import pytest
import torch
import transformers
from tiny_models import ARCHITECTURES, build, error, inputs, output
from torch import nn
from transformers.pytorch_utils import Conv1D

pytestmark = pytest.mark.slow

EXPECTED_REASONS = "embedding", "shares its weight", "routes tokens"


def rounded(matrices, format, **options):
    return torch.stack([fc.dequantize(fc.quantize(each, format, **options)) for each in matrices])


def quantized_beside_dense(model, format):
    """The second model has the first one's values. Only a global scale, which layers share, is taken from the first."""
    dense = copy.deepcopy(model)
    summary = ft.quantize_(model, format)
    for name, module in dense.named_modules():
        if not isinstance(model.get_submodule(name), ft.Linear | ft.Experts):
            continue
        flipped = isinstance(module, Conv1D) or getattr(module, "is_transposed", "Llama4TextExp" in str(type(module)))
        for key, weight in module.named_parameters(recurse=False):
            if not key.endswith("bias"):
                view = weight.data.mT if flipped else weight.data
                if view.ndim == 3:
                    view.copy_(rounded(view, format))
                else:
                    global_scale = fc.unpack(model.get_submodule(name).weight).global_scale
                    view.copy_(rounded([view], format, global_scale=global_scale)[0])
    return dense, summary


@pytest.mark.parametrize("name", [*ARCHITECTURES, "flux"])
def test_an_architecture(name, device):
    model = build(name).to(device)
    before = output(model, name)
    dense, summary = quantized_beside_dense(model, "nvfp4")
    assert error(output(model, name), output(dense, name)) < 1e-4 < error(output(model, name), before)
    for key, module in dense.named_modules():
        ours = model.get_submodule(key)
        if isinstance(module, nn.Linear | Conv1D) or type(module).__name__.endswith("Experts"):
            assert isinstance(ours, ft.Linear | ft.Experts) or summary.left[key] in EXPECTED_REASONS, key
        if isinstance(ours, ft.Experts | ft.RMSNorm):
            assert [*inspect.signature(ours.forward).parameters] == [*inspect.signature(module.forward).parameters]
    assert summary.share > 0.6
    assert summary.total_bytes == sum(parameter.nbytes for parameter in dense.parameters())


@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt_oss", "gpt2", "llama4_text", "nemotron_h", "mamba", "t5"])
def test_a_model_with_no_dense_weights_in_bf16(name, device):
    model = build(name, torch.bfloat16).to(device)
    dense, _ = quantized_beside_dense(model, "nvfp4")
    with torch.device("meta"):
        hollow = build(name, torch.bfloat16)
        ft.quantize_(hollow, "nvfp4")
    state = model.state_dict()
    described = [{key: (t.shape, t.dtype) for key, t in each.items()} for each in (state, hollow.state_dict())]
    assert described[0] == described[1]
    hollow = copy.deepcopy(hollow)
    hollow.load_state_dict(state, assign=True)
    for key, buffer in model.named_buffers():  # those that no state holds
        hollow.get_submodule(key.rpartition(".")[0])._buffers[key.rpartition(".")[2]] = buffer
    with torch.inference_mode():
        assert torch.equal(output(hollow, name), output(model, name))
    errors = list(map(error, *(output(each, name).flatten(0, -2) for each in (model, dense))))
    assert statistics.median(errors) < 0.1  # in BF16 a near tie may send a token to another expert


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "llama4_text", "falcon", "phimoe"])
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_loads_from_when_only_plain_linear_layers_were_quantized(name, assign):
    """As 0.1.0 saved it: other layers dense, in their own names and layouts."""
    old, new = build(name), build(name)
    for parameter in old.parameters():
        parameter.data.mul_(2)
    ft.quantize_(old, "mxfp4", lambda module, key: type(module) is nn.Linear and key.endswith("proj"))
    ft.quantize_(new, "mxfp4", lambda module, key: "head" not in key)
    new.load_state_dict(state := old.state_dict(), assign=assign)
    assert error(output(new, name), output(old, name)) < 1e-4
    saved = new.state_dict()
    assert saved.keys() == state.keys() and all(torch.equal(saved[key], state[key]) for key in state)
    for model in old, new:
        ft.quantize_(model, "mxfp4", lambda module, key: "head" not in key)
    assert torch.equal(output(new, name), output(old, name))


def test_a_state_loads_from_when_a_router_was_quantized():
    def model():
        router = nn.Sequential(nn.Linear(32, 4))
        return nn.ModuleDict({"router": router, "experts": nn.Linear(32, 32)})

    old, new, x = model(), model(), torch.randn(3, 32)
    ft.quantize_(old, "nvfp4", lambda *_: True)
    assert ft.quantize_(new, "nvfp4").left == {"router.0": "routes tokens"}
    new.load_state_dict(old.state_dict())
    torch.testing.assert_close(new.router(x), old.router(x))


@pytest.mark.parametrize(
    ("name", "change", "activation"),
    [
        ("gpt_oss", {"limit": 0.5}, "gpt_oss_swiglu"),
        ("gpt_oss", {"alpha": 1.0}, None),
        ("mixtral", {"act_fn": nn.GELU()}, "geglu"),
        ("mixtral", {"act_fn": nn.GELU("tanh")}, "geglu_tanh"),
        ("mixtral", {"act_fn": nn.Hardswish()}, None),
    ],
)
def test_experts_keep_their_activation(name, change, activation, device):
    model = build(name, num_hidden_layers=1).to(device)
    experts = model.model.layers[0].mlp.experts
    for key, value in change.items():
        setattr(experts, key, value)
    dense, _ = quantized_beside_dense(model, "mxfp4")
    assert isinstance(experts, ft.Experts) and experts.activation == activation
    assert error(output(model, name), output(dense, name)) < 1e-4


@pytest.mark.parametrize(
    ("name", "norm", "offset"),
    [
        ("mistral", "model.norm", 0),
        ("gemma2", "model.norm", 1),
        ("t5", "encoder.final_layer_norm", None),  # its result has the weight's type
        ("cohere", "model.norm", None),  # it subtracts the mean
    ],
)
def test_a_norm_is_swapped_only_if_ours_computes_the_same(name, norm, offset):
    model = build(name)
    state = torch.get_rng_state()
    ft.quantize_(model, "mxfp8", lambda _, key: key == norm)
    assert getattr(model.get_submodule(norm), "weight_offset", None) == offset
    assert torch.equal(torch.get_rng_state(), state)


def test_a_norm_that_is_kept_in_fp32_still_gives_fp32():
    model = build("mistral", torch.bfloat16)
    model.model.norm.float(), model.lm_head.float()
    ft.quantize_(model, "mxfp8", lambda _, key: key != "lm_head")
    assert model(**inputs("mistral")).logits.dtype == torch.float32


def test_the_summary(caplog):
    model = nn.ModuleDict(
        {"a": nn.Linear(32, 32, False), "b": nn.Embedding(8, 32), "c": nn.Conv1d(32, 24, 1, bias=False)}
    )
    with caplog.at_level(logging.WARNING, "falchion"):
        summary = ft.quantize_(model, "nvfp4")
    assert (summary.share, summary.left) == (0.5, {"b": "embedding", "c": "Conv1d is not supported"})
    assert caplog.messages[0].splitlines() == [
        "Quantized 50.0% of 8,192 bytes of parameters.",
        "  37.5% left, Conv1d is not supported: c",
        "  12.5% left, embedding: b",
    ]
    assert ft.quantize_(model, "mxfp8").share == 0.5 and model.a.weight.format == "nvfp4"


REAL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", torch.float32),
    "openai-community/gpt2": ("AutoModelForCausalLM", torch.float32),
    "google/flan-t5-small": ("AutoModelForSeq2SeqLM", torch.float16),  # overflows unless `wo` computes in FP32
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", torch.float32),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="it downloads a model, to run on the CPU")
@pytest.mark.parametrize("name", REAL)
@torch.no_grad()
def test_a_real_model(name):
    auto, dtype = REAL[name]
    model = getattr(transformers, auto).from_pretrained(name, dtype=dtype)
    dense, summary = quantized_beside_dense(model, "mxfp8")
    given = inputs("t5" if "t5" in name else "llama")
    if "whisper" in name:
        given = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": given["input_ids"]}
    got, expected = model(**given).logits[0].float(), dense.float()(**given).logits[0]
    assert max(map(error, got, expected)) < (1e-4 if dtype == torch.float32 else 2e-2)
    assert summary.share > 0.4
