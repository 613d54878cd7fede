"""Block-scaled tensors in the layouts that checkpoints and other libraries use."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import numpy as np

from falchion._ops.backends import framework_of, is_intercepted, is_torch, is_traced, on_torch
from falchion._ops.call import Call, call_on
from falchion._ops.formats import FORMATS
from falchion._ops.native import native
from falchion._ops.operand import Encoded, Parts
from falchion._ops.tensors import DType, Tensor, float_type_name, is_number

_FP32_RANGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class QuantizedTensor(Encoded):
    """Codes and scales. A value is its code, times its block's scale, times the global scale if there is one.

    `data` is (..., K), or (..., K/2) for 4-bit codes, and `scale` has one for each block unless `swizzled`. Both may
    be uint8 where their elements are bytes, and neither is copied. `global_scale` is a number, or an FP32 tensor
    with one for each row or group.

    The codes of an integer format are unsigned, and a value is `(code - zero_point) * scale`. `zero_point` has a uint8
    for each scale, and without it is 8 or 128. With `columns`, a permutation (K,) or one for each matrix, stored column
    i stands for column `columns[i]`, as in act-order checkpoints.
    """

    __module__ = "falchion"  # for pickles, which then name a place that will not move
    _TENSORS = "data", "scale", "global_scale", "zero_point", "columns"

    zero_point: Tensor | None = None  # older pickles have neither
    columns: Tensor | None = None

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        format: str,
        *,
        global_scale: Tensor | float | None = None,
        swizzled: bool = False,
        zero_point: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> None:
        self.data = data
        self.scale = scale
        self.format = format
        self.global_scale: Tensor | None = global_scale
        self.swizzled = swizzled
        self.zero_point, self.columns = zero_point, columns
        if is_number(global_scale):
            self.global_scale = framework_of("QuantizedTensor", "data", data).scalar(data, global_scale)
        self.shape  # noqa: B018  (checks the parts)
        self._check_columns("QuantizedTensor")

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, (..., K)."""
        if is_traced(self):  # the operation that reads it will check it
            return self._unchecked_shape()
        call = Call("QuantizedTensor", framework_of("QuantizedTensor", "data", self.data), self.data)
        return tuple(native.quantized_shape(*call.operand("q", self._as_stored())))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def __repr__(self) -> str:
        # As a pytree it may hold any leaves, such as the results of jax.eval_shape.
        held = f"shape={self._unchecked_shape()}" if getattr(self.data, "shape", None) else f"data={self.data!r}"
        return f"QuantizedTensor({self.format}, {held}{', swizzled' if self.swizzled else ''})"

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch cannot pickle tensors of its narrow types, so they are stored as bytes beside the types' names."""
        state = {name: value for name, value in vars(self).items() if name != "_source"}
        narrow = {name: value for name, value in state.items() if is_torch(value) and value.itemsize == 1}
        state.update({name: on_torch().view(tensor, "uint8") for name, tensor in narrow.items()})
        return state | {"types": {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in narrow.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name, dtype in vars(self).pop("types", {}).items():
            setattr(self, name, on_torch().view(state[name], dtype))

    def _unchecked_shape(self) -> tuple[int, ...]:
        codes_per_byte = FORMATS[self.format].codes_per_byte if self.format in FORMATS else 1
        return *self.data.shape[:-1], self.data.shape[-1] * codes_per_byte

    def _check_columns(self, operation: str) -> None:
        """It waits for a GPU, whose kernels could not refuse them."""
        if self.columns is None or is_traced(self):
            return
        if (values := framework_of(operation, "columns", self.columns).on_host(self.columns)) is not None:
            exported = framework_of(operation, "columns", values).export(operation, "columns", values, False)
            native.check_columns(operation, self._unchecked_shape(), self.format, exported)

    def _as_stored(self) -> "QuantizedTensor":
        """With its columns in the order in which they lie."""
        return self if self.columns is None else self._with_columns(None)

    def _with_columns(self, columns: Tensor | None) -> "QuantizedTensor":
        """`_with`, in words that torch.compile can follow."""
        q = QuantizedTensor._of(Parts(self.data, self.scale, self.global_scale, self.format, self.swizzled))
        q.zero_point, q.columns, q._source = self.zero_point, columns, self._source
        return q

    def _parts(self) -> Parts:
        if self.columns is not None:
            raise TypeError(
                f"{self} has an order of columns, which a product takes only from pack(), and no result has"
            )
        return Parts(self.data, self.scale, self.global_scale, self.format, self.swizzled, None, self.zero_point)

    @staticmethod
    def _of(parts: Parts) -> "QuantizedTensor":
        """Unchecked."""
        q = object.__new__(QuantizedTensor)
        q.data, q.scale, q.global_scale = parts.data, parts.scale, parts.global_scale
        q.format, q.swizzled, q.zero_point = cast(str, parts.format), parts.swizzled, parts.zero_point
        return q


def empty_quantized(
    call: Call,
    shape: Sequence[int],
    format: str,
    swizzled: bool,
    global_scale: Tensor | None,
    scale_shape: Sequence[int] | None = None,
    scale_type: str | None = None,
    has_zero_points: bool = False,
) -> QuantizedTensor:
    """Unwritten codes and scales. The native function that fills them checks them.

    An integer format's scales are of `scale_type`, or else of the type of the call's tensor.
    """
    data_shape, usual_shape = native.quantized_shapes(call.operation, tuple(shape), format, swizzled)
    data = call.empty(tuple(data_shape), FORMATS[format].data_type)
    scale_shape = tuple(usual_shape if scale_shape is None else scale_shape)
    scale = call.empty(scale_shape, scale_type if FORMATS[format].is_integer else FORMATS[format].scale_type)
    zero_point = call.empty(scale_shape, "uint8") if has_zero_points else None
    return QuantizedTensor._of(Parts(data, scale, global_scale, format, swizzled, None, zero_point))


@dataclass(frozen=True)
class Recipe:
    """The arguments of `quantize` after `x`, for an operation that quantizes its own result."""

    __module__ = "falchion"

    format: str
    _: KW_ONLY
    rounding: str = "up"
    global_scale: Tensor | float | None = None
    swizzled: bool = False

    def _check(self, operation: str, out: QuantizedTensor | None) -> None:
        if is_number(scale := self.global_scale) and not _FP32_RANGE[0] <= scale <= _FP32_RANGE[1]:
            raise ValueError(f"{operation}: global_scale must be a positive, normal FP32 number, but is {scale}")
        if out is None:
            return
        if not isinstance(out, QuantizedTensor):
            raise TypeError(f"{operation}: with quantize, out must be a QuantizedTensor, but is {type(out).__name__}")
        if (out.format, out.swizzled) != (self.format, self.swizzled):
            raise ValueError(f"{operation}: out is {out}, but quantize is {self}")

    def _destination(self, call: Call, shape: Sequence[int], out: QuantizedTensor | None = None) -> QuantizedTensor:
        """New storage for a result of `shape`, or that of `out`, under the recipe's global scale."""
        self._check(call.operation, out)
        global_scale = self.global_scale
        if is_number(global_scale):
            global_scale = call.framework.scalar(call.like, global_scale)
        if out is None:
            return empty_quantized(call, shape, self.format, self.swizzled, global_scale)
        return out._with(global_scale=global_scale)


def finished(call: Call, q: QuantizedTensor, out: QuantizedTensor | None) -> QuantizedTensor:
    """The result, once `q` from `Recipe._destination` has been written."""
    if out is None:
        return cast(QuantizedTensor, call.result(q))
    out.global_scale, out._source = q.global_scale, None
    return out


def recipe_of(operation: str, quantize: str | Recipe | None) -> Recipe | None:
    if not (quantize is None or isinstance(quantize, (str, Recipe))):
        raise TypeError(f"{operation}: quantize must be a format's name or a Recipe, but is {type(quantize).__name__}")
    return Recipe(quantize) if isinstance(quantize, str) else quantize


def require_quantized(operation: str, q: object) -> None:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{operation}: q must be a QuantizedTensor, but is {type(q).__name__}")


def quantize(
    x: Tensor,
    format: str,
    *,
    rounding: str = "up",
    global_scale: Tensor | float | None = None,
    swizzled: bool = False,
    symmetric: bool = True,
) -> QuantizedTensor:
    """Quantizes FP32, FP16 or BF16 in blocks along the last axis, the last of which need not be full.

    The formats are nvfp4, mxfp4, mxfp8, mxfp8_e5m2, fp8_1x128, fp8_128x128, fp8_row and fp8_tensor; and for
    weights int4_1x32, int4_1x64, int4_1x128, int4_row, int8_1x128 and int8_row. Their scales are of `x`'s type, and
    unless `symmetric` they have zero points.

    `rounding` picks an MX block's scale: "up" (nothing clips), "floor" (the OCP rule) or "even". NVFP4's
    `global_scale` defaults to amax / 2688, found on the device. `swizzled` writes scales in tiles of 128 by 4.
    """
    recipe = Recipe(format, rounding=rounding, global_scale=global_scale, swizzled=swizzled)
    if not symmetric and format in FORMATS and not FORMATS[format].is_integer:
        raise ValueError(f"quantize: symmetric=False is only for integer formats, but the format is {format}")
    if is_intercepted(x, global_scale):
        return cast(QuantizedTensor, on_torch().quantize(x, recipe, symmetric))
    return run_quantize(x, recipe, symmetric)


def run_quantize(x: Tensor, recipe: Recipe, symmetric: bool = True) -> QuantizedTensor:
    call = call_on("quantize", "x", x)
    source = call.required("x", x)
    q, given = recipe._destination(call, x.shape), recipe.global_scale is not None
    if not given and FORMATS[recipe.format].has_global_scale:
        q.global_scale = call.empty((), "float32")
    if not symmetric:
        q.zero_point = call.empty(q.scale.shape, "uint8")
    call.run("quantize", source, *call.operand("out", q), recipe.rounding, given)
    return finished(call, q, None)


def dequantize(q: QuantizedTensor, dtype: DType | None = None) -> Tensor:
    """The values that `q` stands for, in FP32 unless told otherwise."""
    require_quantized("dequantize", q)
    if not is_intercepted(q):
        return run_dequantize(q, dtype)
    return _unsorted(on_torch().dequantize(q._as_stored(), dtype), q)


def run_dequantize(q: QuantizedTensor, dtype: DType | None) -> Tensor:
    call = call_on("dequantize", "data", q)
    out = call.empty(q.shape, "float32" if dtype is None else float_type_name("dequantize", "dtype", dtype))
    call.run("dequantize", *call.operand("q", q._as_stored()), call.tensor("the result", out))
    return _unsorted(call.result(out), q)


def _unsorted(values: Tensor, q: QuantizedTensor) -> Tensor:
    return values if q.columns is None else framework_of("dequantize", "data", values).unsorted(values, q.columns)
