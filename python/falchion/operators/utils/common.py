"""Arithmetic on sizes, and which frameworks are installed."""

from collections.abc import Iterable
from importlib.util import find_spec

__all__ = ["ceil_div", "is_jax_available", "is_numpy_available", "is_torch_available", "round_up", "tuple_to_string"]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    """The least multiple of `b` that is at least `a`."""
    return a + -a % b


def tuple_to_string(values: Iterable[int]) -> str:
    """(128, 64) gives "128x64"."""
    return "x".join(map(str, values))


def is_numpy_available() -> bool:
    return find_spec("numpy") is not None


def is_torch_available() -> bool:
    return find_spec("torch") is not None


def is_jax_available() -> bool:
    return find_spec("jax") is not None
