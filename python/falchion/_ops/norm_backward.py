"""The norms' backward pass. It needs only their input, and works out the rest again."""

import torch

from falchion._ops.native import native
from falchion._ops.tensors import Tensor


def gradients(
    total: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    d_out: Tensor,
    d_total: Tensor | None = None,
    *,
    of_weight: bool = True,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Those of x, the residual and the weight. The first two are one tensor where their types are the same."""
    d_x = d_out.new_empty(d_out.shape)
    d_residual = None if total.dtype == d_out.dtype else total.new_empty(total.shape)
    d_weight = workspace = None
    if of_weight and weight is not None:
        d_weight = weight.new_empty(weight.shape)
        workspace = total.new_empty(native.rms_norm_backward_workspace_bytes(total), dtype=torch.uint8)
    incoming = (d if d is None else d.resolve_neg() for d in (d_out, d_total))
    native.rms_norm_backward(total, weight, eps, weight_offset, *incoming, d_x, d_residual, d_weight, workspace)
    return d_x, d_x if d_residual is None else d_residual, d_weight
