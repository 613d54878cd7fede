"""One description for the tensors of every framework."""

import copy
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from falchion._ops.backends import framework_of, is_torch, on_torch
from falchion._ops.native import native, tvm_ffi
from falchion._ops.numeric import Float4E2M1FN, Numeric, numeric_of
from falchion._ops.tensors import Tensor
from falchion.operators.config import GlobalOptions

__all__ = [
    "TensorWrapper",
    "get_stride_order",
    "get_stride_rank",
    "is_jax_array",
    "is_numpy_tensor",
    "is_torch_fake_tensor",
    "is_torch_tensor",
    "major_mode",
    "major_mode_from_tensor",
    "normalized_major_stride",
    "strides_to_layout_string",
]

_DLPACK_CUDA = 2
_NOWHERE = 1 << 56  # an address past all real memory
_fake_buffers = itertools.count()


def forward(owner: object, part: str, name: str) -> Any:
    """For a `__getattr__`: a public attribute of the owner's part, which a half-made copy lacks."""
    if name.startswith("_") or name == part:
        raise AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")
    return getattr(getattr(owner, part), name)


def _unwrapped(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unwrapped, value))
    return value.runtime_tensor if isinstance(value, TensorWrapper) else value


def _forwarded(name: str) -> Any:
    return lambda wrapper, *others: getattr(wrapper.runtime_tensor, f"__{name}__")(*_unwrapped(others))


