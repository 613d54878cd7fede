"""How a model's own module lays out a parameter that one of ours takes over."""

from typing import NamedTuple

from falchion._ops.tensors import Tensor


class Source(NamedTuple):
    name: str
    """Of our parameter, which is (..., N, K), or (..., N) for a bias."""
    transposed: bool = False
    """Theirs is (..., K, N)."""
    halves: bool = False
    """Theirs has all gate rows and then all up rows, where ours takes them in turn."""

    @property
    def is_bias(self) -> bool:
        return self.name.endswith("bias")

    def shape(self, theirs: Tensor) -> tuple[int, ...]:
        shape = tuple(theirs.shape)
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    def arranged(self, theirs: Tensor) -> Tensor:
        """Ours, from theirs or from one expert's share of it."""
        return self._shuffled(theirs.mT if self.transposed else theirs, (2, -1))

    def restored(self, ours: Tensor) -> Tensor:
        theirs = self._shuffled(ours, (-1, 2))
        return theirs.mT if self.transposed else theirs

    def _shuffled(self, tensor: Tensor, sizes: tuple[int, int]) -> Tensor:
        rows = tensor.ndim - (1 if self.is_bias else 2)
        return (
            tensor.unflatten(rows, sizes).transpose(rows, rows + 1).flatten(rows, rows + 1) if self.halves else tensor
        )


Source.__module__ = "falchion.torch._swap"  # where pickles find it
