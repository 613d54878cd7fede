"""Reads a checkpoint one tensor at a time, in the formats that it was stored in."""

import functools
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import safetensors
import torch

from falchion._ops.formats import FORMATS
from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor, float_type_name
from falchion.checkpoints._files import CONFIG, Entry, reading
from falchion.checkpoints._grids import from_grid
from falchion.checkpoints._integers import IntegerLayout, column_order, decode, zero_points_of
from falchion.checkpoints._schemes import LARGEST_DIVISOR, Grid, read_config
from falchion.checkpoints._source import Source
from falchion.checkpoints._weights import Weight, logical_tensors


class Checkpoint:
    """A model in a folder or on the Hugging Face hub. All that its configs and headers can show is checked here.

    The codes and scales of a quantized weight are one tensor, under the name that it has unquantized. `config` is
    config.json without its quantization_config.
    """

    def __init__(self, source: Source | str | Path, *, download: bool = True) -> None:
        self.source = source if isinstance(source, Source) else Source(source)
        self.folder = self.source.folder
        self.config, self.declared = read_config(self.source)
        self.entries = self.source.entries(download=download)
        # A header may list 100,000 tensors, too many to parse again for each.
        self._open = functools.lru_cache(maxsize=16)(_open)
        self._tensors = logical_tensors(self.entries, self.declared.layouts, self._read_shape, self.declared.grids)
        # Not every FP32 number is the reciprocal of another, so the writer lists those that are not.
        listed = torch.tensor(self.declared.global_scales, dtype=torch.float32, device="cpu")
        self._multipliers = dict(
            zip(listed.reciprocal().clamp(max=LARGEST_DIVISOR).tolist(), listed.tolist(), strict=True)
        )

    @property
    def dtype(self) -> str:
        """The model's type. If the config names none, it is that of most of the dense weights."""
        if named := self.declared.dtype or self.config.get("dtype") or self.config.get("torch_dtype"):
            return float_type_name(str(self.folder / CONFIG), "dtype", named)
        sizes = Counter({"BF16": 0})
        for entry in self._tensors.values():
            if isinstance(entry, Entry) and entry.is_float:
                sizes[entry.dtype] += math.prod(entry.shape)
        return {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}[sizes.most_common(1)[0][0]]

    def names(self) -> list[str]:
        """Sorted with numbers by value, so that a layer's tensors are together and layers are in order."""
        return sorted(self._tensors, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))

    def header(self, name: str) -> Entry | Weight:
        """What is known of a tensor without reading it. Both kinds have its logical `shape`."""
        if name not in self._tensors:
            raise ValueError(f"{self.folder} has no tensor named {name}")
        return self._tensors[name]

    def entry(self, name: str) -> Entry:
        """The tensor, or its codes."""
        header = self.header(name)
        return header if isinstance(header, Entry) else header.data

    def error(self, name: str, cause: str) -> ValueError:
        return self.entry(name).error(cause)

    def format_of(self, name: str) -> str | None:
        header = self.header(name)
        return None if isinstance(header, Entry) else header.layout.format

    def integer_kind(self, name: str) -> tuple[str, bool] | None:
        """What a format leaves open for integers: the type of the scales, and whether they are symmetric."""
        header = self.header(name)
        if isinstance(header, Entry) or not isinstance(header.layout, IntegerLayout):
            return None
        return header.scale.dtype, header.layout.symmetric

    def is_idle_bias(self, name: str) -> bool:
        """AutoGPTQ stores zeros for a layer that has no bias."""
        weight = self._tensors.get(f"{name.removesuffix('bias')}weight")
        is_of_gptq = name.endswith(".bias") and isinstance(weight, Weight) and weight.data.name.endswith("qweight")
        return is_of_gptq and not self._read(self.entry(name)).any()

    def load(self, name: str, device: Any = "cpu") -> Tensor | QuantizedTensor:
        stored = self.header(name)
        if isinstance(stored, Entry):
            return self._read(stored).to(device)
        if isinstance(stored.layout, IntegerLayout):
            return self._integers(stored, stored.layout, device)
        if isinstance(stored.layout, Grid):
            return self._under_a_grid(stored, stored.layout, device)
        data = self._read(stored.data).reshape(*stored.shape[:-1], -1).to(device)
        if data.dtype != torch.uint8 and not _has_no_nan(data):
            raise stored.data.error("holds NaN")
        global_scale = None
        if stored.global_scale:
            global_scale = self._multiplier(stored.global_scale, stored.layout.divides).to(device)
        return QuantizedTensor(data, self._scale(stored, device), stored.layout.format, global_scale=global_scale)

    def _under_a_grid(self, stored: Weight, grid: Grid, device: Any) -> QuantizedTensor:
        codes, scale = (self._read(entry).to(device) for entry in (stored.data, stored.scale))
        if codes.is_floating_point() and not _has_no_nan(codes):
            raise stored.data.error("holds NaN")
        if not _has_no_nan(scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale):
            raise stored.scale.error("holds NaN or Inf")
        return from_grid(grid, codes, scale, stored.scale_shape, stored.scale.error)

    def _integers(self, stored: Weight, layout: IntegerLayout, device: Any) -> QuantizedTensor:
        names, entries = layout.names, (stored.data, stored.scale, stored.zero_point, stored.g_idx)
        tensors = {part: self._read(entry).to(device) for part, entry in zip(names, entries, strict=True) if entry}
        if not _has_no_nan(tensors[names.scale]):
            raise stored.scale.error("holds NaN or Inf")
        if layout.symmetric and stored.zero_point:  # and the kernels are faster without them
            middle, found = 2 ** (layout.bits - 1), zero_points_of(layout, tensors.pop(names.zero_point))
            if not bool((found[: stored.shape[0]] == middle).all()):
                raise stored.zero_point.error(
                    f"must all be {middle} as {layout.packing.value}, since the config says symmetric"
                )
        order = stored.g_idx and column_order(layout, tensors[names.g_idx], stored.g_idx.error)
        return decode(layout, tensors, stored.shape, order)._with_columns(order)

    def _scale(self, stored: Weight, device: Any) -> Tensor:
        scale = self._read(stored.scale).reshape(stored.scale_shape).to(device)
        if scale.dtype == torch.uint8:
            scale = scale.view(torch.float8_e8m0fnu)
        if not _has_no_nan(scale):
            raise stored.scale.error("holds NaN or Inf")
        held = scale.to(getattr(torch, FORMATS[stored.layout.format].scale_type))
        if held.itemsize < scale.itemsize and not (held.float() == scale).all():
            raise stored.scale.error(f"must hold powers of two for {stored.layout.format}")
        return held

    def _multiplier(self, entry: Entry, divides: bool) -> Tensor:
        stored = self._read(entry).float().reshape(())
        multiplier = stored.reciprocal() if divides else stored
        # ModelOpt gives a weight of zeros the multiplier 0.
        if not (stored.isfinite() and multiplier.isfinite() and multiplier >= 0):
            raise entry.error(f"is {stored.item()}, which is no usable global scale")
        if divides and stored.item() in self._multipliers:
            return multiplier.fill_(self._multipliers[stored.item()])
        return multiplier

    def _read_shape(self, entry: Entry) -> list[int] | None:
        return Checkpoint._read(self, entry).tolist() if entry.file.exists() else None

    def _read(self, entry: Entry) -> Tensor:
        with reading(entry.file):
            return self._open(entry.file).get_tensor(entry.name)


def _open(path: Path) -> Any:
    """Not mapped: a tensor owns its memory, and what has been read and dropped does not stay resident."""
    return safetensors.safe_open(path, "pt", backend="pread")


def _has_no_nan(tensor: Tensor) -> bool:
    """Nor an infinity. The 8-bit types have none, and their NaN is the largest byte of each sign."""
    if tensor.itemsize > 1:
        return bool(tensor.isfinite().all())
    positive = tensor.dtype == torch.float8_e8m0fnu or bool(tensor.view(torch.int8).max() < 0x7F)
    return positive and bool(tensor.view(torch.uint8).max() < 0xFF)
