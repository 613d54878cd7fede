"""Weights in the layout that the kernels read."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from falchion._ops.backends import framework_of, is_intercepted, is_traced, on_torch
from falchion._ops.call import Call, call_on
from falchion._ops.formats import FORMATS, INTEGER_LAYOUTS, PACKED_LAYOUT, IntegerLayout
from falchion._ops.native import Shape, native
from falchion._ops.operand import Encoded, Holder, Operand, Parts
from falchion._ops.quantized import QuantizedTensor, empty_quantized, require_quantized
from falchion._ops.tensors import Tensor


class PackedWeight(Encoded):
    """What `pack` returns. It pickles in unpacked form; exported programs hold its bytes, with the layout's version."""

    __module__ = "falchion"
    _TENSORS = "_buffer", "_global_scale"

    _buffer: Tensor
    _global_scale: Tensor | None
    _format: str
    _packed: Sequence[int]
    """As in `Parts`."""
    _label: str | None = None
    """`_format` and `_packed` as one string, the cheapest argument for a compiled graph. None if sizes are symbols."""

    # How the scales were laid out before packing, for `unpack`. A shape of None is the format's usual one.
    _scale_shape: Sequence[int] | None = None
    _swizzled = False

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("PackedWeight: only pack() produces the packed layout; wrap stored bytes in a QuantizedTensor")

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, (..., N, K)."""
        return tuple(self._packed)[1:]

    @property
    def format(self) -> str:
        return self._format

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def __repr__(self) -> str:
        return f"PackedWeight({self.format}, shape={self.shape})"

    def __reduce__(self) -> tuple[Callable[[QuantizedTensor], "PackedWeight"], tuple[QuantizedTensor]]:
        return pack, (unpack(self),)

    @property
    def _integers(self) -> IntegerLayout | None:
        return INTEGER_LAYOUTS.get(self._packed[0])

    def _parts(self) -> Parts:
        return Parts(self._buffer, None, self._global_scale, self._format, False, self._packed)

    def _with(self, **fields: Any) -> "PackedWeight":
        w = super()._with(**fields)
        w._forget_addresses()
        return w

    def _forget_addresses(self) -> None:
        """For when the memory of its tensors may have moved: `linear` keeps a native function that points into it."""
        vars(self).pop("_linear", None)

    @staticmethod
    def _of(parts: Parts) -> "PackedWeight":
        w = object.__new__(PackedWeight)
        w._buffer, w._global_scale = parts.data, parts.global_scale
        w._format, w._packed = cast(str, parts.format), cast(Sequence[int], parts.packed)
        return w


def operand_of(parts: Parts) -> Any:
    """The inverse of `parts_of`."""
    if parts.format is None:
        return parts.data
    return QuantizedTensor._of(parts) if parts.packed is None else PackedWeight._of(parts)


def packed_in(w: Operand) -> Operand:
    """The PackedWeight that a module's weight stands for. Any other operand is as it was."""
    return on_torch().packed_in(w) if isinstance(w, Holder) else w


def parts_of_label(label: str) -> Parts:
    """With no tensors."""
    format, *packed = label.split()
    return Parts(None, format=format, packed=Shape(tuple(map(int, packed))))


def layout_of(q: QuantizedTensor) -> int:
    """The version of the layout into which `q` is packed."""
    if q.format not in FORMATS or not FORMATS[q.format].is_integer:
        return PACKED_LAYOUT
    scale_type = str(q.scale.dtype).removeprefix("torch.")
    for version, layout in INTEGER_LAYOUTS.items():
        if tuple(layout) == (scale_type, q.zero_point is not None, q.columns is not None):
            return version
    raise TypeError(f"pack: scale must be float32, float16 or bfloat16, but is {scale_type}")


def packed_bytes(q: QuantizedTensor) -> int:
    """It reads only shapes and types."""
    return int(native.packed_bytes(tuple(map(int, q._unchecked_shape())), q.format, layout_of(q)))


def packed_as(q: QuantizedTensor, buffer: Tensor, global_scale: Tensor | None) -> PackedWeight:
    """The weight that `buffer` is once `q` has been packed into it."""
    w = PackedWeight._of(
        Parts(buffer, None, global_scale, q.format, False, Shape((layout_of(q), *q._unchecked_shape())))
    )
    w._label = " ".join(map(str, (w._format, *w._packed)))
    w._scale_shape, w._swizzled = tuple(q.scale.shape), q.swizzled
    return w


