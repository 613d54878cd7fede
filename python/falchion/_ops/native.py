"""Loads the C++ library, which owns every rule. Python converts arguments and allocates results."""

import importlib.util
import os
from pathlib import Path
from typing import Any

__all__ = ["Shape", "native", "tvm_ffi"]

# Looking for an add-on that only an old PyTorch needs, tvm-ffi would start CUDA, which a forked child then cannot use.
_NO_ADD_ON = "TVM_FFI_DISABLE_TORCH_C_DLPACK"
_theirs = os.environ.get(_NO_ADD_ON)
os.environ.setdefault(_NO_ADD_ON, "1")
try:
    import tvm_ffi
finally:
    if _theirs is None:
        del os.environ[_NO_ADD_ON]


def _pip_compilers() -> list[str]:
    """The NVRTC libraries of NVIDIA's pip packages, newest first."""
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    found = [path for root in roots for path in Path(root).glob("*/lib/libnvrtc.so.*")]
    return [str(path) for path in sorted(found, key=lambda path: path.name, reverse=True)]


native: Any = tvm_ffi.load_module(str(Path(__file__).parents[1] / "libfalchion_ffi.so"))
native.suggest_compilers(_pip_compilers())

Shape: Any = tvm_ffi.Shape
"""A tuple of ints that needs no conversion on each call."""
