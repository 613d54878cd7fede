"""Says what each module of a model becomes, or why it is left. A layer is known by what it is, not by its model."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import nn

from falchion._ops.call import call_on
from falchion._ops.formats import GPT_OSS_LIMIT
from falchion._ops.native import native
from falchion._ops.tensors import Tensor
from falchion.torch import _probes
from falchion.torch._modules import Experts, Linear, RMSNorm
from falchion.torch._source import Source
from falchion.torch._weight import WIDE, PackedTensor

Module: TypeAlias = Any
Filter: TypeAlias = Callable[[Module, str], bool]

# The reasons that need no one's attention.
QUANTIZED, EMBEDDING, TIED, ROUTER = "already quantized", "embedding", "shares its weight", "routes tokens"
ADAPTER, FILTERED, VECTORS = "adapter", "left out by the filter", "has no matrix"
HEAD, IGNORED = "the output head", "matches an ignore pattern"

_FOREIGN = "quantized by another library"
_ROUTERS = "gate", "router", "shared_expert_gate"
_EPSILONS = "variance_epsilon", "eps", "epsilon"
_FP8 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass
class Layer:
    names: list[str]
    module: Module
    kind: str | None = None
    """"linear", "experts" or "norm", if Falchion has a module that computes the same."""
    reason: str | None = None
    """Why it is left as it is. None if it is to be swapped."""
    error: Exception | None = None
    """What `quantize_` raises, rather than leave the layer."""
    sources: dict[str, Source] = field(default_factory=dict)
    """By the names of the module's parameters."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The attributes that our module needs."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def matrices(self) -> dict[str, Source]:
        return {key: source for key, source in self.sources.items() if not source.is_bias}


