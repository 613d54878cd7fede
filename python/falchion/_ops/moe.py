"""A mixture-of-experts layer."""

from falchion._ops.linear import Operand, export_operand, result_shape, run_with_workspace
from falchion._ops.native import native
from falchion._ops.tensors import Tensor, export, framework_of, needs_gradient
from falchion._ops.tracing import is_torch, is_traced, on_torch


def moe(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str | None = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """For each row of `x` (..., K), the sum of its experts' results, each times its weight.

    Expert `e` is `linear(linear(x, gate_up[e], gate_up_bias[e], activation=activation), down[e], down_bias[e])`, with
    weights and biases as in `grouped_linear`. The sum is FP32, and is rounded once to `x`'s type.

    `expert_ids` (int32 or int64) and `expert_weights` are (..., top_k). An id of -1 is skipped, whatever its weight.
    Any other that names no expert is an error on the CPU, and is skipped on a GPU.

    There is no gradient: a backward pass that reaches this call raises an error.
    """
    if is_traced(x) or (needs_gradient(x, gate_up, down, expert_weights, gate_up_bias, down_bias) and is_torch(x)):
        return on_torch().moe(x, gate_up, down, expert_ids, expert_weights, activation, gate_up_bias, down_bias)
    framework = framework_of("moe", "x", x)
    weights = (*export_operand("moe", "gate_up", gate_up), *export_operand("moe", "down", down))
    out = framework.empty(x, result_shape(x, down, None))
    arguments = (
        export("moe", "x", x),
        *weights,
        export("moe", "expert_ids", expert_ids),
        export("moe", "expert_weights", expert_weights),
        export("moe", "the result", out, True),
        activation,
        export("moe", "gate_up_bias", gate_up_bias),
        export("moe", "down_bias", down_bias),
    )
    run_with_workspace(native.moe, arguments, x)
    return out
