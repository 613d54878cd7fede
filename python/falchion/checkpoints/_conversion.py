"""Turns a dense or FP8 checkpoint into a weight-only compressed-tensors one, a tensor at a time."""

import ctypes
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from falchion._ops.formats import FORMATS
from falchion._ops.quantized import QuantizedTensor, dequantize
from falchion._ops.tensors import Tensor
from falchion.checkpoints._files import CONFIG
from falchion.checkpoints._grids import encoder_for
from falchion.checkpoints._plan import Plan
from falchion.checkpoints._reader import Checkpoint
from falchion.checkpoints._rounding import Matrix, Rounder
from falchion.checkpoints._schemes import read_config
from falchion.checkpoints._source import ADAPTER, Source
from falchion.checkpoints._writer import write_checkpoint

# Small allocations split the holes that a layer's temporaries leave in glibc's heap, which then grows with the model.
_return_freed_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)


@dataclass(frozen=True)
class Outcome:
    """Of one quantized layer. `error` is relative, in the Frobenius norm."""

    layer: str
    shape: tuple[int, ...]
    error: float
    bytes_before: int
    bytes_after: int


def open_to_convert(name_or_folder: str | Path) -> Checkpoint:
    """What its small files show to be unfit is refused before any weight is downloaded."""
    source = Source(name_or_folder)
    for layout in read_config(source)[1].layouts or ():
        if FORMATS[layout.format].codes_per_byte > 1 or FORMATS[layout.format].is_integer:
            raise ValueError(
                f"{source.folder / CONFIG}: the model is already {layout.format}; start from a dense or FP8 one"
            )
    if adapter := source.file(ADAPTER):
        raise ValueError(
            f"{adapter} describes an adapter, which would be lost: merge it first with PEFT's merge_and_unload, "
            "or move it away"
        )
    return Checkpoint(source)


class Conversion:
    """`notes` says where the result will not load, and `not_copied` has the files that are not the model's."""

    def __init__(
        self, checkpoint: Checkpoint, plan: Plan, format: str, device: str = "cpu", rounding: str = "up"
    ) -> None:
        if not plan.quantized:
            reasons = "; ".join(dict.fromkeys(plan.kept.values())) or "it has no matrix"
            raise ValueError(f"{checkpoint.folder} has no layer to quantize to {format}: {reasons}")
        self._checkpoint, self._plan = checkpoint, plan
        self._encoder = encoder_for(plan.layers, checkpoint.config.get("model_type"), checkpoint.dtype)
        self.rounder = Rounder(
            plan.quantized, format, rounding, lambda name: checkpoint.load(name, device), checkpoint.error
        )
        self.calibrated: Callable[[Matrix], QuantizedTensor] | None = None
        """Gives better codes than the rounder's, under the same global scales."""
        self._dtype = checkpoint.dtype
        self._written_dtype = "bfloat16" if self._encoder.needs_bfloat16 else self._dtype
        self.notes = self._encoder.notes
        self._copied, others = checkpoint.source.companions()
        shards = {entry.file for entry in checkpoint.entries.values()}
        self.not_copied = [name for name in others if checkpoint.folder / name not in shards]

    def write(self, folder: Path, advance: Callable[[], object] = lambda: None) -> list[Outcome]:
        """Calls `advance` after each of the checkpoint's tensors."""
        outcomes: list[Outcome] = []
        copies = {name: self._checkpoint.folder / name for name in self._copied}
        write_checkpoint(folder, self._config, self._layers(outcomes, advance), copies)
        return outcomes

    def _config(self) -> dict[str, Any]:
        config = {key: value for key, value in self._checkpoint.config.items() if key != "transformers_weights"}
        if self._written_dtype != self._dtype:
            config |= dict.fromkeys(("dtype", *config.keys() & {"torch_dtype"}), self._written_dtype)
        return config | {"quantization_config": self._encoder.config(self._written_dtype)}

    def _layers(self, outcomes: list[Outcome], advance: Callable[[], object]) -> Iterator[dict[str, Tensor]]:
        quantized, split = _by_tensor(self._plan.quantized), _by_tensor(self._plan.split)
        for name in self._checkpoint.names():
            if name in quantized:
                yield from (self._quantized(matrix, outcomes) for matrix in quantized[name])
            elif name in split:
                yield from (
                    {f"{each.name}.weight": self.rounder.dense(each).cpu().contiguous().clone()} for each in split[name]
                )
            else:
                yield {name: self._dense(name)}
            self.rounder.release()
            _return_freed_memory(0)
            advance()

    def _quantized(self, matrix: Matrix, outcomes: list[Outcome]) -> dict[str, Tensor]:
        q, dense = self.rounder.quantized(matrix)
        if self.calibrated:
            q = self.calibrated(matrix)._map(lambda part: part.to(dense.device))
        before = math.prod(q.shape) if self._checkpoint.format_of(matrix.stored) else dense.nbytes
        outcomes.append(Outcome(matrix.name, q.shape, _relative_error(q, dense), before, q.nbytes))
        return self._encoder.tensors(matrix.name, q, self.rounder.divisor(matrix))

    def _dense(self, name: str) -> Tensor:
        tensor = self._checkpoint.load(name)
        if isinstance(tensor, QuantizedTensor):
            tensor = dequantize(tensor, self._dtype)
        if name in self._plan.uncast and tensor.dtype == getattr(torch, self._dtype):
            return tensor.to(getattr(torch, self._written_dtype))
        return tensor


def _by_tensor(matrices: list[Matrix]) -> dict[str, list[Matrix]]:
    found: dict[str, list[Matrix]] = {}
    for matrix in matrices:
        found.setdefault(matrix.stored, []).append(matrix)
    return found


def _relative_error(q: QuantizedTensor, weight: Tensor) -> float:
    def norm(matrix: Tensor) -> float:
        return float(torch.linalg.vector_norm(matrix, dim=-1, dtype=torch.float32).double().norm())

    size = norm(weight)
    return norm(dequantize(q).sub_(weight)) / size if size else 0.0
