"""RMSNorm, alone or after a residual sum, with a dense or a quantized result."""

from typing import Any

from falchion._ops.backends import is_intercepted, on_torch, plain_result
from falchion._ops.call import Call, call_on
from falchion._ops.native import native
from falchion._ops.quantized import Recipe, finished, recipe_of
from falchion._ops.tensors import Tensor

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
    PyTorch's autograd follows a dense result.
    """
    if quantize is None and out is None and (y := plain_result(x, weight)) is not None:
        _rms_norm(x, weight, eps, weight_offset, None, None, y)
        return y
    recipe = recipe_of("rms_norm", quantize)
    if is_intercepted(x, weight, out, recipe and recipe.global_scale):
        return on_torch().rms_norm(x, weight, eps, weight_offset, recipe, out)
    return run_rms_norm(x, weight, eps, weight_offset, recipe, out)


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
    recipe = recipe_of("add_rms_norm", quantize)
    intercepted = is_intercepted(x, residual, weight, recipe and recipe.global_scale)
    run = on_torch().add_rms_norm if intercepted else run_add_rms_norm
    return run(x, residual, weight, eps, weight_offset, recipe)


def run_rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, recipe: Recipe | None = None, out: Any = None
) -> Any:
    call = call_on("rms_norm", "x", x)
    return _norm(call, (*_inputs(call, weight, eps, offset), None, None), recipe, out)


def run_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, recipe: Recipe | None = None
) -> tuple[Any, Tensor]:
    call = call_on("add_rms_norm", "x", x)
    inputs = *_inputs(call, weight, eps, offset), call.required("residual", residual)
    total = call.empty_like("residual", residual)
    return _norm(call, (*inputs, call.tensor("total", total)), recipe, None), call.result(total)


def kernel_name(x: Tensor, weight: Tensor | None, out: Tensor) -> str | None:
    """The GPU kernel that `rms_norm` runs on these tensors, or None on the CPU."""
    call = call_on("rms_norm", "x", x)
    name: str | None = native.rms_norm_kernel(*_inputs(call, weight, 0.0, 0.0), None, None, call.tensor("out", out))
    return name


def _inputs(call: Call, weight: Tensor | None, eps: float, offset: float) -> tuple[object, ...]:
    tensors = call.tensor("x", call.like), call.tensor("weight", weight)
    return *tensors, call.number("eps", eps), call.number("weight_offset", offset)


def _norm(call: Call, inputs: tuple[object, ...], recipe: Recipe | None, out: Any) -> Any:
    """`inputs` are what the native functions take before the result."""
    if recipe is None:
        y = call.empty_like("x", call.like) if out is None else out
        call.run(call.operation, *inputs, call.tensor("out", y, out is not None))
        return call.result(y)
    q = recipe._destination(call, call.like.shape, out)
    call.run(call.operation, *inputs, *call.operand("out", q, out is not None), recipe.rounding)
    return finished(call, q, out)
