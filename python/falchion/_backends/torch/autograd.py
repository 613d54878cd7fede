"""What autograd does with each operator of `_torch_ops`, whose arguments the indices here count.

The work of a backward pass is in operators too. Each takes the incoming gradient, so that a compiler cannot move it
into the forward pass and keep a dequantized weight alive until the backward one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd.function import once_differentiable

from falchion._backends.torch.operators import OPERAND, define, implementations, unflatten
from falchion._ops.linear import linear, result_shape
from falchion._ops.norm_backward import gradients
from falchion._ops.packed import PackedWeight, unpack_plain
from falchion._ops.quantized import QuantizedTensor, dequantize
from falchion._ops.tensors import Tensor
from falchion._ops.tracing import is_traced

_aten = torch.ops.aten
_recorded: dict[str, Callable[..., Any]] = {}


def call(name: str, *arguments: Any) -> Any:
    """Runs an operator. An eager call goes round the dispatcher, which would double its cost on the host."""
    if any(is_traced(argument) for argument in arguments if isinstance(argument, torch.Tensor)):
        return getattr(torch.ops.falchion, name).default(*arguments)
    return (_recorded if torch.is_grad_enabled() else implementations)[name](*arguments)


def _differentiate(name: str, setup: Callable[..., None], backward: Callable[..., Any]) -> None:
    backward = once_differentiable(backward)
    torch.library.register_autograd(f"falchion::{name}", backward, setup_context=setup)
    run = implementations[name]

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        setup(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    _recorded[name] = function.apply


def _save(ctx: Any, values: Sequence[Any]) -> None:
    """PyTorch refuses to save a tensor that was made in inference mode, as a frozen weight may have been."""
    saved = [torch.is_tensor(value) and not value.is_inference() for value in values]
    ctx.save_for_backward(*(value if is_saved else None for value, is_saved in zip(values, saved, strict=True)))
    ctx.others = [None if is_saved else value for value, is_saved in zip(values, saved, strict=True)]


def _saved(ctx: Any) -> list[Any]:
    return [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)]


def _norm_gradients(*arguments: Any) -> list[Tensor]:
    """That of x; of the residual, if its type is another; and of the weight, if it is wanted."""
    d_x, d_residual, d_weight = gradients(*arguments[:-1], of_weight=arguments[-1])
    return [d_x] + [d_residual] * (d_residual is not d_x) + [d_weight] * (d_weight is not None)


def _fake_norm_gradients(total: Tensor, weight: Tensor | None, *rest: Any) -> list[Tensor]:
    *_, d_out, _, of_weight = rest
    likes = [d_out] + [total] * (total.dtype != d_out.dtype) + [weight] * of_weight
    return [like.new_empty(like.shape) for like in likes if like is not None]


define(
    "rms_norm_backward(Tensor total, Tensor? weight, float eps, float weight_offset, Tensor d_out, Tensor? d_total, "
    "bool of_weight) -> Tensor[]",
    _norm_gradients,
    _fake_norm_gradients,
)


def _setup_norm(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.numbers = inputs[2:]


def _norm_backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    of_weight = ctx.needs_input_grad[1]
    found = call("rms_norm_backward", *ctx.saved_tensors, *ctx.numbers, d_out, None, of_weight)
    return found[0], found[-1] if of_weight else None, None, None


def _setup_add_norm(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(output[1], inputs[2])
    ctx.numbers = inputs[3:]
    ctx.set_materialize_grads(False)


def _add_norm_backward(ctx: Any, d_out: Tensor | None, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return d_total, d_total, None, None, None
    of_weight = ctx.needs_input_grad[2]
    found = call("rms_norm_backward", *ctx.saved_tensors, *ctx.numbers, d_out, d_total, of_weight)
    d_weight = found.pop() if of_weight else None
    return found[0], found[-1], d_weight, None, None


def _setup_quantized_sum(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[:2])
    ctx.set_materialize_grads(False)


_differentiate("rms_norm", _setup_norm, _norm_backward)
_differentiate("add_rms_norm", _setup_add_norm, _add_norm_backward)
_differentiate("add_rms_norm_quantized", _setup_quantized_sum, lambda ctx, *d: (d[2], d[2], *[None] * 7))


def _through_activation(d_out: Tensor, *arguments: Any) -> Tensor:
    """The gradient before the activation, whose input is computed again, in FP32 as the forward pass had it."""
    bias, activation, precision, invariant = arguments[12:]
    x, w = unflatten(arguments), unflatten(arguments[6:])
    z = linear(x, w, bias, precision=precision, batch_invariant=invariant, out_dtype=torch.float32)
    d, gate, up = d_out.float(), z[..., 0::2], z[..., 1::2]
    if activation == "relu":
        d_z = _aten.threshold_backward(d, z, 0)
    elif activation == "silu":
        d_z = _aten.silu_backward(d, z)
    elif activation in ("gelu", "gelu_tanh"):
        d_z = _aten.gelu_backward(d, z, approximate="none" if activation == "gelu" else "tanh")
    elif activation == "swiglu":
        d_z = torch.stack((_aten.silu_backward(d * up, gate), d * _aten.silu(gate)), -1)
    elif activation == "gpt_oss_swiglu":
        scaled = 1.702 * gate.clamp(max=7)
        d_gate = _aten.silu_backward(d * (up.clamp(-7, 7) + 1), scaled) * (gate <= 7)
        d_z = torch.stack((d_gate, d * _aten.silu(scaled) / 1.702 * (up.abs() <= 7)), -1)
    else:
        raise NotImplementedError(f"linear: there is no gradient through the activation '{activation}'")
    return d_z.reshape(z.shape).to(d_out.dtype).contiguous()


def _times_operand(d: Tensor, *arguments: Any) -> Tensor:
    """`d @ operand` in the type of `d`, with the operand's leading axes as one."""
    operand = unflatten(arguments)
    if isinstance(operand, PackedWeight):
        operand = unpack_plain(operand)
    values = dequantize(operand, d.dtype) if isinstance(operand, QuantizedTensor) else operand.to(d.dtype)
    out = d.new_empty(len(d), values.shape[-1])
    return torch.mm(d, values.reshape(d.shape[1], out.shape[1]), out=out)  # autocast leaves a call with out= alone


