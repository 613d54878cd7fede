"""What an operator asks of all its operands."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from falchion._ops.numeric import Numeric, numeric_of
from falchion.operators.arguments import (
    GemmArguments,
    IndexPtrGroupedGemmArguments,
    QuantizeArguments,
    RmsNormArguments,
    RuntimeArguments,
)
from falchion.operators.metadata.operand_constraints import OperandConstraints, constraints_of
from falchion.operators.status import Status

__all__ = [
    "GemmOperandsMetadata",
    "GroupedGemmOperandsMetadata",
    "IndexPtrGroupedGemmOperandsMetadata",
    "OperandsMetadata",
    "QuantizeOperandsMetadata",
    "RmsNormOperandsMetadata",
]


class OperandsMetadata(ABC):
    @abstractmethod
    def supports(self, args: Any) -> Status: ...


@dataclass
class MirroredOperands(OperandsMetadata):
    """Each field holds the constraints on the argument of its name, or the value that this must have."""

    _ARGUMENTS: ClassVar[type[RuntimeArguments]]

    def __post_init__(self) -> None:
        if "accumulator_type" in vars(self):
            self.accumulator_type: Any = numeric_of(type(self).__name__, "accumulator_type", self.accumulator_type)

    @classmethod
    def from_args(cls, args: RuntimeArguments) -> "MirroredOperands":
        values = {field.name: getattr(args, field.name) for field in dataclasses.fields(cls) if field.init}
        return cls(**{name: v if isinstance(v, (type, str)) else constraints_of(v) for name, v in values.items()})

    def supports(self, args: Any) -> Status:
        """Takes arguments, or other metadata of this kind."""
        if not (isinstance(args, self._ARGUMENTS) or getattr(args, "_ARGUMENTS", None) is self._ARGUMENTS):
            return Status.fail(f"it takes {self._ARGUMENTS.__name__}, but is given {type(args).__name__}")
        for name, wanted in vars(self).items():
            given = getattr(args, name, wanted)  # a subclass may add fields of its own
            if isinstance(wanted, OperandConstraints):
                if not (status := wanted.supports(given)):
                    return Status.fail(f"{name} {status.error}")
            elif given != wanted:
                return Status.fail(f"{name} must be {_label(wanted)}, but is {_label(given)}")
        return Status.success()

    def __str__(self) -> str:
        return "__".join(map(_label, vars(self).values()))


def _label(value: object) -> str:
    return value.__name__ if isinstance(value, type) else str(value)


@dataclass
class GemmOperandsMetadata(MirroredOperands):
    _ARGUMENTS = GemmArguments

    A: OperandConstraints
    B: OperandConstraints
    out: OperandConstraints
    accumulator_type: type[Numeric]


@dataclass
class IndexPtrGroupedGemmOperandsMetadata(MirroredOperands):
    _ARGUMENTS = IndexPtrGroupedGemmArguments

    A: OperandConstraints
    B: OperandConstraints
    out: OperandConstraints
    offsets: OperandConstraints
    offsets_along: str
    accumulator_type: type[Numeric]


@dataclass
class GroupedGemmOperandsMetadata(IndexPtrGroupedGemmOperandsMetadata):
    """Groups along M."""

    offsets_along: str = dataclasses.field(default_factory=lambda: "m", init=False)


@dataclass
class RmsNormOperandsMetadata(MirroredOperands):
    _ARGUMENTS = RmsNormArguments

    x: OperandConstraints


@dataclass
class QuantizeOperandsMetadata(MirroredOperands):
    _ARGUMENTS = QuantizeArguments

    x: OperandConstraints
    out: OperandConstraints
