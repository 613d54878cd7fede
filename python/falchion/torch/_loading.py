"""Has transformers load a checkpoint that Falchion has checked, and whose quantized weights only Falchion can read."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from falchion._ops.formats import FORMATS
from falchion._ops.quantized import QuantizedTensor, dequantize
from falchion._ops.tensors import Tensor, float_type_name
from falchion.checkpoints import _hub
from falchion.checkpoints._files import CONFIG, brief, read_json
from falchion.checkpoints._reader import Checkpoint
from falchion.checkpoints._rounding import Matrix, Rounder
from falchion.checkpoints._source import ADAPTER, Source
from falchion.torch._fusion import fused_groups
from falchion.torch._hollow import BUILDING, blaming, config_of, model_classes
from falchion.torch._placement import ByExpert, Placement, place
from falchion.torch._quantizer import FalchionConfig
from falchion.torch._recognition import Layer, Module, recognise
from falchion.torch._selection import Weight, select, stored_apart, stored_stacked, stored_whole
from falchion.torch._weight import PackedTensor

_GENERATION = "generation_config.json"
_OF_FILES = *_hub.OPTIONS, "subfolder", "variant"


def load_model(
    name_or_folder: str | Path, settings: FalchionConfig, device: Any, requantize: bool = False, **arguments: Any
) -> Any:
    """`from_pretrained`."""
    with torch.device("cpu"):  # whatever the default is, as under `torch.device("meta")`
        device_map = _device_map(device, arguments.pop("device_map", None))
        source = Source(name_or_folder, **{key: arguments.pop(key) for key in _OF_FILES if key in arguments})
        dtypes = [arguments.pop(key, None) for key in ("dtype", "torch_dtype")]
        arguments.pop("trust_remote_code", None)  # only transformers' own classes are used
        config = arguments.pop("config", None)
        config, arguments = (copy.deepcopy(config), arguments) if config else config_of(source, **arguments)
        vars(config).pop("quantization_config", None)
        arguments = {"use_kernels": False, "generation_config": _generation_config(source, config), **arguments}
        if not model_classes(config):
            raise ValueError(f"{source.folder / CONFIG}: transformers has no model for {config.model_type}")

        checkpoint = Checkpoint(source)
        dtype = next((each for each in dtypes if each not in (None, "auto")), checkpoint.dtype)
        dtype = getattr(torch, float_type_name("from_pretrained", "dtype", dtype))
        placement = place(checkpoint, config, dtype, arguments.get("key_mapping"))
        tensors = Tensors(placement, settings, requantize, arguments.get("ignore_mismatched_sizes", False))
        settings = copy.copy(settings)
        settings._packed = tensors.formats
        if checkpoint.declared.quantizes_activations and settings.precision == "exact":
            logging.getLogger("falchion").warning(
                '%s was made for quantized activations: precision="fp8" is faster with many tokens.', source.name
            )
        with BUILDING:
            loaded = type(placement.model).from_pretrained(
                None,
                config=config,
                state_dict=tensors.state,
                quantization_config=settings,
                dtype=dtype,
                device_map=device_map,
                **arguments,
            )
        _settle(loaded[0] if isinstance(loaded, tuple) else loaded, source, placement)
    return loaded


@dataclass
class _Unread:
    """Stands for a safetensors slice. When transformers wants the tensor, it calls `[...].to(device, dtype)`."""

    read: Callable[[Any, Any], Tensor]

    def __getitem__(self, _: object) -> "_Unread":
        return self

    def to(self, device: Any, dtype: Any) -> Tensor:
        return self.read(device, dtype)


class Tensors:
    """The `state` dict for transformers, of which nothing is read until it asks. `formats` has the packed entries'."""

    def __init__(
        self, placement: Placement, settings: FalchionConfig, requantize: bool = False, any_shapes: bool = False
    ) -> None:
        self._placement, self._checkpoint, self._settings = placement, placement.checkpoint, settings
        for error in (
            *({} if any_shapes else placement.misshapen).values(),
            *placement.missing.values(),
            *placement.extra.values(),
        ):
            raise error
        model = placement.model
        self.layers = select(model, settings.format, settings.ignore, for_servers=settings._for_servers)
        self.formats: dict[str, str] = {}
        self.state: dict[str, _Unread] = {}
        self._device: Any = None

        groups = fused_groups(model, self.layers)
        can_pack = {layer.name for layer in recognise(model, None, lambda *_: True) if layer.reason is None}
        owners = {f"{layer.name}.{key}": layer for layer in self.layers for key in layer.matrices}
        rounded: list[Matrix] = []
        for parameter in placement.whole | placement.by_expert:
            names, layer = placement.stored(parameter), owners.get(parameter)
            if placement.misshapen.keys() & names:
                continue
            stored = self._one_format(names)
            wanted = settings.format if layer and layer.reason is None else None
            if layer and wanted and (stored is None or (requantize and FORMATS[stored].codes_per_byte == 1)):
                weight = weight_of(placement, parameter, layer, groups.get(layer.name), settings._for_servers)
                rounded += weight.matrices
                self._pack(parameter, wanted, weight, lambda matrix: self._rounder.quantized(matrix)[0])
            elif layer and stored and layer.name in can_pack:
                self._pack(parameter, stored, self._as_stored(parameter), lambda matrix: self._load(matrix.stored))
            elif stored or parameter in placement.by_expert:
                self.state[parameter] = _Unread(partial(self._joined, parameter))
            else:
                self._add_dense(names[0])
        for name in {name for names in placement.rearranged.values() for name in names}:
            self._add_dense(name)
        self._rounder = Rounder(rounded, str(settings.format), settings.rounding, self._load, self._checkpoint.error)

    def _one_format(self, names: Sequence[str]) -> str | None:
        first = self._checkpoint.format_of(names[0])
        for name in names:
            if (found := self._checkpoint.format_of(name)) != first:
                cause = f"runs in one product with {names[0]}, which is {first or 'not quantized'}"
                raise self._checkpoint.error(name, f"is {found or 'not quantized'}, but {cause}")
            if self._checkpoint.integer_kind(name) != self._checkpoint.integer_kind(names[0]):
                cause = f"runs in one product with {names[0]}, but differs in its scales' type or in having zero points"
                raise self._checkpoint.error(name, cause)
        return first

    def _as_stored(self, parameter: str) -> Weight:
        if names := self._placement.by_expert.get(parameter):
            return stored_apart(names, len(self._placement.parameters[parameter]))
        if self._placement.source(parameter).halves:
            raise self._checkpoint.error(self._placement.whole[parameter], "is a quantized stack of gates and ups")
        return Weight([Matrix(parameter, self._placement.whole[parameter])])

    def _load(self, name: str) -> Tensor:
        return self._checkpoint.load(name, self._device)

    def _pack(self, parameter: str, format: str, weight: Weight, load: Callable[[Matrix], Tensor]) -> None:
        def read(device: Any, dtype: Any) -> Tensor:
            self._device = device
            q = weight.joined(load)
            self._rounder.release()
            return PackedTensor(q, dtype)

        self.formats[parameter], self.state[parameter] = format, _Unread(read)

    def _add_dense(self, name: str) -> None:
        self.state[name] = _Unread(partial(self._dense, name))

    def _dense(self, name: str, device: Any, dtype: Any) -> Tensor:
        stored = self._checkpoint.load(name, device)
        return dequantize(stored, dtype) if isinstance(stored, QuantizedTensor) else stored.to(dtype)

    def _joined(self, parameter: str, device: Any, dtype: Any) -> Tensor:
        """Dense, and in the model's layout."""
        source = self._placement.source(parameter)
        if parameter not in self._placement.by_expert:
            ours = self._dense(self._placement.whole[parameter], device, dtype)
            return ours.mT.contiguous() if source.transposed else ours
        ours = self._as_stored(parameter).joined(lambda matrix: self._dense(matrix.stored, device, dtype))
        return source.restored(ours).contiguous()


