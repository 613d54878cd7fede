"""Turns a model's modules into Falchion's. Each stays the same object, and so keeps its hooks and attributes.

Pickles name the classes here.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from falchion._backends.torch.routes import Routes
from falchion._ops.call import call_on
from falchion._ops.formats import FORMATS
from falchion._ops.linear import grouped_linear
from falchion._ops.native import native
from falchion._ops.quantized import QuantizedTensor, empty_quantized, quantize
from falchion._ops.tensors import DType, Tensor
from falchion.torch._adapters import SwappedExperts
from falchion.torch._calibration.batches import batches_for
from falchion.torch._calibration.run import Job, calibrate
from falchion.torch._fusion import shared_global_scales
from falchion.torch._modules import Linear, RMSNorm, check_precision, for_autocast
from falchion.torch._offloading import serve_hook
from falchion.torch._probes import arguments_of
from falchion.torch._recognition import (
    ADAPTER,
    ROUTER,
    Filter,
    Layer,
    Module,
    identify,
    is_transformers_model,
    recognise,
)
from falchion.torch._source import Source
from falchion.torch._stacking import stack_experts
from falchion.torch._state import PackedModule, dequantize_entry
from falchion.torch._summary import Summary, summarise
from falchion.torch._weight import WIDE, PackedTensor

__all__ = ["Module", "Source", "convert", "dequantize_entry", "quantize_", "quantized", "untie"]


# These take the arguments of the modules that they replace, and like those return the type of their input.
class TransformersNorm(RMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return super().forward(hidden_states)


class Qwen3Experts(SwappedExperts):
    """Any experts of transformers' common interface."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return super().forward(hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)


class GptOssExperts(SwappedExperts):
    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        return super().forward(hidden_states, router_indices, routing_weights).to(hidden_states.dtype)


class OwnGateExperts(Qwen3Experts):
    """Those with an activation that `moe` lacks. The model's own code computes it, between two grouped products."""

    _gate: Callable[[Module, Tensor], Tensor] | None = None
    _halves = False

    def _run(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, *biases: Tensor | None) -> Tensor:
        routes, (gate_up, down) = Routes(expert_ids, self.num_experts), self._weights()
        hidden = grouped_linear(routes.tokens(x), gate_up, routes.ends, biases[0], precision=self.precision)
        if self._halves:
            hidden = torch.cat((hidden[:, 0::2], hidden[:, 1::2]), 1)
        hidden = (self.act_fn(hidden) if self._gate is None else self._gate(self, hidden)).to(x.dtype)
        y = grouped_linear(hidden, down, routes.ends, biases[1], precision=self.precision)
        return routes.summed(y * routes.shares(expert_weights)).to(x.dtype)


