"""The kernels' activations, and their derivatives, in PyTorch's operations."""

import torch

from falchion._ops.formats import GATED, GPT_OSS_LIMIT, GPT_OSS_SLOPE
from falchion._ops.tensors import Tensor

_aten = torch.ops.aten

# The function that each applies to its input or, if it is gated, to the gate.
CURVES = {
    **{name: name for name in ("relu", "silu", "gelu", "gelu_tanh")},
    **{"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "gpt_oss_swiglu": "silu"},
}


def activated(z: Tensor, activation: str | None, limit: float = GPT_OSS_LIMIT) -> Tensor:
    if activation is None:
        return z
    curve, gate, up = CURVES[activation], z[..., 0::2], z[..., 1::2]
    if activation == "gpt_oss_swiglu":
        return _value(curve, GPT_OSS_SLOPE * gate.clamp(max=limit)) / GPT_OSS_SLOPE * (up.clamp(-limit, limit) + 1)
    return _value(curve, gate) * up if activation in GATED else _value(curve, z)


def before_activation(d: Tensor, z: Tensor, activation: str | None, limit: float = GPT_OSS_LIMIT) -> Tensor:
    """The gradient of `z`, from that of `activated(z)`."""
    if activation is None:
        return d
    curve, gate, up = CURVES[activation], z[..., 0::2], z[..., 1::2]
    if activation not in GATED:
        return _through(curve, d, z)
    if activation == "gpt_oss_swiglu":
        scaled = GPT_OSS_SLOPE * gate.clamp(max=limit)
        d_gate = _through(curve, d * (up.clamp(-limit, limit) + 1), scaled) * (gate <= limit)
        d_up = d * _value(curve, scaled) / GPT_OSS_SLOPE * (up.abs() <= limit)
    else:
        d_gate, d_up = _through(curve, d * up, gate), d * _value(curve, gate)
    return torch.stack((d_gate, d_up), -1).reshape(z.shape)


def _value(curve: str, x: Tensor) -> Tensor:
    return _aten.gelu(x, approximate="tanh") if curve == "gelu_tanh" else getattr(_aten, curve)(x)


def _through(curve: str, d: Tensor, x: Tensor) -> Tensor:
    if curve == "relu":
        return _aten.threshold_backward(d, x, 0)
    if curve == "silu":
        return _aten.silu_backward(d, x)
    return _aten.gelu_backward(d, x, approximate="none" if curve == "gelu" else "tanh")
