"""Reads a checkpoint one tensor at a time, in the formats that it was stored in."""

import functools
import re
from pathlib import Path
from typing import Any

import safetensors
import torch

from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor
from falchion.checkpoints._files import Entry, Source, reading
from falchion.checkpoints._schemes import read_config
from falchion.checkpoints._weights import Weight, logical_tensors


class Checkpoint:
    """A model in a folder or on the Hugging Face hub. All that its configs and headers can show is checked here.

    The codes and scales of a quantized weight are one tensor, under the name that it has unquantized. `config` is
    config.json without its quantization_config.
    """

    def __init__(self, name_or_folder: str | Path) -> None:
        self.source = source = Source(name_or_folder)
        self.folder = source.folder
        self.config, layouts = read_config(self.folder)
        self._tensors = logical_tensors(source.entries(), layouts)
        # A header may list 100,000 tensors, too many to parse again for each.
        self._open = functools.lru_cache(maxsize=16)(_open)

    def names(self) -> list[str]:
        """Sorted with numbers by value, so that a layer's tensors are together and layers are in order."""
        return sorted(self._tensors, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))

    def header(self, name: str) -> Entry | Weight:
        """What is known of a tensor without reading it. Both kinds have its logical `shape`."""
        if name not in self._tensors:
            raise ValueError(f"{self.folder} has no tensor named {name}")
        return self._tensors[name]

    def load(self, name: str, device: Any = "cpu") -> Tensor | QuantizedTensor:
        stored = self.header(name)
        if isinstance(stored, Entry):
            return self._read(stored).to(device)
        data = self._read(stored.data).reshape(*stored.shape[:-1], -1)
        scale = self._read(stored.scale).reshape(stored.scale_shape)
        if stored.layout.format.startswith("fp8"):
            scale = scale.float()
        elif scale.dtype == torch.uint8:
            scale = scale.view(torch.float8_e8m0fnu)
        global_scale = None
        if stored.global_scale:
            global_scale = self._multiplier(stored.global_scale, stored.layout.divides).to(device)
        return QuantizedTensor(data.to(device), scale.to(device), stored.layout.format, global_scale=global_scale)

    def _multiplier(self, entry: Entry, divides: bool) -> Tensor:
        stored = self._read(entry).float().reshape(())
        multiplier = stored.reciprocal() if divides else stored
        # ModelOpt gives a weight of zeros the multiplier 0.
        if not (stored.isfinite() and multiplier.isfinite() and multiplier >= 0):
            raise entry.error(f"is {stored.item()}, which is no usable global scale")
        return multiplier

    def _read(self, entry: Entry) -> Tensor:
        with reading(entry.file):
            return self._open(entry.file).get_tensor(entry.name)


def _open(path: Path) -> Any:
    """Not mapped: a tensor owns its memory, and what has been read and dropped does not stay resident."""
    return safetensors.safe_open(path, "pt", backend="pread")
