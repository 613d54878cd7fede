"""The operations as `torch.ops.falchion`, each with a fake implementation.

An operator takes only tensors and plain values, so an operand of a product is six arguments: see `flatten`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from falchion._ops.linear import Operand, grouped_linear, linear, result_shape
from falchion._ops.moe import moe
from falchion._ops.native import native
from falchion._ops.norm import add_rms_norm, rms_norm
from falchion._ops.packed import PackedWeight, pack, unpack
from falchion._ops.quantized import QuantizedTensor, Recipe, dequantize, quantize
from falchion._ops.tensors import Tensor

LAYOUT_VERSION = pack(quantize(np.empty((0, 0), np.float32), "mxfp4"))._layout_version

_library = torch.library.Library("falchion", "DEF")

OPERAND = (
    "Tensor {0}, Tensor? {0}_scale, Tensor? {0}_global_scale, str? {0}_format, bool {0}_swizzled, SymInt[]? {0}_packed"
)
_PRODUCT = (
    f"{OPERAND.format('x')}, {OPERAND.format('w')}, Tensor? bias, str? activation, str precision, bool batch_invariant"
)
_NORM = "Tensor? weight, float eps, float weight_offset"
_RECIPE = "str format, str rounding, Tensor? global_scale, bool swizzled"

implementations: dict[str, Callable[..., Any]] = {}


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"falchion::{name}", fake, lib=_library)
    implementations[name] = run


def flatten(operand: Operand) -> tuple[Any, ...]:
    """Data, scale, global scale, format, swizzled; and for a packed weight its layout's version, then its shape."""
    if isinstance(operand, QuantizedTensor):
        return *operand._parts, operand.format, operand.swizzled, None
    if isinstance(operand, PackedWeight):
        packed = [operand._layout_version, *operand.shape]
        return operand._buffer, None, operand._global_scale, operand.format, False, packed
    return operand, None, None, None, False, None


def unflatten(arguments: Sequence[Any]) -> Any:
    """The operand in the first six arguments."""
    data, scale, global_scale, format, swizzled, packed = arguments[:6]
    if packed is not None:
        return PackedWeight._of(data, global_scale, tuple(packed[1:]), format, None, False, packed[0])
    return data if format is None else QuantizedTensor._of(data, scale, format, global_scale, swizzled)


