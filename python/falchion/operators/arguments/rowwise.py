"""Norms and quantizers, which CUTLASS's Operator API does not have."""

from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor
from falchion.operators.arguments._native import Binder, Exporter, NativeArguments
from falchion.operators.arguments.operand import DenseTensor, ScaledOperand

__all__ = ["QuantizeArguments", "RmsNormArguments"]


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
        self._anchor = self.x.tensor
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

    def _binder(self) -> Binder:
        names = [name for name in ("x", "out", "weight", "residual", "total") if getattr(self, name) is not None]
        options = {name: getattr(self, name) for name in ("eps", "weight_offset", "rounding")}
        return [*names, "stream"], lambda values: RmsNormArguments(**values, **options)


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
        self._anchor = self.x.tensor
        self.out = out
        self.rounding, self.global_scale_given = str(rounding), bool(global_scale_given)
        self._check()

    def _export(self, exporter: Exporter) -> tuple[object, ...]:
        out = exporter.operand("out", self.out, True)
        return exporter.tensor("x", self.x), *out, self.rounding, self.global_scale_given

    def _binder(self) -> Binder:
        rounding, given = self.rounding, self.global_scale_given
        return ["x", "out", "stream"], lambda v: QuantizeArguments(**v, rounding=rounding, global_scale_given=given)
