"""Checkpoints in each layout, and dense ones that are quantized as they load, against transformers."""

import copy
import pickle

import pytest
import torch
from engines import Engine, forked
from layouts import LAYOUTS, TOLERANCE, Checkpoint


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "gpt-oss"])
@forked
def test_a_stored_checkpoint_runs_with_its_own_values(layout, tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen3_moe", layout)
    engine = Engine(checkpoint.folder)
    assert len(engine.taken()) == 7
    assert checkpoint.error(engine.logprobs()) < TOLERANCE
    weights_only = layout in ("compressed nvfp4", "compressed mxfp4")
    [line] = engine.log
    assert line.startswith("Falchion runs 7 layers")
    assert ("precision exact" in line) == (weights_only or layout == "compressed mixed")
    assert ("precision fp8" in line) == (not weights_only)


@pytest.mark.parametrize(
    ("model", "layout", "layers"),
    [("llama", "compressed nvfp4", 8), ("gpt_oss", "gpt-oss", 2), ("glm4_moe", "compressed nvfp4", 9)],
)
@forked
def test_biases_gpt_oss_and_shared_experts(model, layout, layers, tmp_path):
    checkpoint = Checkpoint(tmp_path, model, layout)
    engine = Engine(checkpoint.folder)
    assert len(engine.taken()) == layers
    assert checkpoint.error(engine.logprobs()) < TOLERANCE


@pytest.mark.parametrize(
    ("model", "format"),
    [("qwen3_moe", None), ("llama", "mxfp4"), ("qwen3_moe", "fp8_128x128"), ("gpt_oss", None), ("gemma2", "fp8_row")],
)
@forked
def test_a_dense_checkpoint_is_quantized_as_it_loads(model, format, tmp_path):
    checkpoint = Checkpoint(tmp_path, model, format or "nvfp4")
    engine = Engine(checkpoint.folder, format and {"format": format})
    assert checkpoint.error(engine.logprobs()) < TOLERANCE
    assert "lm_head" not in engine.taken()


@forked
def test_only_one_layer_is_dense_at_a_time(tmp_path, monkeypatch):
    from falchion.vllm import _linear

    layers, dense = [], []
    create, take = _linear.FalchionLinearMethod.create_weights, _linear.take_dense

    def create_and_note(method, layer, *args, **kwargs):
        layers.append(layer)
        create(method, layer, *args, **kwargs)

    def count_and_take(*args):
        dense.append(sum(not layer.weight.is_meta and layer.weight.numel() > 0 for layer in layers))
        return take(*args)

    monkeypatch.setattr(_linear.FalchionLinearMethod, "create_weights", create_and_note)
    monkeypatch.setattr(_linear, "take_dense", count_and_take)
    Engine(Checkpoint(tmp_path, "llama", "nvfp4").folder)
    assert dense == [1] * 8


@pytest.mark.parametrize("layout", ["compressed nvfp4", "nvfp4"])
@forked
def test_the_dummy_loader(layout, tmp_path):
    engine = Engine(Checkpoint(tmp_path, "qwen3_moe", layout).folder, load_format="dummy")
    assert len(engine.taken()) == 7
    assert engine.logprobs().isfinite().all()


@forked
def test_the_config_stays_vllms_own_and_brings_kv_cache_scales_to_attention(tmp_path):
    from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8Config

    names = [f"model.layers.{layer}.self_attn.{x}_proj.{x}_scale" for layer in (0, 1) for x in "kv"]
    scales = {name: torch.tensor(0.25 * (i + 1)) for i, name in enumerate(names)}
    engine = Engine(Checkpoint(tmp_path, "llama", "modelopt fp8", extra=scales).folder, kv_cache_dtype="fp8")
    attention = engine.modules()["model.layers.1.self_attn.attn"]
    assert (float(attention._k_scale), float(attention._v_scale)) == (0.75, 1.0)
    config = engine.llm.llm_engine.vllm_config.quant_config
    for each in (pickle.loads(pickle.dumps(config)), copy.deepcopy(config)):
        assert type(each) is type(config) and isinstance(each, ModelOptFp8Config)
        assert (each.get_name(), each.exclude_modules) == ("modelopt", config.exclude_modules)
