"""Block-scaled tensors in the layouts that checkpoints and other libraries use."""

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import cast

import numpy as np

from falchion._ops.native import OperandKind, native
from falchion._ops.tensors import (
    DType,
    Export,
    Tensor,
    export,
    float_type_name,
    framework_of,
    is_jax,
    is_number,
    on_jax,
)
from falchion._ops.tracing import is_traced, on_torch

_FOUR_BIT = tuple(str(name) for name in native.formats() if native.format_info(name)[0].startswith("float4"))
_FP32_RANGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class QuantizedTensor:
    """Codes and scales. A value is its code, times its block's scale, times the global scale if there is one.

    `data` is (..., K), or (..., K/2) for 4-bit codes, and `scale` has one for each block unless `swizzled`. Both may
    be uint8 where their elements are bytes, and neither is copied. `global_scale` is a number, or an FP32 tensor
    with one for each row or group.
    """

    _KIND = OperandKind.QUANTIZED

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        format: str,
        *,
        global_scale: Tensor | float | None = None,
        swizzled: bool = False,
    ) -> None:
        self.data = data
        self.scale = scale
        self.format = format
        self.global_scale: Tensor | None = global_scale
        self.swizzled = swizzled
        if is_traced(data):  # the operation that reads it will check it
            if is_number(global_scale):
                self.global_scale = on_torch().scalar(data, global_scale)
            return
        framework = framework_of("QuantizedTensor", "data", data)
        if is_number(global_scale):
            self.global_scale = framework.scalar(data, global_scale)
        native.quantized_shape(*self._export("QuantizedTensor"))

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, (..., K)."""
        if is_traced(self.data):
            return self._unchecked_shape()
        return tuple(native.quantized_shape(*self._export("QuantizedTensor")))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.data, self.scale, self.global_scale) if part is not None)

    def __repr__(self) -> str:
        # As a pytree it may hold any leaves, such as the results of jax.eval_shape.
        held = f"shape={self._unchecked_shape()}" if getattr(self.data, "shape", None) else f"data={self.data!r}"
        return f"QuantizedTensor({self.format}, {held}{', swizzled' if self.swizzled else ''})"

    def _unchecked_shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.data.shape[-1] * (2 if self.format in _FOUR_BIT else 1)

    @property
    def _storage(self) -> Tensor:
        return self.data

    @property
    def _parts(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.data, self.scale, self.global_scale

    def _with_parts(self, data: Tensor, scale: Tensor, global_scale: Tensor | None) -> "QuantizedTensor":
        return QuantizedTensor(data, scale, self.format, global_scale=global_scale, swizzled=self.swizzled)

    @staticmethod
    def _of(data: Tensor, scale: Tensor, format: str, global_scale: Tensor | None, swizzled: bool) -> "QuantizedTensor":
        """Unchecked."""
        q = object.__new__(QuantizedTensor)
        q.data, q.scale, q.format, q.global_scale, q.swizzled = data, scale, format, global_scale, swizzled
        return q

    def _export(self, operation: str, export: Export = export, written: bool = False) -> tuple[object, ...]:
        return (
            export(operation, "data", self.data, written),
            export(operation, "scale", self.scale, written),
            self.format,
            export(operation, "global_scale", self.global_scale, False),
            self.swizzled,
        )

    @classmethod
    def _empty(
        cls,
        operation: str,
        like: Tensor,
        shape: Sequence[int],
        format: str,
        swizzled: bool,
        global_scale: Tensor | None,
        scale_shape: tuple[int, ...] | None = None,
    ) -> "QuantizedTensor":
        """Unwritten codes and scales. The native function that fills them checks them."""
        framework = framework_of(operation, "x", like)
        data_shape, data_type, usual_shape, scale_type = native.quantized_storage(
            operation, tuple(shape), format, swizzled
        )
        q = cls.__new__(cls)
        q.data = framework.empty(like, tuple(data_shape), data_type)
        q.scale = framework.empty(like, tuple(usual_shape) if scale_shape is None else scale_shape, scale_type)
        q.format, q.global_scale, q.swizzled = format, global_scale, swizzled
        return q


@dataclass(frozen=True)
class Recipe:
    """The arguments of `quantize` after `x`, for an operation that quantizes its own result."""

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

    def _result_for(
        self, operation: str, x: Tensor, out: QuantizedTensor | None = None, shape: Sequence[int] | None = None
    ) -> QuantizedTensor:
        """Where the quantized `x`, or a result of `shape` on its device, goes: new storage, or that of `out`."""
        framework = framework_of(operation, "x", x)
        self._check(operation, out)
        global_scale = self.global_scale
        if is_number(global_scale):
            global_scale = framework.scalar(x, global_scale)
        if out is None:
            shape = x.shape if shape is None else shape
            return QuantizedTensor._empty(operation, x, shape, self.format, self.swizzled, global_scale)
        q = copy.copy(out)
        q.global_scale = out.global_scale if global_scale is None else global_scale
        return q


def recipe_of(operation: str, quantize: str | Recipe) -> Recipe:
    if not isinstance(quantize, (str, Recipe)):
        raise TypeError(f"{operation}: quantize must be a format's name or a Recipe, but is {type(quantize).__name__}")
    return Recipe(quantize) if isinstance(quantize, str) else quantize


def require_quantized(operation: str, q: object) -> None:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{operation}: q must be a QuantizedTensor, but is {type(q).__name__}")


def quantize(
    x: Tensor, format: str, *, rounding: str = "up", global_scale: Tensor | float | None = None, swizzled: bool = False
) -> QuantizedTensor:
    """Quantizes FP32, FP16 or BF16 in blocks along the last axis, the last of which need not be full.

    The formats are nvfp4, mxfp4, mxfp8, mxfp8_e5m2, fp8_1x128, fp8_128x128, fp8_row and fp8_tensor.

    `rounding` picks an MX block's scale: "up" (nothing clips), "floor" (the OCP rule) or "even". NVFP4's
    `global_scale` defaults to amax / 2688, found on the device. `swizzled` writes scales in tiles of 128 by 4.
    """
    if is_traced(x):
        return cast(QuantizedTensor, on_torch().quantize(x, format, rounding, global_scale, swizzled))
    if is_jax(x):
        return cast(QuantizedTensor, on_jax().quantize(x, format, rounding, global_scale, swizzled))
    given = global_scale is not None
    q = Recipe(format, global_scale=global_scale, swizzled=swizzled)._result_for("quantize", x)
    if not given and native.has_global_scale(format):
        q.global_scale = framework_of("quantize", "x", x).empty(x, (), "float32")
    native.quantize(export("quantize", "x", x), q._KIND, *q._export("quantize"), rounding, given)
    return q


def dequantize(q: QuantizedTensor, dtype: DType | None = None) -> Tensor:
    """The values that `q` stands for, in FP32 unless told otherwise."""
    require_quantized("dequantize", q)
    if is_traced(q.data):
        return on_torch().dequantize(q, dtype)
    name = "float32" if dtype is None else float_type_name("dequantize", "dtype", dtype)
    if is_jax(q):
        return on_jax().dequantize(q, name)
    out = framework_of("dequantize", "data", q.data).empty(q.data, q.shape, name)
    native.dequantize(*q._export("dequantize"), export("dequantize", "the result", out))
    return out
