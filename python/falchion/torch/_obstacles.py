"""Quantized layers that `save_pretrained` writes dense, so that other runtimes read the model rightly. With causes.

`quantize_` takes what Falchion can run, which is more than `falchion quantize` takes.
"""

import math
from collections.abc import Mapping

from falchion.checkpoints._compressed import Kind, Written, is_packed
from falchion.torch._fusion import global_scales, partners
from falchion.torch._offloading import parameter_of
from falchion.torch._recognition import QUANTIZED, Module, recognise
from falchion.torch._selection import GPT_OSS_ATTENTION

_FUSED = "servers fuse each with others, whose {} differ. To keep them quantized, quantize them all in one call"


def obstacles(
    model_type: str, layers: Mapping[str, Written], shapes: Mapping[str, Mapping[str, tuple[int, ...]]]
) -> dict[str, str]:
    """Those that would keep transformers from loading the model, unless they are half of what is quantized."""
    sizes = {name: sum(map(math.prod, each.values())) for name, each in shapes.items()}
    is_gpt_oss = model_type == "gpt_oss" and {layer.format for layer in layers.values() if layer.is_experts} == {
        "mxfp4"
    }
    if is_gpt_oss:  # however large the rest is, since no other runtime reads another layout
        return {name: GPT_OSS_ATTENTION for name in sizes if layers[name].kind is Kind.LINEAR}
    causes = {}
    for name, layer in ((name, layers[name]) for name in sizes):
        if not layer.whole_blocks:
            causes[name] = "other runtimes have no partial blocks"
        elif layer.needs_its_weight and is_packed(str(layer.format)):
            causes[name] = "this release of transformers cannot load them in 4 bits"
    empty = {name: "they are empty" for name, size in sizes.items() if not size}
    return (causes if 2 * sum(map(sizes.__getitem__, causes)) < sum(sizes.values()) else {}) | empty


def unfusable(model: Module, layers: Mapping[str, Written]) -> dict[str, str]:
    """Quantized layers that vLLM's own kernels would misread or refuse, because a partner differs."""
    found = recognise(model, None)
    causes: dict[str, str] = {}
    for group in partners(model, found):
        names = [name for layer in group for name in layer.names if name in layers and layers[name].format]
        if len({layers[layer.name].scheme for layer in group}) > 1:
            causes |= dict.fromkeys(names, _FUSED.format("formats"))
        elif len({scale for layer in group for scale in global_scales(parameter_of(layer.module, "weight"))}) > 1:
            causes |= dict.fromkeys(names, _FUSED.format("global scales"))
    for layer in (each for each in found if each.kind == "experts" and each.reason == QUANTIZED):
        scale = parameter_of(layer.module, "gate_up").packed._global_scale
        by_expert = scale.reshape(layer.module.num_experts, -1) if scale is not None and scale.numel() > 1 else None
        if by_expert is not None and (by_expert != by_expert[:, :1]).any():
            causes |= dict.fromkeys(layer.names, _FUSED.format("global scales"))
    return causes