def _copy_of(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else framework_of("pack", "global_scale", tensor).clone(tensor)


def pack(q: QuantizedTensor, *, out: PackedWeight | None = None, columns: Tensor | None = None) -> PackedWeight:
    """Copies a weight, (..., N, K), into the layout that `linear` reads fastest at every batch size.

    With `out`, a packed weight of the same format and shape, it goes into that one's memory, where captured graphs and
    compiled code will find it.

    `columns` is for act-order in an integer format, as in QuantizedTensor: q's column i multiplies the tokens' column
    `columns[i]`. A product then takes one more pass over the tokens.
    """
    require_quantized("pack", q)
    if columns is not None:
        if q.columns is not None:
            raise ValueError(f"pack: columns were given, but {q} has its own")
        q = q._with_columns(columns)
        q._check_columns("pack")
    if out is not None:
        return _pack_into(q, packed_in(out))
    if is_intercepted(q, gradients=False):
        w = on_torch().pack(q)
        w._scale_shape, w._swizzled = tuple(q.scale.shape), q.swizzled
        return cast(PackedWeight, w)
    return run_pack(q)


pack.__module__ = "falchion"  # pickles name it


def run_pack(q: QuantizedTensor) -> PackedWeight:
    call = call_on("pack", "data", q)
    q.shape  # noqa: B018  (checks the parts)
    buffer = call.framework.weight_buffer(call.like, packed_bytes(q))
    _run_pack(call, q, call.tensor("buffer", buffer))
    w = packed_as(q, buffer, _copy_of(q.global_scale))
    return cast(PackedWeight, call.result(w))


def _run_pack(call: Call, q: QuantizedTensor, buffer: object) -> None:
    call.run("pack", *call.operand("q", q._as_stored()), buffer, call.tensor("columns", q.columns))


def check_same_layout(name: str, w: PackedWeight, other: str, q: QuantizedTensor, hint: str = "") -> None:
    """Refuses integer weights of one format, of which `q` cannot be packed into `w`."""

    def described(version: int) -> str:
        scale_type, has_zero_points, has_columns = INTEGER_LAYOUTS[version]
        zero_points, columns = ("" if has else "no " for has in (has_zero_points, has_columns))
        return f"{scale_type} scales, {zero_points}zero points and {columns}columns"

    if w._integers and w._packed[0] != layout_of(q):
        raise ValueError(f"{name} has {described(w._packed[0])}, but {other} has {described(layout_of(q))}{hint}")


def _pack_into(q: QuantizedTensor, out: PackedWeight) -> PackedWeight:
    if not isinstance(out, PackedWeight):
        raise TypeError(f"pack: out must be a PackedWeight, but is {type(out).__name__}")
    if is_traced(q, out):
        raise TypeError("pack: with out, the tensors must be real ones, outside a compiled function")
    if (out.format, out.shape) != (q.format, q.shape):
        raise ValueError(f"pack: out is {out}, but q is {q}")
    check_same_layout("pack: out", out, "q", q)
    held, given = out._global_scale, q.global_scale
    room = () if held is None else tuple(held.shape)
    if given is not None and (held is None or (tuple(given.shape) != room and given.nbytes != given.itemsize)):
        has = "no global scale" if held is None else f"a global scale of shape {room}"
        raise ValueError(f"pack: out has {has}, which leaves no room for q's, of shape {tuple(given.shape)}")
    call = call_on("pack", "out", out)
    _run_pack(call, q, call.tensor("out", out._buffer, True))
    if held is not None:
        call.framework.overwrite(held, 1.0 if given is None else given.reshape(room if given.shape == room else ()))
    out._scale_shape, out._swizzled = tuple(q.scale.shape), q.swizzled
    return out


def unpack(w: PackedWeight) -> QuantizedTensor:
    """The bytes that `w` was packed from, with its columns, except that FP8's 16-bit scales come back as FP32."""
    if not isinstance(w := packed_in(w), PackedWeight):
        raise TypeError(f"unpack: w must be in the packed layout that pack() returns, but is {type(w).__name__}")
    if is_intercepted(w):
        return cast(QuantizedTensor, on_torch().unpack(w))
    return run_unpack(w, w._scale_shape, w._swizzled)


def run_unpack(w: PackedWeight, scale_shape: Sequence[int] | None, swizzled: bool) -> QuantizedTensor:
    call = call_on("unpack", "w", w)
    q = _room_for(call, w, scale_shape, swizzled, _copy_of(w._global_scale))
    call.run("unpack", *call.operand("w", w), *call.operand("q", q._as_stored()))
    if q.columns is not None:
        call.run("column_order", *call.operand("w", w), call.tensor("the result", q.columns))
    return cast(QuantizedTensor, call.result(q))


def _room_for(
    call: Call, w: PackedWeight, scale_shape: Sequence[int] | None, swizzled: bool, global_scale: Tensor | None
) -> QuantizedTensor:
    scale_type, has_zero_points, has_columns = w._integers or (None, False, False)
    q = empty_quantized(call, w.shape, w.format, swizzled, global_scale, scale_shape, scale_type, has_zero_points)
    q.columns = call.empty((*w.shape[:-2], w.shape[-1]), "int32") if has_columns else None
    return q


def unpack_plain(w: PackedWeight) -> QuantizedTensor:
    """As `unpack`, with scales that are never swizzled. Of a weight on PyTorch's meta device, only the shapes."""
    scale_shape = None if w._swizzled else w._scale_shape
    if w._buffer.is_meta:
        return _room_for(call_on("unpack", "w", w), w, scale_shape, False, w._global_scale)
    return run_unpack(w, scale_shape, False)