def weight_of(placement: Placement, parameter: str, layer: Layer, group: Any, for_servers: bool) -> Weight:
    """The matrices to quantize, under the names that they are to be written by."""
    experts = len(placement.parameters[parameter])
    if parameter in placement.by_expert:
        return stored_apart(placement.by_expert[parameter], experts)
    stored, source = placement.whole[parameter], placement.stored_source(parameter)
    if layer.kind == "linear":
        scale_dtype = placement.model.dtype if for_servers and stored != parameter else None
        return stored_whole(stored.removesuffix(".weight"), stored, source, group, scale_dtype)
    names = placement.conversions.by_expert(stored if stored.endswith(parameter.rpartition(".")[2]) else parameter)
    if not (for_servers or source.halves):
        names = ByExpert(names.module, names.leaves[:1])
    return stored_stacked(stored, source, names, experts)


def _device_map(device: Any, device_map: Any) -> Any:
    if device_map is not None:
        if device is not None:
            raise ValueError("from_pretrained: give device or device_map, but not both")
        return device_map
    device = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
    return {"": torch.empty(0, device=device).device}  # a missing device is no fault of the checkpoint's


def _generation_config(source: Source, config: Any) -> Any:
    if (path := source.file(_GENERATION)) is None:  # older models have these settings in their config
        with blaming(f"{source.folder / CONFIG} has wrong settings for generation"):
            stored = {
                key: value for key, value in source.config.items() if hasattr(transformers.GenerationConfig(), key)
            }
            return transformers.GenerationConfig.from_model_config(config.to_dict() | stored)
    settings = read_json(path)
    ends = settings.get("eos_token_id")
    if ends is not None and not all(isinstance(end, int) for end in (ends if isinstance(ends, list) else [ends])):
        raise ValueError(f"{path}: eos_token_id must be a whole number or a list of them, but is {brief(ends)}")
    with blaming(f"{path} is no generation config"):
        return transformers.GenerationConfig.from_dict(settings)


def _settle(model: Module, source: Source, placement: Placement) -> None:
    """What transformers would have done, had it been given the files."""
    model.name_or_path = model.config.name_or_path = source.name
    model._weight_conversions = [each for each in placement.conversions.all if each.was_used()]
    model.is_quantized = False  # with which it refuses `float()` and `half()`, though they work
    if placement.model.all_tied_weights_keys and not model.all_tied_weights_keys:  # the stored head differs
        model.config.tie_word_embeddings = False
    if source.file(ADAPTER):
        source.file("adapter_model.safetensors")
        with blaming(f"the adapter in {source.folder} cannot be loaded"):
            model.load_adapter(str(source.folder))
