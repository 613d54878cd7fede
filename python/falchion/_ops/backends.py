"""Finds a tensor's framework. This is the one module that imports upwards, from `_backends`."""

import sys
from typing import Any

import numpy as np

import falchion._ops.native  # noqa: F401  (imports PyTorch if it is installed, and does so without starting CUDA)
from falchion._backends.numpy import NUMPY
from falchion._ops.tensors import Framework

__all__ = ["framework_of", "is_intercepted", "is_torch", "is_traced", "on_torch", "plain_result"]

try:
    from falchion._backends.torch.tensors import TORCH, is_intercepted, is_torch, is_traced, plain_result
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    is_intercepted = is_torch = is_traced = plain_result = lambda *_, **__: None  # type: ignore[assignment]


def framework_of(operation: str, name: str, tensor: object) -> Framework:
    if is_torch(tensor):
        return TORCH
    if isinstance(tensor, np.ndarray):
        return NUMPY
    if (jax := sys.modules.get("jax")) and isinstance(tensor, jax.Array):
        from falchion._backends.jax.arrays import JAX

        return JAX
    kind = type(tensor).__name__
    raise TypeError(f"{operation}: {name} must be a PyTorch tensor, or a NumPy or JAX array, but is {kind}")


def on_torch() -> Any:
    """The module with each operation as PyTorch traces and differentiates it."""
    import falchion._backends.torch.calls as calls  # torch.compile follows this statement, but not importlib

    return calls
