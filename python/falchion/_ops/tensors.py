"""What the operations ask of a framework's tensors."""

import numbers
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeGuard

from falchion._ops.numeric import spelling_of

Tensor: TypeAlias = Any
"""A PyTorch tensor, or a NumPy or JAX array."""

DType: TypeAlias = Any
"""A type of Falchion's, PyTorch's, NumPy's or JAX's, or its name."""


class Framework(Protocol):
    call_type: Any = None
    """What takes the place of `Call`, if the framework does not run a function at once."""

    def export(self, operation: str, name: str, tensor: Tensor, written: bool) -> object:
        """The form in which the native functions take the tensor. `written` is for one that the caller gave."""

    def empty(self, like: Tensor, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        """A contiguous tensor on the device of `like`, and of its type unless told."""

    def empty_like(self, like: Tensor) -> Tensor:
        return self.empty(like, like.shape)

    def weight_buffer(self, like: Tensor, size: int) -> Tensor:
        """Bytes that will outlive many calls."""
        return self.empty(like, (size,), "uint8")

    def scalar(self, like: Tensor, value: float) -> Tensor:
        """An FP32 number on the device of `like`, rounded to nearest whatever the thread's floating-point mode."""

    def clone(self, tensor: Tensor) -> Tensor:
        """A copy that will outlive many calls."""

    def on_host(self, tensor: Tensor) -> Tensor | None:
        """Its values where C++ can read them at once, or None if it has none yet."""

    def unsorted(self, values: Tensor, columns: Tensor) -> Tensor:
        """Moves column i of each matrix to column `columns[..., i]`."""

    def overwrite(self, tensor: Tensor, value: Tensor | float) -> None:
        tensor[...] = value


def float_type_name(operation: str, name: str, dtype: DType) -> str:
    """The name of a result's type, however it was spelled."""
    spelled = spelling_of(dtype)
    if spelled not in ("float32", "float16", "bfloat16"):
        raise TypeError(f"{operation}: {name} must be float32, float16 or bfloat16, but is {spelled}")
    return spelled


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real)
