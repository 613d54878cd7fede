"""Loads the C++ library, which owns every rule. Python converts arguments and allocates results."""

import importlib.util
from pathlib import Path
from typing import Any

import tvm_ffi


def _pip_compilers() -> list[str]:
    """The NVRTC libraries of NVIDIA's pip packages, newest first."""
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    found = [path for root in roots for path in Path(root).glob("*/lib/libnvrtc.so.*")]
    return [str(path) for path in sorted(found, key=lambda path: path.name, reverse=True)]


native: Any = tvm_ffi.load_module(str(Path(__file__).parents[1] / "libfalchion_ffi.so"))
native.suggest_compilers(_pip_compilers())


class OperandKind:
    """The alternatives of C++'s AnyOperand. An enum's members would cost more to pass."""

    DENSE, SCALED, QUANTIZED, PACKED = range(4)
