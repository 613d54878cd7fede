"""Tensor-core instructions, as values for a design's `mma_instruction_type`."""

from typing import ClassVar

from falchion.operators.arch import TargetSm

__all__ = ["AmpereMma", "BlackwellTcgen05Mma", "HopperWgmma", "MmaInstruction"]


class _NamedInPtx(type):
    """An instruction equals its name in PTX."""

    ptx_name: str

    def __eq__(cls, other: object) -> bool:
        return cls is other or (isinstance(other, str) and other == cls.ptx_name)

    def __hash__(cls) -> int:
        return hash(cls.ptx_name)


class MmaInstruction(metaclass=_NamedInPtx):
    """The classes themselves are the values."""

    ptx_name: ClassVar[str] = ""
    _TARGETS: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def supported_targets(cls, design: object = None, operands: object = None) -> list[TargetSm]:
        """The earliest target of each family that has the instruction."""
        return [TargetSm(target) for target in cls._TARGETS]


class AmpereMma(MmaInstruction):
    ptx_name = "mma.sync"
    _TARGETS = ("80",)


class HopperWgmma(MmaInstruction):
    ptx_name = "wgmma"
    _TARGETS = ("90a",)


class BlackwellTcgen05Mma(MmaInstruction):
    """None of Falchion's operators uses it."""

    ptx_name = "tcgen05.mma"
    _TARGETS = ("100f", "110f")
