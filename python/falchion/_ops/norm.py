"""RMSNorm, alone or after a residual sum, with a dense or a quantized result."""

from falchion._ops.native import OperandKind, native
from falchion._ops.quantized import QuantizedTensor, Recipe, recipe_of
from falchion._ops.tensors import Tensor, export, framework_of, is_jax, needs_gradient, on_jax, plain_result
from falchion._ops.tracing import PLAIN_TENSOR, is_compiling, is_traced, on_torch

_DENSE = OperandKind.DENSE
_rms_norm = native.rms_norm


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    quantize: str | Recipe | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * (weight + weight_offset)` along the last axis, in FP32 with one rounding.

    `x` and `weight` are each FP32, FP16 or BF16, and the result is of `x`'s type. `out` may be `x` itself.

    With `quantize` the result is what `falchion.quantize` would make of that, and `out` is a QuantizedTensor.
    PyTorch's autograd follows a result that is neither quantized nor written to `out`.
    """
    if (type(x) is not PLAIN_TENSOR or is_compiling()) and is_traced(x):
        return on_torch().norm(x, weight, eps, weight_offset, quantize, out)
    if quantize is None and out is None and (out := plain_result(x, weight)) is not None:
        _rms_norm(x, weight, eps, weight_offset, None, None, _DENSE, out)
        return out
    if is_jax(x):
        return on_jax().rms_norm(x, weight, eps, weight_offset, quantize, out)
    if quantize is not None:
        return _into_quantized("rms_norm", x, weight, eps, weight_offset, None, None, quantize, out)
    if out is None:
        if needs_gradient(x, weight):
            return on_torch().norm(x, weight, eps, weight_offset, None, None)
        out = framework_of("rms_norm", "x", x).empty_like(x)
    inputs = _inputs("rms_norm", x, weight, eps, weight_offset, None, None)
    _rms_norm(*inputs, _DENSE, export("rms_norm", "out", out, True))
    return out


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    quantize: str | Recipe | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(total)` in `x`'s type, and `total`, which is `x + residual` rounded to the residual's type."""
    name = "add_rms_norm"
    if is_traced(x) or is_traced(residual) or needs_gradient(x, residual, weight):
        results: tuple[Tensor, Tensor] = on_torch().add_norm(x, residual, weight, eps, weight_offset, quantize)
        return results
    if is_jax(x):
        return tuple(on_jax().add_rms_norm(x, residual, weight, eps, weight_offset, quantize))
    total = framework_of(name, "residual", residual).empty_like(residual)
    if quantize is not None:
        return _into_quantized(name, x, weight, eps, weight_offset, residual, total, quantize, None), total
    out = framework_of(name, "x", x).empty_like(x)
    inputs = _inputs(name, x, weight, eps, weight_offset, residual, total)
    native.add_rms_norm(*inputs, _DENSE, export(name, "out", out, True))
    return out, total


def kernel_name(x: Tensor, weight: Tensor | None, out: Tensor) -> str | None:
    """The GPU kernel that `rms_norm` runs on these tensors, or None on the CPU."""
    inputs = _inputs("rms_norm", x, weight, 0.0, 0.0, None, None)
    name: str | None = native.rms_norm_kernel(*inputs, _DENSE, export("rms_norm", "out", out, True))
    return name


def _inputs(
    operation: str,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    residual: Tensor | None,
    total: Tensor | None,
) -> tuple[object, ...]:
    """What the native functions take before the result."""
    return (
        export(operation, "x", x),
        export(operation, "weight", weight),
        eps,
        weight_offset,
        export(operation, "residual", residual),
        export(operation, "total", total, True),
    )


def _into_quantized(
    operation: str,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    residual: Tensor | None,
    total: Tensor | None,
    quantize: str | Recipe,
    out: QuantizedTensor | None,
) -> QuantizedTensor:
    recipe = recipe_of(operation, quantize)
    q = recipe._result_for(operation, x, out)
    inputs = _inputs(operation, x, weight, eps, weight_offset, residual, total)
    getattr(native, operation)(*inputs, q._KIND, *q._export(operation, written=True), recipe.rounding)
    if out is None:
        return q
    out.global_scale = q.global_scale
    return out
