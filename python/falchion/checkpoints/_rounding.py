"""Quantizes a model's matrices one at a time, with one global scale for those that a server fuses."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import torch

from falchion._ops.formats import FORMATS
from falchion._ops.native import native
from falchion._ops.quantized import QuantizedTensor, dequantize, quantize
from falchion._ops.tensors import DType, Tensor

_NVFP4_RANGE = 6 * 448


def check_rounding(operation: str, format: str, rounding: str) -> None:
    """And the format."""
    native.quantized_shapes(operation, (0,), format, False)
    if rounding != "up":  # which every format takes
        quantize(torch.zeros(0, 32, dtype=torch.float32, device="cpu"), format, rounding=rounding)


@dataclass(frozen=True)
class Matrix:
    """The layer `name`, which is the tensor `stored` or what `cut` takes from it.

    A server applies one global scale to the joint product of a `group`. transformers 5.17 does not cast the scales of
    a layer that it renames, so such a layer's FP32 scales are rounded to the model's type, `scale_dtype`.
    """

    name: str
    stored: str
    group: Hashable | None = None
    cut: Callable[[Tensor], Tensor] | None = None
    scale_dtype: DType | None = None


class Rounder:
    """`read` gives a stored tensor, and `error` a ValueError about it."""

    def __init__(
        self,
        matrices: Iterable[Matrix],
        format: str,
        rounding: str,
        read: Callable[[str], Tensor],
        error: Callable[[str, str], ValueError],
    ) -> None:
        self._format, self._rounding, self._read, self._error = format, rounding, read, error
        self._groups: dict[Hashable, list[Matrix]] = {}
        self._divisors: dict[Hashable, Tensor] = {}
        self._stack: dict[str, Tensor] = {}
        for matrix in matrices:
            self._groups.setdefault(matrix.group, []).append(matrix)

    def dense(self, matrix: Matrix) -> Tensor:
        """A tensor that several matrices are cut from is held until another is read, or until `release`."""
        if (stored := self._stack.get(matrix.stored)) is None:
            self.release()
            stored = self._read(matrix.stored)
            stored = dequantize(stored) if isinstance(stored, QuantizedTensor) else stored
            if matrix.cut:
                self._stack[matrix.stored] = stored
        return matrix.cut(stored) if matrix.cut else stored

    def release(self) -> None:
        self._stack.clear()

    def quantized(self, matrix: Matrix) -> tuple[QuantizedTensor, Tensor]:
        """And the dense matrix."""
        divisor, dense = self.divisor(matrix), self.dense(matrix)
        self._largest(matrix, dense)
        multiplier = None if divisor is None else divisor.reciprocal().to(dense.device)  # as a reader computes it
        q = quantize(dense, self._format, rounding=self._rounding, global_scale=multiplier)
        if matrix.scale_dtype and q.scale.dtype == torch.float32:
            q.scale.copy_(q.scale.to(matrix.scale_dtype))
        return q, dense

    def divisor(self, matrix: Matrix) -> Tensor | None:
        if matrix.group is None or not FORMATS[self._format].has_global_scale:
            return None
        if matrix.group not in self._divisors:
            largest = max(self._largest(each, self.dense(each)) for each in self._groups[matrix.group])
            # The floor keeps the divisor and its reciprocal normal numbers.
            divisor = _NVFP4_RANGE / max(largest, 1e-30) if largest else 1.0
            self._divisors[matrix.group] = torch.full((), divisor, dtype=torch.float32, device="cpu")
        return self._divisors[matrix.group]

    def _largest(self, matrix: Matrix, dense: Tensor) -> float:
        largest = float(torch.maximum(dense.max(), -dense.min()))
        if not math.isfinite(largest):
            raise self._error(matrix.stored, "holds NaN or Inf")
        return largest
