"""The operations as `torch.ops.falchion`, each with the shapes of its results for fake tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from falchion._backends.torch.library import Operator, define
from falchion._backends.torch.tensors import plain_result
from falchion._ops.call import call_on
from falchion._ops.formats import FORMATS, GATED, INTEGER_LAYOUTS, SCALE_TILE
from falchion._ops.linear import (
    Options,
    bind,
    result_shape,
    run_grouped_linear,
    run_linear,
    run_linear_quantized,
)
from falchion._ops.moe import run_moe
from falchion._ops.native import native
from falchion._ops.norm import run_add_rms_norm, run_rms_norm
from falchion._ops.operand import Encoded, Operand, storage_of
from falchion._ops.packed import PackedWeight, packed_bytes, parts_of_label, run_pack, run_unpack
from falchion._ops.quantized import QuantizedTensor, Recipe, run_dequantize, run_quantize
from falchion._ops.tensors import Tensor

_NORM = "Tensor? weight, float eps, float weight_offset"
_PRODUCT = "Operand x, Operand w, Tensor? bias, str? activation, str precision, bool batch_invariant"

_native_norm = native.rms_norm


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _codes(q: QuantizedTensor) -> tuple[Tensor, Tensor]:
    return q.data, q.scale


def _fake_codes(like: Tensor, shape: Sequence[int], format: str, swizzled: bool) -> tuple[Tensor, Tensor]:
    """`empty_quantized` for sizes that may be symbols."""
    native.quantized_shapes("quantize", (0,), format, False)  # refuses an unknown format
    info, tile = FORMATS[format], SCALE_TILE
    *stack, rows, k = (1, *shape) if len(shape) == 1 else shape
    blocks = _ceil_div(k, info.block) if info.block else 1
    if swizzled:
        scale = [*stack, _ceil_div(rows, tile.rows) * tile.height, _ceil_div(blocks, tile.blocks) * tile.width]
    else:
        scale = [*stack, _ceil_div(rows, info.block_rows), blocks][-len(shape) :] if info.block_rows else []
    data = like.new_empty((*shape[:-1], k // info.codes_per_byte), dtype=getattr(torch, info.data_type))
    return data, like.new_empty(scale, dtype=None if info.is_integer else getattr(torch, info.scale_type))


def _ceil_div(size: int, unit: int) -> int:
    return (size + unit - 1) // unit


def _fake_quantized(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, recipe = rest
    return _fake_codes(x, x.shape, recipe.format, recipe.swizzled)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    if (y := plain_result(x, weight)) is None:
        return run_rms_norm(x, weight, eps, weight_offset)
    _native_norm(x, weight, eps, weight_offset, None, None, y)
    return y


def _add_rms_norm_quantized(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, total = run_add_rms_norm(*arguments)
    return *_codes(q), total


rms_norm = Operator(f"rms_norm(Tensor x, {_NORM}) -> Tensor", _rms_norm, lambda x, *_: _like(x))
rms_norm_quantized = Operator(
    f"rms_norm_quantized(Tensor x, {_NORM}, Recipe recipe) -> (Tensor, Tensor)",
    lambda *arguments: _codes(run_rms_norm(*arguments)),
    _fake_quantized,
)
add_rms_norm = Operator(
    f"add_rms_norm(Tensor x, Tensor residual, {_NORM}) -> (Tensor, Tensor)",
    run_add_rms_norm,
    lambda x, residual, *_: (_like(x), _like(residual)),
)
add_rms_norm_quantized = Operator(
    f"add_rms_norm_quantized(Tensor x, Tensor residual, {_NORM}, Recipe recipe) -> (Tensor, Tensor, Tensor)",
    _add_rms_norm_quantized,
    lambda x, residual, *rest: (*_fake_quantized(x, *rest), _like(residual)),
)


def _quantize(x: Tensor, recipe: Recipe, symmetric: bool) -> list[Tensor]:
    """Codes and scales, and then the zero points, or the global scale if it had to be found."""
    q = run_quantize(x, recipe, symmetric)
    return q._tensors() if recipe.global_scale is None else list(_codes(q))


def _fake_quantize(x: Tensor, recipe: Recipe, symmetric: bool) -> list[Tensor]:
    data, scale = _fake_quantized(x, recipe)
    if not symmetric:
        return [data, scale, data.new_empty(scale.shape)]
    found = recipe.global_scale is None and FORMATS[recipe.format].has_global_scale
    return [data, scale, x.new_empty((), dtype=torch.float32)] if found else [data, scale]


def _fake_unpack(w: PackedWeight, scale_shape: Sequence[int] | None, swizzled: bool) -> tuple[Tensor, Tensor]:
    data, scale = _fake_codes(w._buffer, w.shape, w.format, swizzled)
    return data, scale if scale_shape is None else scale.new_empty(scale_shape)


def _fake_unpack_integers(w: PackedWeight, scale_shape: Sequence[int] | None) -> list[Tensor]:
    scale_type, has_zero_points, has_columns = INTEGER_LAYOUTS[int(w._packed[0])]
    data, zero_point = _fake_unpack(w, scale_shape, False)
    scale = data.new_empty(zero_point.shape, dtype=getattr(torch, scale_type))
    columns = data.new_empty((*w.shape[:-2], w.shape[-1]), dtype=torch.int32)
    return [data, scale] + [zero_point] * has_zero_points + [columns] * has_columns


quantize = Operator("quantize(Tensor x, Recipe recipe, bool symmetric=True) -> Tensor[]", _quantize, _fake_quantize)
dequantize = Operator(
    "dequantize(Operand q, ScalarType dtype) -> Tensor",
    run_dequantize,
    lambda q, dtype: q.data.new_empty(q._unchecked_shape(), dtype=dtype),
)
pack = Operator(
    "pack(Operand q, Tensor? columns=None) -> Tensor",
    lambda q, columns: run_pack(q._with_columns(columns))._buffer,
    lambda q, columns: q.data.new_empty(packed_bytes(q._with_columns(columns)), dtype=torch.uint8),
)
unpack = Operator(
    "unpack(Operand w, SymInt[]? scale_shape, bool swizzled) -> (Tensor, Tensor)",
    lambda *arguments: _codes(run_unpack(*arguments)),
    _fake_unpack,
)
unpack_integers = Operator(
    "unpack_integers(Operand w, SymInt[]? scale_shape) -> Tensor[]",
    lambda w, scale_shape: run_unpack(w, scale_shape, False)._tensors(),
    _fake_unpack_integers,
)


def _fake_product(
    x: Operand, w: Operand, bias: Any, activation: str | None, precision: str, invariant: bool, dtype: Any, *_: Any
) -> Tensor:
    usual = torch.bfloat16 if isinstance(x, Encoded) else x.dtype
    return storage_of(x).new_empty(result_shape(x, w, activation), dtype=dtype or usual)


linear = Operator(
    f"linear({_PRODUCT}, ScalarType? out_dtype) -> Tensor",
    lambda x, w, bias, activation, precision, invariant, dtype: run_linear(
        x, w, bias, Options(activation, precision, invariant), dtype
    ),
    _fake_product,
)
linear_quantized = Operator(
    f"linear_quantized({_PRODUCT}, Recipe recipe) -> (Tensor, Tensor)",
    lambda x, w, bias, activation, precision, invariant, recipe: _codes(
        run_linear_quantized(x, w, bias, Options(activation, precision, invariant), recipe)
    ),
    lambda x, w, bias, activation, precision, invariant, recipe: _fake_codes(
        storage_of(x), result_shape(x, w, activation), recipe.format, recipe.swizzled
    ),
)
grouped_linear = Operator(
    f"grouped_linear({_PRODUCT}, ScalarType? out_dtype, Tensor offsets) -> Tensor",
    lambda x, w, bias, activation, precision, invariant, dtype, offsets: run_grouped_linear(
        x, w, offsets, bias, Options(activation, precision, invariant), dtype
    ),
    _fake_product,
)
moe = Operator(
    "moe(Tensor x, Operand gate_up, Operand down, Tensor expert_ids, Tensor expert_weights, str? activation, "
    'Tensor? gate_up_bias, Tensor? down_bias, str precision="exact", float swiglu_limit=7.0, '
    "bool weights_on_input=False, bool batch_invariant=False) -> Tensor",
    run_moe,
    lambda x, gate_up, down, *_: x.new_empty(result_shape(x, down, None)),
)


_parts_of_label = functools.cache(parts_of_label)

# A compiled call gets a weight's tensors and not its PackedWeight, so its binding is kept by all that was read of them.
_bound: dict[tuple[object, ...], Any] = {}
_MOST_BOUND = 1 << 16


def _weight(label: str, buffer: Tensor, global_scale: Tensor | None) -> PackedWeight:
    return PackedWeight._of(_parts_of_label(label)._replace(data=buffer, global_scale=global_scale))


def _packed_linear(
    x: Tensor, buffer: Tensor, scale: Tensor | None, bias: Tensor | None, label: str, *options: Any
) -> Tensor:
    """The dispatcher leaves out the last options where they have their defaults."""
    place = None if scale is None else (scale.data_ptr(), scale.ndim and (scale.shape, scale.stride()))
    key = label, buffer.data_ptr(), place
    if (known := _bound.get(key)) is None:
        if len(_bound) == _MOST_BOUND:
            _bound.clear()
        w = _weight(label, buffer, scale)
        known = _bound[key] = w.shape[-2], bind(w)
    n, run = known
    if (y := plain_result(x, bias, n // 2 if options and options[0] in GATED else n)) is None:
        return run_linear(x, _weight(label, buffer, scale), bias, Options(*options), None)
    if size := run(x, y, bias, *Options(*options), None) if options else run(x, y, bias):
        run(x, y, bias, *Options(*options), call_on("linear", "x", x).workspace(size))
    return y


def _fake_packed_linear(x: Tensor, buffer: Tensor, scale: Any, bias: Any, label: str, *options: Any) -> Tensor:
    return x.new_empty(result_shape(x, _weight(label, buffer, scale), Options(*options).activation))


# `linear` of dense tokens by a packed weight, in compiled inference. The dispatcher charges for every argument.
packed_linear = define(
    "packed_linear(Tensor x, Tensor w, Tensor? w_global_scale, Tensor? bias, str label, str? activation=None, "
    'str precision="exact", bool batch_invariant=False) -> Tensor',
    _packed_linear,
    _fake_packed_linear,
)
