"""Weights in the layout that the kernels read."""

from collections.abc import Callable
from typing import cast

import tvm_ffi

from falchion._ops.native import OperandKind, native
from falchion._ops.quantized import QuantizedTensor, require_quantized
from falchion._ops.tensors import Export, Tensor, export, framework_of, is_jax, on_jax
from falchion._ops.tracing import is_torch, is_traced, on_torch


class PackedWeight:
    """What `pack` returns. It pickles in unpacked form; exported programs hold its bytes, with the layout's version."""

    _KIND = OperandKind.PACKED

    _buffer: Tensor
    _shape: tuple[int, ...]
    _format: str
    _global_scale: Tensor | None
    _scale_shape: tuple[int, ...] | None  # None is the format's usual one
    _swizzled: bool
    _layout_version: int

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("PackedWeight: only pack() produces the packed layout; wrap stored bytes in a QuantizedTensor")

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, (..., N, K)."""
        return tuple(self._shape)

    @property
    def format(self) -> str:
        return self._format

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._buffer, self._global_scale) if part is not None)

    def __repr__(self) -> str:
        return f"PackedWeight({self.format}, shape={self.shape})"

    def __reduce__(self) -> tuple[Callable[[QuantizedTensor], "PackedWeight"], tuple[QuantizedTensor]]:
        q = unpack(self)
        as_bytes = framework_of("unpack", "w", self._buffer).as_bytes  # PyTorch cannot pickle its FP8 types
        q.data, q.scale = (as_bytes(part) if part.itemsize == 1 else part for part in (q.data, q.scale))
        return pack, (q,)

    @property
    def _storage(self) -> Tensor:
        return self._buffer

    @property
    def _parts(self) -> tuple[Tensor, Tensor | None]:
        return self._buffer, self._global_scale

    def _with_parts(self, buffer: Tensor, global_scale: Tensor | None) -> "PackedWeight":
        """The same weight in other tensors."""
        rest = self._shape, self._format, self._scale_shape, self._swizzled, self._layout_version
        return PackedWeight._of(buffer, global_scale, *rest)

    @staticmethod
    def _of(
        buffer: Tensor,
        global_scale: Tensor | None,
        shape: tuple[int, ...],
        format: str,
        scale_shape: tuple[int, ...] | None,
        swizzled: bool,
        layout_version: int,
    ) -> "PackedWeight":
        w = object.__new__(PackedWeight)
        w._buffer, w._global_scale, w._shape, w._format = buffer, global_scale, shape, format
        w._scale_shape, w._swizzled, w._layout_version = scale_shape, swizzled, layout_version
        return w

    def _export(self, operation: str, export: Export = export) -> tuple[object, ...]:
        return (
            export(operation, "w", self._buffer, False),
            self._shape,
            self._format,
            export(operation, "global_scale", self._global_scale, False),
            self._layout_version,
        )


def _copy_of(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else framework_of("pack", "global_scale", tensor).clone(tensor)


def pack(q: QuantizedTensor) -> PackedWeight:
    """Copies a weight, (..., N, K), into the layout that `linear` reads fastest at every batch size."""
    require_quantized("pack", q)
    if is_traced(q.data):
        return cast(PackedWeight, on_torch().pack(q))
    if is_jax(q):
        return cast(PackedWeight, on_jax().pack(q))
    w = PackedWeight.__new__(PackedWeight)
    w._shape = tvm_ffi.Shape(q.shape)  # a tuple that needs no conversion on each call
    w._format, w._global_scale, w._swizzled = q.format, _copy_of(q.global_scale), q.swizzled
    w._scale_shape = tuple(q.scale.shape)
    w._buffer = framework_of("pack", "data", q.data).empty(q.data, (native.packed_bytes(w._shape, q.format),), "uint8")
    w._layout_version = native.pack(*q._export("pack"), export("pack", "buffer", w._buffer))
    for part in filter(is_torch, w._parts):
        # As mark_static_address(), without the compiler's import. Its CUDA graphs copy any other input on each replay.
        vars(part)["_dynamo_static_input_type"] = "unguarded"
    return w


def unpack(w: PackedWeight) -> QuantizedTensor:
    """The bytes that `w` was packed from, except that 16-bit scales come back as FP32."""
    if not isinstance(w, PackedWeight):
        raise TypeError(f"unpack: w must be in the packed layout that pack() returns, but is {type(w).__name__}")
    if is_traced(w._buffer):
        return cast(QuantizedTensor, on_torch().unpack(w))
    if is_jax(w):
        return cast(QuantizedTensor, on_jax().unpack(w))
    global_scale = _copy_of(w._global_scale)
    q = QuantizedTensor._empty("unpack", w._buffer, w.shape, w.format, w._swizzled, global_scale, w._scale_shape)
    native.unpack(*w._export("unpack"), *q._export("unpack"))
    return q


def unpack_plain(w: PackedWeight) -> QuantizedTensor:
    """As `unpack`, with scales that are never swizzled. Of a weight on PyTorch's meta device, only the shapes."""
    scale_shape = None if w._swizzled else w._scale_shape
    q = QuantizedTensor._empty("unpack", w._buffer, w.shape, w.format, False, _copy_of(w._global_scale), scale_shape)
    if not w._buffer.is_meta:
        native.unpack(*w._export("unpack"), *q._export("unpack"))
    return q


def repack(w: PackedWeight, q: QuantizedTensor) -> None:
    """Writes `q`, of the same format and shape, into the memory of `w`, where a captured graph will find it."""
    native.pack(*q._export("pack"), export("pack", "buffer", w._buffer))
    w._scale_shape, w._swizzled = tuple(q.scale.shape), q.swizzled
    if w._global_scale is not None and q.global_scale is not None:
        # Through .data, which may be written even if it was made in inference mode.
        w._global_scale.data.copy_(q.global_scale.detach().squeeze() if q.global_scale.numel() == 1 else q.global_scale)
