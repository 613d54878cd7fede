"""Block-scaled low-precision operations for PyTorch and NumPy tensors, on Hopper GPUs and on the CPU."""

from falchion._linear import linear
from falchion._norm import rms_norm
from falchion._packed import PackedWeight, pack, unpack
from falchion._quantized import QuantizedTensor, dequantize, quantize

__all__ = ["PackedWeight", "QuantizedTensor", "dequantize", "linear", "pack", "quantize", "rms_norm", "unpack"]

# Pickles and tracebacks then name the public place, which will not move.
for _name in __all__:
    globals()[_name].__module__ = __name__
