"""Which GPU is here, and streams under each library's spelling."""

import importlib
import os
from collections.abc import Iterable
from typing import Any

from falchion._ops.native import native
from falchion.operators.arch import TargetSm
from falchion.operators.config import GlobalOptions
from falchion.operators.status import Status

__all__ = ["device_cc", "device_or_env_supports", "device_or_env_target_sm", "get_cuda_version", "to_cuda_stream"]


def device_cc(device: int = 0) -> int:
    """A GPU's compute capability, such as 90."""
    if (sm := native.sm_of(device)) is None:
        raise RuntimeError(f"device_cc: this machine has no GPU {device}")
    return int(sm)


def device_or_env_target_sm(device: int = 0, env_var: str = "CUTE_DSL_ARCH") -> TargetSm | None:
    """The target that the variable names, as in "sm_90a", or else the GPU's. With neither it is None: the CPU."""
    if named := os.environ.get(env_var):
        try:
            return TargetSm(named)
        except ValueError as error:
            raise ValueError(f"{env_var}: {error}") from None
    sm = native.sm_of(device)
    return TargetSm(cc=sm) if sm else None


def device_or_env_supports(requested_targets: TargetSm | str | Iterable[TargetSm | str]) -> Status:
    """Whether code for any of these targets runs on `device_or_env_target_sm()`."""
    wanted = [requested_targets] if isinstance(requested_targets, (TargetSm, str)) else list(requested_targets)
    present = device_or_env_target_sm()
    if present and present.supports_operators_from(wanted):
        return Status.success()
    return Status.fail(f"it needs {' or '.join(map(str, wanted))}, but this machine has {present or 'no GPU'}")


def get_cuda_version() -> tuple[int, int] | None:
    """That of the NVRTC which compiles the kernels, or None if there is none."""
    try:
        major, minor = native.compiler()["version"].split(".")
    except RuntimeError:
        return None
    return int(major), int(minor)


def to_cuda_stream(stream: Any, skip_if_ffi: bool = True) -> Any:
    """The stream as a `CUstream` of the cuda-bindings package. Falchion's own operators take it as it is."""
    if skip_if_ffi and GlobalOptions().use_tvm_ffi:
        return stream
    return importlib.import_module("cuda.bindings.driver").CUstream(handle_of("to_cuda_stream", stream) or 0)


def handle_of(operation: str, stream: Any) -> int | None:
    if stream is None:
        return None
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))  # PyTorch's, and CuPy's
    if not (isinstance(handle, int) or type(handle).__name__ in ("CUstream", "cudaStream_t")):
        raise TypeError(f"{operation}: stream must be a CUDA stream or its handle, but is {type(stream).__name__}")
    return int(handle)
