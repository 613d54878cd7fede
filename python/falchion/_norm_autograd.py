"""The norms as PyTorch's autograd sees them. Only their input is saved: the backward pass works out the rest again."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from falchion._native import native
from falchion._norm import add_rms_norm, rms_norm
from falchion._quantized import Recipe
from falchion._tensors import Tensor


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


class RmsNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
        out = rms_norm(x, weight, eps, weight_offset=weight_offset)
        ctx.save_for_backward(x, weight)
        ctx.numbers = eps, weight_offset
        return out

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        eps, weight_offset = ctx.numbers
        d_x, _, d_weight = gradients(x, weight, eps, weight_offset, d_out, of_weight=ctx.needs_input_grad[1])
        return d_x, d_weight, None, None


class AddRmsNorm(torch.autograd.Function):  # type: ignore[misc]
    """A quantized result is no tensor, so autograd passes it through and follows the total alone."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor,
        weight: Tensor | None,
        eps: float,
        weight_offset: float,
        quantize: str | Recipe | None,
    ) -> tuple[Tensor, Tensor]:
        out, total = add_rms_norm(x, residual, weight, eps, weight_offset=weight_offset, quantize=quantize)
        if quantize is None:
            ctx.save_for_backward(total, weight)
        ctx.numbers = eps, weight_offset
        ctx.set_materialize_grads(False)
        return out, total

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, d_out: Tensor | None, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_out is None:
            return d_total, d_total, None, None, None, None
        total, weight = ctx.saved_tensors
        eps, weight_offset = ctx.numbers
        found = gradients(total, weight, eps, weight_offset, d_out, d_total, of_weight=ctx.needs_input_grad[2])
        return *found, None, None, None
