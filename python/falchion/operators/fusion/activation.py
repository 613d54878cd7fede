"""An epilogue's activations, for PyTorch's tensors and for arrays that NumPy can read."""

import math
import sys
from collections.abc import Callable

import numpy as np

from falchion._ops.backends import is_torch
from falchion._ops.tensors import Tensor

__all__ = ["gelu", "hardswish", "identity", "leaky_relu", "relu", "sigmoid", "silu", "tanh"]


def _apply(name: str, in_numpy: Callable[[Tensor], Tensor], x: Tensor, *options: float) -> Tensor:
    """NumPy computes in FP64 and rounds once, as a kernel does from FP32."""
    if is_torch(x):
        return getattr(sys.modules["torch"].nn.functional, name)(x, *options)
    x = np.asarray(x)
    with np.errstate(over="ignore", invalid="ignore"):
        return in_numpy(x.astype(np.float64)).astype(np.float32 if x.dtype.kind in "iu" else x.dtype)


def identity(x: Tensor) -> Tensor:
    return x


def relu(x: Tensor) -> Tensor:
    return x.relu() if is_torch(x) else np.maximum(x, np.zeros_like(x))


def leaky_relu(x: Tensor, leaky_alpha: float) -> Tensor:
    return _apply("leaky_relu", lambda v: np.where(v > 0, v, v * leaky_alpha), x, leaky_alpha)


def tanh(x: Tensor) -> Tensor:
    return _apply("tanh", np.tanh, x)


def sigmoid(x: Tensor) -> Tensor:
    return _apply("sigmoid", lambda v: 1 / (1 + np.exp(-v)), x)


def silu(x: Tensor) -> Tensor:
    return _apply("silu", lambda v: v / (1 + np.exp(-v)), x)


def hardswish(x: Tensor) -> Tensor:
    return _apply("hardswish", lambda v: v * np.clip(v + 3, 0, 6) / 6, x)


def gelu(x: Tensor) -> Tensor:
    """The exact form, not the one with tanh."""
    return _apply("gelu", lambda v: v / 2 * np.vectorize(math.erfc, otypes="d")(-v / math.sqrt(2)), x)
