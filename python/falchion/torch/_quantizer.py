"""Falchion as one of transformers' quantizers, which is given each weight as it is loaded."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from falchion._ops.kernel_set import quantized_sketch
from falchion._ops.packed import packed_bytes
from falchion._ops.tensors import Tensor
from falchion.checkpoints._files import entries_of
from falchion.checkpoints._rounding import Rounder, check_rounding
from falchion.checkpoints._schemes import METHOD
from falchion.checkpoints._weights import quantized_part
from falchion.torch._fusion import fused_groups
from falchion.torch._modules import check_precision
from falchion.torch._offloading import apart
from falchion.torch._placement import Conversions
from falchion.torch._recognition import Layer, Module
from falchion.torch._saving import Saver, save_as_compressed_tensors
from falchion.torch._selection import Weight, select, shapes_of, stored_stacked, stored_whole
from falchion.torch._source import Source
from falchion.torch._summary import summarise
from falchion.torch._swap import convert, untie
from falchion.torch._weight import PackedTensor


@register_quantization_config(METHOD)
class FalchionConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """As the `quantization_config` of transformers' `from_pretrained`, quantizes a dense model while it loads.

    The layers and their values are those of `falchion quantize`, so a server can run what `save_pretrained` writes.
    `ignore` has patterns for the layers to leave as they are.
    """

    __module__ = "falchion.torch"  # for pickles

    # falchion.torch.from_pretrained packs some parameters itself. These are their formats.
    _packed: Mapping[str, str] | None = None
    _for_servers = True

    def __init__(
        self,
        format: str | None = "nvfp4",
        *,
        precision: str = "exact",
        ignore: str | Sequence[str] = (),
        rounding: str = "up",
        quant_method: str = METHOD,
    ) -> None:
        if format is not None:
            check_rounding("FalchionConfig", format, rounding)
        self.format, self.precision, self.rounding = format, check_precision("FalchionConfig", precision), rounding
        self.ignore, self.quant_method = [ignore] if isinstance(ignore, str) else list(ignore), METHOD
        if not all(isinstance(pattern, str) for pattern in self.ignore):
            raise TypeError(f"FalchionConfig: ignore must hold patterns of names, but is {ignore!r}")

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if not key.startswith("_")}


@register_quantizer(METHOD)
class FalchionQuantizer(Saver):
    """transformers fills its own modules, with packed matrices, and at the end they become Falchion's."""

    def __init__(self, quantization_config: FalchionConfig, **_: Any) -> None:
        super().__init__(quantization_config)
        self._loading: _Loading | None = None

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        """transformers calls this again once it has worked out a device map."""
        if self._loading and isinstance(device_map, dict):
            self._loading.device_map = device_map

    def _process_model_before_weight_loading(
        self, model: Module, checkpoint_files: Any = None, device_map: Any = None, **_: Any
    ) -> None:
        # transformers hands over a checkpoint whose method it does not know, and would cast its codes to floats.
        for file in (each for each in checkpoint_files or () if str(each).endswith(".safetensors")):
            if part := quantized_part(entries_of(file)):
                raise part.error("is quantized already: load this model with falchion.torch.from_pretrained")
        self._loading = _Loading(model, self.quantization_config)
        self.validate_environment(device_map)

    def param_needs_quantization(self, model: Module, param_name: str, **_: Any) -> bool:
        return self._loading is not None and param_name in self._loading.bytes

    def param_element_size(self, model: Module, param_name: str, param: Tensor) -> float:
        size = self._loading.bytes.get(param_name) if self._loading else None
        return float(size / max(param.numel(), 1) if size else param.element_size())

    def get_quantize_ops(self) -> Any:
        return self._loading

    def _process_model_after_weight_loading(self, model: Module, **_: Any) -> Module:
        sources = self._loading.finish() if self._loading else {}
        model.hf_quantizer = Saver(self.quantization_config, sources)  # which holds nothing of the loading
        save_as_compressed_tensors(model, sources)
        return model


