"""Runs a call with guard bytes round every tensor that it is given or allocates, and between their rows."""

from unittest import mock

import falchion as fc
import torch
from falchion._ops.backends import framework_of
from torch.overrides import TorchFunctionMode

GUARD = 1024
"""Bytes on each side, which leave a tensor as aligned as its buffer."""

POISON = 0xFF
"""NaN in every floating type, so that a read of a guard shows as well, and so does a result left unwritten."""


def poisoned(shape, dtype, device="cpu", strides=None, shift=0):
    """A tensor in a buffer of its own, `shift` elements past an aligned address."""
    strides = strides or torch.empty(shape, device="meta").stride()
    span = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    buffer = torch.full((2 * GUARD + (shift + span) * dtype.itemsize,), POISON, dtype=torch.uint8, device=device)
    return buffer.view(dtype).as_strided(shape, strides, GUARD // dtype.itemsize + shift)


def as_integers(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def buffer_of(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def moved(tensor, device):
    """A copy of the whole buffer, so that the strides, the offset and the guards go too."""
    buffer = buffer_of(tensor).to(device, copy=True)
    return buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def map_tensors(function, tree):
    """Applies a function to a tensor, or to each one in a tuple, a dict or an object of Falchion's."""
    if isinstance(tree, tuple):
        return tuple(map_tensors(function, part) for part in tree)
    if isinstance(tree, dict):
        return {name: map_tensors(function, part) for name, part in tree.items()}
    if isinstance(tree, (fc.QuantizedTensor, fc.PackedWeight)):
        return tree._map(lambda part: map_tensors(function, part))
    if isinstance(tree, fc.Recipe):
        return fc.Recipe(**map_tensors(function, vars(tree)))
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def tensors_in(tree):
    found = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, tree)
    return found


class GuardedAllocations(TorchFunctionMode):
    """Stands in for the functions through which Falchion makes its results and workspaces."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        tensor = function(*args, **(kwargs or {}))
        if function in (torch.Tensor.new_empty, torch.empty_like, torch.Tensor.clone):
            unguarded, tensor = tensor, poisoned(tensor.shape, tensor.dtype, tensor.device)
            self.made.append(tensor.copy_(unguarded) if function is torch.Tensor.clone else tensor)
        return tensor

    def empty_on_current_gpu(self, shape, strides, dtype):
        self.made.append(poisoned(shape, dtype, "cuda", strides))
        return self.made[-1]


def assert_guards_intact(tensor):
    copy = moved(tensor, "cpu")
    as_integers(copy).fill_(-1)
    assert buffer_of(copy).min() == POISON, f"something was written outside a {tensor.dtype} {tuple(tensor.shape)}"


def run_guarded(device, call, args, kwargs):
    """Moves the arguments to a device, and brings back the results. Of the arguments only `out` may change."""
    originals = tensors_in((args, kwargs))
    args, kwargs = map_tensors(lambda tensor: moved(tensor, device), (args, kwargs))
    given, out = tensors_in((args, kwargs)), kwargs.get("out")
    allocations, framework = GuardedAllocations(), framework_of("a test", "it", torch.empty(0))
    with allocations, mock.patch.object(framework, "empty_on_current_gpu", allocations.empty_on_current_gpu):
        results = call(*args, **kwargs)

    written = allocations.made + ([out.data, out.scale] if isinstance(out, fc.QuantizedTensor) else tensors_in(out))
    assert {*map(id, tensors_in(results))} <= {*map(id, given + written)}, "a result has no guards"
    for tensor in written:
        assert_guards_intact(tensor)
    for original, tensor in zip(originals, given, strict=True):
        if not any(tensor is other for other in written):
            assert torch.equal(buffer_of(tensor).cpu(), buffer_of(original)), "an input was written"
    return map_tensors(lambda tensor: moved(tensor, "cpu"), results)
