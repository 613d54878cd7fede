"""Calls, described. Making arguments checks them, and copies no tensor."""

import contextlib
from typing import ClassVar, NamedTuple

from falchion._ops.native import native
from falchion._ops.numeric import numeric_of
from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import DType, Tensor
from falchion.operators._epilogue import EpilogueArguments
from falchion.operators._operands import DenseTensor, Exporter, ScaledOperand, operand_of
from falchion.operators.utils.tensor import TensorWrapper


class RuntimeArguments:
    """The base of all arguments. Derive from it to describe an operation of your own."""

    epilogue: EpilogueArguments | None = None

    _anchor: TensorWrapper | None = None
    """A tensor whose device and framework stand for those of the call."""


class NativeArguments(RuntimeArguments):
    _OPERATION: ClassVar[str]
    _anchor: TensorWrapper

    def _export(self, exporter: Exporter) -> tuple[object, ...]:
        raise NotImplementedError

    def _flat(self) -> tuple[object, ...]:
        return self._OPERATION, *self._export(Exporter(self._OPERATION))

    def _check(self) -> None:
        # A type that Falchion cannot take is no mistake: someone else's operator may. Ours give it as their reason.
        with contextlib.suppress(TypeError):
            native.check_arguments(*self._flat())


class GemmProblemSize(NamedTuple):
    M: int
    N: int
    K: int
    L: int


class _ProductArguments(NativeArguments):
    def __init__(
        self,
        A: Tensor,
        B: Tensor,
        out: Tensor,
        accumulator_type: DType,
        epilogue: EpilogueArguments | None = None,
        *,
        precision: str = "exact",
    ) -> None:
        name = self._OPERATION
        if not isinstance(epilogue, (EpilogueArguments, type(None))):
            raise TypeError(f"{name}: epilogue must be an EpilogueArguments, but is {type(epilogue).__name__}")
        self.A = operand_of(name, "A", A)
        self.B = operand_of(name, "B", B)
        self.out = DenseTensor._of(name, "out", out)
        self._anchor = self.out._elements
        self.accumulator_type = numeric_of(name, "accumulator_type", accumulator_type)
        self.epilogue = epilogue
        self.precision = str(precision)
        self._check()

    def _export(self, exporter: Exporter) -> tuple[object, ...]:
        return (
            *exporter.operand("A", self.A),
            *exporter.operand("B", self.B),
            exporter.tensor("out", self.out, self.epilogue is None),
            self.accumulator_type._name,
            self.precision,
            *(self.epilogue._export(exporter) if self.epilogue else [None]),
        )


class GemmArguments(_ProductArguments):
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


class GroupedGemmArguments(_ProductArguments):
    """`out[start:end] = A[start:end] @ B[g]`, for A (M, K), B (G, K, N) and out (M, N). A and out may have a leading 1.

    `offsets` are the groups' ends, as in `grouped_linear`, and are read when an operator runs. All else is as in
    GemmArguments, but an epilogue may not reduce.
    """

    _OPERATION = "grouped_gemm"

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
    ) -> None:
        self.offsets = DenseTensor._of(self._OPERATION, "offsets", offsets)
        super().__init__(A, B, out, accumulator_type, epilogue, precision=precision)

    def _export(self, exporter: Exporter) -> tuple[object, ...]:
        return exporter.tensor("offsets", self.offsets), *super()._export(exporter)


class RmsNormArguments(NativeArguments):
    """What `falchion.rms_norm` computes, into `out`; or with `residual` and `total`, what `add_rms_norm` does.

    `out` may be quantized, as in QuantizeArguments. Its global scale, if any, is given.
    """

    _OPERATION = "rms_norm"

    def __init__(
        self,
        x: Tensor,
        out: Tensor,
        weight: Tensor | None = None,
        eps: float = 1e-6,
        *,
        weight_offset: float = 0.0,
        residual: Tensor | None = None,
        total: Tensor | None = None,
        rounding: str = "up",
    ) -> None:
        self.x = DenseTensor._of("rms_norm", "x", x)
        self._anchor = self.x._elements
        self.out = out if isinstance(out, (QuantizedTensor, ScaledOperand)) else DenseTensor._of("rms_norm", "out", out)
        self.weight, self.residual, self.total = (
            None if tensor is None else DenseTensor._of("rms_norm", name, tensor)
            for name, tensor in {"weight": weight, "residual": residual, "total": total}.items()
        )
        self.eps, self.weight_offset, self.rounding = float(eps), float(weight_offset), str(rounding)
        self._check()

    def _export(self, exporter: Exporter) -> tuple[object, ...]:
        return (
            exporter.tensor("x", self.x),
            exporter.tensor("weight", self.weight),
            self.eps,
            self.weight_offset,
            exporter.tensor("residual", self.residual),
            exporter.tensor("total", self.total, True),
            *exporter.operand("out", self.out, True),
            self.rounding,
        )


class QuantizeArguments(NativeArguments):
    """What `falchion.quantize` computes, into a QuantizedTensor or into a ScaledOperand that is of some format.

    Where `out` has a global scale it is written too, from the largest magnitude in `x`, unless `global_scale_given`.
    """

    _OPERATION = "quantize"

    def __init__(
        self, x: Tensor, out: QuantizedTensor | ScaledOperand, *, rounding: str = "up", global_scale_given: bool = False
    ) -> None:
        if not isinstance(out, (QuantizedTensor, ScaledOperand)):
            raise TypeError(f"quantize: out must be a QuantizedTensor or a ScaledOperand, but is {type(out).__name__}")
        self.x = DenseTensor._of("quantize", "x", x)
        self._anchor = self.x._elements
        self.out = out
        self.rounding, self.global_scale_given = str(rounding), bool(global_scale_given)
        self._check()

    def _export(self, exporter: Exporter) -> tuple[object, ...]:
        out = exporter.operand("out", self.out, True)
        return exporter.tensor("x", self.x), *out, self.rounding, self.global_scale_given
