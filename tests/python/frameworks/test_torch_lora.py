"""PEFT's and diffusers' adapters on quantized weights."""

import copy
import json

import falchion.torch as ft
import peft
import pytest
import torch
import transformers
from falchion.bench import _model
from falchion.cli import main
from safetensors.torch import load_file
from tiny_models import TOKENS, build, error, output
from torch import nn

pytestmark = pytest.mark.slow


def quantized(name, format="nvfp4"):
    ft.quantize_(model := build(name), format)
    return model


def trained(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def nudged(model, size):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, size)
    return model.eval()


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_lora_trains_saves_and_loads(name, device, tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(quantized(name).to(device)), config)
    assert trained(model) and all("lora_" in each for each in trained(model))
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=8,
        learning_rate=2e-2,
        bf16=True,
        gradient_checkpointing=True,
        use_cpu=device == "cpu",
        logging_steps=1,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": TOKENS[0], "labels": TOKENS[0]}])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] / 2
    assert all(parameter.any() for key, parameter in model.named_parameters() if "lora_B" in key)
    loaded = peft.PeftModel.from_pretrained(quantized(name).to(device), tmp_path / "checkpoint-8")
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()
    assert torch.equal(output(loaded, name), output(model, name))


@pytest.mark.parametrize(
    ("name", "options", "safe"), [("llama", {}, False), ("gpt2", {}, True), ("llama", {"use_dora": True}, False)]
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_merging_keeps_an_adapter_that_rounding_would_erase(name, options, safe):
    model = quantized(name)
    before = output(model, name)
    model = nudged(peft.get_peft_model(model, peft.LoraConfig(r=4, **options)), 1e-3)
    adapted = output(model, name)
    merged = model.merge_and_unload(safe_merge=safe)
    assert error(output(merged, name) - before, adapted - before) < 1e-2
    if name == "gpt2":  # a dense layer is saved as Conv1D has it
        fresh = quantized(name)
        fresh.load_state_dict(merged.state_dict())
        assert torch.equal(output(fresh, name), output(merged, name))
    assert ft.quantize_(merged, "nvfp4").share == ft.quantize_(quantized(name), "nvfp4").share


def test_a_quantized_head_and_experts_can_be_trained(tmp_path):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up", "experts.down"]}
    model = peft.get_peft_model(quantized("gpt_oss"), peft.LoraConfig(r=2, modules_to_save=["lm_head"], **targets))
    model(TOKENS, labels=TOKENS).loss.backward()
    moved = {name for name, each in model.named_parameters() if each.grad is not None and each.grad.any()}
    assert any("lm_head" in name for name in moved) and sum("experts" in name for name in moved) == 4
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.save_pretrained(tmp_path)
    ft.quantize_(base := build("gpt_oss"), "nvfp4", lambda _, name: not name.endswith(("lm_head", "router")))
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert error(output(loaded, "gpt_oss"), output(model, "gpt_oss")) < 1e-5


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "llama4_text", "nemotron_h"])
@pytest.mark.parametrize("order", ["quantize, then load", "load, then quantize"])
def test_adapters_of_experts_pass_between_dense_and_quantized_models(name, order, tmp_path):
    def with_exact_experts():
        model = build(name)
        for key, each in model.named_parameters():
            if "experts." in key and each.ndim == 3:
                each.data = each.data.sign() / 8
        return model

    def quantize(model):
        ft.quantize_(model, "mxfp4", lambda module, _: type(module).__name__.endswith("Experts"))
        return model

    targets = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
    dense = with_exact_experts()
    before = output(dense, name)
    dense = peft.get_peft_model(dense, peft.LoraConfig(r=2, target_modules=[], target_parameters=targets))
    expected = output(nudged(dense, 0.1), name)
    dense.save_pretrained(tmp_path)
    if order == "quantize, then load":
        model = peft.PeftModel.from_pretrained(quantize(with_exact_experts()), tmp_path, is_trainable=True)
    else:
        model = quantize(peft.PeftModel.from_pretrained(with_exact_experts(), tmp_path, is_trainable=True))
    assert error(output(model.eval(), name), expected) < 1e-4 < 1e-2 < error(before, expected)
    for each in model, dense:
        each(TOKENS, labels=TOKENS).loss.backward()
    assert trained(model) == trained(dense)
    assert peft.get_peft_model_state_dict(model).keys() == {*load_file(tmp_path / "adapter_model.safetensors")}
    assert all(error(model.get_parameter(key).grad, dense.get_parameter(key).grad) < 1e-3 for key in trained(model))
    assert all(each.down.format == "mxfp4" for each in model.modules() if isinstance(each, ft.Experts))
    merged = copy.deepcopy(model).merge_and_unload(safe_merge=name == "gpt_oss")
    assert error(output(merged, name), expected) < 1e-4
    assert merged.state_dict().keys() == build(name).state_dict().keys()
    assert dict(merged.named_buffers()).keys() == dict(build(name).named_buffers()).keys()


def test_quantizing_leaves_adapters_dense_and_trainable():
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=["down_proj"])
    model = peft.get_peft_model(build("mistral"), config)
    before = trained(model)
    summary = ft.quantize_(model, "nvfp4", lambda module, _: isinstance(module, nn.Linear))
    assert trained(model) == before and {summary.left[key.removesuffix(".weight")] for key in before} == {"adapter"}
    assert isinstance(model.base_model.model.model.layers[0].self_attn.q_proj.base_layer, ft.Linear)


def test_diffusers_loads_and_fuses_an_adapter(tmp_path):
    source, model = quantized("flux"), quantized("flux")
    before = output(model, "flux")
    source.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_v"]))
    adapted = output(nudged(source, 1e-2), "flux")
    source.save_lora_adapter(tmp_path)
    model.load_lora_adapter(tmp_path, prefix=None, use_safetensors=True)
    assert torch.equal(output(model, "flux"), adapted)
    fused = copy.deepcopy(model)
    fused.fuse_lora()
    assert error(output(fused, "flux") - before, adapted - before) < 1e-2


def test_bench_lora(device, capsys, monkeypatch):
    monkeypatch.setitem(_model._SHAPES, "cpu", _model._Shape(1, 64, 64, 2, 1, 64, prefill=8, context=2, steps=1))
    assert main(["bench", "lora", "--json", "--device", device]) == 0
    assert list(json.loads(capsys.readouterr().out)["values"]) == ["BF16", "nvfp4"]
