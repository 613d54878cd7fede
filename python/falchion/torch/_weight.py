"""A packed weight as a frozen parameter, so that tools which expect a dense one work unchanged.

It has the dense weight's shape, type and device. Moves and copies stay packed, products are Falchion's, and any other
read sees the dequantized values.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from falchion._ops.linear import linear
from falchion._ops.operand import Holder
from falchion._ops.packed import PackedWeight, pack, packed_as, packed_bytes, unpack, unpack_plain
from falchion._ops.quantized import QuantizedTensor, dequantize
from falchion._ops.tensors import DType, Tensor

WIDE = torch.float32, torch.float16, torch.bfloat16

_aten = torch.ops.aten
_data, _requires_grad = torch._C.TensorBase.data, torch._C.TensorBase.requires_grad


class _Dequantizing(torch.Tensor):  # type: ignore[misc]
    """A tensor with no memory of its own, whose values are made for each operation that reads them."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def numpy(self, **options: Any) -> Any:
        return self.dequantize().numpy(**options)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, operations such as `to` and `linear` arrive whole.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(args[0], PackedTensor) and (result := args[0]._kept(op, args, kwargs)) is not NotImplemented:
            return result
        if op.is_view:
            return _View.of(op, args, kwargs)
        if op in (_aten.mm.default, _aten.addmm.default) and not kwargs and _View.is_product(*args):
            *bias, x, transposed = args
            return linear(x, transposed.weight.packed, *bias)
        return _on_values(op, args, kwargs)


