from dataclasses import dataclass
from typing import Any

from falchion.operators.arch import TargetSm

__all__ = ["CompiledArtifact"]


@dataclass
class CompiledArtifact:
    """What `Operator.compile` returns, and `Operator.run` takes."""

    compiled_obj: Any
    """For Falchion's own operators, a function of bare tensors and a stream that lists its kernels' names."""

    operator_obj: Any
    """The Operator that made it."""

    compiled_for: TargetSm | None
    """None on the CPU."""
