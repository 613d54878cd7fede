"""Quantized checkpoints, which vLLM's own methods parse and load: what such a method holds, and how to read it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from falchion._ops.quantized import QuantizedTensor
from falchion.checkpoints._integers import IntegerLayout, why_unsupported
from falchion.vllm._integer_config import compressed_layout, gptq_or_awq_layout, hidden_from_vllm
from falchion.vllm._weights import for_each_row

# Other configs, and subclasses of the methods below, belong to models that read the weights with kernels of their own.
_CONFIGS = "compressed-tensors", "fp8", "modelopt", "mxfp4", "mxfp8", "gpt_oss_mxfp4"

_UNQUANTIZED = UnquantizedLinearMethod, UnquantizedFusedMoEMethod, UnquantizedEmbeddingMethod

_FP8 = "fp8"  # with scales that the method describes
_FORMATS = {
    # compressed-tensors' schemes for dense layers, and its experts
    "CompressedTensorsW4A4Fp4": "nvfp4",
    "CompressedTensorsW4A4Mxfp4": "mxfp4",
    "CompressedTensorsW4A8Mxfp4": "mxfp4",
    "CompressedTensorsW8A8Mxfp8": "mxfp8",
    "CompressedTensorsW8A8Fp8": _FP8,
    "CompressedTensorsW8A16Fp8": _FP8,
    "CompressedTensorsW4A4Nvfp4MoEMethod": "nvfp4",
    "CompressedTensorsW4A4Mxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW4A8Mxfp4MoEMethod": "mxfp4",
    "PackedMxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW8A8Mxfp8MoEMethod": "mxfp8",
    "CompressedTensorsW8A8Fp8MoEMethod": _FP8,
    # DeepSeek and Qwen
    "Fp8LinearMethod": _FP8,
    "Fp8MoEMethod": _FP8,
    # ModelOpt's experts
    "ModelOptNvFp4FusedMoE": "nvfp4",
    "ModelOptMxFp8FusedMoE": "mxfp8",
    "ModelOptFp8MoEMethod": _FP8,
    # gpt-oss
    "GptOssMxfp4MoEMethod": "mxfp4",
    "Mxfp4MoEMethod": "mxfp4",
}
_MODELOPT_FORMATS = {
    keys.kNvfp4Static: "nvfp4",
    keys.kMxfp8Static: "mxfp8",
    keys.kFp8StaticTensorSym: "fp8_row",
    keys.kFp8StaticChannelSym: "fp8_row",
    keys.kFp8Static128BlockSym: "fp8_128x128",
}

_CODES = "weight_packed", "weight"
_SCALES = "weight_scale_inv", "weight_scale"  # both multiply
_GLOBAL_DIVISOR, _GLOBAL_SCALE = "weight_global_scale", "weight_scale_2"


class Stored(NamedTuple):
    method: Any
    """vLLM's. It makes the parameters that the checkpoint loads into. Integers have None."""
    format: str
    has_quantized_activations: bool
    integers: IntegerLayout | None = None


def is_quantized(method: Any) -> bool:
    return method is not None and type(method) not in _UNQUANTIZED


def beyond_vllm(config: Any, layer: Any, prefix: str) -> str:
    """What vLLM's kernels would misread in the layer, if it is quantized."""
    schemes = _schemes(config, layer, prefix) or [None]
    return " and ".join(sorted(set().union(*(hidden_from_vllm(config, scheme) for scheme in schemes))))


def stored_as(config: Any, theirs: Callable[[], Any], layer: Any, prefix: str) -> Stored | str | None:
    """Or the reason why Falchion cannot read what vLLM's method loads. None for a dense layer."""
    schemes = _schemes(config, layer, prefix)
    has_one_scheme = schemes and schemes[0] and all(scheme == schemes[0] for scheme in schemes)
    if has_one_scheme and (layout := compressed_layout(config, schemes[0])):
        return _integers(layout)
    with skip_checkpoint_backend_selection():
        method = theirs()
    if not is_quantized(method):
        return None
    if config.get_name() in ("auto_gptq", "auto_awq") and (layout := gptq_or_awq_layout(config, prefix)):
        return _integers(layout)
    if not config.get_name().startswith(_CONFIGS):
        return f"stored as {config.get_name()}"
    holder = layer.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method
    name = type(holder).__name__
    format = _MODELOPT_FORMATS.get(method.spec.weight) if name == "ModelOptLinearMethod" else _FORMATS.get(name)
    if format is None:
        return f"stored for {name}"
    if format == _FP8:
        block = getattr(holder, "weight_block_size", None)
        if block and list(block) != [128, 128]:
            return f"FP8 in blocks of {block[0]} by {block[1]}"
        format = "fp8_128x128" if block else "fp8_row"
    if format == "nvfp4" and name.startswith("ModelOpt"):
        described = method.ctx if name == "ModelOptLinearMethod" else method.quant_config
        if described.group_size != 16:
            return f"NVFP4 in blocks of {described.group_size}"
    return Stored(method, format, _has_quantized_activations(config, method, layer, prefix))


def _integers(layout: IntegerLayout) -> Stored | str:
    return (
        f"stored as {layout}"
        if why_unsupported(layout.bits, layout.group)
        else Stored(None, layout.format, False, layout)
    )


def _schemes(config: Any, layer: Any, prefix: str) -> list[Any]:
    """compressed-tensors' scheme for the layer, or one for each of an expert's projections."""
    if config.get_name() != "compressed-tensors":
        return []
    if not isinstance(layer, RoutedExperts):
        return [config.get_scheme_dict(layer, prefix)]
    config._add_fused_moe_to_target_scheme_map()
    leaves = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    schemes = [config.get_scheme_dict(layer, f"{prefix}.0.{leaf}") for leaf in leaves if leaf]
    return schemes if any(schemes) else [None, config.get_scheme_dict(layer, f"{prefix}.{leaves[-1]}")]  # a stack


def _has_quantized_activations(config: Any, method: Any, layer: Any, prefix: str) -> bool:
    if schemes := _schemes(config, layer, prefix):
        return any(scheme and scheme.get("input_activations") for scheme in schemes)
    if hasattr(method, "spec"):
        return method.spec.activation is not None
    return not (config.get_name().endswith("mxfp4") or getattr(method, "use_a16", False))


def take_stored(layer: Any, stem: str, format: str, widths: Sequence[int]) -> QuantizedTensor:
    """Removes a loaded weight's parameters, whose names start with `stem`, from the layer.

    The weight is projections of `widths` rows, one after another. Each keeps its own scale.
    """

    def take(*names: str) -> Any:
        found = [layer._parameters.pop(stem + name) for name in names if stem + name in layer._parameters]
        return found[0].data if found else None

    data, scale = take(*_CODES), take(*_SCALES)
    divisor, global_scale = take(_GLOBAL_DIVISOR), take(_GLOBAL_SCALE)
    *stack, rows, columns = data.shape
    if format == "fp8_row":
        scale = for_each_row(scale.float().reshape(*stack, -1), widths)
    elif format == "fp8_128x128":
        scale = scale.float().reshape(*stack, -(rows // -128), -(columns // -128))
    if format == "nvfp4":
        global_scale = global_scale if divisor is None else torch.reciprocal(divisor)
        global_scale = for_each_row(global_scale.reshape(*stack, -1), widths)
    return QuantizedTensor(data, scale, format, global_scale=global_scale)
