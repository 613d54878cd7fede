"""What autograd does with each operator.

The work of a backward pass is in operators too. Each takes the incoming gradient, so that a compiler cannot move it
into the forward pass and keep a dequantized weight alive until the backward one. A gradient that does not exist is an
error of the backward pass that reaches it, never a zero.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from falchion._backends.torch import operators
from falchion._backends.torch.activations import before_activation
from falchion._backends.torch.grouped_backward import grouped_gradients, moe_gradients, values_of
from falchion._backends.torch.library import Operator, save, saved
from falchion._ops.linear import Options, result_shape, run_linear
from falchion._ops.norm_backward import gradients
from falchion._ops.operand import Operand
from falchion._ops.tensors import Tensor


def _refuse(d_out: Tensor, operation: str, shape: Sequence[int]) -> NoReturn:
    raise NotImplementedError(
        f"{operation}: there is no backward pass, but an argument of shape {tuple(shape)} requires a gradient; "
        "detach or freeze it, or call under torch.no_grad()"
    )


# A compiler traces the backward pass even if it will never run, so the error has to wait inside an operator.
_no_gradient = Operator(
    "no_gradient(Tensor d_out, str operation, SymInt[] shape) -> Tensor",
    _refuse,
    lambda d_out, operation, shape: d_out.new_empty(shape),
)

# A zero that autograd takes to depend on `source`. Added to a result, it stands for a dependence that has no gradient.
depend = Operator(
    "depend(Tensor source, str operation) -> Tensor",
    lambda source, operation: source.new_full((), -0.0, dtype=torch.float32),
    lambda source, operation: source.new_empty((), dtype=torch.float32),
)


class Overwritten(torch.autograd.Function):  # type: ignore[misc]
    """Makes a tensor the result of `source`, a zero from `depend`, and touches no memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(d), d.new_zeros((), dtype=torch.float32)


def _without_gradient(operator: Operator, name: str | None = None) -> None:
    def setup(ctx: Any, arguments: Any, output: Any) -> None:
        ctx.operation = name or getattr(arguments, "operation", operator.name)

    def backward(ctx: Any, d_out: Any, *_: Any) -> dict[str, Tensor]:
        d_out = d_out[0] if isinstance(d_out, list) else d_out
        return {needs: _no_gradient(d_out, ctx.operation, shape) for needs, shape in ctx.needs.items()}

    operator.differentiate(setup, backward)


def _dense(d: Tensor | None) -> Any:
    """Autograd passes gradients in forms that an argument may not have."""
    return None if d is None else (d if d.layout == torch.strided else d.to_dense()).resolve_neg()


def _norm_gradients(*arguments: Any) -> list[Tensor]:
    """That of x; of the residual, if its type is another; and of the weight, if it is wanted."""
    *inputs, of_weight = arguments
    d_x, d_residual, d_weight = gradients(*inputs, of_weight=of_weight)
    return [d_x] + [d_residual] * (d_residual is not d_x) + [d_weight] * (d_weight is not None)


def _fake_norm_gradients(total: Tensor, weight: Tensor | None, *rest: Any) -> list[Tensor]:
    *_, d_out, _, of_weight = rest
    likes = [d_out] + [total] * (total.dtype != d_out.dtype) + [weight] * of_weight
    return [like.new_empty(like.shape) for like in likes if like is not None]


_rms_norm_backward = Operator(
    "rms_norm_backward(Tensor total, Tensor? weight, float eps, float weight_offset, Tensor d_out, Tensor? d_total, "
    "bool of_weight) -> Tensor[]",
    _norm_gradients,
    _fake_norm_gradients,
)


def _setup_norm(ctx: Any, a: Any, output: Any) -> None:
    total = a.x if torch.is_tensor(output) else output[1]
    save(ctx, total=total, weight=a.weight, eps=a.eps, offset=a.weight_offset)
    ctx.set_materialize_grads(False)


def _norm_backward(ctx: Any, d_out: Tensor | None, d_total: Tensor | None = None) -> dict[str, Tensor]:
    if d_out is None:
        return {"x": d_total, "residual": d_total}
    a, of_weight = saved(ctx), "weight" in ctx.needs
    found = list(_rms_norm_backward(a.total, a.weight, a.eps, a.offset, _dense(d_out), _dense(d_total), of_weight))
    return {"weight": found.pop() if of_weight else None, "x": found[0], "residual": found[-1]}


def _setup_quantized_sum(ctx: Any, arguments: Any, output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[:2])
    ctx.set_materialize_grads(False)


def _through_activation(
    d_out: Tensor, x: Operand, w: Operand, bias: Tensor | None, activation: str, precision: str, invariant: bool
) -> Tensor:
    """The gradient before the activation, whose input is computed again, in FP32 as the forward pass had it."""
    z = run_linear(x, w, bias, Options(None, precision, invariant), torch.float32)
    return before_activation(d_out.float(), z, activation).to(d_out.dtype).contiguous()