def _recipe(format: str, rounding: str, global_scale: Tensor | None, swizzled: bool) -> Recipe:
    return Recipe(format, rounding=rounding, global_scale=global_scale, swizzled=swizzled)


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _fake_codes(like: Tensor, shape: Sequence[int], format: str, swizzled: bool) -> tuple[Tensor, Tensor]:
    """`native.quantized_storage` for sizes that may be symbols."""
    (two_codes,), data_type, _, scale_type = native.quantized_storage("quantize", (2,), format, False)
    *_, block_rows, block = native.format_info(format)
    *stack, rows, k = (1, *shape) if len(shape) == 1 else shape
    blocks = (k + block - 1) // block if block else 1
    if swizzled:
        scale = [*stack, (rows + 127) // 128 * 32, (blocks + 3) // 4 * 16]
    else:
        scale = [*stack, (rows + block_rows - 1) // block_rows, blocks][-len(shape) :] if block_rows else []
    data = like.new_empty((*shape[:-1], k * two_codes // 2), dtype=getattr(torch, data_type))
    return data, like.new_empty(scale, dtype=getattr(torch, scale_type))


def _norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, *recipe: Any) -> Any:
    y = rms_norm(x, weight, eps, weight_offset=weight_offset, quantize=_recipe(*recipe) if recipe else None)
    return (y.data, y.scale) if recipe else y


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, *recipe: Any) -> Any:
    how = _recipe(*recipe) if recipe else None
    y, total = add_rms_norm(x, residual, weight, eps, weight_offset=offset, quantize=how)
    return (y.data, y.scale, total) if recipe else (y, total)


define(f"rms_norm(Tensor x, {_NORM}) -> Tensor", _norm, lambda x, *_: _like(x))
define(
    f"rms_norm_quantized(Tensor x, {_NORM}, {_RECIPE}) -> (Tensor, Tensor)",
    _norm,
    lambda x, *rest: _fake_codes(x, x.shape, rest[-4], rest[-1]),
)
define(
    f"add_rms_norm(Tensor x, Tensor residual, {_NORM}) -> (Tensor, Tensor)",
    _add_norm,
    lambda x, residual, *_: (_like(x), _like(residual)),
)
define(
    f"add_rms_norm_quantized(Tensor x, Tensor residual, {_NORM}, {_RECIPE}) -> (Tensor, Tensor, Tensor)",
    _add_norm,
    lambda x, residual, *rest: (*_fake_codes(x, x.shape, rest[-4], rest[-1]), _like(residual)),
)


def _quantize(x: Tensor, format: str, rounding: str, global_scale: Tensor | None, swizzled: bool) -> list[Tensor]:
    """Codes and scales, and the global scale if it had to be found."""
    q = quantize(x, format, rounding=rounding, global_scale=global_scale, swizzled=swizzled)
    return [q.data, q.scale] if q.global_scale is global_scale else [q.data, q.scale, q.global_scale]


def _fake_quantize(x: Tensor, format: str, rounding: str, global_scale: Tensor | None, swizzled: bool) -> list[Tensor]:
    parts = list(_fake_codes(x, x.shape, format, swizzled))
    found = global_scale is None and native.has_global_scale(format)
    return [*parts, x.new_empty((), dtype=torch.float32)] if found else parts


def _fake_pack(*arguments: Any) -> Tensor:
    q = unflatten(arguments)
    return q.data.new_empty(native.packed_bytes(tuple(map(int, q.shape)), q.format), dtype=torch.uint8)


def _unpack(*arguments: Any) -> tuple[Tensor, Tensor]:
    w = unflatten(arguments)
    w._scale_shape, w._swizzled = arguments[6:]
    return unpack(w)._parts[:2]


def _fake_unpack(*arguments: Any) -> tuple[Tensor, Tensor]:
    w = unflatten(arguments)
    data, scale = _fake_codes(w._buffer, w.shape, w.format, arguments[7])
    return data, scale if arguments[6] is None else scale.new_empty(arguments[6])


define(f"quantize(Tensor x, {_RECIPE}) -> Tensor[]", _quantize, _fake_quantize)
define(
    f"dequantize({OPERAND.format('q')}, ScalarType dtype) -> Tensor",
    lambda *arguments: dequantize(unflatten(arguments), arguments[6]),
    lambda *arguments: arguments[0].new_empty(unflatten(arguments).shape, dtype=arguments[6]),
)
define(f"pack({OPERAND.format('q')}) -> Tensor", lambda *arguments: pack(unflatten(arguments))._buffer, _fake_pack)
define(
    f"unpack({OPERAND.format('w')}, SymInt[]? scale_shape, bool swizzled) -> (Tensor, Tensor)", _unpack, _fake_unpack
)


def _product(function: Callable[..., Any], arguments: Sequence[Any], **more: Any) -> Any:
    x, w = unflatten(arguments), unflatten(arguments[6:])
    bias, activation, precision, invariant = arguments[12:16]
    return function(x, w, bias=bias, activation=activation, precision=precision, batch_invariant=invariant, **more)


def _product_shape(arguments: Sequence[Any]) -> tuple[int, ...]:
    return result_shape(unflatten(arguments), unflatten(arguments[6:]), arguments[13])


def _fake_product(*arguments: Any) -> Tensor:
    usual = arguments[0].dtype if arguments[3] is None else torch.bfloat16
    return arguments[0].new_empty(_product_shape(arguments), dtype=arguments[16] or usual)


def _moe(x: Tensor, *arguments: Any) -> Tensor:
    ids, weights, activation, gate_up_bias, down_bias = arguments[12:]
    gate_up, down = unflatten(arguments), unflatten(arguments[6:])
    return moe(x, gate_up, down, ids, weights, activation=activation, gate_up_bias=gate_up_bias, down_bias=down_bias)


define(
    f"linear({_PRODUCT}, ScalarType? out_dtype) -> Tensor",
    lambda *arguments: _product(linear, arguments, out_dtype=arguments[16]),
    _fake_product,
)
define(
    f"linear_quantized({_PRODUCT}, {_RECIPE}) -> (Tensor, Tensor)",
    lambda *arguments: _product(linear, arguments, quantize=_recipe(*arguments[16:]))._parts[:2],
    lambda *arguments: _fake_codes(arguments[0], _product_shape(arguments), arguments[-4], arguments[-1]),
)
define(
    f"grouped_linear({_PRODUCT}, ScalarType? out_dtype, Tensor offsets) -> Tensor",
    lambda *arguments: _product(grouped_linear, arguments, out_dtype=arguments[16], offsets=arguments[17]),
    _fake_product,
)
define(
    f"moe(Tensor x, {OPERAND.format('gate_up')}, {OPERAND.format('down')}, Tensor expert_ids, Tensor expert_weights, "
    "str? activation, Tensor? gate_up_bias, Tensor? down_bias) -> Tensor",
    _moe,
    lambda x, *arguments: x.new_empty(result_shape(x, unflatten(arguments[6:]), None)),
)
