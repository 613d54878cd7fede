from falchion.operators.utils import common, device, dtype, layout, tensor

__all__ = ["common", "device", "dtype", "layout", "tensor"]
