"""How a layer's integers are stored, from vLLM's configs for GPTQ, AWQ and compressed-tensors.

vLLM's kernels have neither act-order nor GPTQ's zero points, so its parsers refuse both. They are shown the config
without them, and then none of those kernels may be given such a layer.
"""

import copy
from collections.abc import Mapping
from typing import Any

from falchion.checkpoints._integers import IntegerLayout, Packing
from falchion.checkpoints._schemes import gptq_packing, reorders_groups

_HIDDEN = "falchion_hidden"
ACT_ORDER, ZERO_POINTS = "act-order", "zero points"


def parse_with(theirs: Any, stored: dict[str, Any]) -> Any:
    """`theirs.from_config(stored)`, with a note of what it was not shown."""
    shown, hidden, targets = copy.deepcopy(stored), set(), []
    if theirs.__name__ == "AutoGPTQConfig":
        rules = (shown.get("dynamic") or {}).values()
        for settings in (shown, *(rule for rule in rules if isinstance(rule, dict))):
            if settings.get("desc_act") and not shown.get("static_groups"):
                hidden.add(ACT_ORDER)
            if not settings.get("sym", True):
                hidden.add(ZERO_POINTS)
            settings.update(desc_act=False, sym=True)
        if shown.get("group_size") == -1 and not shown.get("dynamic"):  # one group has no order
            hidden.discard(ACT_ORDER)
    elif theirs.__name__ == "CompressedTensorsConfig":
        for group in shown.get("config_groups", {}).values():
            if reorders_groups(weights := group.get("weights") or {}):
                weights["actorder"] = None
                targets += group["targets"]
    config = theirs.from_config(shown)
    setattr(config, _HIDDEN, hidden)
    for target in targets:
        config.target_scheme_map[target][_HIDDEN] = {ACT_ORDER}
    return config


def hidden_from_vllm(config: Any, scheme: Mapping[str, Any] | None = None) -> set[str]:
    """Of a quantized layer. `scheme` is the layer's, in compressed-tensors."""
    return set((scheme or {}).get(_HIDDEN) or vars(config).get(_HIDDEN, ()))


def compressed_layout(config: Any, scheme: Mapping[str, Any]) -> IntegerLayout | None:
    """Of weight-only integers. With INT8 activations, vLLM's own kernels are the ones to use."""
    weights = scheme["weights"]
    has_more = scheme.get("input_activations") or scheme.get("output_activations") or config.transform_config
    if scheme["format"] != Packing.COMPRESSED.value or has_more or weights.strategy not in ("group", "channel"):
        return None
    group = weights.group_size if weights.strategy == "group" else 0
    reordered = ACT_ORDER in hidden_from_vllm(config, scheme)
    return IntegerLayout(Packing.COMPRESSED, weights.num_bits, group, weights.symmetric, reordered)


def gptq_or_awq_layout(config: Any, prefix: str) -> IntegerLayout | None:
    """Of a layer that is quantized. None for another packing."""
    from vllm.model_executor.layers.quantization.utils.gptq_utils import get_dynamic_override

    if config.get_name() == "auto_awq":
        is_gemm = str(config.full_config.get("version", "gemm")).lower() == "gemm"
        return IntegerLayout(Packing.AWQ, 4, max(config.group_size, 0), not config.zero_point) if is_gemm else None
    bits = get_dynamic_override(config, prefix, "bits", config.weight_bits)
    group = get_dynamic_override(config, prefix, "group_size", config.group_size)
    packing, hidden = gptq_packing(config.full_config), hidden_from_vllm(config)
    return packing and IntegerLayout(packing, bits, max(group, 0), ZERO_POINTS not in hidden, ACT_ORDER in hidden)
