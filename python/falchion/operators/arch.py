import enum
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

__all__ = ["ArchPortability", "TargetSm"]


class ArchPortability(enum.Enum):
    """Where else code for a compute capability runs. The values are the suffixes of targets."""

    Portable = ""
    FamilyPortable = "f"
    ArchConditional = "a"


_FIRST_CC = {ArchPortability.Portable: 0, ArchPortability.ArchConditional: 90, ArchPortability.FamilyPortable: 100}


@dataclass(init=False, repr=False, unsafe_hash=True)
class TargetSm:
    """A compute capability, as in `TargetSm("90a")`. `TargetSm(cc=90)` means all that such a GPU can do."""

    cc: int
    portability: ArchPortability

    def __init__(
        self, sm_str: str | None = None, *, cc: int | None = None, portability: ArchPortability | None = None
    ) -> None:
        if sm_str is not None and cc is None and portability is None:
            match = re.fullmatch(r"(?:sm_?)?(0|[0-9]{2,3})([af]?)", str(sm_str))
            if not match:
                raise ValueError(f"TargetSm: a target is written like '80', '90a' or '100f', but this is {sm_str!r}")
            self.cc, self.portability = int(match[1]), ArchPortability(match[2])
        elif sm_str is None and isinstance(cc, int):
            self.cc = cc
            self.portability = portability or ArchPortability("a" if cc >= 90 else "")
        else:
            raise ValueError("TargetSm: give either a string such as '90a', or an integer cc")
        if self.cc < _FIRST_CC[self.portability]:
            raise ValueError(f"TargetSm: there is no '{self}'; such targets begin at {_FIRST_CC[self.portability]}")

    @classmethod
    def ensure(cls, value: "TargetSm | str | None") -> "TargetSm | None":
        return None if value is None else _as_target(value)

    @staticmethod
    def get_supported_targets(design: Any, operands: Any) -> "list[TargetSm]":
        """Those that have the design's instruction, and its tile scheduler if it names one."""
        if getattr(design, "mma_instruction_type", None) is None:
            raise ValueError(f"get_supported_targets: the design must have an mma_instruction_type, but is {design!r}")
        parts = filter(None, (design.mma_instruction_type, getattr(design, "tile_scheduler", None)))
        return TargetSm.intersect_supported_targets([part.supported_targets(design, operands) for part in parts])

    @staticmethod
    def intersect_supported_targets(target_groups: "list[list[TargetSm]]") -> "list[TargetSm]":
        """The targets in any of the lists that can run code for every list."""
        named = dict.fromkeys(itertools.chain(*target_groups))
        return [target for target in named if all(map(target.supports_operators_from, target_groups))]

    @property
    def major(self) -> int:
        return self.cc // 10

    @property
    def minor(self) -> int:
        return self.cc % 10

    def is_portable_to(self, other: "TargetSm | str") -> bool:
        """Whether code for this target serves `other`."""
        target = _as_target(other)
        if self.portability is ArchPortability.ArchConditional:
            return self == target
        return self.cc <= target.cc and (self.portability is ArchPortability.Portable or self.major == target.major)

    def supports_operators_from(self, operator_targets: Iterable["TargetSm | str"]) -> bool:
        return any(_as_target(target).is_portable_to(self) for target in operator_targets)

    def __str__(self) -> str:
        return f"{self.cc}{self.portability.value}"

    def __repr__(self) -> str:
        return f"TargetSm('{self}')"


def _as_target(value: TargetSm | str) -> TargetSm:
    if not isinstance(value, (TargetSm, str)):
        raise TypeError(f"TargetSm: a target must be a TargetSm or a str such as '90a', but is {type(value).__name__}")
    return TargetSm(value) if isinstance(value, str) else value
