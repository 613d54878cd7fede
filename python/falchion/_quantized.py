"""Block-scaled tensors in the layouts that checkpoints and other libraries use."""

from collections.abc import Sequence

import numpy as np

from falchion._native import OperandKind, native
from falchion._tensors import DType, Export, Tensor, export, float_type_name, framework_of, is_number


class QuantizedTensor:
    """Codes and scales. A value is its code, times its block's scale, times the global scale if there is one.

    `data` is (..., K), or (..., K/2) for 4-bit codes, and `scale` is (..., K/block) unless `swizzled`. Both may be
    uint8, and neither is copied. `global_scale` is a number, or an FP32 tensor with one for each row or group.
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
        framework = framework_of("QuantizedTensor", "data", data)
        self.data = data
        self.scale = scale
        self.format = format
        self.global_scale: Tensor | None = (
            framework.scalar(data, global_scale) if is_number(global_scale) else global_scale
        )
        self.swizzled = swizzled
        native.quantized_shape(*self._export("QuantizedTensor"))

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, (..., K)."""
        return tuple(native.quantized_shape(*self._export("QuantizedTensor")))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.data, self.scale, self.global_scale) if part is not None)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format}, shape={self.shape}{', swizzled' if self.swizzled else ''})"

    @property
    def _storage(self) -> Tensor:
        return self.data

    def _export(self, operation: str, export: Export = export) -> tuple[object, ...]:
        return (
            export(operation, "data", self.data),
            export(operation, "scale", self.scale),
            self.format,
            export(operation, "global_scale", self.global_scale),
            self.swizzled,
        )

    @classmethod
    def _empty(
        cls, like: Tensor, shape: Sequence[int], format: str, swizzled: bool, global_scale: Tensor | None
    ) -> "QuantizedTensor":
        """Unwritten codes and scales. The native function that fills them checks them."""
        framework = framework_of("quantize", "x", like)
        data_shape, data_type, scale_shape, scale_type = native.quantized_storage(tuple(shape), format, swizzled)
        q = cls.__new__(cls)
        q.data = framework.empty(like, tuple(data_shape), data_type)
        q.scale = framework.empty(like, tuple(scale_shape), scale_type)
        q.format, q.global_scale, q.swizzled = format, global_scale, swizzled
        return q


def require_quantized(operation: str, q: object) -> None:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{operation}: q must be a QuantizedTensor, but is {type(q).__name__}")


def quantize(
    x: Tensor, format: str, *, rounding: str = "up", global_scale: Tensor | float | None = None, swizzled: bool = False
) -> QuantizedTensor:
    """Quantizes FP32, FP16 or BF16 to "nvfp4", "mxfp4" or "mxfp8", in blocks along the last axis.

    `rounding` picks an MX block's scale: "up" (nothing clips), "floor" (the OCP rule) or "even". NVFP4's
    `global_scale` defaults to amax / 2688, found on the device. `swizzled` writes scales in tiles of 128 by 4.
    """
    framework = framework_of("quantize", "x", x)
    given = global_scale is not None
    if is_number(global_scale):
        limits = np.finfo(np.float32)
        if not float(limits.tiny) <= global_scale <= float(limits.max):
            raise ValueError(f"quantize: global_scale must be a positive, normal FP32 number, but is {global_scale}")
        global_scale = framework.scalar(x, global_scale)
    elif not given and native.has_global_scale(format):
        global_scale = framework.empty(x, (), "float32")
    q = QuantizedTensor._empty(x, x.shape, format, swizzled, global_scale)
    native.quantize(export("quantize", "x", x), q._KIND, *q._export("quantize"), rounding, given)
    return q


def dequantize(q: QuantizedTensor, dtype: DType | None = None) -> Tensor:
    """The values that `q` stands for, in FP32 unless told otherwise."""
    require_quantized("dequantize", q)
    name = "float32" if dtype is None else float_type_name("dequantize", "dtype", dtype)
    out = framework_of("dequantize", "data", q.data).empty(q.data, q.shape, name)
    native.dequantize(*q._export("dequantize"), export("dequantize", "the result", out))
    return out