define(
    f"activation_backward(Tensor d_out, {OPERAND.format('x')}, {OPERAND.format('w')}, Tensor? bias, str activation, "
    "str precision, bool batch_invariant) -> Tensor",
    _through_activation,
    lambda d_out, *arguments: d_out.new_empty(result_shape(d_out, unflatten(arguments[6:]), None)),
)
define(
    f"linear_backward(Tensor d, {OPERAND.format('operand')}) -> Tensor",
    _times_operand,
    lambda d, *arguments: d.new_empty(d.shape[0], unflatten(arguments).shape[-1]),
)


def _setup_linear(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.dense = inputs[3] is None, inputs[9] is None
    needs_x = inputs[13] is not None or ctx.needs_input_grad[6]
    _save(ctx, inputs[:16] if needs_x else (*[None] * 6, *inputs[6:16]))


def _linear_backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
    saved, needed = _saved(ctx), ctx.needs_input_grad
    if saved[13] is not None:
        d = call("activation_backward", d, *saved)
    rows = d.reshape(math.prod(d.shape[:-1]), d.shape[-1])
    found: list[Tensor | None] = [None] * 17
    if needed[0] and ctx.dense[0]:
        d_x = call("linear_backward", rows, *saved[6:12])
        found[0] = d_x.view(*d.shape[:-1], d_x.shape[1])
    if needed[6] and ctx.dense[1]:
        found[6] = call("linear_backward", rows.T, *saved[:6])
    if needed[12]:
        found[12] = rows.sum(0, dtype=torch.float32)
    return tuple(found)


_differentiate("linear", _setup_linear, _linear_backward)


def _refuse(d_out: Tensor, operation: str, shape: Sequence[int]) -> NoReturn:
    raise NotImplementedError(
        f"{operation}: there is no backward pass, but an argument of shape {tuple(shape)} requires a gradient; "
        "detach or freeze it, or call under torch.no_grad()"
    )


# A compiler traces the backward pass even if it will never run, so the error has to wait inside an operator.
define(
    "no_gradient(Tensor d_out, str operation, SymInt[] shape) -> Tensor",
    _refuse,
    lambda d_out, operation, shape: d_out.new_empty(shape),
)


def _without_gradient(name: str) -> None:
    def setup(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.shapes = [value.shape if getattr(value, "requires_grad", False) else None for value in inputs]

    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(shape if shape is None else call("no_gradient", d_out, name, shape) for shape in ctx.shapes)

    _differentiate(name, setup, backward)


def _not_followed(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.mark_non_differentiable(*([output] if torch.is_tensor(output) else output))


for _name in "grouped_linear", "moe":
    _without_gradient(_name)
for _name in "rms_norm_quantized", "linear_quantized", "quantize", "dequantize", "pack", "unpack":
    _differentiate(_name, _not_followed, lambda ctx, *_: (None,) * len(ctx.needs_input_grad))