class BatchedExperts(SwappedExperts):
    """Llama 4's, each of which takes an equal run of the rows."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        x = for_autocast(hidden_states.reshape(-1, hidden_states.shape[-1]))
        ends = torch.arange(1, self.num_experts + 1, dtype=torch.int32, device=x.device) * (len(x) // self.num_experts)
        gate_up, down = self._weights()
        x = grouped_linear(x, gate_up, ends, activation=self.activation, precision=self.precision)
        return grouped_linear(x, down, ends, precision=self.precision)


def quantize_(
    model: Module,
    format: str,
    filter: Filter | None = None,
    *,
    precision: str = "exact",
    rounding: str = "up",
    calibration: Any = None,
) -> Summary:
    """Makes the linear layers, experts and norms in `model` Falchion's, with weights quantized to `format`.

    `filter(module, name)` chooses among the modules that can be swapped. Without it all are, except the routers of
    experts and layers whose weight is tied to another module's. A module that is refused leaves the model as it was.
    The result, which is also logged, says what share of the bytes was quantized and why the rest was not.

    `calibration` chooses codes and scales that change the layers' results least. It is a text file or a list of strings
    for the model's own tokenizer, or a list of the model's inputs: each a tensor, a tuple or a dict of arguments.
    """
    _check_arguments(model, format, filter, precision, rounding)
    layers = recognise(model, format, filter)
    for layer in layers:
        if layer.error is not None:
            raise layer.error
    summary, shared = summarise(layers), shared_global_scales(model, layers, format)
    calibrated: dict[str, QuantizedTensor] = {}

    def nearest(layer: Layer, key: str, dense: Tensor) -> QuantizedTensor:
        return quantized(dense, layer.matrices[key], format, rounding, shared.get(layer.name))

    def chosen(layer: Layer, key: str) -> QuantizedTensor:
        q, dense = calibrated.pop(f"{layer.name}.{key}", None), getattr(layer.module, key)
        return nearest(layer, key, dense) if q is None else q._map(lambda part: part.to(dense.device))

    if calibration is not None:
        taken = [layer for layer in layers if layer.reason is None]
        summary.calibration = calibrate(Job(model, taken, format, nearest, calibrated), batches_for(model, calibration))
    untie(model, layers)
    for layer in layers:  # one at a time, so that each dense weight is freed before the next is quantized
        if layer.reason is None:
            convert(layer, {key: chosen(layer, key) for key in layer.matrices}, precision=precision)
        elif layer.reason in (ADAPTER, ROUTER) and type(layer.module) is torch.nn.Linear:
            layer.module.register_load_state_dict_pre_hook(functools.partial(dequantize_entry, format))
    summary.log()
    _guard_diffusers(model)
    if any(map(is_transformers_model, model.modules())):
        from falchion.torch._saving import save_as_compressed_tensors

        save_as_compressed_tensors(model)
    return summary


def quantized(
    dense: Tensor, source: Source, format: str, rounding: str = "up", shared_scale: float | None = None
) -> QuantizedTensor:
    """A module's own weight in our layout. Each expert is quantized alone, so that none shares another's scale."""

    def matrix(values: Tensor) -> QuantizedTensor:
        values = source.arranged(_aligned(values) if values.dtype in WIDE else values.bfloat16())
        scale = None if shared_scale is None else values.new_full((), shared_scale, dtype=torch.float32)
        return quantize(values, format, rounding=rounding, global_scale=scale)

    dense = dense.detach()
    if dense.is_meta:
        *stack, n, k = source.shape(dense)
        global_scale = dense.new_empty((), dtype=torch.float32) if FORMATS[format].has_global_scale else None
        one = empty_quantized(call_on("quantize_", "weight", dense), (n, k), format, False, global_scale)
        return one._map(lambda part: part.new_empty(*stack, *part.shape) if stack else part)
    return matrix(dense) if dense.ndim == 2 else stack_experts(map(matrix, dense), len(dense))


def convert(
    layer: Layer, weights: Mapping[str, Any] | None = None, *, precision: str = "exact", dtype: DType | None = None
) -> None:
    """Makes the layer's module one of ours, in place.

    `weights` are quantized ones in our layout, by the names of the module's parameters. So are parameters that are
    packed already. The others stay dense. `dtype` is what the weights report, if not the type that they had.
    """
    module, weights = layer.module, weights or {}
    ours = {
        source.name: _parameter(module._parameters[key], source, weights.get(key), dtype)
        for key, source in layer.sources.items()
    }
    if not isinstance(module, PackedModule):
        is_packed = any(isinstance(each, PackedTensor) for each in ours.values())
        is_usual = type(module) is torch.nn.Linear and module.weight.dtype in WIDE
        if layer.sources and not is_usual and (is_packed or layer.kind == "linear"):
            module._sources = layer.sources
        module.__class__ = _class_for(layer)
        if "_old_forward" in vars(module):  # what accelerate's hook calls
            module._old_forward = type(module).forward.__get__(module)
        module.__dict__.update(layer.settings)
    rest = {key: value for key, value in module._parameters.items() if key not in layer.sources}
    module._parameters = ours | rest
    for parameter in module.parameters(recurse=False):
        if (aligned := _aligned(parameter)) is not parameter:
            parameter.data = aligned
    if layer.kind == "linear":
        module.out_features, module.in_features = module.weight.shape
        if module.bias is not None and module.bias.dtype not in WIDE:
            module.bias.data = module.bias.data.to(module.weight.dtype)
    elif layer.kind == "experts":
        module.num_experts = len(module.gate_up)
        for name in "gate_up_bias", "down_bias":
            module._parameters.setdefault(name, None)
    if layer.kind != "norm":
        module.precision = precision
        serve_hook(module)


def untie(model: Module, layers: Sequence[Layer]) -> None:
    """Keeps transformers' `tie_weights` from putting a dense weight back into a layer that is to be quantized."""
    taken = {layer.module for layer in layers if layer.reason is None and layer.kind == "linear"}
    for owner in filter(is_transformers_model, model.modules()):

        def others(ties: Mapping[str, str], owner: Module = owner) -> dict[str, str]:
            gone = {f"{name}.weight" for name, each in owner.named_modules(remove_duplicate=False) if each in taken}
            return {target: source for target, source in ties.items() if not {target, source} & gone}

        ties = owner.get_expanded_tied_weights_keys()
        if (kept := others(ties)) != ties:
            owner._tied_weights_keys = kept
        if hasattr(owner, "all_tied_weights_keys"):
            owner.all_tied_weights_keys = others(owner.all_tied_weights_keys)