def _times_operand(d: Tensor, operand: Operand) -> Tensor:
    """`d @ operand` in the type of `d`, with the operand's leading axes as one."""
    values = values_of(operand, d.dtype)
    out = d.new_empty(len(d), values.shape[-1])
    if d._is_zerotensor():  # which a product with out= refuses
        return out.zero_()
    return torch.mm(d, values.reshape(d.shape[1], out.shape[1]), out=out)  # autocast leaves a call with out= alone


_activation_backward = Operator(
    "activation_backward(Tensor d_out, Operand x, Operand w, Tensor? bias, str activation, str precision, "
    "bool batch_invariant) -> Tensor",
    _through_activation,
    lambda d_out, x, w, *_: d_out.new_empty(result_shape(d_out, w, None)),
)
_linear_backward = Operator(
    "linear_backward(Tensor d, Operand operand) -> Tensor",
    _times_operand,
    lambda d, operand: d.new_empty(d.shape[0], operand.shape[-1]),
)


def _setup_linear(ctx: Any, a: Any, output: Tensor) -> None:
    ctx.dense = {name for name in ("x", "w") if name in ctx.needs and torch.is_tensor(getattr(a, name))}
    x = a.x if a.activation or "w" in ctx.dense else None
    save(ctx, x=x, w=a.w, bias=a.bias, options=Options(a.activation, a.precision, a.batch_invariant))


def _linear_gradients(ctx: Any, d: Tensor) -> dict[str, Tensor]:
    a, d, found = saved(ctx), _dense(d), {}
    if a.options.activation:
        d = _activation_backward(d, a.x, a.w, a.bias, *a.options)
    rows = d.reshape(math.prod(d.shape[:-1]), d.shape[-1])
    if "x" in ctx.dense:
        d_x = _linear_backward(rows, a.w)
        found["x"] = d_x.view(*d.shape[:-1], d_x.shape[1])
    if "w" in ctx.dense:
        found["w"] = _linear_backward(rows.T, a.x)
    if "bias" in ctx.needs:
        found["bias"] = rows.sum(0, dtype=torch.float32)
    return found


def _differentiate_whole(operator: Operator, find: Callable[..., Mapping[str, Tensor]]) -> None:
    """With one operator that takes the result's gradient, the names of those that are needed, and every argument."""

    def run(d: Tensor, needs: str, *values: Any) -> list[Tensor]:
        a = dict(zip(operator.names, values, strict=True))
        found = find(d.new_zeros(d.shape) if d._is_zerotensor() else d, SimpleNamespace(**a), needs.split())
        return [found[name].to(a[name].dtype).contiguous() for name in needs.split()]

    def fake(d: Tensor, needs: str, *values: Any) -> list[Tensor]:
        likes = (values[operator.names.index(name)] for name in needs.split())
        return [like.new_empty(like.shape) for like in likes]

    def setup(ctx: Any, a: Any, output: Tensor) -> None:
        ctx.dense = [name for name in operator.names if name in ctx.needs and torch.is_tensor(getattr(a, name))]
        save(ctx, **vars(a))

    def gradients(ctx: Any, d: Tensor) -> dict[str, Tensor]:
        if not ctx.dense:
            return {}
        a = vars(saved(ctx))
        found = backward(_dense(d), " ".join(ctx.dense), *(a[name] for name in operator.names))
        return dict(zip(ctx.dense, found, strict=True))

    backward = Operator(f"{operator.name}_backward(Tensor d, str needs, {operator.parameters}) -> Tensor[]", run, fake)
    operator.differentiate(setup, gradients)
    _without_gradient(backward, f"the second derivative of {operator.name}")


def _not_followed(ctx: Any, arguments: Any, output: Any) -> None:
    ctx.mark_non_differentiable(*([output] if torch.is_tensor(output) else output))


operators.rms_norm.differentiate(_setup_norm, _norm_backward)
operators.add_rms_norm.differentiate(_setup_norm, _norm_backward)
operators.add_rms_norm_quantized.differentiate(_setup_quantized_sum, lambda ctx, *d: {"x": d[2], "residual": d[2]})
operators.linear.differentiate(_setup_linear, _linear_gradients)
_differentiate_whole(operators.grouped_linear, grouped_gradients)
_differentiate_whole(operators.moe, moe_gradients)
for _operator in depend, _no_gradient:
    _without_gradient(_operator)
_without_gradient(_rms_norm_backward, "the second derivative of rms_norm")
_without_gradient(_activation_backward, "the second derivative of linear")
_without_gradient(_linear_backward, "the second derivative of linear")
# `calls` ties these results to their sources with `depend`.
for _name in "rms_norm_quantized", "linear_quantized", "quantize", "dequantize", "pack", "unpack", "unpack_integers":
    getattr(operators, _name).differentiate(_not_followed, lambda ctx, *_: {})
