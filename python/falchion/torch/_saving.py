"""A model's tensors and quantization config as compressed-tensors, for transformers' `save_pretrained` to write."""

import dataclasses
import logging
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import transformers
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from falchion._ops.formats import FORMATS
from falchion._ops.numeric import spelling_of
from falchion._ops.packed import unpack_plain
from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor
from falchion.checkpoints._compressed import HEAD, Encoder, Kind, Written, block_of
from falchion.checkpoints._grids import encoder_for, fits_a_grid
from falchion.checkpoints._schemes import METHOD
from falchion.torch._hollow import fails_without_weights, initialized_by_name
from falchion.torch._modules import Experts, Linear
from falchion.torch._obstacles import obstacles, unfusable
from falchion.torch._offloading import parameter_of
from falchion.torch._placement import Conversions
from falchion.torch._recognition import Module
from falchion.torch._source import Source
from falchion.torch._stacking import unstack_experts
from falchion.torch._weight import PackedTensor

Sources: TypeAlias = Mapping[str, Mapping[str, Source]]
"""By a module's name, the layouts that its parameters had before it became ours."""


class Saver(HfQuantizer):  # type: ignore[misc]
    """`save_pretrained` asks a model's quantizer what to write. Pickles name this class."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Any = None, sources: Sources | None = None) -> None:
        super().__init__(quantization_config or QuantizationConfigMixin(METHOD), pre_quantized=False)
        self.sources = sources or {}

    def is_serializable(self, **_: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Module) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter is saved
            return None, {}
        return _state_to_save(model, self.sources), {}


def save_as_compressed_tensors(model: Module, sources: Sources | None = None) -> None:
    """From now on, for each transformers model in `model`."""
    for name, owner in model.named_modules():
        if isinstance(owner, transformers.PreTrainedModel) and getattr(owner, "hf_quantizer", None) is None:
            within = {key.removeprefix(f"{name}."): value for key, value in (sources or {}).items()}
            owner.hf_quantizer = Saver(sources=within)


def kind_of(model: Module, conversions: Conversions, name: str, matrices: Mapping[str, Source]) -> Kind:
    if "weight" in matrices:
        return Kind.TRANSPOSED if matrices["weight"].transposed else Kind.LINEAR
    if model.config.model_type.startswith("llama4"):
        return Kind.LISTED_EXPERTS
    return Kind.JOINED_EXPERTS if all(conversions.joins(f"{name}.{key}") for key in matrices) else Kind.STACKED_EXPERTS


def dense_layer(model: Module, conversions: Conversions, name: str, names: Sequence[str]) -> Written | None:
    """For the ignore list, if a runtime might take the module for one that is quantized."""
    module = model.get_submodule(name)
    stacks = {key: Source(key) for key, each in module.named_parameters(recurse=False) if each.ndim == 3}
    if "down_proj" in stacks:
        return Written(tuple(names), None, kind_of(model, conversions, name, stacks))
    return Written(tuple(names)) if getattr(module._parameters.get("weight"), "ndim", 0) == 2 else None


def for_transformers(
    layer: Written, conversions: Conversions, name: str, shapes: Mapping[str, tuple[int, ...]], by_name: Collection[str]
) -> Written:
    """With what decides whether that loads it. `shapes` are in our layout, by the names of the model's parameters."""
    turns = {key: len(conversions.by_expert(f"{name}.{key}").leaves) if layer.is_experts else 1 for key in shapes}
    return dataclasses.replace(
        layer,
        fits_a_grid=fits_a_grid(
            str(layer.format), ((each[-2] // turns[key], each[-1]) for key, each in shapes.items())
        ),
        initialized_by_name=name in by_name,
        needs_its_weight=name in by_name and fails_without_weights(),
    )


def spellings(model: Module, *names: str) -> tuple[str, ...]:
    """A checkpoint of a bare model also loads into one with a head, under that one's prefix, and the other way."""
    prefix = f"{model.base_model_prefix}."
    others = (prefix + name if model.base_model is model else name.removeprefix(prefix) for name in names[:1])
    return tuple(dict.fromkeys((*names, *(others if model.base_model_prefix else ()))))


def _state_to_save(model: Module, known: Sources) -> dict[str, Tensor]:
    """Under the model's names, which transformers turns back into the checkpoint's. It also sets the model's config."""
    conversions = Conversions(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    ours = {
        name: _sources_of(name, module, known)
        for name, module in modules.items()
        if isinstance(module, Linear | Experts)
    }
    layers: dict[str, Written] = {}
    for name, module in modules.items():
        names = spellings(model, name, conversions.saved_name(name))
        if name in ours:
            layers[name] = _our_layer(model, conversions, name, names, module, ours[name])
        elif layer := dense_layer(model, conversions, name, names):
            layers[name] = layer
    shapes = {name: _shapes(modules[name], ours[name]) for name in ours if layers[name].format}
    by_name = initialized_by_name(model) if shapes else set()
    layers |= {name: for_transformers(layers[name], conversions, name, shapes[name], by_name) for name in shapes}
    _write_dense(layers, obstacles(model.config.model_type, layers, shapes))
    _write_dense(layers, unfusable(model, layers))
    is_quantized = any(layer.format for layer in layers.values())
    layers.setdefault(HEAD, Written((HEAD,)))
    encoder = encoder_for(list(layers.values()), model.config.model_type, spelling_of(model.dtype))

    state: dict[str, Tensor] = {}
    for name, module in modules.items():
        layer = layers.get(name)
        listed = is_quantized and layer is not None and layer.kind is Kind.LISTED_EXPERTS
        if layer and name in ours:
            state.update(_our_tensors(encoder, conversions, name, module, ours[name], layer.format))
        else:
            module._save_to_state_dict(state, f"{name}." if name else "", False)
        for key in ("gate_up_proj", "down_proj") if listed else ():
            if (stack := state.pop(f"{name}.{key}", None)) is not None:
                halves = (half.contiguous() for matrix in stack.mT for half in matrix.chunk(1 + (key != "down_proj")))
                apart = conversions.by_expert(f"{name}.{key}").layers(len(stack))
                state.update({f"{each}.weight": half for each, half in zip(apart, halves, strict=True)})

    vars(model.config).pop("quantization_config", None)
    if is_quantized:
        written_dtype = spelling_of(model.dtype)
        if encoder.needs_bfloat16 and written_dtype != "bfloat16" and fails_without_weights():
            if _would_all_be_cast(conversions, layers, state):
                written_dtype, state = "bfloat16", _naming_bfloat16(model.config, state)
            else:
                _warn('transformers 5.17 will run this checkpoint only if it is given dtype="bfloat16".')
        model.config.quantization_config = encoder.config(written_dtype)
        for note in encoder.notes:
            _warn(note)
    return state


def _would_all_be_cast(conversions: Conversions, layers: Mapping[str, Written], state: Mapping[str, Tensor]) -> bool:
    """Of a quantized checkpoint, transformers 5.17 gives the config's type only to tensors that it does not rename."""
    modules = {name.rpartition(".")[0] for name in state}
    has_dense_experts = any(layer.kind is Kind.JOINED_EXPERTS and not layer.format for layer in layers.values())
    return not has_dense_experts and all(conversions.saved_name(name) == name for name in modules)


def _naming_bfloat16(config: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Has the config's next file name BF16, as `falchion quantize`'s does, for as long as the result is held.

    transformers puts the model's type in the config after it has asked for the state, and then writes both.
    """

    def disarm() -> None:
        vars(config).pop("save_pretrained", None)

    def save_pretrained(*arguments: Any, **options: Any) -> None:
        disarm()
        own, config.dtype = config.dtype, "bfloat16"
        try:
            config.save_pretrained(*arguments, **options)
        finally:
            config.dtype = own

    vars(config)["save_pretrained"], held = save_pretrained, OrderedDict(state)
    weakref.finalize(held, disarm)  # only the main process writes the config
    return held


def _shapes(module: Module, sources: Mapping[str, Source]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(getattr(module, source.name).shape) for key, source in sources.items() if not source.is_bias}


def _write_dense(layers: dict[str, Written], causes: Mapping[str, str]) -> None:
    for name in causes:
        layers[name] = dataclasses.replace(layers[name], format=None)
    for cause in dict.fromkeys(causes.values()):
        first, *others = (name for name, found in causes.items() if found == cause)
        _warn(f"{first} and {len(others)} more layers are saved dense, with the same values: {cause}.")


def _warn(note: str) -> None:
    logging.getLogger("falchion").warning("save_pretrained: %s", note)


def _sources_of(name: str, module: Module, known: Sources) -> Mapping[str, Source]:
    sources = known.get(name) or module._sources
    is_plain = isinstance(module, Linear) and module.activation is None
    if module._split is not None or not (sources or is_plain):
        raise ValueError(
            f"save_pretrained: transformers has no layer that computes what {name} does; save a state_dict"
        )
    return sources or {"weight": Source("weight")}


def _our_layer(
    model: Module,
    conversions: Conversions,
    name: str,
    names: tuple[str, ...],
    module: Module,
    sources: Mapping[str, Source],
) -> Written:
    """It is saved dense if a part of it is, as after an adapter was merged."""
    matrices = {key: source for key, source in sources.items() if not source.is_bias}
    weights = [parameter_of(module, source.name) for source in matrices.values()]
    if any(weight.is_meta for weight in weights):
        raise ValueError(f"save_pretrained: {name} is on the meta device")
    kind = kind_of(model, conversions, name, matrices)
    if not all(isinstance(each, PackedTensor) for each in weights) or any(
        conversions.rearranges(f"{name}.{key}") for key in matrices
    ):
        return Written(names, None, kind)
    turns = [len(conversions.by_expert(f"{name}.{key}").leaves) if key != "weight" else 1 for key in matrices]
    format = _format_for(name, weights, turns)
    whole_blocks = all(weight.shape[-1] % block_of(format) == 0 for weight in weights)
    integers = [layout for weight in weights if (layout := weight.packed._integers)]
    kinds = {(each.has_zero_points, each.has_columns and FORMATS[format].block > 0) for each in integers}
    if len(kinds) > 1:
        raise ValueError(f"save_pretrained: {name} has zero points or act-order in only one of its weights")
    zero_points, reordered = kinds.pop() if kinds else (False, False)
    return Written(names, format, kind, whole_blocks, zero_points=zero_points, reordered=reordered)


def _format_for(name: str, weights: Sequence[PackedTensor], turns: Sequence[int]) -> str:
    """One for all of a layer's matrices. Interleaving gave gate and up a scale for each row, which may be undone."""
    formats = [weight.format for weight in weights]
    by_row = next(each for each, info in FORMATS.items() if info == FORMATS[formats[-1]]._replace(block_rows=1))
    if not set(formats) <= {formats[-1], by_row}:
        raise ValueError(f"save_pretrained: {name} has {' and '.join(formats)}, but other runtimes need one format")
    if by_row == formats[-1] or len(weights) == 1:
        return formats[-1]
    apart = (
        unstack_experts(unpack_plain(weight.packed), count, formats[-1])
        for weight, count in zip(weights, turns, strict=True)
    )
    return formats[-1] if all(matrix.format == formats[-1] for each in apart for matrix in each) else by_row


def _our_tensors(
    encoder: Encoder,
    conversions: Conversions,
    name: str,
    module: Module,
    sources: Mapping[str, Source],
    format: str | None,
) -> Iterator[tuple[str, Tensor]]:
    """One weight at a time is unpacked, and its codes go to the CPU."""
    held = {key: parameter_of(module, key).detach() for key, _ in module.named_parameters(recurse=False)}
    for key, source in sources.items():
        weight, parameter = held.pop(source.name), f"{name}.{key}"
        if format is None or source.is_bias:
            dense = weight.dequantize().cpu() if isinstance(weight, PackedTensor) else weight
            yield parameter, source.restored(dense.cpu() if source.halves or source.transposed else dense).contiguous()
        elif key == "weight" or encoder.has_gpt_oss_layout:
            yield from encoder.tensors(name if key == "weight" else parameter, unpack_plain(weight.packed)).items()
        else:
            names = conversions.by_expert(parameter)
            matrices: Iterator[QuantizedTensor] = unstack_experts(
                unpack_plain(weight.packed), len(names.leaves), format
            )
            for each, q in zip(names.layers(len(weight)), matrices, strict=True):
                yield from encoder.tensors(each, q).items()
    yield from ((f"{name}.{key}", tensor) for key, tensor in held.items())
