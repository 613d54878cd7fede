"""PyTorch's tensors: which of them C++ can read as they are, and which calls PyTorch must see."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from falchion._ops.native import native
from falchion._ops.operand import Encoded, storage_of
from falchion._ops.tensors import Framework, Tensor

_PLAIN = torch.Tensor, torch.nn.Parameter
_is_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_modes = torch._C._is_torch_function_mode_enabled
_is_jit_tracing = torch._C._is_tracing
_has_transforms = torch._C._are_functorch_transforms_active


class Torch(Framework):
    def __init__(self) -> None:
        # What torch.compile's own programs allocate with. It skips the dispatcher, and takes half the time. Both
        # functions are private, so they may be missing.
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self.empty_on_current_gpu: Any = getattr(guards, "_empty_strided_cuda", None)
        self.current_gpu: Any = (self.empty_on_current_gpu and getattr(torch._C, "_cuda_getDevice", None)) or (
            lambda: None
        )

    def export(self, operation: str, name: str, tensor: Tensor, written: bool) -> object:
        if not (type(tensor) in _PLAIN and _is_in_memory(tensor)):
            check(operation, name, tensor)
            if _is_wrapper(tensor):
                raise TypeError(f"{operation}: {name} is a {type(tensor).__name__}, which has no memory of its own")
            if tensor._is_zerotensor() and not written:  # how autograd passes some gradients
                return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            _check_memory(operation, name, tensor)
        if written:
            torch.autograd.graph.increment_version(tensor)
        return tensor

    def empty(self, like: Tensor, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        return like.new_empty(shape, dtype=dtype and getattr(torch, dtype))

    def empty_like(self, like: Tensor) -> Tensor:
        return torch.empty_like(like) if like.is_contiguous() else like.new_empty(like.shape)

    def weight_buffer(self, like: Tensor, size: int) -> Tensor:
        with torch.inference_mode(False):  # where it would have no version, by which autograd notices a write
            return _static(self.empty(like, (size,), "uint8"))

    def scalar(self, like: Tensor, value: float) -> Tensor:
        if _is_compiling() or _is_wrapper(like) or is_watched():
            return like.new_full((), value, dtype=torch.float32)
        return like.new_empty((), dtype=torch.int32).fill_(native.float32_bits(float(value))).view(torch.float32)

    def clone(self, tensor: Tensor) -> Tensor:
        with torch.inference_mode(False):
            return _static(tensor.detach().clone())

    def on_host(self, tensor: Tensor) -> Tensor | None:
        return None if tensor.is_meta or is_traced(tensor) else tensor.cpu()

    def unsorted(self, values: Tensor, columns: Tensor) -> Tensor:
        sources = columns.argsort(-1)
        return values.gather(-1, (sources if columns.ndim == 1 else sources.unsqueeze(-2)).expand_as(values))

    def overwrite(self, tensor: Tensor, value: Tensor | float) -> None:
        # Through .data, which may be written even if it was made in inference mode.
        tensor.data.copy_(torch.as_tensor(value).detach())


TORCH = Torch()


def is_torch(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor)


def tensors_in(values: Sequence[object]) -> list[Tensor]:
    """PyTorch's tensors among the values, and inside those that are quantized or packed."""
    found = []
    for value in values:
        if isinstance(value, Encoded):
            found += [part for part in (*value._tensors(), value._source) if isinstance(part, torch.Tensor)]
        elif value is not None and isinstance(value, torch.Tensor):
            found.append(value)
    return found


def is_traced(*values: object) -> bool:
    """Whether any tensor only stands for one: under torch.compile, or as a fake or wrapper tensor."""
    tensors = tensors_in(values)
    return len(tensors) > 0 and (_is_compiling() or any(type(t) not in _PLAIN and _is_wrapper(t) for t in tensors))


def is_watched() -> bool:
    """Whether a tracer, a mode or a transform expects to see every operation."""
    return bool(
        _dispatch_modes()
        or _is_jit_tracing()
        or _has_transforms()
        or forward_ad._current_level >= 0
        or (_has_function_modes() and torch._ops._len_torch_dispatch_stack_pre_dispatch())
    )


