"""The norms' backward pass. It needs only their input, and works out the rest again."""

from falchion._ops.call import call_on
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
    call = call_on("rms_norm_backward", "x", total)
    inputs = call.tensor("x", total), call.tensor("weight", weight), eps, weight_offset
    incoming = call.tensor("d_out", d_out), call.tensor("d_total", d_total)
    d_x = call.empty_like("d_out", d_out)
    d_residual = None if total.dtype == d_out.dtype else call.empty_like("x", total)
    d_weight = workspace = None
    if of_weight and weight is not None:
        d_weight = call.empty_like("weight", weight)
        workspace = call.workspace(native.rms_norm_backward_workspace_bytes(inputs[0]))
    call.run("rms_norm_backward", *inputs, *incoming, d_x, d_residual, d_weight, workspace)
    return d_x, d_x if d_residual is None else d_residual, d_weight
