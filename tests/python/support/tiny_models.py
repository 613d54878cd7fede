"""Small random models that transformers writes, and what it makes of their weights once they are dequantized."""

import copy
import json
import re
import shutil

import falchion as fc
import torch
import transformers
from safetensors.torch import load_file, save_file

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 192,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": None,
    "eos_token_id": 2,
}
KINDS = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3": {},
    "qwen3_moe": {"moe_intermediate_size": 160, "num_experts": 3, "num_experts_per_tok": 2, "mlp_only_layers": [0]},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 4},
}
TOKENS = torch.arange(3, 91, 8)[None]


def write(kind, folder, **options):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **_SIZES, **KINDS[kind])
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in name else 0, 0.08)
            if name.endswith("gate_up_proj") and kind == "qwen3_moe":
                parameter[:, 160:] *= 3  # so that gate and up have different scales
    model.generation_config.update(do_sample=True, top_k=7)
    model.save_pretrained(folder, **options)
    return folder


def edited(source, folder, tensors=lambda tensors: None, **settings):
    """A copy whose tensors a function has changed in place, with other settings in its config."""
    shutil.copytree(source, folder)
    stored = load_file(source / "model.safetensors")
    tensors(stored)
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    return folder


def round_trip(format):
    """For `edited`: gives each projection, and each of gpt-oss's (K, N) experts, its values in a format."""

    def change(tensors):
        dense = dict(tensors)
        for name, tensor in dense.items():
            if name.endswith("_proj.weight"):
                fused = [dense[each] for each in dense if _fused_name(each) == _fused_name(name)]
                global_scale = fc.quantize(torch.cat(fused), format).global_scale
                tensors[name] = fc.dequantize(fc.quantize(tensor, format, global_scale=global_scale))
            elif name.endswith("_proj"):
                tensors[name] = torch.stack([fc.dequantize(fc.quantize(each.T, format)).T for each in tensor])

    return change


def _fused_name(name):
    return re.sub(r"\.[kv]_proj", ".q_proj", name).replace(".up_proj", ".gate_proj")


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.float().cpu()


def plain_logits(folder):
    return logits(transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager"))


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


# Models of many architectures, built in memory. A config ignores the settings that it does not know.
_COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HEADS = {"head_dim": 32}
_MIXTURE = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_LOCAL = _MIXTURE | {"num_local_experts": 4}
_ROUTED = _MIXTURE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_SHARED = _MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_CAUSAL = {
    "llama": {"tie_word_embeddings": True},
    "llama4_text": _HEADS | {"num_local_experts": 4, "intermediate_size_mlp": 96},
    "mistral": {},
    "mixtral": _LOCAL,
    "qwen2": {},
    "qwen2_moe": _SHARED,
    "qwen3": _HEADS,
    "qwen3_moe": _MIXTURE | {"num_experts": 4},
    "qwen3_next": _HEADS | _SHARED | _DELTA,
    "gemma2": _HEADS,
    "gemma3_text": _HEADS,
    "phi": {},
    "phi3": {},
    "phimoe": _LOCAL,
    "deepseek_v3": _ROUTED | _LATENT,
    "glm4_moe": _HEADS | _ROUTED,
    "olmo2": {},
    "olmoe": _MIXTURE | {"num_experts": 4},
    "granite": {},
    "granitemoe": _LOCAL,
    "gpt_oss": _HEADS | _LOCAL | {"sliding_window": 4},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "falcon": {},
    "cohere": {},
    "mamba": {"state_size": 8, "intermediate_size": 128},
    "nemotron_h": _HEADS
    | _ROUTED
    | {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 32},
}
_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_PICTURES = {"vision_config": _VISION | {"image_size": 8, "patch_size": 4, "vision_use_head": False}}
_IMAGE_TOKEN = 95
_STACKS = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
_OTHERS = {
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 1, "num_heads": 2, "vocab_size": 96},
    ),
    "whisper": (
        "AutoModelForSpeechSeq2Seq",
        _COMMON | _STACKS | {"num_mel_bins": 8, "max_source_positions": 8, "decoder_attention_heads": 2},
    ),
    "bert": ("AutoModelForMaskedLM", _COMMON),
    "llava": ("AutoModelForImageTextToText", _PICTURES | {"vision_feature_layer": -1}),
    "gemma3": ("AutoModelForImageTextToText", _PICTURES | {"mm_tokens_per_image": 4}),
}
ARCHITECTURES = (*_CAUSAL, *_OTHERS)
"""Of transformers. `build`, `inputs` and `output` also take "flux", of diffusers."""


def _unseeded(name, dtype, settings):
    if name == "flux":
        import diffusers

        sizes = {"in_channels": 8, "joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 6, 6)}
        counts = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16}
        return torch.nn.Module.to(diffusers.FluxTransformer2DModel(**sizes, **counts), dtype)
    auto, own = _OTHERS.get(name) or ("AutoModelForCausalLM", _COMMON | _CAUSAL.get(name, {}))
    if "vision_config" in own:
        own = own | {"text_config": _COMMON | _HEADS, "image_token_index": _IMAGE_TOKEN}
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(own | settings))
    return getattr(transformers, auto).from_config(config, dtype=dtype)


def build(name, dtype=torch.float32, **settings):
    """The same each time, with norms and biases that are not trivial. It may be called on the meta device."""
    torch.manual_seed(0)
    model = _unseeded(name, dtype, settings)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.1)
            elif key.endswith(("weight", "bias")):
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def inputs(name, dtype=torch.float32, device="cpu"):
    """Arguments of `forward`, by name."""
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    given = {"input_ids": TOKENS}
    if name == "t5":
        given["decoder_input_ids"] = TOKENS[:, :5]
    elif name == "whisper":
        given = {"input_features": normal(1, 8, 16), "decoder_input_ids": TOKENS}
    elif name in ("llava", "gemma3"):
        tokens = torch.cat((torch.full((1, 4), _IMAGE_TOKEN), TOKENS), 1)
        given = {"input_ids": tokens, "pixel_values": normal(1, 3, 8, 8)}
    elif name == "flux":
        given = {"hidden_states": normal(1, 6, 8), "encoder_hidden_states": normal(1, 3, 32)}
        given |= {"pooled_projections": normal(1, 32), "timestep": torch.full((1,), 0.5, dtype=dtype)}
        given |= {"img_ids": normal(6, 3), "txt_ids": normal(3, 3)}
    return {key: value.to(device) for key, value in given.items()}


def output(model, name):
    """Logits, or Flux's sample."""
    with torch.no_grad():
        return model(**inputs(name, model.dtype, model.device))[0].float().cpu()