def _check_arguments(model: Module, format: str, filter: Filter | None, precision: str, rounding: str) -> None:
    native.quantized_shapes("quantize_", (0,), format, False)
    check_precision("quantize_", precision)
    try:
        quantize(torch.zeros(0, 32, dtype=torch.float32, device="cpu"), format, rounding=rounding)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("quantize:", "quantize_:", 1)) from None
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"quantize_: model must be a torch.nn.Module, but is {type(model).__name__}")
    if not (filter is None or callable(filter)):
        raise TypeError(
            f"quantize_: filter must be a function of a module and its name, but is {type(filter).__name__}"
        )
    identify(itself := Layer([""], model))
    if itself.kind and not isinstance(model, PackedModule):
        raise ValueError(f"quantize_: model must contain the modules to swap, but is itself a {type(model).__name__}")


def _parameter(old: Tensor, source: Source, weight: Any, dtype: DType | None) -> Tensor:
    if weight is not None:
        return PackedTensor(weight, dtype or (old.dtype if old.dtype in WIDE else torch.bfloat16))
    if isinstance(old, PackedTensor) or not (source.transposed or source.halves):
        return old
    return torch.nn.Parameter(source.arranged(old.detach()).contiguous(), old.requires_grad)


def _aligned(tensor: Tensor) -> Tensor:
    """A tensor that is mapped from a file, as GPT-2's are, may start at any byte."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return tensor.detach().clone() if is_plain and tensor.data_ptr() % tensor.itemsize else tensor


def _class_for(layer: Layer) -> type:
    arguments = arguments_of(layer.module)
    if layer.kind == "linear":
        return Linear
    if layer.kind == "norm":
        return TransformersNorm if arguments == ["hidden_states"] else RMSNorm
    if len(arguments) == 1:
        return BatchedExperts
    if layer.settings["activation"] is None:
        return OwnGateExperts
    return GptOssExperts if "router_indices" in arguments else Qwen3Experts


def _guard_diffusers(model: Module) -> None:
    """Its `from_pretrained` would take the saved codes for values."""
    for owner in model.modules():
        from_diffusers = any(base.__module__.startswith("diffusers.") for base in type(owner).__mro__)
        saves = from_diffusers and hasattr(owner, "save_pretrained")
        if saves and any(isinstance(parameter, PackedTensor) for parameter in owner.parameters()):
            owner.save_pretrained = refuse_to_save


def refuse_to_save(*_: Any, **__: Any) -> None:
    raise NotImplementedError(
        "save_pretrained: diffusers cannot load a model that Falchion quantized. Save its state_dict(), and load that "
        "into a model after the same quantize_"
    )
