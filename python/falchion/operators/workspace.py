"""Scratch memory that the caller lends to an operator."""

from dataclasses import dataclass

from falchion._ops.tensors import Tensor

__all__ = ["AllocationRequirement", "Workspace"]


@dataclass
class Workspace:
    data: Tensor
    """A contiguous tensor of any type, on the device of the arguments; or the address of `get_workspace_size` bytes."""

    leading_zero_bytes: int = 0
    alignment_bytes: int = 1
    """Falchion's operators need neither zeros nor alignment."""


class AllocationRequirement(int):
    """A size in bytes, and the alignment that the allocation needs."""

    ptr_alignment: int

    def __new__(cls, size_bytes: int, ptr_alignment: int = 1) -> "AllocationRequirement":
        requirement = super().__new__(cls, size_bytes)
        requirement.ptr_alignment = ptr_alignment
        return requirement

    @property
    def size_bytes(self) -> int:
        return int(self)

    @classmethod
    def empty(cls) -> "AllocationRequirement":
        return cls(0)
