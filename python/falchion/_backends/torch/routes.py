"""The routing of `moe` in PyTorch's operations, none of which waits for the device."""

import torch

from falchion._ops.tensors import Tensor


class Routes:
    """A row for each of a token's choices, sorted by expert. Choices that name no expert come last, in no group."""

    def __init__(self, expert_ids: Tensor, experts: int) -> None:
        self._shape = expert_ids.shape
        ids = expert_ids.flatten().long()
        ids, self._order = torch.where(ids < 0, experts, ids).sort(stable=True)
        self._chosen = (ids < experts)[:, None]
        self.ends = torch.searchsorted(ids, torch.arange(experts, device=ids.device), right=True, out_int32=True)

    def tokens(self, x: Tensor) -> Tensor:
        """Each row's token."""
        return x.reshape(self._shape[:-1].numel(), x.shape[-1])[self._order // max(self._shape[-1], 1)]

    def shares(self, expert_weights: Tensor) -> Tensor:
        """Each row's weight, as an FP32 column."""
        return torch.where(self._chosen, expert_weights.flatten()[self._order, None].float(), 0)

    def unsorted(self, rows: Tensor) -> Tensor:
        """As (..., top_k, width), with zeros for the choices that name no expert."""
        rows = torch.empty_like(rows).index_copy_(0, self._order, torch.where(self._chosen, rows, 0))
        return rows.view(*self._shape, rows.shape[1])

    def summed(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows, in FP32 and in a fixed order."""
        return self.unsorted(rows).sum(-2, dtype=torch.float32)
