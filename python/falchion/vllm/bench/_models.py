"""The configs of the models that are timed."""

from typing import Any, NamedTuple

BACKENDS = "default", "falchion"

_SHARED = {
    "head_dim": 128,
    "num_attention_heads": 32,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MODELS: dict[str, dict[str, Any]] = {
    "llama-3-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
    },
}

_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_FP8 = {"num_bits": 8, "type": "float"}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
# compressed-tensors' format, weights and activations
FORMATS: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None] | None] = {
    "nvfp4": ("nvfp4-pack-quantized", _NVFP4, None),
    "nvfp4-a4": ("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}),
    "fp8": ("float-quantized", _FP8 | {"strategy": "channel"}, _FP8 | {"strategy": "token", "dynamic": True}),
    "int4": ("pack-quantized", _INT4, None),
    "int4-zero-points": ("pack-quantized", _INT4 | {"symmetric": False}, None),
    "bf16": None,  # which Falchion quantizes as it loads
}


class Trial(NamedTuple):
    model: str
    format: str
    backend: str
    layers: int | None

    def __str__(self) -> str:
        return "-".join(str(part) for part in self if part is not None)

    def config(self) -> dict[str, Any]:
        config = _SHARED | MODELS[self.model] | ({"num_hidden_layers": self.layers} if self.layers else {})
        if stored := FORMATS[self.format]:
            format, weights, activations = stored
            config["quantization_config"] = {
                "quant_method": "compressed-tensors",
                "format": format,
                "quantization_status": "compressed",
                "ignore": ["lm_head", "re:.*mlp.gate$"],
                "config_groups": {"all": {"targets": ["Linear"], "weights": weights, "input_activations": activations}},
            }
        return config