class TensorWrapper:
    """A NumPy array, a PyTorch tensor (real, fake or meta), or any other tensor that has `__dlpack__`.

    `shape`, `stride` and `dtype` count elements, so a packed FP4 tensor is twice as long on its axis of stride 1.
    The first element must lie on a multiple of `alignment_bytes`.

    Other attributes and operators are the tensor's own, and PyTorch's and NumPy's functions take a wrapper for it.
    """

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: type[Numeric]
    runtime_tensor: Tensor
    """The tensor that was wrapped."""

    def __init__(self, tensor: Tensor, alignment_bytes: int = 16, static_layout: bool = False) -> None:
        """`static_layout` changes nothing, since no kernel is compiled for a shape."""
        if not isinstance(alignment_bytes, int) or alignment_bytes < 1 or alignment_bytes & (alignment_bytes - 1):
            raise ValueError(f"TensorWrapper: alignment_bytes must be a power of two, but is {alignment_bytes!r}")
        self._describe("TensorWrapper", "the tensor", tensor)
        if offset := self._address % alignment_bytes:
            raise ValueError(
                f"TensorWrapper: the tensor must be aligned to {alignment_bytes} bytes, but starts {offset} past that"
            )

    @property
    def data_ptr(self) -> int:
        """0 for a fake tensor."""
        return 0 if self._is_fake else self._address

    def numel(self) -> int:
        return math.prod(self.shape)

    def __getattr__(self, name: str) -> Any:
        return forward(self, "runtime_tensor", name)

    __getitem__, __setitem__, __neg__, __abs__ = map(_forwarded, ("getitem", "setitem", "neg", "abs"))
    __add__, __sub__, __mul__, __truediv__, __matmul__ = map(_forwarded, ("add", "sub", "mul", "truediv", "matmul"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_forwarded, ("radd", "rsub", "rmul", "rtruediv"))
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_forwarded, ("eq", "ne", "lt", "le", "gt", "ge"))
    __hash__ = object.__hash__

    def __dlpack__(self, **options: Any) -> Any:
        return self.runtime_tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.runtime_tensor.__dlpack_device__()

    def __array__(self, *positions: Any, **options: Any) -> Any:
        return self.runtime_tensor.__array__(*positions, **options)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return self.__torch_function__(getattr(ufunc, method), (), inputs, options)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_unwrapped(args), **{name: _unwrapped(value) for name, value in (kwargs or {}).items()})

    def __repr__(self) -> str:
        return f"TensorWrapper({self.dtype.__name__}, shape={self.shape}, stride={self.stride})"

    @classmethod
    def _of(cls, operation: str, name: str, tensor: Tensor) -> "TensorWrapper":
        """At any alignment, with errors in the caller's words."""
        if isinstance(tensor, cls) and tensor._is_view:
            return tensor
        wrapper = cls.__new__(cls)
        wrapper._describe(operation, name, tensor)
        return wrapper

    def _describe(self, operation: str, name: str, tensor: Tensor) -> None:
        self.runtime_tensor = tensor = tensor.runtime_tensor if isinstance(tensor, TensorWrapper) else tensor
        self._is_torch = is_torch(tensor)
        self._is_fake = self._is_view = False
        self._gpu: int | None = None
        view: Any = tensor
        if self._is_torch:
            self._describe_torch(operation, name, tensor)
        elif isinstance(tensor, np.ndarray):
            self._address: int = tensor.ctypes.data
            self.stride = tuple(stride // (tensor.itemsize or 1) for stride in tensor.strides)
        elif hasattr(tensor, "__dlpack__"):
            view = tvm_ffi.from_dlpack(tensor)
            self._address, self.stride = native.address_of(view), tuple(view.strides)
            kind, index = view.__dlpack_device__()
            self._gpu = index if kind == _DLPACK_CUDA else None
        else:
            raise TypeError(f"{operation}: {name} must be a tensor, but is {type(tensor).__name__}")
        self.shape = tuple(map(int, view.shape))
        self.dtype = numeric_of(operation, f"the type of {name}", view.dtype)

        # ml_dtypes keeps one 4-bit code in each byte. Everyone else packs two.
        is_packed = self.dtype is Float4E2M1FN and not isinstance(tensor, np.ndarray)
        type_name = self.dtype._name + ("_x2" if is_packed else "")
        self._parts = self._address, type_name, self.shape, self.stride, self._gpu
        if is_packed:
            self.shape, self.stride = map(tuple, native.in_elements(self._parts))

    def _describe_torch(self, operation: str, name: str, tensor: Tensor) -> None:
        torch = sys.modules["torch"]
        on_torch().check(operation, name, tensor)
        self._is_fake = tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)
        self.stride = tuple(map(int, tensor.stride()))
        self._gpu = (tensor.device.index or 0) if tensor.is_cuda else None
        if self._is_fake:  # an address that nothing reads, with the tensor's alignment and clear of all others
            self._address = (1 << 62) + (next(_fake_buffers) % (1 << 16) << 44)
            self._address += int(tensor.storage_offset()) * tensor.element_size()
        else:
            self._address = tensor.data_ptr()

    def _viewed(self, shape: Sequence[int], stride: Sequence[int]) -> "TensorWrapper":
        """The same memory with other axes, counted as its owner counts them. It serves only to be exported."""
        view = copy.copy(self)
        view.shape, view.stride, view._is_view = tuple(shape), tuple(stride), True
        view._parts = *self._parts[:2], view.shape, view.stride, self._gpu
        return view

    def _unwritten(self, shape: Sequence[int]) -> "TensorWrapper":
        """A contiguous tensor of this type and device, for where only its shape is used."""
        view = self._viewed(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        view._parts = _NOWHERE, *view._parts[1:]
        return view

    def _permuted(self, axes: Sequence[int]) -> "TensorWrapper":
        _, _, shape, stride, _ = self._parts
        return self._viewed([shape[axis] for axis in axes], [stride[axis] for axis in axes])

    def _export(self, operation: str, name: str, written: bool = False) -> object:
        """The form in which the native functions take the tensor."""
        if self._is_fake or self._parts[0] == _NOWHERE:
            return self._parts
        exported = self._export_whole(operation, name, written)
        if not self._is_view:
            return exported
        address = self.runtime_tensor.data_ptr() if self._is_torch else self._address  # PyTorch may move a storage
        return address, *self._parts[1:]

    def _export_whole(self, operation: str, name: str, written: bool) -> object:
        tensor = self.runtime_tensor
        if not (self._is_torch or isinstance(tensor, np.ndarray)):
            return tvm_ffi.from_dlpack(tensor)  # anew for each call, which makes its owner order the streams
        # This also serves checks, so it is `run` that tells PyTorch of a write.
        exported = framework_of(operation, name, tensor).export(operation, name, tensor, written and not self._is_torch)
        if not self._is_torch or GlobalOptions().use_tvm_ffi:
            return exported
        if self._gpu is None:
            return tvm_ffi.from_dlpack(tensor.detach().__dlpack__())
        with sys.modules["torch"].cuda.device(self._gpu):
            return tvm_ffi.from_dlpack(tensor.detach().__dlpack__(stream=-1))  # -1: the caller sees to the order


def is_torch_tensor(inp: object) -> bool:
    return is_torch(inp)


def is_torch_fake_tensor(inp: object) -> bool:
    return is_torch(inp) and isinstance(inp, sys.modules["torch"]._subclasses.FakeTensor)


def is_numpy_tensor(inp: object) -> bool:
    return isinstance(inp, np.ndarray)


def is_jax_array(inp: object) -> bool:
    return isinstance(inp, getattr(sys.modules.get("jax"), "Array", ()))


def major_mode(shape: Sequence[int], stride: Sequence[int]) -> int | None:
    """The axis along which elements are adjacent, or None. Axes of size 1 do not count, unless there is no other."""
    long = [axis for axis, size in enumerate(shape) if size != 1]
    return next((axis for axis in long if stride[axis] == 1), None) if long else len(shape) - 1


def major_mode_from_tensor(tensor: TensorWrapper) -> int | None:
    return major_mode(tensor.shape, tensor.stride)


def normalized_major_stride(
    shape: Sequence[int], stride: Sequence[int], prepend_zeros_to_rank: int | None = None
) -> tuple[int, ...] | None:
    """1 for the major mode and 0 for every other axis, as constraints spell an order."""
    major = major_mode(shape, stride)
    first = min(len(shape) - (prepend_zeros_to_rank or 0), 0)
    return None if major is None else tuple(int(axis == major) for axis in range(first, len(shape)))


def get_stride_order(stride: Sequence[int]) -> tuple[int, ...]:
    """The axes, from the largest stride to the smallest."""
    return tuple(np.argsort(np.negative(stride), kind="stable").tolist())


def get_stride_rank(stride: Sequence[int]) -> tuple[int, ...]:
    """Each axis's place in that order, counted from the smallest stride."""
    return tuple(np.argsort(np.argsort(stride, kind="stable")).tolist())


def strides_to_layout_string(*strides: Sequence[int]) -> str:
    """BLAS's letter for each normalized stride: t by rows, and n by columns."""
    return "".join({(0, 1): "t", (1, 0): "n"}[stride[-2], stride[-1]] for stride in strides)
