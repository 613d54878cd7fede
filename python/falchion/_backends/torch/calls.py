"""The public functions in terms of PyTorch operators, for a call that is traced or needs a gradient.

torch.compile reads this file's code, so nothing in it may call the native library.
"""

from collections.abc import Sequence
from typing import Any

import torch

from falchion._backends.torch import operators
from falchion._backends.torch.autograd import Overwritten, depend
from falchion._backends.torch.library import compiles_for_inference, is_exporting
from falchion._backends.torch.tensors import TORCH, check, tensors_in
from falchion._ops.linear import Options
from falchion._ops.operand import Encoded, Operand, Parts, storage_of
from falchion._ops.packed import PackedWeight, layout_of
from falchion._ops.quantized import QuantizedTensor, Recipe
from falchion._ops.tensors import DType, Tensor, float_type_name, is_number


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float, recipe: Recipe | None, out: Any) -> Any:
    if recipe is None:
        source = x.clone() if x is out and torch.is_grad_enabled() else x  # the backward pass needs it as it was
        return _written("rms_norm", operators.rms_norm(source, weight, eps, offset), out)
    recipe = _settled("rms_norm", recipe, x, out)
    codes = operators.rms_norm_quantized(x, weight, eps, offset, recipe)
    return _quantized("rms_norm", codes, recipe, out, x, weight)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, recipe: Recipe | None
) -> Any:
    if recipe is None:
        return operators.add_rms_norm(x, residual, weight, eps, offset)
    recipe = _settled("add_rms_norm", recipe, x, None)
    *codes, total = operators.add_rms_norm_quantized(x, residual, weight, eps, offset, recipe)
    return _quantized("add_rms_norm", codes, recipe, None, total, weight), total


def quantize(x: Tensor, recipe: Recipe, symmetric: bool) -> QuantizedTensor:
    recipe = _settled("quantize", recipe, x, None)
    data, scale, *found = operators.quantize(x, recipe, symmetric)
    q = _quantized("quantize", (data, scale), recipe, None, x)
    if not symmetric:
        q.zero_point = found[0]
    elif found:
        q.global_scale = found[0]
    if isinstance(x, torch.nn.Parameter):  # to quantize one is to freeze it
        q._source = None
    return q


def dequantize(q: QuantizedTensor, dtype: DType | None) -> Tensor:
    dtype = torch.float32 if dtype is None else _dtype("dequantize", "dtype", dtype)
    return _following("dequantize", q, operators.dequantize(q, dtype))


def pack(q: QuantizedTensor) -> PackedWeight:
    buffer, packed = operators.pack(q._as_stored(), q.columns), (layout_of(q), *q._unchecked_shape())
    return PackedWeight._of(Parts(buffer, None, _copy(q.global_scale), q.format, False, packed))


def unpack(w: PackedWeight) -> QuantizedTensor:
    if (layout := w._integers) is not None:
        data, scale, *rest = operators.unpack_integers(w, w._scale_shape)
        q = QuantizedTensor._of(
            Parts(data, scale, format=w.format, zero_point=rest[0] if layout.has_zero_points else None)
        )
        q.columns = rest[-1] if layout.has_columns else None
        return q
    data, scale = operators.unpack(w, w._scale_shape, w._swizzled)
    return QuantizedTensor._of(Parts(data, scale, _copy(w._global_scale), w.format, w._swizzled))


def packed_in(holder: Any) -> PackedWeight:
    """torch.export follows a tensor subclass only to its inner tensors and to constants."""
    if not is_exporting():
        return holder.packed  # type: ignore[no-any-return]
    w = object.__new__(PackedWeight)
    for name in PackedWeight._TENSORS:
        setattr(w, name, getattr(holder, name))
    for name, value in holder._fields:
        setattr(w, name, value)
    return w


def linear(
    x: Operand, w: Operand, bias: Tensor | None, options: Options, recipe: Recipe | None, dtype: DType | None, out: Any
) -> Any:
    if recipe is not None:
        recipe = _settled("linear", recipe, storage_of(x), out)
        codes = operators.linear_quantized(x, w, bias, *options, recipe)
        return _quantized("linear", codes, recipe, out, x, None if isinstance(w, Encoded) else w, bias)
    dtype = _result_type("linear", dtype, out)
    narrow = isinstance(w, PackedWeight) and w._label and not isinstance(x, Encoded) and dtype is None
    if narrow and compiles_for_inference(x, bias):
        for name, tensor in (("x", x),) if bias is None else (("x", x), ("bias", bias)):
            check("linear", name, tensor)
        given = () if tuple(options) == (None, "exact", False) else options
        return operators.packed_linear(x, w._buffer, w._global_scale, bias, w._label, *given)
    return _written("linear", _following("linear", x, operators.linear(x, w, bias, *options, dtype)), out)


