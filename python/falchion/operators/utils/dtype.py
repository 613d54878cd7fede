"""Element types under each framework's names. A type that has no counterpart raises a KeyError."""

import importlib
from typing import Any

import numpy as np

from falchion._ops.numeric import Float4E2M1FN, Numeric, find_numeric, spelling_of
from falchion._ops.tensors import DType

__all__ = [
    "cutlass_type_from_jax_type",
    "cutlass_type_from_torch_type",
    "get_jax_to_cutlass_dtype_map",
    "get_torch_to_cutlass_dtype_map",
    "jax_type_from_cutlass_type",
    "to_cutlass_type",
    "torch_storage_packing_factor",
    "torch_type_from_cutlass_type",
]


def to_cutlass_type(dtype: DType) -> type[Numeric]:
    """Falchion's name for a type of any framework, such as `falchion.Float16`."""
    if found := find_numeric(dtype):
        return found
    raise KeyError(f"{spelling_of(dtype)} is not an element type that Falchion knows")


cutlass_type_from_torch_type = cutlass_type_from_jax_type = to_cutlass_type


def torch_storage_packing_factor(dtype: DType) -> int:
    """How many values lie in one element of a PyTorch tensor."""
    return 2 if to_cutlass_type(dtype) is Float4E2M1FN else 1


def torch_type_from_cutlass_type(dtype: DType) -> Any:
    name = to_cutlass_type(dtype)._name + ("_x2" if torch_storage_packing_factor(dtype) == 2 else "")
    return vars(importlib.import_module("torch"))[name]


def jax_type_from_cutlass_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(to_cutlass_type(dtype)._name)


def get_torch_to_cutlass_dtype_map() -> dict[Any, type[Numeric]]:
    torch = importlib.import_module("torch")
    dtypes = (value for value in vars(torch).values() if isinstance(value, torch.dtype))
    return {dtype: found for dtype in dtypes if (found := find_numeric(dtype))}


def get_jax_to_cutlass_dtype_map() -> dict[np.dtype[Any], type[Numeric]]:
    return {jax_type_from_cutlass_type(numeric): numeric for numeric in Numeric.__subclasses__()}
