from falchion.operators.utils import tensor

__all__ = ["tensor"]