def grouped_linear(
    x: Operand, w: Operand, offsets: Tensor, bias: Tensor | None, options: Options, dtype: DType | None, out: Any
) -> Tensor:
    y = operators.grouped_linear(x, w, bias, *options, _result_type("grouped_linear", dtype, out), offsets)
    y = _following("grouped_linear", x, y)
    if out is not None and out.shape == y.shape:  # rows after the last group stay as they are
        y = torch.where((torch.arange(y.shape[0], device=y.device)[:, None] < offsets).any(1, keepdim=True), y, out)
    return _written("grouped_linear", y, out)


def moe(*arguments: Any) -> Tensor:
    return operators.moe(*arguments)


def overwrite(operation: str, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """Tells autograd that a call with no gradient is about to write `results`."""
    source = _source(operation, *inputs, *results)
    for result in tensors_in(results):
        if source is not None and result.is_floating_point():
            Overwritten.apply(result, source)
        else:
            torch.autograd.graph.increment_version(result)


def view(tensor: Tensor, dtype: str) -> Tensor:
    return tensor.view(getattr(torch, dtype))


def _dtype(operation: str, name: str, dtype: DType) -> Any:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, float_type_name(operation, name, dtype))


def _result_type(operation: str, dtype: DType | None, out: Tensor | None) -> Any:
    if out is not None:
        _check_out(operation, out)
    if dtype is not None:
        return _dtype(operation, "out_dtype", dtype)
    return None if out is None else out.dtype


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone()


def _settled(operation: str, recipe: Recipe, like: Tensor, out: QuantizedTensor | None) -> Recipe:
    """Checked, and with a global scale that is a constant tensor or None."""
    recipe._check(operation, out)
    scale = recipe.global_scale
    if is_number(scale):
        scale = TORCH.scalar(like, scale)
    elif getattr(scale, "requires_grad", False):
        scale = scale.detach()  # type: ignore[union-attr]
    return Recipe(recipe.format, rounding=recipe.rounding, global_scale=scale, swizzled=recipe.swizzled)


def _source(operation: str, *inputs: Any) -> Tensor | None:
    """A zero whose backward pass is an error, if any of the inputs needs a gradient."""
    needing = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad] if torch.is_grad_enabled() else []
    zeros = [depend(tensor, operation) for tensor in needing]
    return sum(zeros[1:], zeros[0]) if zeros else None


def _following(operation: str, tokens: Operand, y: Tensor) -> Tensor:
    """`y`, such that a backward pass cannot skip tokens that were quantized. A quantized weight is frozen."""
    if not isinstance(tokens, Encoded) or not torch.is_grad_enabled():
        return y
    source = _source(operation, *tokens._tensors()) if tokens._source is None else tokens._source
    return y if source is None else y + source.to(y.dtype)


def _quantized(
    operation: str, codes: Sequence[Tensor], recipe: Recipe, out: QuantizedTensor | None, *inputs: Any
) -> QuantizedTensor:
    data, scale = codes
    if out is None:
        out = QuantizedTensor._of(Parts(data, scale, None, recipe.format, recipe.swizzled))
    else:
        _written(operation, data.view(out.data.dtype), out.data)
        _written(operation, scale.view(out.scale.dtype).reshape(out.scale.shape), out.scale)
    out.global_scale = recipe.global_scale
    out._source = _source(operation if operation == "quantize" else f"{operation} with quantize", *inputs)
    return out


def _check_out(operation: str, out: Any) -> None:
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"{operation}: out must be a PyTorch tensor, but is {type(out).__name__}")
    check(operation, "out", out)


def _written(operation: str, result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    _check_out(operation, out)
    if out.shape != result.shape:
        raise ValueError(f"{operation}: out must have shape {tuple(result.shape)}, but has {tuple(out.shape)}")
    if out.dtype != result.dtype:
        raise TypeError(f"{operation}: out must be {result.dtype}, but is {out.dtype}")
    return out.copy_(result)
