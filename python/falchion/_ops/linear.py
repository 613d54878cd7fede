"""Linear layers, alone and in groups."""

from typing import Any, NamedTuple

from falchion._ops.backends import is_intercepted, is_torch, is_traced, on_torch, plain_result
from falchion._ops.call import Call, call_on
from falchion._ops.formats import GATED
from falchion._ops.native import native
from falchion._ops.operand import Encoded, Operand
from falchion._ops.packed import PackedWeight, packed_in
from falchion._ops.quantized import QuantizedTensor, Recipe, finished, recipe_of
from falchion._ops.tensors import DType, Tensor, float_type_name


class Options(NamedTuple):
    activation: str | None = None
    precision: str = "exact"
    batch_invariant: bool = False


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

    `activation` is "relu", "gelu", "gelu_tanh" or "silu"; or "swiglu", "geglu", "geglu_tanh" or "gpt_oss_swiglu", which
    read even rows of `w` as gate and odd rows as up, and halve the width. With `batch_invariant` a row's bits do not
    depend on its batch.

    With `precision="fp8"` a GPU may round 16-bit tokens and quantized weights to FP8, wherever that is faster. With
    "fast" it may move MX blocks onto one exponent for each 128, and round FP32 to TF32.

    With `quantize` the result is what `falchion.quantize` would make of that, and `out` is a QuantizedTensor.
    PyTorch's autograd follows a dense result to the dense arguments.
    """
    # The short way, for the calls that a decode step is made of.
    if type(w) is PackedWeight and out is None and out_dtype is None and quantize is None:
        n = w._packed[-2]
        y = plain_result(x, bias, n // 2 if activation and activation in GATED else n)
        if y is not None and (run := w.__dict__.get("_linear") or _keep_bound(w)):
            usual = activation is None and precision == "exact" and batch_invariant is False
            if size := run(x, y, bias) if usual else run(x, y, bias, activation, precision, batch_invariant, None):
                run(x, y, bias, activation, precision, batch_invariant, call_on("linear", "x", x).workspace(size))
            return y
    w = packed_in(w)
    options, recipe = Options(activation, precision, batch_invariant), recipe_of("linear", quantize)
    if recipe and out_dtype is not None:
        raise TypeError(f"linear: with quantize there is no out_dtype, but it is {out_dtype}")
    if is_intercepted(x, w, bias, out, recipe and recipe.global_scale):
        return on_torch().linear(x, w, bias, options, recipe, out_dtype, out)
    if recipe:
        return run_linear_quantized(x, w, bias, options, recipe, out)
    return run_linear(x, w, bias, options, out_dtype, out)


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

    `offsets` are G int32 ends on the tensors' device, and `bias` is (N,) or (G, N). Rows after the last group are
    zeros, or stay as they are in `out`. Offsets that decrease or leave [0, M] are an error on the CPU. On a GPU the
    host never reads them: each is raised to those before it, and cut to M.
    """
    w, options = packed_in(w), Options(activation, precision, batch_invariant)
    if is_intercepted(x, w, offsets, bias, out):
        return on_torch().grouped_linear(x, w, offsets, bias, options, out_dtype, out)
    return run_grouped_linear(x, w, offsets, bias, options, out_dtype, out)


def run_linear(
    x: Operand, w: Operand, bias: Tensor | None, options: Options, out_dtype: DType | None, out: Tensor | None = None
) -> Tensor:
    call = call_on("linear", "x", x)
    return call.result(_product(call, None, x, w, bias, options, out_dtype, out))


def run_grouped_linear(
    x: Operand,
    w: Operand,
    offsets: Tensor,
    bias: Tensor | None,
    options: Options,
    out_dtype: DType | None,
    out: Tensor | None = None,
) -> Tensor:
    call = call_on("grouped_linear", "x", x)
    ends = call.required("offsets", offsets)
    y = _product(call, ends, x, w, bias, options, out_dtype, out)
    if out is None:
        call.run("clear_ungrouped_rows", ends, call.tensor("out", y))
    return y


def run_linear_quantized(
    x: Operand, w: Operand, bias: Tensor | None, options: Options, recipe: Recipe, out: QuantizedTensor | None = None
) -> QuantizedTensor:
    call = call_on("linear", "x", x)
    operands = *call.operand("x", x), *call.operand("w", w)
    q = recipe._destination(call, result_shape(x, w, options.activation), out)
    result = *call.operand("out", q, out is not None), recipe.rounding
    call.run_with_workspace("linear_into_quantized", *operands, *result, call.tensor("bias", bias), *options)
    return finished(call, q, out)


def result_shape(x: Operand, w: Operand, activation: str | None) -> tuple[int, ...]:
    """For operands of the wrong rank this is some shape, and the native function then says what is wrong."""
    shape = w.shape
    n = shape[-2] if len(shape) >= 2 else 0
    return *tuple(x.shape)[:-1], n // 2 if activation in GATED else n


def bind(w: PackedWeight) -> Any:
    """A native `linear` that has read `w` once and for all. It holds addresses, and no memory."""
    return native.linear_with_weight(*call_on("linear", "w", w).operand("w", w))


def _product(
    call: Call,
    offsets: object,
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    options: Options,
    out_dtype: DType | None,
    out: Tensor | None,
) -> Tensor:
    wanted = None if out_dtype is None else float_type_name(call.operation, "out_dtype", out_dtype)
    operands, y = (*call.operand("x", x), *call.operand("w", w)), out
    if y is None:
        usual = "bfloat16" if isinstance(x, Encoded) else None
        y = call.empty(result_shape(x, w, options.activation), wanted or usual)
    result = call.tensor("out", y, out is not None)
    if wanted and wanted != float_type_name(call.operation, "out", y.dtype):
        raise TypeError(f"{call.operation}: out_dtype is {wanted} but out is {y.dtype}")
    call.run_with_workspace("linear", offsets, *operands, result, call.tensor("bias", bias), *options)
    return y


def _keep_bound(w: PackedWeight) -> Any:
    """Or None, if `w` is not in PyTorch's own memory."""
    if not is_torch(w._buffer) or is_traced(w):
        return None
    return vars(w).setdefault("_linear", bind(w))
