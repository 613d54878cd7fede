"""Linear layers, alone and in groups."""

from collections.abc import Callable
from typing import Any, TypeAlias

from falchion._ops.native import OperandKind, native
from falchion._ops.packed import PackedWeight
from falchion._ops.quantized import QuantizedTensor, Recipe, recipe_of
from falchion._ops.tensors import (
    DType,
    Tensor,
    export,
    float_type_name,
    framework_of,
    is_jax,
    needs_gradient,
    on_jax,
    plain_result,
)
from falchion._ops.tracing import PLAIN_TENSOR, is_compiling, is_torch, is_traced, on_torch

Operand: TypeAlias = Tensor | QuantizedTensor | PackedWeight

_DENSE = OperandKind.DENSE
_GATED = tuple(map(str, native.gated_activations()))


def linear(
    x: Operand,
    w: Operand,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    precision: str = "exact",
    batch_invariant: bool = False,
    quantize: str | Recipe | None = None,
    out_dtype: DType | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x @ w.T + bias)` for `x` (..., K) and `w` (N, K), in FP32 with one rounding.

    Either side is FP32, FP16 or BF16, or quantized. The result is of `x`'s type, or BF16 where `x` is quantized, unless
    `out_dtype` or `out` says otherwise. The fast way is a `w` from `pack`.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu"; or "swiglu" or "gpt_oss_swiglu", which read even rows of `w`
    as gate and odd rows as up, and halve the width. With `precision="fast"` a GPU may move MX blocks onto one exponent
    for each 128, and round FP32 to TF32. With `batch_invariant` a row's bits do not depend on its batch.

    With `quantize` the result is what `falchion.quantize` would make of that, and `out` is a QuantizedTensor.
    PyTorch's autograd follows a result that is neither quantized nor written to `out`, to the dense arguments.
    """
    if quantize is not None and out_dtype is not None:
        raise TypeError(f"linear: with quantize there is no out_dtype, but it is {out_dtype}")
    if (type(x) is not PLAIN_TENSOR or is_compiling()) and is_traced(x):
        options = activation, precision, batch_invariant
        return on_torch().product("linear", x, w, None, bias, options, quantize, out_dtype, out)
    # The short way, for the calls that a decode step is made of.
    if type(w) is PackedWeight and out is None and out_dtype is None and quantize is None:
        n, run = w.__dict__.get("_for_linear") or _remember(w, x)
        if (out := plain_result(x, bias, n // 2 if activation and activation in _GATED else n)) is not None:
            usual = activation is None and precision == "exact" and batch_invariant is False
            if size := run(x, out, bias) if usual else run(x, out, bias, activation, precision, batch_invariant, None):
                run(x, out, bias, activation, precision, batch_invariant, new_workspace(x, size))
            return out
    if is_jax(x):
        return on_jax().linear(x, w, bias, (activation, precision, batch_invariant), quantize, out_dtype, out)
    if quantize is not None:
        return _into_quantized(x, w, bias, (activation, precision, batch_invariant), quantize, out)
    return _into_dense("linear", x, w, None, bias, (activation, precision, batch_invariant), out_dtype, out)


def grouped_linear(
    x: Operand,
    w: Operand,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    precision: str = "exact",
    batch_invariant: bool = False,
    out_dtype: DType | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`linear` for `x` (M, K) and `w` (G, N, K), where `w[g]` takes the rows from `offsets[g - 1]` up to `offsets[g]`.

    `offsets` are G int32 ends on the tensors' device, and rows after the last are not written. `bias` is (N,) or
    (G, N). Offsets that decrease or leave [0, M] are an error on the CPU. On a GPU the host never reads them: each is
    raised to those before it, and cut to M.

    There is no gradient: a backward pass that reaches this call raises an error.
    """
    options = activation, precision, batch_invariant
    if is_traced(x):
        return on_torch().product("grouped_linear", x, w, offsets, bias, options, None, out_dtype, out)
    framework_of("grouped_linear", "offsets", offsets)  # to the native function, None would mean no groups
    return _into_dense("grouped_linear", x, w, offsets, bias, options, out_dtype, out)


def export_operand(operation: str, name: str, operand: Operand) -> tuple[object, ...]:
    if isinstance(operand, (QuantizedTensor, PackedWeight)):
        return operand._KIND, *operand._export(operation)
    return _DENSE, framework_of(operation, name, operand).export(operation, name, operand, False)


def result_shape(x: Operand, w: Operand, activation: str | None) -> tuple[int, ...]:
    """For operands of the wrong rank this is some shape, and the native function then says what is wrong."""
    shape = w.shape
    n = shape[-2] if len(shape) >= 2 else 0
    return *tuple(x.shape)[:-1], n // 2 if activation in _GATED else n


def run_with_workspace(function: Callable[..., int], arguments: tuple[object, ...], like: Tensor) -> None:
    """For a native function whose last argument is the workspace, and which returns the size of one that it lacks."""
    if size := function(*arguments, None):
        function(*arguments, new_workspace(like, size))


def new_workspace(like: Tensor, size: int) -> Tensor:
    return framework_of("linear", "x", like).empty(like, (size,), "uint8")


Options: TypeAlias = tuple[str | None, str, bool]


def _remember(w: PackedWeight, x: Operand) -> tuple[int, Any]:
    """N and a native function that knows `w`, kept for later calls. A packed weight's parts are never replaced."""
    if is_jax(x):  # which does not take the short way
        return 0, None
    remembered = vars(w)["_for_linear"] = w.shape[-2], native.linear_with_weight(*export_operand("linear", "w", w))
    return remembered


def forget(w: PackedWeight) -> None:
    """For when the memory of its parts may have moved."""
    vars(w).pop("_for_linear", None)


def _storage_of(x: Operand) -> Tensor:
    return x._storage if isinstance(x, (QuantizedTensor, PackedWeight)) else x


def exported_arguments(
    operation: str, x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, out: Tensor
) -> tuple[object, ...]:
    return (
        export(operation, "offsets", offsets),
        *export_operand(operation, "x", x),
        *export_operand(operation, "w", w),
        export(operation, "out", out, True),
        export(operation, "bias", bias),
    )


def _into_dense(
    operation: str,
    x: Operand,
    w: Operand,
    offsets: Tensor | None,
    bias: Tensor | None,
    options: Options,
    out_dtype: DType | None,
    out: Tensor | None,
) -> Tensor:
    like = _storage_of(x)
    if out is None and needs_gradient(x, w, bias) and is_torch(like):
        return on_torch().product(operation, x, w, offsets, bias, options, None, out_dtype, None)
    wanted = None if out_dtype is None else float_type_name(operation, "out_dtype", out_dtype)
    if out is None:
        framework = framework_of(operation, "x", like)
        framework_of(operation, "w", _storage_of(w))
        out = framework.empty(like, result_shape(x, w, options[0]), wanted or (None if like is x else "bfloat16"))
    arguments = exported_arguments(operation, x, w, offsets, bias, out)
    if wanted and wanted != float_type_name(operation, "out", out.dtype):
        raise TypeError(f"{operation}: out_dtype is {wanted} but out is {out.dtype}")
    run_with_workspace(native.linear, (*arguments, *options), like)
    return out


def _into_quantized(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    options: Options,
    quantize: str | Recipe,
    out: QuantizedTensor | None,
) -> QuantizedTensor:
    recipe, like = recipe_of("linear", quantize), _storage_of(x)
    operands = (*export_operand("linear", "x", x), *export_operand("linear", "w", w))
    q = recipe._result_for("linear", like, out, result_shape(x, w, options[0]))
    arguments = (*operands, *q._export("linear", written=True), recipe.rounding, export("linear", "bias", bias))
    run_with_workspace(native.linear_into_quantized, (*arguments, *options), like)
    if out is None:
        return q
    out.global_scale = q.global_scale
    return out
