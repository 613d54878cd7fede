"""The backward passes of `grouped_linear` and `moe`, on real tensors.

They compute again what the forward pass did not keep, and hold one dequantized stack of weights at a time. Only the
gradient of a dense weight waits for the device, to read the sizes of its groups.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from falchion._backends.torch.activations import activated, before_activation
from falchion._backends.torch.routes import Routes
from falchion._ops.linear import Options, run_grouped_linear
from falchion._ops.operand import Operand
from falchion._ops.packed import PackedWeight, unpack_plain
from falchion._ops.quantized import QuantizedTensor, run_dequantize
from falchion._ops.tensors import DType, Tensor


def values_of(operand: Operand, dtype: DType) -> Tensor:
    if isinstance(operand, PackedWeight):
        operand = unpack_plain(operand)
    return run_dequantize(operand, dtype) if isinstance(operand, QuantizedTensor) else operand.to(dtype)


class _Product(NamedTuple):
    """A `grouped_linear` with no activation."""

    x: Operand
    w: Operand
    bias: Tensor | None
    ends: Tensor

    def result(self, precision: str, batch_invariant: bool) -> Tensor:
        options = Options(None, precision, batch_invariant)
        return run_grouped_linear(self.x, self.w, self.ends, self.bias, options, torch.float32)

    def d_x(self, d: Tensor, dtype: DType | None = None) -> Tensor:
        return run_grouped_linear(d, values_of(self.w, d.dtype).mT, self.ends, None, Options(), dtype)

    def d_w(self, d: Tensor) -> Tensor:
        x, result = values_of(self.x, d.dtype), d.new_empty(self.w.shape)
        for group, (start, end) in enumerate(itertools.pairwise([0, *self.ends.tolist()])):
            torch.mm(d[start:end].T, x[start:end], out=result[group])
        return result

    def d_bias(self, d: Tensor) -> Tensor:
        sums = d.new_zeros(len(self.ends) + 1, d.shape[1], dtype=torch.float32)  # the last is of the rows in no group
        sums = sums.index_add_(0, self.groups(), d.float())[:-1]
        return sums if self.bias.ndim == 2 else sums.sum(0)  # type: ignore[union-attr]

    def groups(self) -> Tensor:
        rows = torch.arange(self.x.shape[0], dtype=torch.int32, device=self.ends.device)
        return torch.searchsorted(self.ends, rows, right=True)

    def parameters(self, d: Tensor, needs: Collection[str], w: str, bias: str) -> dict[str, Tensor]:
        """The gradients that are needed of the weight and the bias, by their names."""
        return {name: find(d) for name, find in ((w, self.d_w), (bias, self.d_bias)) if name in needs}


def grouped_gradients(d: Tensor, a: Any, needs: Collection[str]) -> Mapping[str, Tensor]:
    """`a` has the forward operator's arguments."""
    ends = a.offsets.clamp(0, len(d)).cummax(0).values  # as the kernels read them
    product = _Product(a.x, a.w, a.bias, ends)
    if a.activation:
        d = before_activation(d.float(), product.result(a.precision, a.batch_invariant), a.activation).to(d.dtype)
    return product.parameters(d, needs, "w", "bias") | ({"x": product.d_x(d)} if "x" in needs else {})


def moe_gradients(d: Tensor, a: Any, needs: Collection[str]) -> Mapping[str, Tensor]:
    """`a` has the forward operator's arguments."""
    routes, dtype = Routes(a.expert_ids, a.gate_up.shape[0]), d.dtype
    x, d_y, shares = routes.tokens(a.x), routes.tokens(d), routes.shares(a.expert_weights)
    first = _Product((x * shares).to(dtype) if a.weights_on_input else x, a.gate_up, a.gate_up_bias, routes.ends)
    z = first.result(a.precision, a.batch_invariant)
    second = _Product(activated(z, a.activation, a.swiglu_limit).to(dtype), a.down, a.down_bias, routes.ends)

    d_hidden = second.d_x(d_y, torch.float32)
    if not a.weights_on_input:
        # A share's gradient is d_y times the expert's result, which this finds with no third product.
        d_shares = (d_hidden * second.x).sum(1, keepdim=True)
        if a.down_bias is not None:
            biases = (
                a.down_bias if a.down_bias.ndim == 1 else a.down_bias[second.groups().clamp_(max=len(a.down_bias) - 1)]
            )
            d_shares += (d_y * biases.float()).sum(1, keepdim=True)
        d_hidden, d_y = d_hidden.mul_(shares), (d_y * shares).to(dtype)
    found = second.parameters(d_y, needs, "down", "down_bias")
    d_z = before_activation(d_hidden, z, a.activation, a.swiglu_limit).to(dtype)
    del d_hidden, z
    found |= first.parameters(d_z, needs, "gate_up", "gate_up_bias")
    if "x" in needs or a.weights_on_input:
        d_x = first.d_x(d_z, torch.float32)
        if a.weights_on_input:
            d_shares, d_x = (d_x * x).sum(1, keepdim=True), d_x * shares
        found["x"] = routes.summed(d_x).view(a.x.shape)
    return found | {"expert_weights": routes.unsorted(d_shares).view(a.expert_weights.shape)}