def recognise(model: Module, format: str | None, filter: Filter | None = None) -> list[Layer]:
    """Each module that can be swapped or has parameters. Nothing changes, and the model may be on the meta device."""
    names: dict[Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    owners = Counter(id(parameter) for module in names for parameter in module.parameters(recurse=False))
    has_halves = any(parameter.itemsize == 2 for parameter in model.parameters())
    layers = [Layer(found, module) for module, found in names.items()]
    for layer in layers:
        identify(layer)
        if layer.kind == "norm" and has_halves and _widens(layer.module):
            layer.kind, layer.reason = None, VECTORS
        if layer.reason is None:
            layer.reason = _unwanted(model, layer, filter, owners)
        if layer.reason is None:
            layer.reason = _unsuited(layer, format)
    return [layer for layer in layers if layer.kind or list(layer.module.parameters(recurse=False))]


def identify(layer: Layer) -> None:
    """Fills in what the module is, whatever its place in the model."""
    module = layer.module
    if isinstance(module, Linear | Experts):
        _ours(layer)
    elif isinstance(module, nn.Linear) or _is_transformers(module, "Conv1D"):
        _linear(layer)
    elif hasattr(module, "_apply_gate") or _is_transformers(module, "Llama4TextExperts"):
        _experts(layer)
    elif not isinstance(module, RMSNorm):
        _norm(layer)
    if layer.kind is None and layer.reason is None:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            layer.reason = EMBEDDING
        elif any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
            layer.reason = ROUTER if "Router" in type(module).__name__ else f"{type(module).__name__} is not supported"
        else:
            layer.reason = VECTORS


def is_transformers_model(module: Module) -> bool:
    return hasattr(type(module), "get_expanded_tied_weights_keys")


def _is_transformers(module: Module, name: str | None = None) -> bool:
    return type(module).__module__.startswith("transformers.") and name in (None, type(module).__name__)


def _ours(layer: Layer) -> None:
    """It may hold dense weights, as after an adapter was merged."""
    module = layer.module
    layer.kind, keys = ("linear", ["weight"]) if isinstance(module, Linear) else ("experts", ["gate_up", "down"])
    layer.sources = {key: Source(key) for key in keys if not isinstance(getattr(module, key), PackedTensor)}
    layer.reason = None if layer.sources else QUANTIZED


def _linear(layer: Layer) -> None:
    module = layer.module
    if not torch.is_tensor(getattr(module, "weight", None)):
        layer.reason = _FOREIGN
        return
    if isinstance(module, nn.Linear) and type(module) is not nn.Linear:
        # A subclass may do more than a probe can see, so only those of transformers' own models count.
        simple = type(module).__module__.startswith("transformers.models.") and not module._modules
        if not (simple and _probes.arguments_of(module) == ["input"] and _probes.is_linear(module)):
            return
    layer.kind, layer.sources = "linear", {"weight": Source("weight", transposed=not isinstance(module, nn.Linear))}


def _experts(layer: Layer) -> None:
    """Those of transformers' common interface, which say how they are laid out, and Llama 4's."""
    module, common = layer.module, hasattr(layer.module, "_apply_gate")
    gated, transposed = getattr(module, "has_gate", True), getattr(module, "is_transposed", not common)
    halves, first = gated and getattr(module, "is_concatenated", True), "gate_up_proj" if gated else "up_proj"
    sources = {first: Source("gate_up", transposed, halves), "down_proj": Source("down", transposed)}
    if getattr(module, "has_bias", False):
        sources |= {f"{first}_bias": Source("gate_up_bias", halves=halves), "down_proj_bias": Source("down_bias")}
    held = {name for name, _ in module.named_parameters()} | {name for name in sources if name in vars(module)}
    if held != set(sources) or (common and not hasattr(module, "is_transposed")):
        return
    if len(_probes.arguments_of(module)) != (3 if common else 1):
        return
    if (settings := _gate_settings(module, common, gated, halves)) is None:
        layer.reason = "experts with an activation that Falchion lacks"
    else:
        layer.kind, layer.sources, layer.settings = "experts", sources, settings


def _gate_settings(module: Module, common: bool, gated: bool, halves: bool) -> dict[str, Any] | None:
    """One of our activations if it computes the same, or else the module's own, as `OwnGateExperts` runs it."""
    if not common:
        found = _probes.gate_of(lambda both: module.act_fn(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1], halves)
        return {"activation": found} if found else None
    if not gated:
        return {"activation": _probes.activation_of(module.act_fn)}
    limit = getattr(module, "swiglu_limit", getattr(module, "limit", None))
    limit = float(limit) if isinstance(limit, int | float) and 0 < limit < math.inf else GPT_OSS_LIMIT
    if found := _probes.gate_of(module._apply_gate, halves, limit):
        return {"activation": found, "swiglu_limit": limit if found == "gpt_oss_swiglu" else GPT_OSS_LIMIT}
    gate = type(module)._apply_gate
    return {"activation": None, "_gate": gate, "_halves": halves} if _probes.is_portable(gate, module) else None


def _norm(layer: Layer) -> None:
    module = layer.module
    if type(module) is nn.RMSNorm:
        if len(module.normalized_shape) == 1:
            eps = torch.finfo(torch.float32).eps if module.eps is None else module.eps
            layer.kind, layer.settings = "norm", {"width": module.normalized_shape[0], "eps": eps, "weight_offset": 0.0}
        return
    eps = next((vars(module)[name] for name in _EPSILONS if name in vars(module)), None)
    shapes = {name: parameter.ndim for name, parameter in module.named_parameters()}
    if not isinstance(eps, float) or shapes != {"weight": 1} or module._modules or module._buffers:
        return
    # A class of the user's own may have methods that its model calls, or do more in training than a probe sees.
    if not (_is_transformers(module) and _probes.arguments_of(module) in (["x"], ["hidden_states"])):
        return
    if (offset := _probes.norm_offset(module, eps)) is not None:
        layer.kind, layer.settings = "norm", {"width": len(module.weight), "eps": eps, "weight_offset": offset}


def _widens(norm: Module) -> bool:
    """Whether it is kept in FP32 and gives that type for 16-bit input too, on which the next layer may rely."""
    return _is_transformers(norm) and norm.weight.dtype == torch.float32 and _probes.result_type(norm) != torch.bfloat16


def _unwanted(model: Module, layer: Layer, filter: Filter | None, owners: Counter[int]) -> str | None:
    places = [place for name in layer.names for place in _places(model, name)]
    # PEFT's layers name the children that they add, and so do its wrappers of modules that are trained whole.
    if any(child in getattr(parent, "adapter_layer_names", ()) for parent, child in places):
        return ADAPTER
    if filter is not None:
        return None if all(filter(layer.module, name) for name in layer.names) else FILTERED
    if layer.kind != "linear":
        return None
    if owners[id(layer.module.weight)] > 1:
        return TIED
    if any(child in _ROUTERS and hasattr(parent, "experts") for parent, child in places):
        return ROUTER
    if any(_is_transformers(parent) and type(parent).__name__.endswith(("Router", "Gating")) for parent, _ in places):
        return ROUTER
    if any(
        isinstance(model.get_submodule(name.rpartition(".")[0]), nn.TransformerEncoderLayer) for name in layer.names
    ):
        return "read by PyTorch's fused encoder layer"
    return None


def _places(model: Module, name: str) -> list[tuple[Module, str]]:
    """Each module on the way to `name`, with the name of the next."""
    places = []
    for child in name.split(".") if name else ():
        places.append((model, child))
        model = model._modules[child]
    return places


def _unsuited(layer: Layer, format: str | None) -> str | None:
    module = layer.module
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        return "offloaded by accelerate"
    if "forward" in vars(module) and "_old_forward" not in vars(module) and layer.kind == "experts":
        return "its forward was replaced"
    held = dict(module.named_parameters(recurse=False), **dict(module.named_buffers(recurse=False)))
    for key in layer.matrices.keys() & held.keys():
        foreign = type(held[key]).__module__.partition(".")[0] not in ("torch", "falchion")
        scaled = held[key].itemsize == 1 and (held[key].dtype not in _FP8 or held.keys() - {*layer.sources, "bias"})
        if foreign or scaled or f"{key}_scale" in held:
            return _FOREIGN
    try:
        _check(layer, format)
    except (TypeError, ValueError) as error:
        if type(module) in (nn.Linear, nn.RMSNorm):
            layer.error = type(error)(f"quantize_: {error}")
        return str(error).removeprefix(f"{layer.name}.")
    return None if all(_is_finite(getattr(module, key)) for key in layer.matrices) else "holds an infinity or a NaN"


def _check(layer: Layer, format: str | None) -> None:
    for key in *layer.sources, "weight", "bias":
        name, value = f"{layer.name}.{key}", getattr(layer.module, key, None)
        if not isinstance(value, torch.Tensor):
            continue
        if key not in layer.module._parameters:  # and so it is stale until the next call
            raise ValueError(
                f"{name} must be a parameter, but a hook computes it, as in pruning or weight_norm; "
                "remove the hook first"
            )
        if value.dtype not in (*WIDE, *_FP8):
            raise TypeError(f"{name} must be float32, float16 or bfloat16, but is {str(value.dtype)[len('torch.') :]}")
        if key in layer.matrices and not isinstance(value, PackedTensor):
            if not (value.is_meta or type(value).__name__ == "FakeTensor"):
                call_on(name, "it", value).tensor("it", value)
            if format is not None:
                native.quantized_shapes(name, layer.sources[key].shape(value), format, False)


def _is_finite(weight: Tensor) -> bool:
    if weight.is_meta or type(weight) is not nn.Parameter or not weight.numel():
        return True
    if weight.dtype in _FP8:
        return all(matrix.bfloat16().isfinite().all() for matrix in weight.detach().view(-1, *weight.shape[-2:]))
    return bool(torch.stack(weight.detach().aminmax()).isfinite().all())