class PackedTensor(_Dequantizing, Holder):
    """The weight of a `Linear` or of `Experts`.

    Writing values to it turns it into a dense parameter: rounding them would erase a small update, such as a merged
    adapter.
    """

    __module__ = "falchion.torch"  # for pickles
    _is_param = True
    _is_hf_initialized = True  # or transformers might fill it with random values

    packed: PackedWeight
    _alias_of: "PackedTensor | None" = None
    _is_copy = False

    def __new__(cls, weight: Any, dtype: DType | None = None, **_: Any) -> "PackedTensor":
        """`weight` is a QuantizedTensor, a PackedWeight, or one of these, with which tools rebuild a parameter."""
        if isinstance(weight, PackedTensor):
            weight, dtype = weight.packed, dtype or weight.dtype
        elif isinstance(weight, QuantizedTensor):
            weight = _hollow(weight) if weight.data.is_meta else pack(weight)
        elif not isinstance(weight, PackedWeight):
            raise TypeError(
                f"a quantized weight cannot be made of a {type(weight).__name__}. A state_dict holds codes, which only "
                "load_state_dict reads"
            )
        with torch.inference_mode(False):  # an inference tensor cannot be a view of a normal one
            self = torch.Tensor._make_wrapper_subclass(cls, weight.shape, dtype=dtype, device=weight._buffer.device)
        self.packed = weight
        return self  # type: ignore[no-any-return]

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @property
    def format(self) -> str:
        return self.packed.format

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    def element_size(self) -> float:
        """Tools find a model's size by multiplying this by the number of elements."""
        return self.nbytes / max(self.numel(), 1)

    def dequantize(self) -> Tensor:
        if type(self._buffer) is torch.Tensor and self.is_meta:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        return dequantize(unpack(self.packed), self.dtype if self.dtype in WIDE else None).to(self.dtype)

    def __repr__(self, **_: Any) -> str:
        return f"PackedTensor({self.format}, shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return PackedTensor, ((unpack_plain if self.is_meta else unpack)(self.packed), self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedTensor":
        copy = self.mapped(torch.clone)
        copy._is_copy = True
        return copy

    def mapped(self, change: Callable[[Tensor], Tensor], dtype: DType | None = None) -> "PackedTensor":
        """With the function's result for the codes and for each other part."""
        with torch.inference_mode(False):
            return PackedTensor(self.packed._map(change), dtype or self.dtype)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """It stays frozen when a whole model is told to train. But PEFT trains a head by telling a deep copy to."""
        if requires_grad and self._is_copy:
            self._become(self.dequantize())
            return self.requires_grad_()
        return self

    requires_grad = property(_requires_grad.__get__, requires_grad_)

    @property
    def data(self) -> Tensor:
        return _data.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, PackedTensor):
            _data.__set__(self, value)
            self.packed, self._alias_of = value.packed, None
        else:
            self._become(_values(value).detach())

    def _become(self, values: Tensor) -> None:
        """Turns this very object into a plain parameter. `torch.utils.swap_tensors` refuses once it was compiled."""
        with torch.inference_mode(False):
            dense = torch.nn.Parameter(values.clone() if values.is_inference() else values, requires_grad=False)
        self.__class__, dense.__class__ = dense.__class__, self.__class__
        self.__dict__, dense.__dict__ = dense.__dict__, self.__dict__
        torch._C._swap_tensor_impl(self, dense)

    def _kept(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The operations that need no values."""
        if op in (_aten.detach.default, _aten.alias.default):
            alias = PackedTensor(self)
            alias._alias_of = self
            return alias
        if op is _aten._to_copy.default and (dtype := kwargs.get("dtype") or self.dtype).is_floating_point:
            options = {key: kwargs[key] for key in ("device", "non_blocking", "pin_memory") if key in kwargs}
            return self.mapped(lambda part: op(part, **options), dtype)
        if op in (_aten.clone.default, _aten._pin_memory.default):
            return self.mapped(lambda part: op(part, *args[1:]))
        if op in (_aten.is_pinned.default, _aten.record_stream.default):
            return [op(part, *args[1:], **kwargs) for part in self.packed._tensors()][0]  # noqa: RUF015
        if op is _aten.copy_.default and isinstance(args[1], PackedTensor) and self._fields == args[1]._fields:
            parts = list(zip(self.packed._tensors(), args[1].packed._tensors(), strict=False))
            if all(ours.shape == theirs.shape for ours, theirs in parts):
                for ours, theirs in parts:
                    ours.copy_(theirs, *args[2:])
                return self
        return NotImplemented

    def _write(self, values: Tensor) -> None:
        """A write that changes no value, such as a broadcast between equal models, keeps the codes."""
        if type(self._buffer) is not torch.Tensor:
            raise NotImplementedError("a quantized weight cannot be written in a compiled or exported function")
        alias: Tensor | None = None if self.is_meta or values.equal(self.dequantize()) else self
        while isinstance(alias, PackedTensor):  # `weight.data += update` writes to an alias
            original = alias._alias_of
            alias._become(values)
            alias = original

    # What torch.compile and torch.export take it apart into.

    @property
    def _fields(self) -> tuple[tuple[str, Any], ...]:
        w = self.packed
        packed = ("_format", w._format), ("_packed", tuple(w._packed)), ("_label", w._label)
        return *packed, ("_scale_shape", w._scale_shape), ("_swizzled", w._swizzled)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        w = self.packed
        return [name for name in w._TENSORS if getattr(w, name) is not None], (self._fields, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: Any, *_: Any) -> "PackedTensor":
        w = object.__new__(PackedWeight)
        vars(w).update(dict.fromkeys(w._TENSORS), **parts, **dict(context[0]))
        return PackedTensor(w, context[1])


for _part in PackedWeight._TENSORS:
    setattr(PackedTensor, _part, property(operator.attrgetter(f"packed.{_part}")))


class _View(_Dequantizing):
    """A transpose, slice or other view of a weight. A write to it reaches the weight."""

    weight: PackedTensor

    @staticmethod
    def of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        viewed, *rest = args
        weight = getattr(viewed, "weight", viewed)

        def view(like: Tensor) -> _View:
            result = torch.Tensor._make_wrapper_subclass(
                _View, like.shape, like.stride(), like.storage_offset(), dtype=weight.dtype, device=weight.device
            )
            result.weight = weight
            return result  # type: ignore[no-any-return]

        with torch.inference_mode(False):
            is_traced = isinstance(weight, PackedTensor) and type(weight._buffer) is not torch.Tensor
            if is_traced or op is _aten.view.dtype:
                return op(viewed.dequantize(), *rest, **kwargs)
            hollow = _within(torch.empty(weight.shape, device="meta"), viewed)
            return tree_map_only(torch.Tensor, view, op(hollow, *rest, **kwargs))

    @staticmethod
    def is_product(*arguments: Tensor) -> bool:
        """Whether `mm` or `addmm` has the arguments that `torch.nn.functional.linear` gives it."""
        *bias, x, w = arguments
        if not (isinstance(w, _View) and isinstance(w.weight, PackedTensor)) or w.is_meta or w.storage_offset():
            return False
        plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) and each.dtype in WIDE for each in (x, *bias))
        transposed = (w.shape[::-1], w.stride()[::-1]) == (w.weight.shape, w.weight.stride())
        return plain and transposed and all(each.shape == w.shape[1:] for each in bias)

    def dequantize(self) -> Tensor:
        return _within(_whole(self.weight), self)

    def __repr__(self, **_: Any) -> str:
        return repr(self.dequantize())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def _whole(weight: Tensor) -> Tensor:
    """A weight may have become dense since a view of it was taken."""
    with torch.inference_mode(False):
        return weight.dequantize() if isinstance(weight, PackedTensor) else weight.detach()


def _within(whole: Tensor, view: Tensor) -> Tensor:
    return whole.as_strided(view.shape, view.stride(), view.storage_offset())


def _values(tensor: Tensor) -> Tensor:
    """Refuses codes, which a cast would take for values."""
    if tensor.dtype.itemsize == 1:
        raise TypeError(f"a quantized weight takes values, not {tensor.dtype}; load codes with load_state_dict")
    return tensor.dequantize() if isinstance(tensor, _Dequantizing) else tensor


def _on_values(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an operation on dequantized weights, and hands the values back to those that it writes."""
    if torch.Tag.inplace_view in op.tags:
        raise TypeError(f"{op.__name__}: a quantized weight cannot change its shape or memory in place")
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False), **kwargs)
    outputs = [named.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    written = [tensor for tensor in tree_leaves(outputs) if isinstance(tensor, _Dequantizing)]
    if written and op is _aten.copy_.default:
        args = args[0], _values(args[1]), *args[2:]
    wholes: dict[int, Tensor] = {}

    def values(tensor: Tensor) -> Tensor:
        weight = getattr(tensor, "weight", tensor)
        if id(weight) not in wholes:
            wholes[id(weight)] = _whole(weight)
        return _within(wholes[id(weight)], tensor)

    dense_args, dense_kwargs = tree_map_only(_Dequantizing, values, (args, kwargs))
    result = op(*dense_args, **dense_kwargs)
    for tensor in written:
        if isinstance(weight := getattr(tensor, "weight", tensor), PackedTensor):
            weight._write(wholes[id(weight)])
    return outputs[0] if written and torch.is_tensor(result) else result


def _hollow(q: QuantizedTensor) -> PackedWeight:
    """`pack` on the meta device."""
    return packed_as(q, torch.empty(packed_bytes(q), dtype=torch.uint8, device="meta"), q.global_scale)
