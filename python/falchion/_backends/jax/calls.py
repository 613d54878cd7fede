"""The operations on JAX arrays, which are never written in place. Importing this makes the weight types pytrees."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tvm_ffi

from falchion._backends.jax.xla import Result, call, call_with_workspace, describe, described, operand
from falchion._ops.linear import Operand, result_shape
from falchion._ops.native import OperandKind, native
from falchion._ops.packed import PackedWeight
from falchion._ops.quantized import QuantizedTensor, Recipe, recipe_of
from falchion._ops.tensors import DType, Tensor, float_type_name


class Jax:
    """The `Framework` whose new tensors are results that a call has yet to write."""

    def export(self, operation: str, name: str, tensor: Tensor, written: bool) -> object:
        if operation == "QuantizedTensor":  # which reads only shapes and types
            return describe(tensor)
        raise TypeError(
            f"{operation}: {name} is a JAX array, but only the norms, quantize, dequantize, pack, unpack and linear "
            "take those, and only where the first argument is one"
        )

    def empty(self, like: Tensor, shape: Sequence[int], dtype: str | None = None) -> Result:
        return Result(tuple(shape), np.dtype(dtype or like.dtype))

    def empty_like(self, like: Tensor) -> Result:
        return self.empty(like, like.shape)

    def scalar(self, like: Tensor, value: float) -> Tensor:
        return jnp.asarray(np.array(native.float32_bits(float(value)), np.int32).view(np.float32))

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor

    def as_bytes(self, tensor: Tensor) -> Tensor:
        return tensor.view(jnp.uint8)


_JAX = Jax()


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, quantize: str | Recipe | None, out: object
) -> Tensor:
    _refuse_out("rms_norm", out)
    return _norm("rms_norm", x, weight, eps, weight_offset, quantize, None, None)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float, quantize: str | Recipe | None
) -> tuple[Tensor, Tensor]:
    residual = _required("add_rms_norm", "residual", residual)
    total = _JAX.empty_like(residual)
    return _norm("add_rms_norm", x, weight, eps, weight_offset, quantize, residual, total), total.array


def quantize(x: Tensor, format: str, rounding: str, global_scale: Tensor | None, swizzled: bool) -> QuantizedTensor:
    given = global_scale is not None
    q = Recipe(format, global_scale=global_scale, swizzled=swizzled)._result_for("quantize", x)
    if not given and native.has_global_scale(format):
        q.global_scale = _JAX.empty(x, (), "float32")
    arguments = (x, q._KIND, *q._export("quantize", operand), rounding, given)
    native.check_arguments("quantize", *described(arguments))
    call("quantize", arguments)
    return _written(q)


def dequantize(q: QuantizedTensor, dtype: str) -> Tensor:
    out = _JAX.empty(q.data, q.shape, dtype)
    call("dequantize", (*q._export("dequantize", operand), out))
    return out.array


def pack(q: QuantizedTensor) -> PackedWeight:
    shape, version = q.shape, native.packed_layout_version()
    buffer = _JAX.empty(q.data, (native.packed_bytes(shape, q.format),), "uint8")
    call("pack", (*q._export("pack", operand), buffer), version)
    return _packed_from((shape, q.format, tuple(q.scale.shape), q.swizzled, version), (buffer.array, q.global_scale))


def unpack(w: PackedWeight) -> QuantizedTensor:
    q = QuantizedTensor._empty("unpack", w._buffer, w.shape, w.format, w._swizzled, w._global_scale, w._scale_shape)
    call("unpack", (*w._export("unpack", operand), *q._export("unpack", operand)))
    return _written(q)


def linear(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    options: tuple[str | None, str, bool],
    quantize: str | Recipe | None,
    out_dtype: DType | None,
    out: object,
) -> Tensor:
    _refuse_out("linear", out)
    like = getattr(x, "_storage", x)
    factors = (*_factor("x", x), *_factor("w", w))
    rest = (operand("linear", "bias", bias), *options)
    shape = result_shape(x, w, options[0])
    if quantize is None:
        usual = None if like is x else "bfloat16"
        dense = _JAX.empty(
            like, shape, usual if out_dtype is None else float_type_name("linear", "out_dtype", out_dtype)
        )
        call_with_workspace("linear", (None, *factors, dense, *rest))
        return dense.array
    recipe = recipe_of("linear", quantize)
    q = recipe._result_for("linear", like, None, shape)
    call_with_workspace("linear_into_quantized", (*factors, *q._export("linear", operand), recipe.rounding, *rest))
    return _written(q)


def _norm(
    operation: str,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    quantize: str | Recipe | None,
    residual: Tensor | None,
    total: Result | None,
) -> Tensor:
    for name, number in (("eps", eps), ("weight_offset", weight_offset)):
        if isinstance(number, jax.Array):
            raise TypeError(f"{operation}: {name} must be a Python number, static under jit, but is a JAX array")
    arguments = (x, operand(operation, "weight", weight), eps, weight_offset, residual, total)
    result: tuple[object, ...]
    out: Result | QuantizedTensor
    if quantize is None:
        out = _JAX.empty_like(x)
        result = OperandKind.DENSE, out
    else:
        recipe = recipe_of(operation, quantize)
        out = recipe._result_for(operation, x)
        result = out._KIND, *out._export(operation, operand), recipe.rounding
    native.check_arguments("rms_norm", *described((*arguments, *result)))
    call(operation, (*arguments, *result))
    return out.array if isinstance(out, Result) else _written(out)


def _factor(name: str, factor: Operand) -> tuple[object, ...]:
    if isinstance(factor, (QuantizedTensor, PackedWeight)):
        return factor._KIND, *factor._export("linear", operand)
    return OperandKind.DENSE, _required("linear", name, factor)


def _required(operation: str, name: str, tensor: Tensor) -> Tensor:
    if tensor is None:
        raise TypeError(f"{operation}: {name} must be a JAX or NumPy array, but is None")
    return operand(operation, name, tensor)


def _refuse_out(operation: str, out: object) -> None:
    if out is not None:
        raise TypeError(
            f"{operation}: JAX arrays cannot be written to, so out must be None, but is {type(out).__name__}"
        )


def _written(q: QuantizedTensor) -> QuantizedTensor:
    parts = (q.data, q.scale, q.global_scale)
    return _quantized_from((q.format, q.swizzled), [p.array if isinstance(p, Result) else p for p in parts])


# JAX rebuilds trees around leaves of any kind, such as shapes and axis numbers, so these two check nothing.


def _quantized_from(static: tuple[str, bool], leaves: Sequence[Any]) -> QuantizedTensor:
    (format, swizzled), (data, scale, global_scale) = static, leaves
    return QuantizedTensor._of(data, scale, format, global_scale, swizzled)


def _packed_from(static: tuple[Any, ...], leaves: Sequence[Any]) -> PackedWeight:
    (shape, *rest), (buffer, global_scale) = static, leaves
    return PackedWeight._of(buffer, global_scale, tvm_ffi.Shape(shape), *rest)


jax.tree_util.register_pytree_node(
    QuantizedTensor, lambda q: ((q.data, q.scale, q.global_scale), (q.format, q.swizzled)), _quantized_from
)
jax.tree_util.register_pytree_node(
    PackedWeight,
    lambda w: ((w._buffer, w._global_scale), (w.shape, w.format, w._scale_shape, w._swizzled, w._layout_version)),
    _packed_from,
)
