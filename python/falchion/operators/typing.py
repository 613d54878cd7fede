"""Annotations for the fields of your own arguments, which RuntimeArguments converts when it sees them."""

from typing import Any, Protocol, runtime_checkable

__all__ = ["NumericLike", "TensorLike"]


@runtime_checkable
class TensorLike(Protocol):
    """A tensor of PyTorch, NumPy, JAX or any other library with DLPack. Such a field becomes a TensorWrapper."""

    def __dlpack__(self, *, stream: Any = None) -> Any: ...

    def __dlpack_device__(self) -> tuple[int, int]: ...


class NumericLike(Protocol):
    """An element type by Falchion's, PyTorch's, NumPy's or JAX's name. Such a field becomes Falchion's."""
