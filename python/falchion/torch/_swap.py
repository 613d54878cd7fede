"""Puts Falchion's modules in the place of a model's own. Those of transformers are known by name, with no import."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

from falchion._ops.call import call_on
from falchion._ops.native import native
from falchion._ops.quantized import quantize
from falchion._ops.tensors import Tensor, float_type_name
from falchion.torch._modules import Experts, Linear, RMSNorm
from falchion.torch._stacking import stack_experts

Module: TypeAlias = Any

_NORMS = "LlamaRMSNorm", "Qwen3RMSNorm", "Qwen3MoeRMSNorm", "GptOssRMSNorm"
_ROUTERS = "gate", "router", "shared_expert_gate"
_WEIGHTS = "weight", "bias", "gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"


# These three differ from their bases in the names of the arguments, which are those of the modules that they replace.
class TransformersNorm(RMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return super().forward(hidden_states)


class Qwen3Experts(Experts):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return super().forward(hidden_states, top_k_index, top_k_weights)


class GptOssExperts(Experts):
    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        return super().forward(hidden_states, router_indices, routing_weights)


def quantize_(model: Module, format: str, filter: Callable[[Module, str], bool] | None = None) -> None:
    """Swaps the linear layers, norms and experts in `model` for Falchion's, with weights quantized to `format`.

    `filter(module, name)` chooses among the modules that can be swapped. Without it all are, except the routers of
    experts and layers whose weight is tied to another module's. A module that is refused leaves the model as it was.
    """
    native.quantized_shapes("quantize_", (0,), format, False)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"quantize_: model must be a torch.nn.Module, but is {type(model).__name__}")
    if _builder(model):
        raise ValueError(f"quantize_: model must contain the modules to swap, but is itself a {type(model).__name__}")
    for names in _chosen(model, format, filter or _default_filter(model)):
        # One at a time, so that each dense weight is freed before the next is quantized.
        old = model.get_submodule(names[0])
        new = _BUILDERS[_kind(old)](old, format).train(old.training)
        for name in names:
            model.set_submodule(name, new)


def _chosen(model: Module, format: str, filter: Callable[[Module, str], bool]) -> list[list[str]]:
    """Every name of each module to swap."""
    names: dict[Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if _builder(module):
            names.setdefault(module, []).append(name)
    chosen = {module: found for module, found in names.items() if all(filter(module, name) for name in found)}
    for module, found in chosen.items():
        _check(module, found[0], format)
    return list(chosen.values())


def _default_filter(model: Module) -> Callable[[Module, str], bool]:
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))

    def accepts(module: Module, name: str) -> bool:
        if type(module) is not torch.nn.Linear:
            return True
        path, _, last = name.rpartition(".")
        parent = model.get_submodule(path)
        routes = last in _ROUTERS and hasattr(parent, "experts")
        read_by_parent = isinstance(parent, torch.nn.TransformerEncoderLayer)  # in its fused inference path
        return owners[id(module.weight)] <= 1 and not routes and not read_by_parent

    return accepts


def _kind(module: Module) -> object:
    """A subclass may compute something else, so only the exact type counts."""
    kind = type(module)
    return kind.__name__ if kind.__module__.startswith("transformers.") else kind


def _builder(module: Module) -> Callable[[Module, str], Module] | None:
    if type(module) is torch.nn.RMSNorm and len(module.normalized_shape) != 1:
        return None
    return _BUILDERS.get(_kind(module))


def _check(module: Module, name: str, format: str) -> None:
    kind = _kind(module)
    for key, value in vars(module).items():
        if torch.is_tensor(value) and key in _WEIGHTS:  # no parameter, and stale until the next call
            raise ValueError(
                f"quantize_: {name}.{key} must be a parameter, but a hook computes it, as in pruning or weight_norm; "
                "remove the hook first"
            )
    for key, parameter in module.named_parameters(name, recurse=False):
        float_type_name("quantize_", key, parameter.dtype)
        if parameter.ndim >= 2 and not key.endswith("bias"):
            call_on("quantize_", key, parameter).tensor(key, parameter)
            shape = (parameter.mT if kind == "GptOssExperts" else parameter).shape
            native.quantized_shapes(f"quantize_: {key}", tuple(shape), format, False)
    if kind == "Qwen3MoeExperts" and (found := type(module.act_fn).__name__) not in ("SiLU", "SiLUActivation"):
        raise ValueError(f"quantize_: the activation of {name} must be SiLU, but is {found}")
    if kind == "GptOssExperts" and (found_gate := (module.alpha, module.limit)) != (1.702, 7.0):
        raise ValueError(f"quantize_: alpha and limit of {name} must be (1.702, 7.0), but are {found_gate}")


def _linear(old: Module, format: str) -> Module:
    return Linear(quantize(old.weight.detach(), format), old.bias)


def _torch_norm(old: Module, format: str) -> Module:
    new = RMSNorm(old.normalized_shape[0], torch.finfo(torch.float32).eps if old.eps is None else old.eps)
    new.weight = old.weight
    return new


def _transformers_norm(old: Module, format: str) -> Module:
    new = TransformersNorm(len(old.weight), old.variance_epsilon)
    new.weight = old.weight
    return new


def _qwen3_experts(old: Module, format: str) -> Module:
    interleaved = (matrix.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1) for matrix in old.gate_up_proj.detach())
    down = old.down_proj.detach()
    return Qwen3Experts(_stacked(interleaved, len(down), format), _stacked(down, len(down), format))


def _gpt_oss_experts(old: Module, format: str) -> Module:
    gate_up, down = (_stacked(w.detach().mT, len(w), format) for w in (old.gate_up_proj, old.down_proj))
    biases = {"gate_up_bias": old.gate_up_proj_bias, "down_bias": old.down_proj_bias}
    return GptOssExperts(gate_up, down, activation="gpt_oss_swiglu", **biases)


def _stacked(matrices: Iterable[Tensor], experts: int, format: str) -> Tensor:
    """Each expert is quantized alone, so that none shares a scale with another."""
    return stack_experts((quantize(matrix, format) for matrix in matrices), experts)


_BUILDERS: dict[object, Callable[[Module, str], Module]] = {
    torch.nn.Linear: _linear,
    torch.nn.RMSNorm: _torch_norm,
    "Qwen3MoeExperts": _qwen3_experts,
    "GptOssExperts": _gpt_oss_experts,
    **dict.fromkeys(_NORMS, _transformers_norm),
}
