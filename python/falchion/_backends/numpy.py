"""NumPy's arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from falchion._ops.native import native
from falchion._ops.tensors import Framework, Tensor


class NumPy(Framework):
    def export(self, operation: str, name: str, tensor: Tensor, written: bool) -> object:
        if not (tensor.flags.aligned and tensor.dtype.isnative):
            raise ValueError(f"{operation}: {name} must have aligned elements in this machine's byte order")
        if written and not tensor.flags.writeable:
            raise ValueError(f"{operation}: {name} is read-only")
        strides = [stride // (tensor.itemsize or 1) for stride in tensor.strides]
        return tensor.ctypes.data, _name_of(tensor.dtype), tensor.shape, strides, None

    def empty(self, like: Tensor, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        return np.empty(shape, dtype or like.dtype)

    def scalar(self, like: Tensor, value: float) -> Tensor:
        return np.array(native.float32_bits(float(value)), np.int32).view(np.float32)

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.copy()

    def on_host(self, tensor: Tensor) -> Tensor:
        return tensor

    def unsorted(self, values: Tensor, columns: Tensor) -> Tensor:
        sources = columns.argsort(-1)
        return values[..., sources] if columns.ndim == 1 else np.take_along_axis(values, sources[..., None, :], -1)


NUMPY = NumPy()


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy builds this string anew each time, which takes microseconds
