"""A mixture-of-experts layer."""

from falchion._ops.backends import is_intercepted, on_torch
from falchion._ops.call import call_on
from falchion._ops.linear import result_shape
from falchion._ops.operand import Operand
from falchion._ops.packed import packed_in
from falchion._ops.tensors import Tensor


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
    precision: str = "exact",
    swiglu_limit: float = 7.0,
    weights_on_input: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """For each row of `x` (..., K), the sum of its experts' results, each times its weight.

    Expert `e` is `linear(linear(x, gate_up[e], gate_up_bias[e], activation=activation), down[e], down_bias[e])`, with
    weights and biases as in `grouped_linear`. The sum is FP32, and is rounded once to `x`'s type.

    `swiglu_limit` is where "gpt_oss_swiglu" clamps. With `weights_on_input` a weight multiplies the expert's input and
    not its result, as in Llama 4. `precision` and `batch_invariant` are as in `linear`.

    `expert_ids` (int32 or int64) and `expert_weights` are (..., top_k). An id of -1 is skipped, whatever its weight.
    Any other that names no expert is an error on the CPU, and is skipped on a GPU.

    PyTorch's autograd follows the result to `x`, `expert_weights`, the biases and dense weights.
    """
    gate_up, down = packed_in(gate_up), packed_in(down)
    arguments = x, gate_up, down, expert_ids, expert_weights, activation, gate_up_bias, down_bias
    run = on_torch().moe if is_intercepted(*arguments) else run_moe
    return run(*arguments, precision, swiglu_limit, weights_on_input, batch_invariant)


def run_moe(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str | None,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    *options: object,
) -> Tensor:
    """`options` are the rest of `moe`'s arguments, in their order."""
    call = call_on("moe", "x", x)
    operands = call.tensor("x", x), *call.operand("gate_up", gate_up), *call.operand("down", down)
    choices = call.tensor("expert_ids", expert_ids), call.tensor("expert_weights", expert_weights)
    biases = call.tensor("gate_up_bias", gate_up_bias), call.tensor("down_bias", down_bias)
    out = call.empty(result_shape(x, down, None))
    call.run_with_workspace("moe", *operands, *choices, call.tensor("the result", out), activation, *biases, *options)
    return out
