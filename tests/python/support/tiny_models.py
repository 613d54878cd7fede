"""Small random models that transformers writes, and what it makes of their weights once they are dequantized."""

import json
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
        for name, tensor in tensors.items():
            if name.endswith("_proj.weight"):
                tensors[name] = fc.dequantize(fc.quantize(tensor, format))
            elif name.endswith("_proj"):
                tensors[name] = torch.stack([fc.dequantize(fc.quantize(each.T, format)).T for each in tensor])

    return change


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.float().cpu()


def plain_logits(folder):
    return logits(transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager"))


def error(got, expected):
    return float((got - expected).norm() / expected.norm())
