"""What an operator says of itself, for `metadata_filter` to read."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias

from falchion._ops.native import native
from falchion._ops.numeric import Numeric, numeric_of
from falchion.operators._arch import TargetSm
from falchion.operators._arguments import RuntimeArguments
from falchion.operators._epilogue import EpilogueArguments
from falchion.operators._operands import AnyOperand, DenseTensor, ScaledOperand, full_mode
from falchion.operators._status import Status

__all__ = [
    "DenseTensorConstraints",
    "DesignMetadata",
    "EpilogueMetadata",
    "GemmOperandsMetadata",
    "GroupedGemmOperandsMetadata",
    "OperandsMetadata",
    "OperatorMetadata",
    "QuantizeOperandsMetadata",
    "RmsNormOperandsMetadata",
    "ScaledOperandConstraints",
]


@dataclass(frozen=True)
class DenseTensorConstraints:
    dtype: type[Numeric]

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", numeric_of("DenseTensorConstraints", "dtype", self.dtype))

    def __str__(self) -> str:
        return self.dtype.__name__


@dataclass(frozen=True)
class ScaledOperandConstraints:
    """Also describes a QuantizedTensor or a packed weight, in whose `mode` 0 stands for a whole axis."""

    quantized: DenseTensorConstraints
    scale: DenseTensorConstraints
    mode: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "mode", full_mode(self.mode))

    @property
    def dtype(self) -> type[Numeric]:
        return self.quantized.dtype

    def __str__(self) -> str:
        return f"{self.quantized}_{self.scale}_{'x'.join(map(str, self.mode))}"


_Constraints: TypeAlias = DenseTensorConstraints | ScaledOperandConstraints


def _constraints_of(operand: AnyOperand) -> _Constraints:
    if isinstance(operand, DenseTensor):
        return DenseTensorConstraints(operand.dtype)
    if isinstance(operand, ScaledOperand):
        element, scale, mode = operand.dtype, operand.scale.dtype, tuple(operand.mode)
    else:
        element, scale, *block = native.format_info(operand.format)
        mode = tuple(block)
    return ScaledOperandConstraints(DenseTensorConstraints(element), DenseTensorConstraints(scale), mode)


class OperandsMetadata(ABC):
    @abstractmethod
    def supports(self, args: RuntimeArguments) -> Status: ...


@dataclass(frozen=True)
class _TypedOperands(OperandsMetadata):
    """Each field holds the type of the argument of its name."""

    @classmethod
    def from_args(cls, args: RuntimeArguments) -> "_TypedOperands":
        values = (getattr(args, field.name) for field in dataclasses.fields(cls))
        return cls(*(value if isinstance(value, type) else _constraints_of(value) for value in values))

    def supports(self, args: RuntimeArguments) -> Status:
        given = self.from_args(args)
        for name, wanted in vars(self).items():
            if getattr(given, name) != wanted:
                return Status.fail(f"{name} must be {_label(wanted)}, but is {_label(getattr(given, name))}")
        return Status.success()

    def __str__(self) -> str:
        return "__".join(map(_label, vars(self).values()))


def _label(value: object) -> str:
    return value.__name__ if isinstance(value, type) else str(value)


@dataclass(frozen=True)
class GemmOperandsMetadata(_TypedOperands):
    A: _Constraints
    B: _Constraints
    out: DenseTensorConstraints
    accumulator_type: type[Numeric]

    def __post_init__(self) -> None:
        object.__setattr__(self, "accumulator_type", numeric_of("gemm", "accumulator_type", self.accumulator_type))


@dataclass(frozen=True)
class GroupedGemmOperandsMetadata(GemmOperandsMetadata):
    offsets: DenseTensorConstraints


@dataclass(frozen=True)
class RmsNormOperandsMetadata(_TypedOperands):
    x: DenseTensorConstraints


@dataclass(frozen=True)
class QuantizeOperandsMetadata(_TypedOperands):
    x: DenseTensorConstraints
    out: ScaledOperandConstraints


@dataclass(frozen=True)
class DesignMetadata:
    tile_shape: tuple[int, ...] = (0, 0)
    """Rows and columns of the result for one CTA, or zeros."""

    mma_instruction_type: str | None = None
    """"wgmma" for Hopper's GEMM, and "mma.sync" for the portable one."""


@dataclass(frozen=True)
class EpilogueMetadata:
    """The mark of an operator that was found for arguments with an epilogue. It takes other epilogues too."""

    parameter_names: tuple[str, ...]

    @classmethod
    def from_args(cls, args: EpilogueArguments) -> "EpilogueMetadata":
        return cls(tuple(args.parameter_names))


@dataclass
class OperatorMetadata:
    operator_name: str
    """Unique, and free to change between releases."""

    operator_class: type[Any]
    """A subclass of Operator."""

    supported_targets: list[TargetSm]
    """Empty for an operator that runs on the CPU."""

    operands: OperandsMetadata | None = None
    design: DesignMetadata | None = None
    epilogue: EpilogueMetadata | None = None

    @property
    def provider(self) -> Any:
        """The Provider with which the operator's class is registered, or None."""
        return self.operator_class._provider

    def supports(self, args: RuntimeArguments | None, *, target_sm: TargetSm | str | None = None) -> Status:
        target = TargetSm.ensure(target_sm)
        if target and not target.supports_operators_from(self.supported_targets):
            runs_on = ", ".join(map(str, self.supported_targets)) or "the CPU"
            return Status.fail(f"it is for {runs_on}, but the target is {target}")
        if args is None:
            return Status.success()
        wanted = self.operator_class.supported_args_type
        if not isinstance(args, wanted):
            return Status.fail(f"it takes {wanted.__name__}, but is given {type(args).__name__}")
        if args.epilogue is not None and self.epilogue is None:
            return Status.fail("it has no epilogue, but the arguments do")
        return self.operands.supports(args) if self.operands else Status.success()
