from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from falchion._ops.tensors import Tensor

Shapes: TypeAlias = Sequence[tuple[int, int]]
"""N by K for weights, or rows by width."""


@dataclass(frozen=True)
class Measurement:
    shape: tuple[int, ...]
    microseconds: dict[str, float]
    """Falchion's time, then its rivals'."""

    case: str = ""
    """What else tells it from the others of its suite."""

    def speed_up(self, rival: str) -> float:
        return self.microseconds[rival] / self.microseconds["falchion"]


@dataclass(frozen=True)
class Figure:
    """One quantity of a whole model."""

    case: str
    unit: str
    values: dict[str, float]
    """The model's that the others are compared with, and then theirs."""


def sample_rows(tensor: Tensor, most: int = 16) -> list[int]:
    """Rows from the first to the last, for a check whose reference would take longer than the race."""
    return sorted({(len(tensor) - 1) * i // (most - 1) for i in range(most)})


def check(operation: str, result: Tensor, expected: Tensor, tolerance: float) -> None:
    """A wrong result is never timed."""
    error = float((result.float() - expected.float()).norm() / expected.float().norm())
    if not error <= tolerance:
        raise RuntimeError(f"bench: {operation} has a relative error of {error:.3g}, which is over {tolerance}")
