"""A loaded weight's way into the packed layout, and its place among the layer's parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from falchion._ops.formats import FORMATS
from falchion._ops.packed import PackedWeight, pack, parts_of_label
from falchion._ops.quantized import QuantizedTensor, quantize
from falchion._ops.tensors import Tensor

_NVFP4_RANGE = 6 * 448  # the largest code times the largest scale


class Slot:
    """Where a layer keeps one packed weight.

    The bytes are plain parameters, and nothing else points into them, so vLLM can pass them to a compiled graph, put
    them to sleep, offload them and reload them as it does any other.
    """

    def __init__(self, name: str) -> None:
        self.buffer, self.global_scale = f"falchion_{name}", f"falchion_{name}_global_scale"
        self.label = ""
        self._name = name

    def is_filled(self, layer: Any) -> bool:
        return self.buffer in layer._parameters

    def read(self, layer: Any) -> PackedWeight:
        return self._of(layer._parameters)

    def fill(self, layer: Any, q: QuantizedTensor, columns: Tensor | None = None) -> None:
        # During a reload vLLM holds the parameters aside. Captured graphs have their addresses.
        held = (get_layerwise_info(layer).kernel_tensors or [{}])[0]
        if self.buffer in held and held[self.buffer].device == q.data.device:
            w = pack(q, columns=columns, out=self._of(held))
        else:
            w = pack(q, columns=columns)
            self.label = w._label or ""
        set_parameter(layer, self.buffer, w._buffer)
        set_parameter(layer, self.global_scale, w._global_scale)
        # LoRA asks this for the layer's device, and some models for the type that the layer takes.
        set_parameter(layer, self._name, w._buffer.new_empty(0, dtype=layer.params_dtype))

    def _of(self, parameters: dict[str, Any]) -> PackedWeight:
        tensors = {"data": parameters[self.buffer], "global_scale": parameters.get(self.global_scale)}
        return PackedWeight._of(parts_of_label(self.label)._replace(**tensors))


def set_parameter(layer: Any, name: str, tensor: Tensor | None) -> None:
    layer.register_parameter(name, None if tensor is None else torch.nn.Parameter(tensor.data, requires_grad=False))


def for_each_row(numbers: Tensor, widths: Sequence[int]) -> Tensor:
    """(..., N, 1), from a number for each row or for each of the projections that are `widths` rows high."""
    if numbers.shape[-1] != sum(widths):
        parts = zip(numbers.split(1, -1), widths, strict=True)
        numbers = torch.cat([number.expand(*numbers.shape[:-1], width) for number, width in parts], -1)
    return numbers.unsqueeze(-1)


def take_dense(
    layer: Any, name: str, format: str, widths: Sequence[int], over_ranks: Callable[[Tensor], Tensor]
) -> QuantizedTensor:
    """Removes a dense weight from the layer, and quantizes it.

    Each projection and expert gets the global scale that it would have alone and unsharded: `over_ranks` takes the
    largest of each number over the ranks that share the weight.
    """
    weight = layer._parameters.pop(name).data
    info = get_layerwise_info(layer)
    if info.can_load() and not info.load_numel and not weight.any():
        raise ValueError(
            f"falchion: nothing was loaded into {getattr(layer, 'layer_name', None) or layer.prefix}. If the "
            'checkpoint has its weights, this model sets them in a way of its own: name the layer under "ignore"'
        )
    if not FORMATS[format].has_global_scale:
        return quantize(weight, format)
    rows = torch.maximum(weight.amax(-1), -weight.amin(-1)).float()
    amax = over_ranks(torch.stack([part.amax(-1) for part in rows.split(list(widths), -1)], -1))
    scale = torch.where(amax == 0, 1, amax / torch.full_like(amax, _NVFP4_RANGE))
    return quantize(weight, format, global_scale=for_each_row(scale, widths))


def interleaved_format(format: str) -> str:
    """Rows that take turns no longer share a block's scale, so each gets a copy."""
    return "fp8_1x128" if format == "fp8_128x128" else format


def interleave(q: QuantizedTensor) -> QuantizedTensor:
    """vLLM has all rows of gate and then all of up. A gated activation in the product reads them in turn."""
    format = interleaved_format(q.format)
    if format != q.format:
        q = QuantizedTensor(q.data, q.scale.repeat_interleave(128, -2)[..., : q.shape[-2], :], format)
    return q._map(interleave_rows)


def interleave_rows(halves: Tensor) -> Tensor:
    plain = halves.view(torch.uint8) if halves.itemsize == 1 else halves  # PyTorch does not copy all narrow types
    return plain.unflatten(-2, (2, -1)).transpose(-3, -2).flatten(-3, -2).view(halves.dtype)
