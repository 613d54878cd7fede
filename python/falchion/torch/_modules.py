"""The norm, the linear layer and the experts as modules."""

from typing import Any

import torch

from falchion._ops.formats import GPT_OSS_LIMIT
from falchion._ops.linear import linear
from falchion._ops.moe import moe
from falchion._ops.norm import rms_norm
from falchion._ops.operand import Operand
from falchion._ops.packed import packed_in
from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import DType, Tensor
from falchion.torch._state import PackedModule, dtype_beside
from falchion.torch._weight import WIDE, PackedTensor

_PRECISIONS = "exact", "fast", "fp8"
_is_exporting = torch.compiler.is_exporting
_is_autocasting = torch._C._is_any_autocast_enabled


class RMSNorm(torch.nn.Module):  # type: ignore[misc]
    """`falchion.rms_norm` along a last axis of `width`. `weight + weight_offset` starts as 1."""

    def __init__(
        self, width: int, eps: float = 1e-6, weight_offset: float = 0.0, device: Any = None, dtype: DType | None = None
    ) -> None:
        super().__init__()
        self.width, self.eps, self.weight_offset = width, eps, weight_offset
        self.weight = torch.nn.Parameter(torch.empty(width, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        return f"{self.width}, eps={self.eps}" + (f", weight_offset={self.weight_offset}" if self.weight_offset else "")


class Linear(PackedModule, torch.nn.Linear):  # type: ignore[misc]
    """`falchion.linear` with a frozen, quantized `weight` (N, K), of which it keeps only a packed copy.

    `out_features` is N, although a gated activation halves the result's width.
    """

    activation: str | None = None

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: Tensor | None = None,
        *,
        activation: str | None = None,
        precision: str = "exact",
    ) -> None:
        torch.nn.Module.__init__(self)  # nn.Linear's would allocate a dense weight
        if not isinstance(weight, QuantizedTensor):
            raise TypeError(f"Linear: weight must be a QuantizedTensor, but is {type(weight).__name__}")
        self.weight = _held("Linear", "weight", weight, "N, K", dtype_beside(bias))
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", _bias("Linear", "bias", bias, weight.shape))
        self.activation, self.precision = activation, check_precision("Linear", precision)

    def forward(self, input: Operand) -> Tensor:
        if _is_autocasting():
            input = for_autocast(input)
        if self._split is not None:
            return self._split.forward(self, input)
        own = self._parameters  # to read one as an attribute takes a microsecond
        if type(w := own.get("weight")) is PackedTensor and "bias" in own and not _is_exporting():
            w, bias = w.packed, own["bias"]
        else:
            w, bias = packed_in(self.weight), self.bias
        return linear(input, w, bias, activation=self.activation, precision=self.precision)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, format={getattr(self.weight, 'format', 'dense')}{_options(self)}"


class Experts(PackedModule):
    """`falchion.moe`. Each weight is (E, N, K), dense or quantized, and `gate_up`'s rows are gate and up in turn."""

    swiglu_limit = GPT_OSS_LIMIT

    def __init__(
        self,
        gate_up: QuantizedTensor | Tensor,
        down: QuantizedTensor | Tensor,
        *,
        activation: str | None = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        precision: str = "exact",
    ) -> None:
        super().__init__()
        dtype = dtype_beside(gate_up, down, gate_up_bias, down_bias)
        self.gate_up = _held("Experts", "gate_up", gate_up, "E, N, K", dtype)
        self.down = _held("Experts", "down", down, "E, N, K", dtype)
        self.num_experts = gate_up.shape[0]
        if down.shape[0] != self.num_experts:
            raise ValueError(f"Experts: gate_up has {self.num_experts} experts but down has {down.shape[0]}")
        self.register_parameter("gate_up_bias", _bias("Experts", "gate_up_bias", gate_up_bias, gate_up.shape))
        self.register_parameter("down_bias", _bias("Experts", "down_bias", down_bias, down.shape))
        self.activation, self.precision = activation, check_precision("Experts", precision)

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        if _is_autocasting():
            x = for_autocast(x)
        if self._split is not None:
            return self._split.forward(self, x, expert_ids, expert_weights)
        return self._run(x, expert_ids, expert_weights, self.gate_up_bias, self.down_bias)

    def _weights(self) -> tuple[Tensor, Tensor]:
        return self.gate_up, self.down

    def _run(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, *biases: Tensor | None) -> Tensor:
        return moe(
            x,
            *self._weights(),
            expert_ids,
            expert_weights,
            activation=self.activation,
            gate_up_bias=biases[0],
            down_bias=biases[1],
            precision=self.precision,
            swiglu_limit=self.swiglu_limit,
        )

    def extra_repr(self) -> str:
        gate_up, down = (w.packed if isinstance(w, PackedTensor) else tuple(w.shape) for w in (self.gate_up, self.down))
        return f"gate_up={gate_up}, down={down}{_options(self)}"


def for_autocast(x: Operand) -> Operand:
    """In the type in which autocast runs `nn.Linear`."""
    if isinstance(x, torch.Tensor) and x.dtype in WIDE and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def check_precision(operation: str, precision: str) -> str:
    if precision not in _PRECISIONS:
        raise ValueError(f"{operation}: precision must be one of {', '.join(_PRECISIONS)}, but is {precision!r}")
    return precision


def _options(module: Linear | Experts) -> str:
    activation = f", activation={module.activation}" if module.activation else ""
    return activation + (f", precision={module.precision}" if module.precision != "exact" else "")


def _parameter(module: str, name: str, tensor: Tensor) -> Tensor:
    if not torch.is_tensor(tensor):
        raise TypeError(f"{module}: {name} must be a PyTorch tensor, but is {type(tensor).__name__}")
    return tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Parameter(tensor, tensor.requires_grad)


def _held(module: str, name: str, weight: QuantizedTensor | Tensor, axes: str, dtype: DType) -> Any:
    quantized = isinstance(weight, QuantizedTensor)
    if quantized and not torch.is_tensor(weight.data):
        raise TypeError(f"{module}: {name} must be made of PyTorch tensors, but has {type(weight.data).__name__}")
    held = weight if quantized else _parameter(module, name, weight)
    if len(held.shape) != len(axes.split()):
        raise ValueError(f"{module}: {name} must be ({axes}), but has shape {tuple(held.shape)}")
    return PackedTensor(held, dtype) if quantized else held


def _bias(module: str, name: str, bias: Tensor | None, weight_shape: tuple[int, ...]) -> Tensor | None:
    if bias is None:
        return None
    bias, rows = _parameter(module, name, bias), tuple(weight_shape[:-1])
    if bias.shape not in (rows, rows[-1:]):
        raise ValueError(f"{module}: {name} must have shape {rows}, but has shape {tuple(bias.shape)}")
    return bias