def is_intercepted(first: object, *others: object, gradients: bool = True) -> bool:
    """Whether a call must be one of PyTorch's operators: to be traced or, with `gradients`, recorded for autograd."""
    if not isinstance(storage_of(first), torch.Tensor):
        return False
    if _is_compiling() or is_watched():
        return True
    recording = gradients and _is_grad_enabled()
    for tensor in tensors_in((first, *others)):
        if (recording and tensor.requires_grad) or (type(tensor) not in _PLAIN and _is_wrapper(tensor)):
            return True
    return False


def plain_result(x: Tensor, other: Tensor | None, width: int | None = None) -> Tensor | None:
    """A result for `x`, with another width if told; or None unless `x` and `other` need no export() and no operator.

    This is the short way for the calls that a decode step is made of, where every Python function call counts. So it
    spells out what it needs of `is_watched` and `_is_in_memory`, and leaves a wrong device for C++ to name.
    """
    if _is_compiling() or type(x) not in _PLAIN or _dispatch_modes() or _is_jit_tracing():
        return None
    if forward_ad._current_level >= 0 or (_has_function_modes() and is_watched()):
        return None
    try:
        if x.data_ptr() <= 8 * x.storage_offset() or x.is_neg():
            return None
        if other is not None:
            if type(other) not in _PLAIN or other.data_ptr() <= 8 * other.storage_offset() or other.is_neg():
                return None
            if other.requires_grad and _is_grad_enabled():
                return None
        shape, strides = _layout(x.shape, width)
    except RuntimeError:  # it has no storage, or no shape
        return None
    if x.requires_grad and _is_grad_enabled():
        return None
    if (gpu := x.get_device()) >= 0 and gpu == TORCH.current_gpu():
        return TORCH.empty_on_current_gpu(shape, strides, x.dtype)
    return None if _has_transforms() else x.new_empty(shape)


def check(operation: str, name: str, tensor: Tensor) -> None:
    """Refuses the tensors that neither the native functions nor the operators can take."""
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise TypeError(f"{operation}: {name} must be a dense, strided tensor, but is {kind}")
    if hasattr(tensor, "device_mesh"):
        raise TypeError(f"{operation}: {name} is a DTensor; pass its to_local() or its full_tensor()")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{operation}: {name} has a tangent, but there is no forward-mode AD")
    if _is_compiling():
        return
    if _is_jit_tracing():
        raise NotImplementedError(f"{operation}: torch.jit.trace cannot record this call; use torch.export")
    if torch._C._functorch.is_batchedtensor(tensor):
        raise NotImplementedError(f"{operation}: {name} is batched by torch.vmap; use leading dimensions instead")
    if torch._C._functorch.is_gradtrackingtensor(tensor):
        raise NotImplementedError(f"{operation}: {name} is wrapped by a transform of torch.func; use torch.autograd")


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_in_memory(tensor: Tensor) -> bool:
    """True of usual tensors, and quick. A storage with no memory is at address 0, so its views are just past that."""
    try:
        has_memory = tensor.data_ptr() > 8 * tensor.storage_offset()
    except RuntimeError:
        return False
    return bool(has_memory and (tensor.is_cuda or tensor.is_cpu) and not (tensor.is_neg() or tensor.is_nested))


def _check_memory(operation: str, name: str, tensor: Tensor) -> None:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{operation}: {name} must be on the CPU or a CUDA GPU, but is on {tensor.device}")
    if tensor.is_neg():  # DLPack would drop the sign
        raise ValueError(f"{operation}: {name} is a lazily negated view; call resolve_neg() on it")
    if tensor.numel() and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
        raise ValueError(f"{operation}: {name} has no memory: its storage was freed, or never allocated")


def _static(tensor: Tensor) -> Tensor:
    """As mark_static_address(), without the compiler's import. Its CUDA graphs copy any other input on each replay."""
    tensor._dynamo_static_input_type = "unguarded"
    return tensor


@functools.lru_cache(maxsize=256)
def _layout(like: Sequence[int], width: int | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of a contiguous tensor."""
    shape = tuple(like) if width is None else (*like[:-1], width)
    return shape, tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