class _Loading(ConversionOps):  # type: ignore[misc]
    """The matrices that a server fuses share a global scale, so each stays dense until the last of them has come."""

    def __init__(self, model: Module, config: FalchionConfig) -> None:
        self._model, self._config, packed = model, config, config._packed or {}
        self._layers = select(model, config.format, config.ignore, for_servers=config._for_servers)
        self._shapes = {name: parameter.shape for name, parameter in model.state_dict().items()}
        groups = fused_groups(model, self._layers)
        conversions = Conversions(model)
        self.bytes: dict[str, int] = {}
        self._weights: dict[str, tuple[Layer, Weight]] = {}
        self._partners: dict[object, list[str]] = {}
        self._arrived: dict[str, Tensor] = {}
        self.device_map: dict[str, Any] = {"": "cpu"}
        self._on_disk: dict[str, PackedTensor] = {}
        for layer in self._layers:
            for key, shape in shapes_of(layer).items():
                name, source = f"{layer.name}.{key}", layer.sources[key]
                if format := packed.get(name) or (config.format if layer.reason is None else None):
                    self.bytes[name] = packed_bytes(quantized_sketch(tuple(shape), format))
                if name in packed or not format:
                    continue
                if layer.kind == "experts":
                    weight = stored_stacked(name, source, conversions.by_expert(name), shape[0])
                else:
                    renamed = config._for_servers and conversions.saved_name(layer.name) != layer.name
                    weight = stored_whole(
                        layer.name, name, source, groups.get(layer.name), model.dtype if renamed else None
                    )
                self._weights[name] = layer, weight
                self._partners.setdefault(weight.matrices[0].group or name, []).append(name)

    def convert(self, input_dict: dict[str, Any], missing_keys: set[str], **_: Any) -> dict[str, Tensor]:
        results = {}
        for name, tensor in input_dict.items():
            results[name] = tensor = tensor[0] if isinstance(tensor, list) else tensor
            if name in self._weights and tensor.shape == self._shapes[name]:
                # A tensor that is mapped from a file may start at any byte.
                self._arrived[name] = tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor
                partners = self._partners[self._weights[name][1].matrices[0].group or name]
                if all(each in self._arrived for each in partners):
                    results |= self._quantized(partners)
        for name, weight in list(results.items()):
            if isinstance(weight, PackedTensor) and get_device(self.device_map, name) == "disk":
                # transformers saves plain tensors, and only those whose names are not in the checkpoint.
                results |= apart(name, results.pop(name))
                self._on_disk[name] = weight.to("meta")
                missing_keys.discard(name)
        return results

    def finish(self) -> dict[str, dict[str, Source]]:
        """Converts the modules, and gives the layouts that they had."""
        late = self._on_disk
        for partners in self._partners.values():  # a checkpoint may lack some
            late |= self._quantized([each for each in partners if each in self._arrived])
        for name, weight in late.items():
            module, _, key = name.rpartition(".")
            setattr(self._model.get_submodule(module), key, weight)
        for name, parameter in self._model.named_parameters():  # which transformers 5.17 leaves to a quantizer
            if not isinstance(parameter, PackedTensor) and parameter.shape != self._shapes.get(name, parameter.shape):
                needed = tuple(self._shapes[name])
                raise ValueError(f"{name} is stored with shape {tuple(parameter.shape)}, but the model needs {needed}")

        taken = [layer for layer in self._layers if self._is_taken(layer)]
        if self._config.format:
            summarise(self._layers).log()
        untie(self._model, [layer for layer in taken if layer.reason is None])
        # Kernels from the hub, which newer releases choose by default, read the dense experts' own parameters.
        has_kernels = self._model.use_kernels and hasattr(self._model, "reset_kernels")
        if has_kernels and any(layer.kind == "experts" for layer in taken):
            self._model.reset_kernels()
        for layer in taken:
            if "_old_forward" not in vars(layer.module):  # accelerate's hook, which stays
                layer.module.__dict__.pop("forward", None)
            convert(layer, precision=self._config.precision)
        return {name: layer.sources for layer in taken for name in layer.names if layer.sources}

    def _quantized(self, names: Sequence[str]) -> dict[str, Tensor]:
        dense = {name: self._arrived.pop(name) for name in names}
        matrices = [matrix for name in names for matrix in self._weights[name][1].matrices]
        rounder = Rounder(matrices, str(self._config.format), self._config.rounding, dense.__getitem__, _NotFinite)
        try:
            weights = {name: self._weights[name][1].joined(lambda each: rounder.quantized(each)[0]) for name in names}
        except _NotFinite as error:
            for name in names:
                self._weights[name][0].reason = " ".join(error.args)
            return {}
        return {name: PackedTensor(weight, dense[name].dtype) for name, weight in weights.items()}

    def _is_taken(self, layer: Layer) -> bool:
        """Also settles the layer's reason."""
        held = [getattr(layer.module, key) for key in layer.matrices]
        if any(isinstance(each, PackedTensor) for each in held):
            layer.reason = None
            return True
        if layer.kind == "norm":
            return layer.reason is None
        if self._config.format:
            layer.reason = layer.reason or "not in the checkpoint"
        return layer.kind == "experts" and not any(each.is_meta for each in held)  # unless they are offloaded


class _NotFinite(ValueError):
    pass
