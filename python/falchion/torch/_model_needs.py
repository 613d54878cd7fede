"""The kernels of a model, found by running the loader itself on fake tensors."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from falchion._backends.torch import operators
from falchion._ops.kernel_set import KernelSet
from falchion._ops.numeric import spelling_of
from falchion._ops.packed import packed_in
from falchion._ops.tensors import Tensor
from falchion.checkpoints._files import Entry, Source, asking_hub
from falchion.checkpoints._reader import Checkpoint
from falchion.checkpoints._schemes import read_config
from falchion.checkpoints._weights import logical_tensors
from falchion.torch._loading import fill_model, model_of, swap_norms
from falchion.torch._modules import Experts, Linear, RMSNorm

_LAYER = re.compile(r"model\.layers\.\d+\.")
_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}


def add_model(needs: KernelSet, name_or_folder: str, format: str | None) -> None:
    """What `from_pretrained` launches, and then the model's forward() and `falchion generate`."""
    checkpoint = _Headers(name_or_folder)
    model = model_of(checkpoint, "cpu")
    repeated = checkpoint.repeated_layers()

    def distinct(names: list[str]) -> Iterator[str]:
        return (name for name in names if _layer_of(name) not in repeated)

    with FakeTensorMode(), _Loading(needs):
        fill_model(model, checkpoint, format, "cpu", distinct)
    swap_norms(model)
    dtype = spelling_of(model.config.dtype)
    for module in model.modules():
        if isinstance(module, RMSNorm):
            needs.norms(module.width, dtype, module.weight)
        elif isinstance(module, Linear):
            needs.linear(dtype, packed_in(module.weight), module.bias, module.activation)
        elif isinstance(module, Experts):
            gate_up, down = packed_in(module.gate_up), packed_in(module.down)
            needs.moe(dtype, gate_up, down, module.activation, module.gate_up_bias, module.down_bias)


class _Loading(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, needs: KernelSet) -> None:
        super().__init__()
        self._needs = needs

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        match function.name():
            case "falchion::quantize":
                self._needs.quantize(*arguments[:2])
            case "falchion::dequantize":
                q, dtype = operators.dequantize.join(arguments)
                self._needs.dequantize(q, spelling_of(dtype))
            case "falchion::pack":
                self._needs.pack(*operators.pack.join(arguments))
            case "aten::equal":  # of a dense head and the embedding: tied or not, PyTorch runs it
                return False
        return function(*arguments, **(options or {}))


class _Headers(Checkpoint):
    """A checkpoint whose tensors have no values. Of one on the hub no weights are downloaded."""

    def __init__(self, name_or_folder: str) -> None:
        source = Source(name_or_folder)
        self.folder = source.folder
        self.config, layouts = read_config(self.folder)
        self._entries = self._hub_entries(source._model) if source._model else source.entries()
        self._tensors = logical_tensors(self._entries, layouts)

    def repeated_layers(self) -> set[str]:
        """All but one of each kind of layer. Fake tensors are slow, and experts many."""
        layers: dict[str, set[object]] = {}
        for name, entry in self._entries.items():
            if layer := _layer_of(name):
                layers.setdefault(layer, set()).add((name.removeprefix(layer), entry.shape, entry.dtype))
        return set(layers) - set({frozenset(stored): layer for layer, stored in layers.items()}.values())

    def _hub_entries(self, model: str) -> dict[str, Entry]:
        from huggingface_hub import errors, get_safetensors_metadata

        with asking_hub(model):
            try:
                files = get_safetensors_metadata(model, revision=self.folder.name).files_metadata
            except (errors.NotASafetensorsRepoError, errors.SafetensorsParsingError) as error:
                raise ValueError(error) from error
        return {
            name: Entry(name, self.folder / file, tuple(tensor.shape), tensor.dtype)
            for file, header in files.items()
            for name, tensor in header.tensors.items()
        }

    def _multiplier(self, entry: Entry, divides: bool) -> Tensor:
        return torch.empty((), dtype=torch.float32)

    def _read(self, entry: Entry) -> Tensor:
        return torch.empty(entry.shape, dtype=_TYPES[entry.dtype])


def _layer_of(name: str) -> str | None:
    found = _LAYER.match(name)
    return found[0] if found else None
