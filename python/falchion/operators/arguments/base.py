"""What all arguments and all operands have in common."""

import copy
import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar, get_type_hints

from falchion._ops.numeric import numeric_of
from falchion.operators.typing import NumericLike, TensorLike
from falchion.operators.utils.tensor import TensorWrapper

__all__ = ["Operand", "PerformanceControls", "RuntimeArguments"]

_Self = TypeVar("_Self", bound="Operand")


@dataclass
class PerformanceControls:
    """Derive from it to pass settings to an operator of your own. Falchion's operators have none."""


@dataclass(eq=False, repr=False)
class RuntimeArguments:
    """The base of all arguments. Derive from it to describe an operation of your own.

    In a subclass that is a dataclass, fields annotated TensorLike or NumericLike are converted.
    """

    performance: PerformanceControls | None = field(default=None, kw_only=True)

    _anchor: ClassVar[Any] = None
    """A TensorWrapper whose device and framework stand for those of the call."""

    def __post_init__(self) -> None:
        operation, hints = type(self).__name__, get_type_hints(type(self))
        for each in dataclasses.fields(self):
            value = getattr(self, each.name)
            if hints[each.name] is TensorLike:
                setattr(self, each.name, TensorWrapper._of(operation, each.name, value))
            elif hints[each.name] is NumericLike:
                setattr(self, each.name, numeric_of(operation, each.name, value))


class Operand:
    """One logical operand, which may be stored in several tensors."""

    def copy(self: _Self) -> _Self:
        """Another description of the same tensors."""
        return copy.copy(self)
