"""An operand as one value: a dense tensor, or codes and scales with what describes them."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from falchion._ops.tensors import Tensor

Operand: TypeAlias = Any
"""A dense tensor, a QuantizedTensor or a PackedWeight."""

_Self = TypeVar("_Self", bound="Encoded")


class Parts(NamedTuple):
    """The fields with which any operand crosses into C++ and into PyTorch's operators."""

    data: Tensor
    scale: Tensor | None = None
    global_scale: Tensor | None = None
    format: str | None = None
    swizzled: bool = False
    packed: Sequence[int] | None = None
    """A packed weight's layout version, and then its logical shape."""
    zero_point: Tensor | None = None


class Encoded:
    """What QuantizedTensor and PackedWeight share."""

    _TENSORS: ClassVar[tuple[str, ...]]
    """The attributes that hold a tensor or None, the codes first."""

    _source: Tensor | None = None
    """Stands in autograd's graph for the values that were quantized, if they needed a gradient."""

    def _parts(self) -> Parts:
        raise NotImplementedError

    def _tensors(self) -> list[Tensor]:
        return [tensor for name in self._TENSORS if (tensor := getattr(self, name)) is not None]

    def _with(self: _Self, **fields: Any) -> _Self:
        """A copy with other values for some attributes, unchecked."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **fields)
        return changed

    def _map(self: _Self, function: Callable[[Tensor], Tensor]) -> _Self:
        """A copy with the function's result for each tensor."""
        return self._with(**{name: function(t) for name in self._TENSORS if (t := getattr(self, name)) is not None})


class Holder:
    """A tensor that stands for a packed weight, as the weights of `falchion.torch`'s modules do."""


def parts_of(operand: Operand) -> Parts:
    return operand._parts() if isinstance(operand, Encoded) else Parts(operand)


def storage_of(operand: Operand) -> Tensor:
    """The tensor that holds the elements."""
    return getattr(operand, operand._TENSORS[0]) if isinstance(operand, Encoded) else operand


def flatten(parts: Parts, export: Callable[[str, Tensor], object] | None = None) -> tuple[object, ...]:
    """The arguments from which C++'s `Call::operand` reads an operand that has scales. A dense one is its tensor."""
    data, scale, global_scale, format, swizzled, packed, zero_point = parts
    if export:
        data, scale, global_scale = export("data", data), export("scale", scale), export("global_scale", global_scale)
        zero_point = export("zero_point", zero_point)
    return format, data, scale, global_scale, zero_point, swizzled, packed
