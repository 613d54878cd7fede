"""An epilogue's other functions, for PyTorch's tensors and for arrays that NumPy can read."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from falchion._ops.backends import is_torch
from falchion._ops.tensors import Tensor

__all__ = ["exp", "max", "maximum", "min", "minimum", "multiply_add", "permute", "reshape", "sum"]

_Axes: TypeAlias = int | Sequence[int] | None


def multiply_add(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return x * y + z


def exp(x: Tensor) -> Tensor:
    return x.exp() if is_torch(x) else np.exp(x)


def maximum(x: Tensor, y: Tensor) -> Tensor:
    return x.clamp(min=y) if is_torch(x) else y.clamp(min=x) if is_torch(y) else np.maximum(x, y)


def minimum(x: Tensor, y: Tensor) -> Tensor:
    return x.clamp(max=y) if is_torch(x) else y.clamp(max=x) if is_torch(y) else np.minimum(x, y)


def _reduced(name: str, x: Tensor, dim: _Axes) -> Tensor:
    axes = tuple(range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim)
    return getattr(x, name)(axes) if is_torch(x) else getattr(np, name)(x, axes)


def sum(x: Tensor, dim: _Axes = None) -> Tensor:
    return _reduced("sum", x, dim)


def max(x: Tensor, dim: _Axes = None) -> Tensor:
    return _reduced("amax", x, dim)


def min(x: Tensor, dim: _Axes = None) -> Tensor:
    return _reduced("amin", x, dim)


def permute(x: Tensor, indices: Sequence[int]) -> Tensor:
    return x.permute(*indices) if is_torch(x) else np.transpose(x, indices)


def reshape(x: Tensor, new_shape: Sequence[int]) -> Tensor:
    return x.reshape(tuple(new_shape))
