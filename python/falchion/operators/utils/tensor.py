"""One description for the tensors of every framework."""

import itertools
import sys
from typing import Any

import numpy as np

from falchion._ops.backends import framework_of, is_torch, on_torch
from falchion._ops.native import native, tvm_ffi
from falchion._ops.numeric import Float4E2M1FN, Numeric, numeric_of
from falchion._ops.tensors import Tensor
from falchion.operators._options import GlobalOptions

__all__ = ["TensorWrapper"]

_DLPACK_CUDA = 2
_fake_buffers = itertools.count()


class TensorWrapper:
    """A NumPy array, a PyTorch tensor (real, fake or meta), or any other tensor that has `__dlpack__`.

    `shape`, `stride` and `dtype` count elements, so a packed FP4 tensor is twice as long on its axis of stride 1.
    The first element must lie on a multiple of `alignment_bytes`.
    """

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: type[Numeric]
    runtime_tensor: Tensor
    """The tensor that was wrapped."""

    def __init__(self, tensor: Tensor, alignment_bytes: int = 16) -> None:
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

    def __repr__(self) -> str:
        return f"TensorWrapper({self.dtype.__name__}, shape={self.shape}, stride={self.stride})"

    @classmethod
    def _of(cls, operation: str, name: str, tensor: Tensor) -> "TensorWrapper":
        """At any alignment, with errors in the caller's words."""
        wrapper = cls.__new__(cls)
        wrapper._describe(operation, name, tensor)
        return wrapper

    def _describe(self, operation: str, name: str, tensor: Tensor) -> None:
        self.runtime_tensor = tensor = tensor.runtime_tensor if isinstance(tensor, TensorWrapper) else tensor
        self._is_torch = is_torch(tensor)
        self._is_fake = False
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

    def _export(self, operation: str, name: str, written: bool = False) -> object:
        """The form in which the native functions take the tensor."""
        tensor = self.runtime_tensor
        if self._is_fake:
            return self._parts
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
