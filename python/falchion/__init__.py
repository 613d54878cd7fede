"""Block-scaled low-precision operations for PyTorch, NumPy and JAX tensors, on NVIDIA GPUs and on the CPU."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from falchion._public import *  # noqa: F403

    __version__: str
else:
    # The native library's bindings import PyTorch, which takes seconds, so they load at the first use of a name.

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            from importlib.metadata import version

            return version("falchion")
        if name == "__all__" or not (name.startswith("_") or find_spec(f"falchion.{name}")):
            from falchion import _public

            globals().update({each: getattr(_public, each) for each in _public.__all__}, __all__=_public.__all__)
        if name not in globals():
            raise AttributeError(f"module 'falchion' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
