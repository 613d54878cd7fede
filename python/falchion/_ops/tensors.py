"""What differs between frameworks: how a tensor reaches C++, and how a new one is made."""

import functools
import importlib
import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeGuard

import numpy as np

from falchion._ops.native import native
from falchion._ops.numeric import spelling_of
from falchion._ops.tracing import is_torch

Tensor: TypeAlias = Any
"""A PyTorch tensor, or a NumPy or JAX array."""

DType: TypeAlias = Any
"""A type of Falchion's, PyTorch's, NumPy's or JAX's, or its name."""


class Framework(Protocol):
    def export(self, operation: str, name: str, tensor: Tensor, written: bool) -> object:
        """The form in which the native functions take the tensor."""

    def empty(self, like: Tensor, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        """A contiguous tensor on the device of `like`, and of its type unless told."""

    def empty_like(self, like: Tensor) -> Tensor:
        """`empty(like, like.shape)`, in less time."""

    def scalar(self, like: Tensor, value: float) -> Tensor:
        """An FP32 number on the device of `like`."""

    def clone(self, tensor: Tensor) -> Tensor: ...

    def as_bytes(self, tensor: Tensor) -> Tensor: ...


class _NumPy:
    def export(self, operation: str, name: str, tensor: Tensor, written: bool) -> object:
        if not (tensor.flags.aligned and tensor.dtype.isnative):
            raise ValueError(f"{operation}: {name} must have aligned elements in this machine's byte order")
        if written and not tensor.flags.writeable:
            raise ValueError(f"{operation}: {name} is read-only")
        strides = [stride // (tensor.itemsize or 1) for stride in tensor.strides]
        return tensor.ctypes.data, _numpy_name(tensor.dtype), tensor.shape, strides, None

    def empty(self, like: Tensor, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        return np.empty(shape, dtype or like.dtype)

    def empty_like(self, like: Tensor) -> Tensor:
        return np.empty(like.shape, like.dtype)

    def scalar(self, like: Tensor, value: float) -> Tensor:
        return np.array(native.float32_bits(float(value)), np.int32).view(np.float32)

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.copy()

    def as_bytes(self, tensor: Tensor) -> Tensor:
        return tensor.view(np.uint8)


class _Torch:
    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self.is_grad_enabled = torch.is_grad_enabled
        # What torch.compile's own programs allocate with. It skips the dispatcher, and takes half the time.
        self.empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda
        self.current_gpu = torch.backends.cuda.is_built() and torch._C._cuda_getDevice

    def export(self, operation: str, name: str, tensor: Tensor, written: bool) -> object:
        if not (tensor.is_cuda or tensor.is_cpu):
            raise ValueError(f"{operation}: {name} must be on the CPU or a CUDA GPU, but is on {tensor.device}")
        if tensor.is_neg():  # DLPack would drop the sign
            raise ValueError(f"{operation}: {name} is a lazily negated view; call resolve_neg() on it")
        return tensor

    def empty(self, like: Tensor, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        return like.new_empty(shape, dtype=dtype and getattr(self._torch, dtype))

    def empty_like(self, like: Tensor) -> Tensor:
        return self._torch.empty_like(like) if like.is_contiguous() else like.new_empty(like.shape)

    def scalar(self, like: Tensor, value: float) -> Tensor:
        scalar = self.empty(like, (), "float32")
        scalar.view(self._torch.int32).fill_(native.float32_bits(float(value)))
        return scalar

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone()

    def as_bytes(self, tensor: Tensor) -> Tensor:
        return tensor.view(self._torch.uint8)


@functools.cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy builds this string anew each time, which takes microseconds


_frameworks: dict[type, Framework] = {}
_torch_of_type: dict[type, _Torch] = {}


def is_jax(operand: object) -> bool:
    """Whether this is a JAX array, traced or not, or a quantized or packed tensor that is stored in such arrays."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(getattr(operand, "_storage", operand), jax.Array)


@functools.cache
def on_jax() -> Any:
    """The module with JAX's form of each operation."""
    return importlib.import_module("falchion._backends.jax.calls")


def framework_of(operation: str, name: str, tensor: object) -> Framework:
    kind = type(tensor)
    if kind not in _frameworks:
        if issubclass(kind, np.ndarray):
            _frameworks[kind] = _NumPy()
        elif is_torch(tensor):
            _frameworks[kind] = _torch_of_type[kind] = _Torch()
        elif is_jax(tensor) and not hasattr(tensor, "_storage"):
            _frameworks[kind] = on_jax().Jax()
        else:
            raise TypeError(
                f"{operation}: {name} must be a PyTorch tensor, or a NumPy or JAX array, but is {kind.__name__}"
            )
    return _frameworks[kind]


Export: TypeAlias = Callable[[str, str, Tensor, bool], object]


def export(operation: str, name: str, tensor: Tensor | None, written: bool = False) -> object:
    """The caller keeps `tensor` alive until the native function has returned."""
    if tensor is None:
        return None
    framework = _frameworks.get(type(tensor)) or framework_of(operation, name, tensor)
    return framework.export(operation, name, tensor, written)


def plain_result(x: Tensor, other: Tensor | None, width: int | None = None) -> Tensor | None:
    """A result for `x`, with another width if told; or None unless `x` and `other` need no export() and no autograd.

    This is the short way for the calls that a decode step is made of, where every Python function call counts.
    """
    torch = _torch_of_type.get(type(x))
    if torch is None or x.is_neg():
        return None
    on_gpu = x.is_cuda
    if not (on_gpu or x.is_cpu):
        return None
    if other is not None and (
        type(other) not in _torch_of_type or other.is_neg() or not (other.is_cuda or other.is_cpu)
    ):
        return None
    if (x.requires_grad or (other is not None and other.requires_grad)) and torch.is_grad_enabled():
        return None
    shape, strides = _layout(x.shape, width)
    if on_gpu and x.get_device() == torch.current_gpu():
        return torch.empty_on_current_gpu(shape, strides, x.dtype)
    return x.new_empty(shape)


@functools.lru_cache(maxsize=256)
def _layout(like: Sequence[int], width: int | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of a contiguous tensor."""
    shape = tuple(like) if width is None else (*like[:-1], width)
    return shape, tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether PyTorch's autograd would record an operation on these."""
    for tensor in tensors:
        if getattr(tensor, "requires_grad", False):
            return bool(sys.modules["torch"].is_grad_enabled())
    return False


def float_type_name(operation: str, name: str, dtype: DType) -> str:
    """The name of a result's type, however it was spelled."""
    spelled = spelling_of(dtype)
    if spelled not in ("float32", "float16", "bfloat16"):
        raise TypeError(f"{operation}: {name} must be float32, float16 or bfloat16, but is {spelled}")
    return spelled


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real)
