"""Tiny checkpoints in each published layout, and what transformers makes of their dequantized weights."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import falchion as fc
import torch
import transformers
from engines import HAS_GPU, PROMPT, VOCABULARY
from falchion.checkpoints import _reader
from safetensors.torch import load_file, save_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "dtype": "bfloat16",
}
# Every token takes every expert, since rounding may change which of them come first.
_EXPERTS = {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 4, "mlp_only_layers": [0]}
MODELS = {
    "llama": {"attention_bias": True},
    "gemma2": {"tie_word_embeddings": True, "attn_logit_softcapping": None, "query_pre_attn_scalar": 128},
    "qwen3_moe": _EXPERTS,  # a dense layer, and then experts
    # Sigmoid routing, and a shared expert.
    "glm4_moe": {
        "moe_intermediate_size": 128,
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "first_k_dense_replace": 1,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 4, "swiglu_limit": 1.5},
}
# Fused projections differ in size, so that a scale that they shared would be wrong.
_GAINS = {"k_proj": 0.4, "v_proj": 2.5, "up_proj": 2.5, "down_proj": 0.7}


# Once, and not in each fork.
get_checkpoint_conversion_mapping("qwen3_moe")
for _kind in MODELS:
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[_kind]]


def _group(bits, strategy, tokens=False, **more):
    weights = {"num_bits": bits, "type": "float", "strategy": strategy, "symmetric": True, **more}
    if tokens is True:
        tokens = weights | {"dynamic": "local" if strategy == "tensor_group" else True}
    return {"targets": ["Linear"], "weights": weights, "input_activations": tokens or None}


def _compressed(format, *groups):
    named = {f"group_{i}": group for i, group in enumerate(groups)}
    ignore = ["lm_head", "re:.*mlp.gate$", "re:.*shared_expert_gate$"]
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": named, "ignore": ignore}


def _modelopt(algorithm, **more):
    described = {
        "quant_algo": algorithm,
        "exclude_modules": ["lm_head", "*mlp.gate"],
        "group_size": 16,
        "kv_cache_quant_algo": None,
        **more,
    }
    return {"producer": {"name": "modelopt", "version": "0.37.0"}, "quantization": described}


def _fp8_tokens(strategy, **more):
    return {"num_bits": 8, "type": "float", "strategy": strategy, "dynamic": strategy != "tensor", **more}


_ONE = torch.tensor(1.0)
_MX = {"group_size": 32, "scale_dtype": "torch.uint8"}
_BYTES = torch.uint8

# How a layer is stored: its format, and its tensors by their names' ends.
_TENSORS = {
    "nvfp4": (
        "nvfp4",
        lambda q: {
            "weight_packed": q.data.view(_BYTES),
            "weight_scale": q.scale,
            "weight_global_scale": 1 / q.global_scale[None],
        },
    ),
    "nvfp4_a4": ("nvfp4", lambda q: _TENSORS["nvfp4"][1](q) | {"input_global_scale": _ONE[None]}),
    "mxfp4": ("mxfp4", lambda q: {"weight_packed": q.data.view(_BYTES), "weight_scale": q.scale.view(_BYTES)}),
    "mxfp8": ("mxfp8", lambda q: {"weight": q.data, "weight_scale": q.scale.view(_BYTES)}),
    "rows": ("fp8_row", lambda q: {"weight": q.data, "weight_scale": q.scale}),
    "tensor": ("fp8_tensor", lambda q: {"weight": q.data, "weight_scale": q.scale, "input_scale": _ONE}),
    "blocks": ("fp8_128x128", lambda q: {"weight": q.data, "weight_scale": q.scale}),
    "deepseek": ("fp8_128x128", lambda q: {"weight": q.data, "weight_scale_inv": q.scale}),
    "modelopt": (
        "nvfp4",
        lambda q: {
            "weight": q.data.view(_BYTES),
            "weight_scale": q.scale,
            "weight_scale_2": q.global_scale,
            "input_scale": _ONE,
        },
    ),
}


class Layout(NamedTuple):
    config: dict
    stored: str
    attention: str | None = None
    """How attention is stored, if otherwise."""


_NVFP4 = _group(4, "tensor_group", group_size=16)
_ROWS = _group(8, "channel", _fp8_tokens("token"))
_MIXED_LAYERS = {
    f"model.layers.{layer}.{name}": {"quant_algo": "FP8"}
    if "attn" in name
    else {"quant_algo": "NVFP4", "group_size": 16}
    for layer in (0, 1)
    for name in (
        *(f"self_attn.{x}_proj" for x in "qkvo"),
        "mlp.gate_proj",
        "mlp.up_proj",
        "mlp.down_proj",
        "mlp.experts",
    )
}
LAYOUTS = {
    "compressed nvfp4": Layout(_compressed("nvfp4-pack-quantized", _NVFP4), "nvfp4"),
    "compressed nvfp4 a4": Layout(
        _compressed("nvfp4-pack-quantized", _group(4, "tensor_group", True, group_size=16)), "nvfp4_a4"
    ),
    "compressed mxfp4": Layout(_compressed("mxfp4-pack-quantized", _group(4, "group", **_MX)), "mxfp4"),
    "compressed mxfp8": Layout(_compressed("mxfp8-quantized", _group(8, "group", True, **_MX)), "mxfp8"),
    "compressed fp8 rows": Layout(_compressed("float-quantized", _ROWS), "rows"),
    "compressed fp8 tensor": Layout(
        _compressed("float-quantized", _group(8, "tensor", _fp8_tokens("tensor"))), "tensor"
    ),
    "compressed fp8 blocks": Layout(
        _compressed(
            "float-quantized", _group(8, "block", _fp8_tokens("group", group_size=128), block_structure=[128, 128])
        ),
        "blocks",
    ),
    "compressed mixed": Layout(
        _compressed(
            "mixed-precision",
            _NVFP4 | {"targets": ["re:.*mlp.*_proj$"], "format": "nvfp4-pack-quantized"},
            _ROWS | {"targets": ["re:.*self_attn.*_proj$"], "format": "float-quantized"},
        ),
        "nvfp4",
        "rows",
    ),
    "modelopt nvfp4": Layout(_modelopt("NVFP4"), "modelopt"),
    "modelopt fp8": Layout(_modelopt("FP8"), "tensor"),
    "modelopt mxfp8": Layout(
        {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": ["lm_head", "*mlp.gate"]}, "mxfp8"
    ),
    "modelopt mixed": Layout(_modelopt("MIXED_PRECISION", quantized_layers=_MIXED_LAYERS), "modelopt", "tensor"),
    "fp8 blocks": Layout(
        {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", "model.layers.1.mlp.gate"],
        },
        "deepseek",
    ),
    "fp8 tensor": Layout(
        {
            "quant_method": "fp8",
            "activation_scheme": "static",
            "ignored_layers": ["lm_head", "model.layers.1.mlp.gate"],
        },
        "tensor",
    ),
    "gpt-oss": Layout({"quant_method": "mxfp4"}, "mxfp4"),
}


# BF16 activations alone move logprobs by about 1%. A GPU may also round to FP8 where the checkpoint says so.
TOLERANCE = 0.1 if HAS_GPU else 0.025


class Checkpoint:
    """In one of LAYOUTS. Or dense, if `layout` is a format, which the layers that `rounded` matches are expected in."""

    def __init__(self, folder, model, layout, seed=0, rounded=r"_proj(\.weight)?$", extra=None, ranks=1, **sizes):
        self.folder, self._plain = folder / "model", folder / "dequantized"
        _write_dense(self.folder, model, seed, sizes)
        config = json.loads((self.folder / "config.json").read_text())
        dense = load_file(self.folder / "model.safetensors")
        stored, plain, layout = dict(dense), dict(dense), LAYOUTS.get(layout, layout)
        for name, weight in dense.items():
            if re.search(rounded, name) and not (model == "gpt_oss" and "attn" in name and layout != "nvfp4"):
                plain[name], tensors = _quantized(name, weight, layout, ranks)
                del stored[name]
                stored |= tensors
        _save(self._plain, plain, config)
        if isinstance(layout, Layout) and "producer" in layout.config:
            (self.folder / "hf_quant_config.json").write_text(json.dumps(layout.config))
        elif isinstance(layout, Layout):
            config["quantization_config"] = layout.config
        _save(self.folder, stored | (extra or {}), config)

    def reference(self):
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(self._plain, dtype=torch.float32, experts_implementation="eager", attn_implementation="eager")

    def error(self, logprobs, model=None):
        """Relative to the spread of the logprobs that transformers gives."""
        with torch.no_grad():
            expected = (model or self.reference())(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)
        return float((logprobs[0] - expected).norm() / (expected - expected.mean()).norm())


class Export(Checkpoint):
    """An integer checkpoint that its producer wrote. Other tests hold the reader's values to the producer's."""

    def __init__(self, folder, name):
        self.folder, self._plain = Path(__file__).parents[1] / "checkpoints/integer_exports" / name, folder / "plain"
        stored = _reader.Checkpoint(self.folder)
        tensors = {name: stored.load(name) for name in stored.names() if not stored.is_idle_bias(name)}
        tensors |= {name: fc.dequantize(q) for name, q in tensors.items() if stored.format_of(name)}
        _save(self._plain, tensors, stored.config)


def _write_dense(folder, kind, seed, sizes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind] | sizes)
    model, random = transformers.AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(seed)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")  # where each expert's projections are apart
    for name, tensor in sorted(tensors.items()):
        gain = 8 if "embed" in name and kind != "gemma2" else _GAINS.get(name.split(".")[-2], 1)
        values = torch.randn(tensor.shape, generator=random) * 0.06 * gain + ("norm" in name and kind != "gemma2")
        tensors[name] = values.to(tensor.dtype)
    save_file(tensors, folder / "model.safetensors")


def _quantized(name, weight, layout, ranks):
    """The weight's values in the layout, and the tensors that store it."""
    if weight.ndim == 3:  # gpt-oss's experts, which are (K, N)
        each = [fc.quantize(expert.T, layout if isinstance(layout, str) else "mxfp4") for expert in weight]
        values = torch.stack([fc.dequantize(q).T for q in each])
        if isinstance(layout, str):
            return values, {name: weight}
        blocks = torch.stack([q.data.view(_BYTES).unflatten(-1, (-1, 16)) for q in each])
        return values, {f"{name}_blocks": blocks, f"{name}_scales": torch.stack([q.scale.view(_BYTES) for q in each])}
    if isinstance(layout, str):  # each rank's blocks start at its own first column
        scale, shards = fc.quantize(weight, layout).global_scale, weight.chunk(ranks if "down_proj" in name else 1, 1)
        return torch.cat([fc.dequantize(fc.quantize(w, layout, global_scale=scale)) for w in shards], 1), {name: weight}
    format, tensors = _TENSORS[layout.attention if layout.attention and "attn" in name else layout.stored]
    q = fc.quantize(weight, format)
    return fc.dequantize(q), {name.removesuffix("weight") + end: tensor for end, tensor in tensors(q).items()}


def _save(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
