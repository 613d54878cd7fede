"""A native function as one operation of an XLA program.

JAX's arrays have no memory while they are traced, so the function is checked on their shapes and types. Its other
arguments are left with the library, and XLA later calls it with the buffers and a key.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from falchion._ops.native import native
from falchion._ops.tensors import Tensor

_TARGET = "falchion"


@dataclass(eq=False)
class Result:
    """A tensor that a call is to write, and then the array that it wrote."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    array: Tensor = None


def describe(tensor: Tensor, place: int = 0, gpu: int | None = None) -> tuple[object, ...]:
    """A contiguous tensor at an address that nothing may read, aligned as XLA's are and apart from other places."""
    shape = tuple(tensor.shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return (place + 1) << 48, tensor.dtype.name, shape, strides, gpu


def described(arguments: Sequence[object], gpu: int | None = None) -> list[object]:
    """For a native function that checks its arguments, and does not run."""
    return [describe(a, place, gpu) if isinstance(a, (jax.Array, Result)) else a for place, a in enumerate(arguments)]


def call(function: str, arguments: Sequence[object]) -> None:
    """Traces or runs a function whose arguments have been checked, and gives each `Result` its array."""
    _register()
    read = [place for place, argument in enumerate(arguments) if isinstance(argument, jax.Array)]
    written = {place: argument for place, argument in enumerate(arguments) if isinstance(argument, Result)}
    places = (*read, *written)
    constants = [None if place in places else argument for place, argument in enumerate(arguments)]
    # The same in every process, so that JAX's compilation cache finds a program again.
    digest = hashlib.sha256(repr((function, constants, places)).encode()).digest()
    key = int.from_bytes(digest[:8], "little", signed=True)
    native.prepare_for_xla(key, getattr(native, function), constants, places)

    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in written.values()]
    run = jax.ffi.ffi_call(_TARGET, types, vmap_method="sequential")
    for result, array in zip(written.values(), run(*(arguments[p] for p in read), key=np.int64(key)), strict=True):
        result.array = array


def call_with_workspace(function: str, arguments: Sequence[object]) -> None:
    """Checks and calls a function whose last argument is the workspace, which is one more result of the program.

    A trace does not know where it will run, so the workspace is a GPU's wherever JAX has one.
    """
    size = getattr(native, f"{function}_workspace_bytes")(*described(arguments, _gpu()), None)
    call(function, (*arguments, Result((size,), np.dtype(np.uint8)) if size else None))


def _gpu() -> int | None:
    try:
        return int(jax.local_devices(backend="cuda")[0].local_hardware_id)
    except RuntimeError:
        return None


@functools.cache
def _register() -> None:
    try:
        import jax_tvm_ffi
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("JAX arrays need jax-tvm-ffi: pip install 'falchion[jax]'") from error
    for platform in ("cpu", "gpu"):
        jax_tvm_ffi.register_ffi_target(_TARGET, native.run_for_xla, ["attrs.key", "args", "rets"], platform)
