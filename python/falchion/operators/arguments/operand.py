"""What a GEMM's A, B and out can be."""

import enum
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from falchion._ops.native import native
from falchion._ops.packed import PackedWeight
from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor
from falchion.operators.arguments.base import Operand
from falchion.operators.utils.tensor import TensorWrapper, forward

__all__ = ["DenseTensor", "ScaleMode", "ScaleSwizzleMode", "ScaledOperand"]


class ScaleMode(tuple[int, int, int], enum.Enum):
    """The block under one scale, as (batches, rows, elements along K). Any other tuple serves as well."""

    Blockwise1x16 = (1, 1, 16)
    Blockwise1x32 = (1, 1, 32)
    Blockwise1x128 = (1, 1, 128)
    Blockwise128x128 = (1, 128, 128)

    @staticmethod
    def compare(mode1: Sequence[int], mode2: Sequence[int]) -> bool:
        """Whether two modes are the same, once leading ones are filled in."""
        return full_mode(mode1) == full_mode(mode2)

    @staticmethod
    def numel(mode: Sequence[int]) -> int:
        return math.prod(mode)


class ScaleSwizzleMode(enum.Enum):
    SwizzleNone = enum.auto()
    Swizzle32x4x4 = enum.auto()
    """Tiles of 128 rows by 4 scales, as `quantize(swizzled=True)` writes them."""


def full_mode(mode: Sequence[int]) -> tuple[int, ...]:
    return (1,) * (3 - len(mode)) + tuple(mode)


def _is_swizzled(operation: str, swizzle: ScaleSwizzleMode) -> bool:
    if not isinstance(swizzle, ScaleSwizzleMode):
        raise ValueError(f"{operation}: swizzle must be a ScaleSwizzleMode, but is {swizzle!r}")
    return swizzle is ScaleSwizzleMode.Swizzle32x4x4


def _integers(operation: str, name: str, values: Sequence[int]) -> tuple[int, ...]:
    if not (isinstance(values, Sequence) and all(hasattr(value, "__index__") for value in values)):
        raise TypeError(f"{operation}: {name} must be a tuple of ints, but is {values!r}")
    return tuple(map(int, values))


class DenseTensor(Operand):
    """A tensor whose elements are its values. A bare tensor means the same.

    `tensor` is a TensorWrapper, whose `shape`, `stride`, `dtype` and other attributes are the operand's too.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = wrapper_of("DenseTensor", "tensor", tensor)

    @classmethod
    def _of(cls, operation: str, name: str, tensor: Tensor) -> "DenseTensor":
        """Describes the tensor as it is now, with errors in the caller's words."""
        dense = cls.__new__(cls)
        dense._tensor = TensorWrapper._of(operation, name, tensor.tensor if isinstance(tensor, cls) else tensor)
        return dense

    @property
    def tensor(self) -> TensorWrapper:
        return self._tensor

    def __getattr__(self, name: str) -> Any:
        return forward(self, "tensor", name)


class ScaledOperand(Operand):
    """Elements of any type, each times the scale of its block.

    `quantized` has the operand's own shape. On both sides of a GEMM `scale` runs over batches, then M or N, then K.
    It is contiguous with any shape, or strided with just that one. Other attributes are those of `quantized`.
    """

    def __init__(
        self,
        quantized: Tensor,
        scale: Tensor,
        mode: Sequence[int],
        swizzle: ScaleSwizzleMode = ScaleSwizzleMode.SwizzleNone,
    ) -> None:
        self.quantized = DenseTensor._of("ScaledOperand", "quantized", quantized)
        self.scale = DenseTensor._of("ScaledOperand", "scale", scale)
        self.mode, self.swizzle = mode, swizzle
        self._layout()

    def __getattr__(self, name: str) -> Any:
        return forward(self, "quantized", name)

    @staticmethod
    def numel_scale(quantized_shape: Sequence[int], mode: Sequence[int], swizzle: ScaleSwizzleMode) -> int:
        """How many scales, padding included, an operand of shape (L, M or N, K) or (M or N, K) takes."""
        shape, block = _integers("numel_scale", "the shape", quantized_shape), _integers("numel_scale", "mode", mode)
        return int(native.scale_count(shape, block, _is_swizzled("numel_scale", swizzle)))

    def _layout(self) -> tuple[tuple[int, ...], bool]:
        return _integers("ScaledOperand", "mode", self.mode), _is_swizzled("ScaledOperand", self.swizzle)


AnyOperand: TypeAlias = DenseTensor | ScaledOperand | QuantizedTensor | PackedWeight


def wrapper_of(operation: str, name: str, tensor: Tensor) -> TensorWrapper:
    return tensor.tensor if isinstance(tensor, DenseTensor) else TensorWrapper._of(operation, name, tensor)


def operand_of(operation: str, name: str, value: Tensor) -> AnyOperand:
    if isinstance(value, (DenseTensor, ScaledOperand)):
        return value.copy()
    if isinstance(value, (QuantizedTensor, PackedWeight)):
        return value
    return DenseTensor._of(operation, name, value)
