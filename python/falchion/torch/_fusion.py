"""Which linear layers a server runs as one product. It takes one format and one NVFP4 global scale for them all."""

from collections.abc import Hashable, Sequence
from typing import cast

import torch

from falchion._ops.formats import FORMATS
from falchion._ops.quantized import quantize
from falchion._ops.tensors import Tensor
from falchion.checkpoints._plan import sharing_an_input
from falchion.torch._recognition import QUANTIZED, Layer, Module, is_transformers_model, recognise
from falchion.torch._weight import WIDE, PackedTensor

_HARMLESS_EXCESS = 7 / 6  # to clip 7 to 6 costs what rounding 5 does


def fused_groups(model: Module, layers: Sequence[Layer]) -> dict[str, Hashable]:
    kept_apart = heads(model) | {each.module for each in recognise(model, None) if each.reason not in (None, QUANTIZED)}
    groups: dict[str, Hashable] = {}
    for layer in (each for each in layers if each.kind == "linear"):
        k = layer.module.weight.shape[0 if any(source.transposed for source in layer.matrices.values()) else 1]
        name = layer.name.removesuffix(".base_layer")  # as it is without PEFT's wrapper
        groups[layer.name] = layer.name if layer.module in kept_apart else sharing_an_input(name, k)
    return groups


def partners(model: Module, layers: Sequence[Layer]) -> list[list[Layer]]:
    """The groups of more than one layer."""
    groups, members = fused_groups(model, layers), dict[Hashable, list[Layer]]()
    for layer in (each for each in layers if each.name in groups):
        members.setdefault(groups[layer.name], []).append(layer)
    return [group for group in members.values() if len(group) > 1]


def heads(model: Module) -> set[Module]:
    owners = list(filter(is_transformers_model, model.modules()))
    beside_a_body = {child for owner in owners if owner.base_model is not owner for child in owner.children()}
    return beside_a_body | {owner.get_output_embeddings() for owner in owners[:1]}


def shared_global_scales(model: Module, layers: Sequence[Layer], format: str) -> dict[str, float]:
    """For the layers to be quantized that have partners, in a model of transformers or a part of one.

    It is the scale of the partners' joined matrix, or that of one which is quantized already, if it is large enough.
    """
    from_transformers = (base.__module__.startswith("transformers.") for m in model.modules() for base in type(m).mro())
    if not (FORMATS[format].has_global_scale and any(from_transformers)):
        return {}
    scales: dict[str, float] = {}
    for group in partners(model, layers):
        weights = [layer.module.weight for layer in group]
        dense = [each for each in weights if type(each) is torch.nn.Parameter and each.numel() and not each.is_meta]
        if not (dense and any(layer.reason is None for layer in group)):
            continue
        largest = torch.full((1, 1), max(map(_largest, dense)), dtype=torch.float32, device="cpu")
        needed = float(cast(Tensor, quantize(largest.expand(1, FORMATS[format].block), format).global_scale))
        in_use = (scale for each in weights for scale in global_scales(each) if needed <= scale * _HARMLESS_EXCESS)
        scales |= dict.fromkeys((layer.name for layer in group), next(in_use, needed))
    return scales


def global_scales(weight: Tensor) -> list[float]:
    """The different ones that a weight has."""
    if not isinstance(weight, PackedTensor) or weight.is_meta or not FORMATS[weight.format].has_global_scale:
        return []
    scale = weight.packed._global_scale
    return [1.0] if scale is None else list(scale.unique().tolist())


def _largest(weight: Tensor) -> float:
    values = weight.detach() if weight.dtype in WIDE else weight.detach().bfloat16()
    return float(torch.maximum(values.max(), -values.min()))
