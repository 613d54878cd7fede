"""Checkpoints that the producers' own packages wrote."""

import json
import shutil
from pathlib import Path

import falchion as fc
import pytest
import torch
import transformers
from checkpoint_files import error_between, has_usual_error, same_bytes, save, seeded_weight, small_model
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from falchion.checkpoints._reader import Checkpoint
from safetensors.torch import load_file

EXPORTS = Path(__file__).parent / "modelopt_exports"
PROJECTIONS = ["q", "k", "v", "o", "gate", "up", "down"]
PRESETS = {
    "NVFP4": "nvfp4",
    "NVFP4A16": "nvfp4",
    "MXFP4": "mxfp4",
    "MXFP8": "mxfp8",
    "FP8_BLOCK": "fp8_128x128",
    "FP8_DYNAMIC": "fp8_row",
    "FP8": "fp8_tensor",
}


def quantized_in(checkpoint):
    tensors = {name: checkpoint.load(name) for name in checkpoint.names()}
    return {name: q for name, q in tensors.items() if isinstance(q, fc.QuantizedTensor)}


def formats_in(checkpoint):
    return {name.split(".")[-2].removesuffix("_proj"): q.format for name, q in quantized_in(checkpoint).items()}


def observe(module):
    """What llm-compressor's min-max observer does."""
    weight, arguments = module.weight.data, module.quantization_scheme.weights
    rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    rows = weight.shape[0] if arguments.strategy == "tensor" else min(rows, weight.shape[0])
    largest = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).abs().amax((1, 3))
    divisor = None
    if hasattr(module, "weight_global_scale"):
        divisor = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero_point = calculate_qparams(-largest, largest, arguments, global_scale=divisor)
    module.weight_scale.data = scale.reshape(module.weight_scale.shape).to(module.weight_scale.dtype)
    module.weight_zero_point.data = zero_point.reshape(module.weight_zero_point.shape)


def compress(folder, groups, ignore=("lm_head",), shard_size="1GB"):
    model = small_model()
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            observe(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    compressor.update_config(folder)
    return model, compressor


@pytest.mark.parametrize(("preset", "format"), PRESETS.items())
def test_compressed_tensors(tmp_path, preset, format):
    model, compressor = compress(tmp_path, {preset: ["Linear"]})
    checkpoint = Checkpoint(tmp_path)
    assert set(checkpoint.names()) == set(small_model().state_dict())
    assert formats_in(checkpoint) == dict.fromkeys(PROJECTIONS, format)
    assert checkpoint.config["hidden_size"] == 128 and "quantization_config" not in checkpoint.config

    stored = load_file(tmp_path / "model.safetensors")
    compressor.decompress_model(model)
    for name, q in quantized_in(checkpoint).items():
        assert same_bytes(q.data, stored.get(f"{name}_packed", stored.get(name)))
        assert has_usual_error(q, seeded_weight(name, q.shape))
        assert error_between(q, model.state_dict()[name]) < 3e-3  # theirs is rounded to BF16


def test_compressed_tensors_mixed_and_sharded(tmp_path):
    groups = {"FP8_BLOCK": ["re:.*attn.*proj"], "NVFP4A16": ["re:.*(gate|up)_proj"], "MXFP4A16": ["re:.*down_proj"]}
    compress(tmp_path, groups, ignore=["re:.*o_proj"], shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    checkpoint = Checkpoint(tmp_path)
    attention = dict.fromkeys("qkv", "fp8_128x128")
    assert formats_in(checkpoint) == {**attention, "gate": "nvfp4", "up": "nvfp4", "down": "mxfp4"}
    assert all(has_usual_error(q, seeded_weight(name, q.shape)) for name, q in quantized_in(checkpoint).items())
    ignored = "model.layers.0.self_attn.o_proj.weight"
    assert torch.equal(checkpoint.load(ignored), seeded_weight(ignored, (128, 128)))


def test_compressed_tensors_presets_of_integers(tmp_path):
    groups = {"W4A16": ["re:.*attn.*proj"], "W8A16": ["re:.*(gate|up)_proj"], "W8A8": ["re:.*down_proj"]}
    model, compressor = compress(tmp_path, groups)
    checkpoint, mlp = Checkpoint(tmp_path), {"gate": "int8_1x128", "up": "int8_1x128", "down": "int8_row"}
    assert formats_in(checkpoint) == dict.fromkeys("qkvo", "int4_1x128") | mlp
    compressor.decompress_model(model)
    for name, q in quantized_in(checkpoint).items():
        assert torch.equal(fc.dequantize(q, torch.bfloat16), model.state_dict()[name])


@pytest.mark.parametrize("without", [None, "hf_quant_config.json", "quantization_config"])
@pytest.mark.parametrize("export", ["nvfp4", "fp8_tensor", "mxfp4", "mixed"])
def test_modelopt(tmp_path, export, without):
    folder = shutil.copytree(EXPORTS / export, tmp_path / export)
    config = json.loads((folder / "config.json").read_bytes())
    if without == "quantization_config":
        del config[without]
        (folder / "config.json").write_text(json.dumps(config))
    elif without:
        (folder / without).unlink()

    checkpoint = Checkpoint(folder)
    mixed = ["fp8_row", "fp8_row", "fp8_row", "mxfp8", "nvfp4", "nvfp4", "fp8_128x128"]
    assert formats_in(checkpoint) == dict(zip(PROJECTIONS, mixed if export == "mixed" else [export] * 7, strict=True))
    assert len(checkpoint.names()) == 12 and all(name.endswith(".weight") for name in checkpoint.names())
    stored = load_file(folder / "model.safetensors")
    for name, q in quantized_in(checkpoint).items():
        assert same_bytes(q.data, stored[name])
        assert has_usual_error(q, seeded_weight(name, q.shape))


def test_fp8_blocks_as_transformers_quantizes_them(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config, name = transformers.FineGrainedFP8Config(), "model.layers.0.mlp.up_proj.weight"
    weight = seeded_weight(name, (256, 384)) * torch.tensor([1, 8, 64]).repeat_interleave(128)
    tensors = Fp8Quantize(FineGrainedFP8HfQuantizer(config)).convert({name: [weight]})
    checkpoint = Checkpoint(save(tmp_path, tensors, config.to_dict()))
    assert checkpoint.names() == [name]
    assert checkpoint.load(name).format == "fp8_128x128"
    assert has_usual_error(checkpoint.load(name), weight)


def test_gpt_oss_as_transformers_reads_it(tmp_path):
    model = small_model("gpt_oss", hidden_size=96, intermediate_size=64, num_local_experts=3, num_experts_per_tok=2)
    tensors = model.state_dict()
    experts = [f"model.layers.0.mlp.experts.{name}" for name in ("down_proj", "gate_up_proj")]
    for name in experts:
        count, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(115, 130, (count, n, k // 32), dtype=torch.uint8)
    save(tmp_path, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, **model.config.to_dict())

    dequantized = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=dequantized).state_dict()
    checkpoint = Checkpoint(tmp_path)
    assert set(checkpoint.names()) == set(theirs)
    assert [q.shape for q in quantized_in(checkpoint).values()] == [(3, 96, 64), (3, 128, 96)]
    for name in experts:
        assert torch.equal(fc.dequantize(checkpoint.load(name)), theirs[name].float().mT)
