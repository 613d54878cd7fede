"""Names for element types that belong to no framework."""

from typing import ClassVar

import ml_dtypes  # noqa: F401  (teaches NumPy the names of the narrow types)
import numpy as np

_by_name: dict[str, "type[Numeric]"] = {}


class Numeric:
    """The base of the type names. The classes themselves are the values: pass `Float16`, not `Float16()`."""

    width: ClassVar[int]
    """Bits in one element."""

    _name: ClassVar[str]
    """What NumPy calls the type."""

    def __init_subclass__(cls, name: str, width: int) -> None:
        cls._name, cls.width, cls.__module__ = name, width, "falchion"
        _by_name[name] = cls


# fmt: off
class Float64(Numeric, name="float64", width=64): ...
class Float32(Numeric, name="float32", width=32): ...
class Float16(Numeric, name="float16", width=16): ...
class BFloat16(Numeric, name="bfloat16", width=16): ...
class Float8E4M3FN(Numeric, name="float8_e4m3fn", width=8): ...
class Float8E5M2(Numeric, name="float8_e5m2", width=8): ...
class Float8E8M0FNU(Numeric, name="float8_e8m0fnu", width=8): ...
class Float4E2M1FN(Numeric, name="float4_e2m1fn", width=4): ...
class Int64(Numeric, name="int64", width=64): ...
class Int32(Numeric, name="int32", width=32): ...
class Int16(Numeric, name="int16", width=16): ...
class Int8(Numeric, name="int8", width=8): ...
class Uint64(Numeric, name="uint64", width=64): ...
class Uint32(Numeric, name="uint32", width=32): ...
class Uint16(Numeric, name="uint16", width=16): ...
class Uint8(Numeric, name="uint8", width=8): ...
class Uint4(Numeric, name="uint4", width=4): ...
class Boolean(Numeric, name="bool", width=1): ...
# fmt: on


def spelling_of(dtype: object) -> str:
    """NumPy's name for a type of Falchion's, PyTorch's, NumPy's or JAX's. Anything else is spelled as it prints."""
    if isinstance(dtype, type):
        return getattr(dtype, "_name", "Numeric") if issubclass(dtype, Numeric) else np.dtype(dtype).name
    return str(dtype).removeprefix("torch.").removesuffix("_x2").removesuffix("x2")


def find_numeric(dtype: object) -> type[Numeric] | None:
    return _by_name.get(spelling_of(dtype))


def numeric_of(operation: str, name: str, dtype: object) -> type[Numeric]:
    if found := find_numeric(dtype):
        return found
    raise TypeError(f"{operation}: {name} is {spelling_of(dtype)}, which is not an element type that Falchion knows")
