"""Products whose groups lie one after another in a tensor."""

import functools
from typing import NamedTuple

from falchion._ops.tensors import DType, Tensor
from falchion.operators.arguments._native import Binder, Exporter
from falchion.operators.arguments.base import PerformanceControls
from falchion.operators.arguments.epilogue import EpilogueArguments
from falchion.operators.arguments.gemm import ProductArguments
from falchion.operators.arguments.operand import DenseTensor

__all__ = ["GroupedGemmArguments", "IndexPtrGroupedGemmArguments", "IndexPtrGroupedGemmProblemSize"]

# The axes of A, B and out. Along M, C++ checks them.
_AXES = {"m": None, "n": ("GMK", "KN", "MN"), "k": ("MK", "KN", "GMN")}


class IndexPtrGroupedGemmProblemSize(NamedTuple):
    """The size that `offsets_along` names is that of all the groups together."""

    M: int
    N: int
    K: int
    G: int
    offsets: tuple[int, ...]
    offsets_along: str


class IndexPtrGroupedGemmArguments(ProductArguments):
    """Group g runs from `offsets[g - 1]`, or 0, up to `offsets[g]`. The offsets are read when an operator runs.

    Along "m", `out[start:end] = A[start:end] @ B[g]`. A and out may have a leading 1, and all else is as in
    GemmArguments, but an epilogue may not reduce.

    Along "n", `out[:, start:end] = A[g] @ B[:, start:end]`, for dense operands with no epilogue.

    Along "k", `out[g] = A[:, start:end] @ B[start:end]`. That is for operators of your own: Falchion has none.
    """

    _OPERATION = "grouped_gemm"

    def __init__(
        self,
        A: Tensor,
        B: Tensor,
        out: Tensor,
        accumulator_type: DType,
        offsets: Tensor,
        offsets_along: str,
        epilogue: EpilogueArguments | None = None,
        *,
        precision: str = "exact",
        performance: PerformanceControls | None = None,
    ) -> None:
        if offsets_along not in tuple(_AXES):
            raise ValueError(f"grouped_gemm: offsets_along must be one of m, n, k, but is {offsets_along!r}")
        self.offsets, self.offsets_along = DenseTensor._of(self._OPERATION, "offsets", offsets), offsets_along
        if "int" not in self.offsets.dtype._name:
            raise ValueError(f"grouped_gemm: offsets must have an integer dtype, but is {self.offsets.dtype._name}")
        super().__init__(A, B, out, accumulator_type, epilogue, precision=precision, performance=performance)

    def _check(self) -> None:
        if axes := _AXES[self.offsets_along]:
            sizes: dict[str, int] = {}
            for name, wanted in zip(("offsets", "A", "B", "out"), ("G", *axes), strict=True):
                shape = tuple(getattr(self, name).shape)
                if len(shape) != len(wanted) or shape != tuple(map(sizes.setdefault, wanted, shape)):
                    spelled = ", ".join(f"{axis} = {sizes[axis]}" if axis in sizes else axis for axis in wanted)
                    raise ValueError(
                        f"grouped_gemm: along {self.offsets_along!r}, {name} must be a tensor of rank {len(wanted)}, "
                        f"({spelled}), but has shape {shape}"
                    )
        super()._check()

    def _export(self, exporter: Exporter) -> tuple[object, ...]:
        offsets = exporter.tensor("offsets", self.offsets)
        if self.offsets_along == "m":
            return offsets, *super()._export(exporter)
        if self.offsets_along == "k":
            raise TypeError("grouped_gemm: groups may lie along m or n, but these lie along k")
        if self.epilogue or not (isinstance(self.A, DenseTensor) and isinstance(self.B, DenseTensor)):
            raise TypeError("grouped_gemm: groups along n take dense operands and no epilogue")
        return (  # the transposed product has its groups along M
            offsets,
            exporter.tensor("B", self.B.tensor._permuted((1, 0))),
            exporter.tensor("A", self.A.tensor._permuted((0, 2, 1))),
            exporter.tensor("out", self.out.tensor._permuted((1, 0)), True),
            self.accumulator_type._name,
            self.precision,
            None,
        )

    def _binder(self) -> Binder:
        make = functools.partial(IndexPtrGroupedGemmArguments, offsets_along=self.offsets_along)
        return self._binder_of(make, "offsets")


class GroupedGemmArguments(IndexPtrGroupedGemmArguments):
    """Groups along M: `out[start:end] = A[start:end] @ B[g]`, for A (M, K), B (G, K, N) and out (M, N)."""

    def __init__(
        self,
        A: Tensor,
        B: Tensor,
        out: Tensor,
        accumulator_type: DType,
        offsets: Tensor,
        epilogue: EpilogueArguments | None = None,
        *,
        precision: str = "exact",
        performance: PerformanceControls | None = None,
    ) -> None:
        options = {"precision": precision, "performance": performance}
        super().__init__(A, B, out, accumulator_type, offsets, "m", epilogue, **options)  # type: ignore[arg-type]
