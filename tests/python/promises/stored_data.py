"""What is measured of the files in stored/: by write_stored.py with 0.1.0, and by the tests with today's code."""

import hashlib
from pathlib import Path

import falchion as fc
import falchion.torch as ft
import numpy as np
import torch

STORED = Path(__file__).with_name("stored")
H100 = "NVIDIA H100 80GB HBM3"


def seeded(*shape, dtype=torch.bfloat16):
    """The same on every machine, and with every release of NumPy and PyTorch."""
    return torch.from_numpy(np.random.RandomState(shape).standard_normal(shape)).to(dtype)


def digest(tensor):
    if torch.is_tensor(tensor):
        kind, raw = tensor.dtype, tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    else:
        kind, raw = tensor.dtype.name, np.ascontiguousarray(tensor)
    return f"{kind} {tuple(tensor.shape)} {hashlib.sha256(raw.tobytes()).hexdigest()[:16]}"


def digests(tensors):
    return {name: digest(tensor) for name, tensor in tensors.items() if tensor is not None}


def facts_of_weight(w):
    q = fc.unpack(w)
    parts = {"data": q.data, "scale": q.scale, "global_scale": q.global_scale, "values": fc.dequantize(q)}
    return {"format": w.format, "shape": list(w.shape), "swizzled": q.swizzled, **digests(parts)}


def product_with(w, device="cpu", numpy=False):
    x = seeded(3, w.shape[-1], dtype=torch.float16).to(device)
    offsets = torch.tensor([1, 3], dtype=torch.int32, device=device)
    if numpy:
        x, offsets = x.numpy(), offsets.numpy()
    return torch.as_tensor(fc.linear(x, w) if len(w.shape) == 2 else fc.grouped_linear(x, w, offsets))


def facts_of_module(module):
    settings = "eps", "weight_offset", "in_features", "out_features", "activation", "training"
    return {
        **{name: getattr(module, name) for name in settings if hasattr(module, name)},
        "trained": sorted(name for name, parameter in module.named_parameters() if parameter.requires_grad),
        "state": digests(module.state_dict()),
    }


def result_of_module(name, module, device="cpu"):
    """Each argument goes by the name that the module's callers in transformers use."""
    x = seeded(3, 64).to(device)
    routing = torch.tensor([[0, 1], [1, -1], [1, 0]], device=device), seeded(3, 2).to(device)
    keywords = {
        "transformers_norm": ["hidden_states"],
        "qwen3_moe_experts": ["hidden_states", "top_k_index", "top_k_weights"],
        "gpt_oss_experts": ["hidden_states", "router_indices", "routing_weights"],
    }
    arguments = (x, *routing) if isinstance(module, ft.Experts) else (x,)
    return module(**dict(zip(keywords[name], arguments, strict=True))) if name in keywords else module(*arguments)


def tiny_model(kind, dtype=torch.float32):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": None}
    more = {
        "llama": {"tie_word_embeddings": True, "attention_bias": True},
        "qwen3_moe": {"moe_intermediate_size": 32, "num_experts": 2, "num_experts_per_tok": 2},
        "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
    }
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **more[kind])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def logits(model, device="cpu"):
    return model(torch.tensor([[3, 1, 4, 15, 9]], device=device)).logits


def plain_layers():
    return torch.nn.Sequential(
        torch.nn.RMSNorm(64), torch.nn.Linear(64, 32), torch.nn.SiLU(), torch.nn.Linear(32, 24, bias=False)
    ).bfloat16()


def results_of_program(program, device="cpu"):
    return program.module()(seeded(5, 160).to(device))
