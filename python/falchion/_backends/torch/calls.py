"""The public functions in terms of PyTorch operators, for a call that is traced or needs a gradient.

torch.compile reads this file's code, so nothing in it may call the native library.
"""

from typing import Any

import numpy as np
import torch

from falchion._backends.torch.autograd import call
from falchion._backends.torch.operators import LAYOUT_VERSION, flatten
from falchion._ops.linear import Operand
from falchion._ops.native import native
from falchion._ops.packed import PackedWeight
from falchion._ops.quantized import QuantizedTensor, Recipe, recipe_of
from falchion._ops.tensors import DType, Tensor, float_type_name, is_number


def norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, quantize: str | Recipe | None, out: Tensor | None
) -> Tensor:
    if quantize is None:
        return _written("rms_norm", call("rms_norm", x, weight, eps, offset), out)
    recipe = _recipe("rms_norm", quantize, x, out)
    return _quantized("rms_norm", call("rms_norm_quantized", x, weight, eps, offset, *recipe), recipe, out)


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, quantize: str | Recipe | None
) -> Any:
    if quantize is None:
        return call("add_rms_norm", x, residual, weight, eps, offset)
    recipe = _recipe("add_rms_norm", quantize, x, None)
    *parts, total = call("add_rms_norm_quantized", x, residual, weight, eps, offset, *recipe)
    return _quantized("add_rms_norm", parts, recipe, None), total


def quantize(x: Tensor, format: str, rounding: str, global_scale: Tensor | float | None, swizzled: bool) -> Any:
    recipe = _recipe(
        "quantize", Recipe(format, rounding=rounding, global_scale=global_scale, swizzled=swizzled), x, None
    )
    data, scale, *found = call("quantize", x, *recipe)
    return QuantizedTensor._of(data, scale, format, found[0] if found else recipe[2], swizzled)


def dequantize(q: QuantizedTensor, dtype: DType | None) -> Tensor:
    return call("dequantize", *flatten(q), torch.float32 if dtype is None else _dtype("dequantize", "dtype", dtype))


def pack(q: QuantizedTensor) -> PackedWeight:
    buffer, scale_shape = call("pack", *flatten(q)), tuple(q.scale.shape)
    return PackedWeight._of(buffer, _copy(q.global_scale), q.shape, q.format, scale_shape, q.swizzled, LAYOUT_VERSION)


def unpack(w: PackedWeight) -> QuantizedTensor:
    data, scale = call("unpack", *flatten(w), w._scale_shape, w._swizzled)
    return QuantizedTensor._of(data, scale, w.format, _copy(w._global_scale), w._swizzled)


def product(
    operation: str,
    x: Operand,
    w: Operand,
    offsets: Tensor | None,
    bias: Tensor | None,
    options: tuple[str | None, str, bool],
    quantize: str | Recipe | None,
    out_dtype: DType | None,
    out: Tensor | None,
) -> Tensor:
    arguments = (*flatten(x), *flatten(w), bias, *options)
    if quantize is not None:
        recipe = _recipe(operation, quantize, arguments[0], out)
        return _quantized(operation, call("linear_quantized", *arguments, *recipe), recipe, out)
    if out_dtype is not None:
        out_dtype = _dtype(operation, "out_dtype", out_dtype)
    elif out is not None:
        out_dtype = out.dtype
    if operation == "linear":
        return _written(operation, call(operation, *arguments, out_dtype), out)
    y = call(operation, *arguments, out_dtype, offsets)
    if out is not None and offsets is not None and out.shape == y.shape:  # rows after the last group stay as they are
        y = torch.where((torch.arange(y.shape[0], device=y.device)[:, None] < offsets).any(1, keepdim=True), y, out)
    return _written(operation, y, out)


def moe(x: Tensor, gate_up: Operand, down: Operand, *rest: Any) -> Tensor:
    return call("moe", x, *flatten(gate_up), *flatten(down), *rest)


def scalar(like: Tensor, value: float) -> Tensor:
    if not torch.compiler.is_compiling():
        value = np.int32(native.float32_bits(float(value))).view(np.float32).item()
    return like.new_full((), value, dtype=torch.float32)


def _dtype(operation: str, name: str, dtype: DType) -> Any:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, float_type_name(operation, name, dtype))


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone()


def _recipe(operation: str, quantize: str | Recipe, like: Tensor, out: QuantizedTensor | None) -> tuple[Any, ...]:
    recipe = recipe_of(operation, quantize)
    recipe._check(operation, out)
    global_scale = recipe.global_scale
    if is_number(global_scale):
        global_scale = scalar(like, global_scale)
    elif global_scale is None and out is not None:
        global_scale = out.global_scale
    return recipe.format, recipe.rounding, global_scale, recipe.swizzled


def _quantized(operation: str, parts: Any, recipe: tuple[Any, ...], out: QuantizedTensor | None) -> QuantizedTensor:
    format, _, global_scale, swizzled = recipe
    data, scale = parts
    if out is None:
        return QuantizedTensor._of(data, scale, format, global_scale, swizzled)
    _written(operation, data.view(out.data.dtype), out.data)
    _written(operation, scale.view(out.scale.dtype).reshape(out.scale.shape), out.scale)
    out.global_scale = global_scale
    return out


def _written(operation: str, result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"{operation}: out must have shape {tuple(result.shape)}, but has {tuple(out.shape)}")
    if out.dtype != result.dtype:
        raise TypeError(f"{operation}: out must be {result.dtype}, but is {out.dtype}")
    with torch.no_grad():
        out.copy_(result)
    return out
