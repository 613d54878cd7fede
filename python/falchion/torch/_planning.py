"""What `falchion quantize` does with each tensor of a model that transformers knows, decided from its modules."""

from collections.abc import Sequence

import torch

from falchion.checkpoints._compressed import HEAD, Kind, Written
from falchion.checkpoints._plan import Plan, plan_by_names
from falchion.checkpoints._reader import Checkpoint
from falchion.torch._fusion import fused_groups
from falchion.torch._hollow import config_of, initialized_by_name, is_known, model_classes
from falchion.torch._loading import weight_of
from falchion.torch._placement import Placement, place
from falchion.torch._recognition import Layer
from falchion.torch._saving import dense_layer, for_transformers, kind_of, spellings
from falchion.torch._selection import select, shapes_of, stored_whole


def plan_for(checkpoint: Checkpoint, format: str, ignore: Sequence[str] = ()) -> Plan:
    placement = placement_of(checkpoint)
    if placement is None:
        return plan_by_names(checkpoint, format, ignore)
    for error in placement.misshapen.values():
        raise error
    model, conversions, plan = placement.model, placement.conversions, Plan()
    stored_names: dict[str, list[str]] = {}
    for parameter in placement.whole | placement.by_expert:
        stored_layers = (name.removesuffix(".weight") for name in placement.stored(parameter))
        stored_names.setdefault(parameter.rpartition(".")[0], []).extend(stored_layers)
    layers = select(model, format, ignore, for_servers=True, other_names=stored_names)
    groups, by_name = fused_groups(model, layers), initialized_by_name(model)
    stays_stacked = model.config.model_type == "gpt_oss" and format == "mxfp4"

    for layer in layers:
        parameters = [f"{layer.name}.{key}" for key in layer.matrices]
        names = spellings(model, *layer.names, *_stored_modules(placement, layer))
        if not all(map(placement.stored, parameters)):
            _require_none_of(placement, layer)
            layer.reason = layer.reason or "not in the checkpoint"
        if parameters and layer.reason is None:
            written = Written(names, format, kind_of(model, conversions, layer.name, layer.matrices))
            plan.layers.append(for_transformers(written, conversions, layer.name, shapes_of(layer), by_name))
            for parameter in parameters:
                weight = weight_of(placement, parameter, layer, groups.get(layer.name), True)
                if stays_stacked and (stored := placement.whole.get(parameter)):
                    weight = stored_whole(stored, stored, placement.stored_source(parameter), None)
                plan.quantized += weight.matrices
        elif dense := dense_layer(model, conversions, layer.name, names):
            plan.layers.append(dense)
            plan.kept[layer.name] = str(layer.reason)
            for parameter in parameters if dense.kind is Kind.LISTED_EXPERTS else ():
                plan.split += weight_of(placement, parameter, layer, None, True).matrices

    placed = {name for parameter in placement.whole | placement.by_expert for name in placement.stored(parameter)}
    for name in checkpoint.names():  # such as layers for speculative decoding, which a server may load
        if name not in placed and name.endswith(".weight") and len(checkpoint.header(name).shape) == 2:
            plan.layers.append(Written((name.removesuffix(".weight"),)))
    plan.layers.append(Written((HEAD,)))
    kept_wide = model._get_dtype_plan(torch.bfloat16)
    renamed = {name for parameter, name in placement.whole.items() if name != parameter}
    renamed |= placed - set(placement.whole.values())
    plan.uncast = {name for name in renamed if not any(part in name for part in kept_wide)}
    return plan


def placement_of(checkpoint: Checkpoint) -> Placement | None:
    """None for a model that transformers does not know. One with code of its own may only share a name with one."""
    if not is_known(checkpoint.config.get("model_type")):
        return None
    try:
        config, _ = config_of(checkpoint.source)
        placement = place(checkpoint, config, getattr(torch, checkpoint.dtype)) if model_classes(config) else None
    except ValueError:
        if "auto_map" not in checkpoint.config:
            raise
        return None
    differs = placement and (placement.missing or placement.misshapen or placement.extra)
    return None if differs and "auto_map" in checkpoint.config else placement


def _stored_modules(placement: Placement, layer: Layer) -> list[str]:
    parameters = (f"{layer.name}.{key}" for key in layer.module._parameters)
    return [
        placement.by_expert[each].module if each in placement.by_expert else placement.whole[each].rpartition(".")[0]
        for each in parameters
        if placement.stored(each)
    ]


def _require_none_of(placement: Placement, layer: Layer) -> None:
    """A whole layer may be absent, as a pooler often is, but not a part of the experts."""
    if layer.kind == "experts" and placement.missing:
        raise next(iter(placement.missing.values()))
