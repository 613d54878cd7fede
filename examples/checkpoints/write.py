"""Writes the tiny checkpoints beside this file: one random model in each producer's way, with its results in FP64."""

from pathlib import Path

import falchion as fc
import torch
from safetensors.torch import save_file

HIDDEN, INTERMEDIATE, EXPERTS, TOKENS = 64, 32, 3, 5

torch.manual_seed(0)
x = (torch.arange(TOKENS * HIDDEN).view(TOKENS, HIDDEN) * 7 % 17).double() / 4 - 2  # as layer.cpp makes them
weights = {}


def projection(name, tokens, rows, spread):
    """The spreads differ, and so do the global scales."""
    weights[name] = q = fc.quantize(torch.randn(rows, tokens.shape[1]) * spread, "nvfp4")
    return tokens @ fc.dequantize(q, torch.float32).double().T


def mlp(name):
    gate, up = (
        projection(f"{name}.gate_proj", x, INTERMEDIATE, 0.1),
        projection(f"{name}.up_proj", x, INTERMEDIATE, 0.3),
    )
    return projection(f"{name}.down_proj", gate * gate.sigmoid() * up, HIDDEN, 0.1)


dense = mlp("model.layers.0.mlp")
each, t = torch.stack([mlp(f"model.layers.1.mlp.experts.{e}") for e in range(EXPERTS)]), torch.arange(TOKENS)
mixed = 0.75 * each[t % EXPERTS, t] + 0.25 * each[(t + 1) % EXPERTS, t]

for producer in ("compressed-tensors", "modelopt"):
    tensors = {f"model.layers.{i}.mlp.example_result": y.float() for i, y in enumerate((dense, mixed))}
    for name, q in weights.items():
        codes = q.data.view(torch.uint8)
        if producer == "modelopt":
            stored = {"weight": codes, "weight_scale_2": q.global_scale.reshape(())}
        else:
            stored = {"weight_packed": codes, "weight_global_scale": 1 / q.global_scale.reshape(1)}
        tensors |= {f"{name}.{key}": value for key, value in (stored | {"weight_scale": q.scale}).items()}
    save_file(tensors, Path(__file__).with_name(f"{producer}.safetensors"), {"format": "pt"})
