"""The kernels of a model, found by running the loader's own reading on fake tensors."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from falchion._backends.torch import operators
from falchion._ops.kernel_set import KernelSet
from falchion._ops.numeric import spelling_of
from falchion._ops.packed import packed_in
from falchion._ops.tensors import Tensor
from falchion.checkpoints._files import Entry
from falchion.checkpoints._reader import Checkpoint
from falchion.checkpoints._source import Source
from falchion.torch._hollow import config_of
from falchion.torch._loading import Tensors
from falchion.torch._modules import Experts, Linear, RMSNorm
from falchion.torch._placement import place
from falchion.torch._quantizer import FalchionConfig
from falchion.torch._swap import BatchedExperts, Module, convert

_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}


def add_model(kernels: KernelSet, name_or_folder: str, format: str | None, precision: str = "exact") -> None:
    """What `from_pretrained` launches, and then the model's forward() and `falchion generate`."""
    settings, source = FalchionConfig(format, precision=precision), Source(name_or_folder)
    settings._for_servers = False
    config, _ = config_of(source)
    checkpoint = _Headers(source, download=False)
    dtype = getattr(torch, checkpoint.dtype)
    placement = place(checkpoint, config, dtype)
    tensors, kept_wide = Tensors(placement, settings), placement.model._get_dtype_plan(dtype)

    def type_of(name: str) -> Any:
        return torch.float32 if any(re.search(part.replace("*", ".*"), name) for part in kept_wide) else dtype

    made: dict[object, Tensor] = {}  # one of each kind: fake tensors are slow, and experts many
    packed: dict[str, Tensor] = {}
    with FakeTensorMode(), _Loading(kernels):
        for name, unread in tensors.state.items():
            stored = placement.stored(name) or [name]
            if name in tensors.formats or checkpoint.format_of(stored[0]):
                entry = checkpoint.entry(stored[0])
                kind = (
                    re.sub(r"\d+\.", "", name),
                    len(stored),
                    entry.shape,
                    entry.dtype,
                    checkpoint.format_of(stored[0]),
                    checkpoint.integer_kind(stored[0]),
                )
                if kind not in made:
                    made[kind] = unread.to("cpu", type_of(name))
                packed |= {name: made[kind]} if name in tensors.formats else {}
    for layer in tensors.layers:
        weights = {key: packed[name] for key in layer.matrices if (name := f"{layer.name}.{key}") in packed}
        if weights or layer.kind == "experts" or (layer.kind == "norm" and layer.reason is None):
            layer.module.to(type_of(f"{layer.name}.weight"))
            convert(layer, weights, precision=precision)
            _add_module(kernels, layer.module, spelling_of(type_of(f"{layer.name}.weight")))


def _add_module(kernels: KernelSet, module: Module, dtype: str) -> None:
    if isinstance(module, RMSNorm):
        kernels.norms(module.width, dtype, module.weight)
    elif isinstance(module, Linear):
        kernels.linear(dtype, packed_in(module.weight), module.bias, module.activation, module.precision)
    elif isinstance(module, Experts):
        gate_up, down, precision = packed_in(module.gate_up), packed_in(module.down), module.precision
        if isinstance(module, BatchedExperts) or module.activation is None:
            kernels.linear(dtype, gate_up, module.gate_up_bias, module.activation, precision)
            kernels.linear(dtype, down, module.down_bias, None, precision)
        else:
            biases = module.gate_up_bias, module.down_bias
            kernels.moe(dtype, gate_up, down, module.activation, *biases, precision=precision)


class _Loading(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, kernels: KernelSet) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        match function.name():
            case "falchion::quantize":
                self._kernels.quantize(*arguments[:2])
            case "falchion::dequantize":
                q, dtype = operators.dequantize.join(arguments)
                self._kernels.dequantize(q, spelling_of(dtype))
            case "falchion::pack":
                q, columns = operators.pack.join(arguments)
                self._kernels.pack(q._with_columns(columns))
            case "aten::_local_scalar_dense":  # every check of the values passes
                return True if arguments[0].dtype == torch.bool else 1.0
        return function(*arguments, **(options or {}))


class _Headers(Checkpoint):
    """A checkpoint whose tensors have no values."""

    def _read(self, entry: Entry) -> Tensor:
        return torch.zeros(entry.shape, dtype=_TYPES[entry.dtype])
