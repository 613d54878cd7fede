"""What an operator asks of one operand. Falchion's own ask for types and scale modes, and nothing else."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from falchion._ops.formats import FORMATS
from falchion._ops.numeric import Numeric, numeric_of
from falchion._ops.packed import PackedWeight
from falchion._ops.quantized import QuantizedTensor
from falchion.operators.arguments.operand import AnyOperand, DenseTensor, ScaledOperand, ScaleSwizzleMode, full_mode
from falchion.operators.status import Status
from falchion.operators.utils.common import tuple_to_string
from falchion.operators.utils.tensor import forward, major_mode

__all__ = ["DenseTensorConstraints", "OperandConstraints", "ScaledOperandConstraints"]


class OperandConstraints(ABC):
    @abstractmethod
    def supports(self, operand: Any) -> Status:
        """Whether an operand meets them; or, given other constraints, whether every operand that meets those does."""


@dataclass(frozen=True)
class DenseTensorConstraints(OperandConstraints):
    dtype: type[Numeric]
    stride: tuple[int, ...] | None = None
    """1 for the axis whose elements must be adjacent and 0 for the others, with or without L. None takes any order."""

    divisibility: int = 1
    """Of every other stride."""

    ptr_alignment_bytes: int | None = None
    """By default, the bytes in `divisibility` elements."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", numeric_of("DenseTensorConstraints", "dtype", self.dtype))
        if self.divisibility < 1:
            raise ValueError(f"DenseTensorConstraints: divisibility must be positive, but is {self.divisibility}")
        if self.stride is not None and 1 not in self.stride:
            raise ValueError(f"DenseTensorConstraints: stride must have a 1, as in (0, 0, 1), but is {self.stride}")
        if not self.ptr_alignment_bytes:
            object.__setattr__(self, "ptr_alignment_bytes", max(self.divisibility * self.dtype.width // 8, 1))

    def supports(self, operand: Any) -> Status:
        if isinstance(operand, DenseTensor) and operand.tensor.dtype is self.dtype:
            tensor = operand.tensor
            return self._order_status(tensor.stride) and self._alignment_status(tensor)
        if not isinstance(operand, DenseTensorConstraints) or operand.dtype is not self.dtype:
            return _mismatch(self, operand)
        for name in ("divisibility", "ptr_alignment_bytes"):
            if getattr(operand, name) % getattr(self, name):
                return Status.fail(f"must have a multiple of {getattr(self, name)} as its {name}")
        return self._order_status(operand.stride or ())

    def _order_status(self, stride: tuple[int, ...]) -> Status:
        if self.stride is None:
            return Status.success()
        wanted = self.stride[1:] if len(stride) == len(self.stride) - 1 else self.stride
        if len(wanted) == len(stride) and 1 in wanted and stride[wanted.index(1)] == 1:
            return Status.success()
        return Status.fail(f"must have the order {self.stride}, but has strides {stride}")

    def _alignment_status(self, tensor: Any) -> Status:
        if self.divisibility > 1:
            rank = len(tensor.shape)
            major = self.stride.index(1) + rank - len(self.stride) if self.stride else None
            major = major_mode(tensor.shape, tensor.stride) if major is None else major
            if any(tensor.stride[axis] % self.divisibility for axis in range(rank) if axis != major):
                return Status.fail(f"must have strides divisible by {self.divisibility}, but has {tensor.stride}")
        if tensor.data_ptr % self.ptr_alignment_bytes:
            return Status.fail(f"must be aligned to {self.ptr_alignment_bytes} bytes")
        return Status.success()

    def __str__(self) -> str:
        return self.dtype.__name__


@dataclass(frozen=True)
class ScaledOperandConstraints(OperandConstraints):
    """Also describes a QuantizedTensor or a packed weight, in whose `mode` 0 stands for a whole axis.

    Other attributes are those of `quantized`.
    """

    quantized: DenseTensorConstraints
    scale: DenseTensorConstraints
    mode: tuple[int, ...]
    swizzle: ScaleSwizzleMode | None = None
    """None takes either."""

    has_zero_point: bool = False
    """True of integer formats, whose elements are codes less a zero point, with scales of any floating-point type."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "mode", full_mode(self.mode))

    def __getattr__(self, name: str) -> Any:
        return forward(self, "quantized", name)

    def supports(self, operand: Any) -> Status:
        if isinstance(operand, (QuantizedTensor, PackedWeight)):
            operand = constraints_of(operand)
        if not isinstance(operand, (ScaledOperand, ScaledOperandConstraints)):
            return _mismatch(self, operand)
        types = operand.quantized.dtype, operand.scale.dtype, full_mode(operand.mode)
        has_zero_point = isinstance(operand, ScaledOperandConstraints) and operand.has_zero_point
        if types != (self.quantized.dtype, self.scale.dtype, self.mode) or has_zero_point != self.has_zero_point:
            return _mismatch(self, operand)
        if self.swizzle not in (None, operand.swizzle):
            return Status.fail(f"must have scales in {self.swizzle}, but has them in {operand.swizzle}")
        if not (status := self.scale.supports(operand.scale)):
            return Status.fail(f"has a scale that {status.error}")
        return self.quantized.supports(operand.quantized)

    def __str__(self) -> str:
        return f"{self.quantized}_{self.scale}_{tuple_to_string(self.mode)}" + (
            "_zero_point" if self.has_zero_point else ""
        )


def constraints_of(operand: AnyOperand) -> OperandConstraints:
    """Those that take any operand of the same types and scale mode."""
    if isinstance(operand, DenseTensor):
        return DenseTensorConstraints(operand.dtype, ptr_alignment_bytes=1)
    if isinstance(operand, ScaledOperand):
        element, scale, mode = operand.dtype, operand.scale.dtype, tuple(operand.mode)
        has_zero_point = False
    else:
        info = FORMATS[operand.format]
        element, scale, mode = info.element_type, info.scale_type, (info.block_rows, info.block)
        has_zero_point = info.is_integer
    parts = (DenseTensorConstraints(dtype, ptr_alignment_bytes=1) for dtype in (element, scale))
    return ScaledOperandConstraints(next(parts), next(parts), mode, has_zero_point=has_zero_point)


def _mismatch(wanted: OperandConstraints, operand: Any) -> Status:
    if isinstance(operand, (DenseTensor, ScaledOperand, QuantizedTensor, PackedWeight)):
        operand = constraints_of(operand)
    given = operand if isinstance(operand, OperandConstraints) else type(operand).__name__
    return Status.fail(f"must be {wanted}, but is {given}")
