"""The names of the `falchion` package."""

from falchion._ops.linear import grouped_linear, linear
from falchion._ops.moe import moe
from falchion._ops.norm import add_rms_norm, rms_norm
from falchion._ops.numeric import (
    BFloat16,
    Boolean,
    Float4E2M1FN,
    Float8E4M3FN,
    Float8E5M2,
    Float8E8M0FNU,
    Float16,
    Float32,
    Float64,
    Int8,
    Int16,
    Int32,
    Int64,
    Numeric,
    Uint4,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
)
from falchion._ops.packed import PackedWeight, pack, unpack
from falchion._ops.quantized import QuantizedTensor, Recipe, dequantize, quantize

__all__ = [
    "BFloat16",
    "Boolean",
    "Float4E2M1FN",
    "Float8E4M3FN",
    "Float8E5M2",
    "Float8E8M0FNU",
    "Float16",
    "Float32",
    "Float64",
    "Int8",
    "Int16",
    "Int32",
    "Int64",
    "Numeric",
    "PackedWeight",
    "QuantizedTensor",
    "Recipe",
    "Uint4",
    "Uint8",
    "Uint16",
    "Uint32",
    "Uint64",
    "add_rms_norm",
    "dequantize",
    "grouped_linear",
    "linear",
    "moe",
    "pack",
    "quantize",
    "rms_norm",
    "unpack",
]

# Help and tracebacks then name the public place.
for _name in __all__:
    globals()[_name].__module__ = "falchion"
