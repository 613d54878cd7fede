"""Matrix products."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from falchion._ops.numeric import numeric_of
from falchion._ops.tensors import DType, Tensor
from falchion.operators.arguments._native import Binder, Exporter, NativeArguments
from falchion.operators.arguments.base import PerformanceControls
from falchion.operators.arguments.epilogue import EpilogueArguments
from falchion.operators.arguments.operand import DenseTensor, ScaledOperand, operand_of
from falchion.operators.utils.tensor import TensorWrapper

__all__ = ["GemmArguments", "GemmProblemSize"]


class GemmProblemSize(NamedTuple):
    M: int
    N: int
    K: int
    L: int


class ProductArguments(NativeArguments):
    def __init__(
        self,
        A: Tensor,
        B: Tensor,
        out: Tensor,
        accumulator_type: DType,
        epilogue: EpilogueArguments | None = None,
        *,
        precision: str = "exact",
        performance: PerformanceControls | None = None,
    ) -> None:
        name = self._OPERATION
        if not isinstance(epilogue, (EpilogueArguments, type(None))):
            raise TypeError(f"{name}: epilogue must be an EpilogueArguments, but is {type(epilogue).__name__}")
        if not isinstance(performance, (PerformanceControls, type(None))):
            raise TypeError(f"{name}: performance must be a PerformanceControls, but is {type(performance).__name__}")
        self.A = operand_of(name, "A", A)
        self.B = operand_of(name, "B", B)
        self.out = DenseTensor._of(name, "out", out)
        self._anchor = self.out.tensor
        self.accumulator_type = numeric_of(name, "accumulator_type", accumulator_type)
        self.epilogue = epilogue and epilogue.copy()
        self.precision, self.performance = str(precision), performance
        self._check()

    def _export(self, exporter: Exporter) -> tuple[object, ...]:
        return (
            *exporter.operand("A", self.A),
            *exporter.operand("B", self.B),
            exporter.tensor("out", self.out, self.epilogue is None),
            self.accumulator_type._name,
            self.precision,
            *(self.epilogue._export(exporter, self.out.shape) if self.epilogue else [None]),
        )

    def _binder_of(self, make: Callable[..., NativeArguments], *more: str) -> Binder:
        """The order: A, B, their scales, out if there is no epilogue, `more`, the stream, the epilogue's operands."""
        make = functools.partial(make, accumulator_type=self.accumulator_type, precision=self.precision)
        sides = {"A": self.A, "B": self.B}
        scaled = {name: (side.mode, side.swizzle) for name, side in sides.items() if isinstance(side, ScaledOperand)}
        names = ["A", "B", *(f"{name}'s scale" for name in scaled), *([] if self.epilogue else ["out"]), *more]
        bind_epilogue = self.epilogue and self.epilogue._binder()
        keywords = {f"the epilogue's {name}": name for name in self.epilogue.parameter_names} if self.epilogue else {}

        def bind(values: dict[str, Any]) -> NativeArguments:
            for name, layout in scaled.items():
                values[name] = ScaledOperand(values[name], values.pop(f"{name}'s scale"), *layout)
            if not bind_epilogue:
                return make(**values)
            operands = {name: values.pop(label) for label, name in keywords.items()}
            return make(
                **values, out=_out_for(values["A"], values["B"], operands["D"]), epilogue=bind_epilogue(operands)
            )

        return [*names, "stream", *keywords], bind


def _out_for(A: Tensor, B: Tensor, D: Tensor) -> TensorWrapper:
    """Beside an epilogue `out` gives only a shape and a device, so nothing is behind this one."""
    a, b = operand_of("gemm", "A", A), operand_of("gemm", "B", B)
    n = b.shape[-1] if isinstance(b, (DenseTensor, ScaledOperand)) else b.shape[-2]
    return DenseTensor._of("gemm", "D", D).tensor._unwritten((*a.shape[:-1], n))


class GemmArguments(ProductArguments):
    """`out = A @ B`, for A (L, M, K), B (L, K, N) and out (L, M, N), or all three without L, at any strides.

    A and B are tensors, ScaledOperands, QuantizedTensors or packed weights. The last two always have K last, so as B
    they are (N, K), as in `linear`. With an epilogue, that writes the results, and `out` gives only their shape.
    `precision` is as in `linear`.
    """

    _OPERATION = "gemm"

    @property
    def problem_size(self) -> GemmProblemSize:
        *batches, m, n = self.out.shape
        return GemmProblemSize(m, n, self.A.shape[-1], batches[0] if batches else 1)

    def _binder(self) -> Binder:
        return self._binder_of(GemmArguments)
