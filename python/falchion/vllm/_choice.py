"""Which layers Falchion takes, and why vLLM keeps the others."""

import re
from collections.abc import Callable
from typing import Any

import torch
import vllm.envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.platforms import current_platform

from falchion._ops.formats import FORMATS
from falchion._ops.numeric import spelling_of
from falchion.vllm._experts import FalchionExpertsMethod, FalchionModelOptExpertsMethod, activation_of
from falchion.vllm._kernels import ExpertsCall, LinearCall
from falchion.vllm._linear import FalchionLinearMethod
from falchion.vllm._shards import check_integer_shards, check_shards, expert_width
from falchion.vllm._startup import Startup
from falchion.vllm._stored import Stored, beyond_vllm, is_quantized, stored_as

_Shared = tuple[str, str, str, bool]
"""The fields that every kind of Call has."""

_OLDEST_GPU, _HOPPER = 80, 90

# Of a dense checkpoint, these are small or sensitive, and are quantized only if the user adds them.
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate|weights_proj)(\.|$)")
_ENCODER = re.compile(r"vis(ual|ion)|audio|image|projector")
# Models compute with these layers' weights themselves.
_READ_DIRECTLY = re.compile(r"conv1d$|\.wo_a$")
# vLLM compiles none of these, so no pass would see their activation.
_NOT_COMPILED = re.compile(rf"shared_(expert|mlp)|{_ENCODER.pattern}")


def choose_method(config: Any, layer: Any, prefix: str, theirs: Callable[[], Any] | None) -> Any:
    """`theirs` makes the method that vLLM has for the layer of a quantized checkpoint."""
    if not isinstance(layer, (LinearBase, ParallelLMHead, RoutedExperts)):
        return theirs and theirs()
    startup = Startup.of(config, is_stored=theirs is not None)
    ours = _our_method(startup, config, layer, prefix, theirs)
    if not isinstance(ours, str):
        startup.take(prefix, ours.call)
        return ours
    method = theirs() if theirs else UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
    if is_quantized(method) and (misread := beyond_vllm(config, layer, prefix)):
        raise ValueError(f"falchion: {prefix} has {misread}, which vLLM's kernels lack, but is left to them: {ours}")
    startup.leave(prefix, ours, method)
    return method


def _our_method(startup: Startup, config: Any, layer: Any, prefix: str, theirs: Callable[[], Any] | None) -> Any:
    """Or the reason why there is none."""
    settings = startup.settings
    is_added = startup.names(settings.add, prefix, config.packed_modules_mapping)
    if startup.names(settings.ignore, prefix, config.packed_modules_mapping):
        return "ignored"
    if reason := _obstacle(layer, prefix):
        return reason
    stored = stored_as(config, theirs, layer, prefix) if theirs else None
    if isinstance(stored, str):
        return stored
    if stored and _has_unused_hardware(_capability(), stored.format):
        return f"sm_{_capability()} has tensor cores for {stored.format}"
    if stored is None:
        if not is_added and (reason := "not quantized" if theirs else _why_left_dense(layer, prefix)):
            return reason
        if isinstance(layer, ParallelLMHead) and _is_tied(startup.config.model_config):
            return "tied to the embedding"
        if isinstance(layer, LinearBase) and not type(layer).forward.__module__.startswith(
            "vllm.model_executor.layers"
        ):
            return "read by the model itself"  # which has a kernel of its own for dense weights

    format = stored.format if stored else settings.format or "nvfp4"
    precision = settings.precision or ("fp8" if stored and stored.has_quantized_activations else "exact")
    shared = format, _dtype_of(layer), precision, bool(vllm.envs.VLLM_BATCH_INVARIANT)
    build = _experts_method if isinstance(layer, RoutedExperts) else _linear_method
    return build(startup, layer, prefix, stored, shared)


def _capability() -> int:
    """0 where the device is not NVIDIA's."""
    gpu = current_platform.get_device_capability() if current_platform.is_cuda() else None
    return int(gpu.to_int()) if gpu else 0


def _has_unused_hardware(sm: int, format: str) -> bool:
    """Off Hopper, Falchion multiplies in 16 bits. Ada has FP8 tensor cores, and Blackwell block-scaled ones too."""
    if sm == _HOPPER or FORMATS[format].is_integer:
        return False
    return sm >= (89 if FORMATS[format].scale_type == "float32" else 100)


def _obstacle(layer: Any, prefix: str) -> str | None:
    if (sm := _capability()) < _OLDEST_GPU:
        return f"no kernel for {f'sm_{sm}' if sm else current_platform.device_name}"
    if _dtype_of(layer) not in ("bfloat16", "float16"):
        return f"computes in {_dtype_of(layer)}"
    if _READ_DIRECTLY.search(prefix):
        return "read by the model itself"
    if not isinstance(layer, RoutedExperts):
        return None if hasattr(layer, "output_partition_sizes") else f"of class {type(layer).__name__}"
    parallel = layer.moe_config.moe_parallel_config
    if layer.moe_config.is_lora_enabled:
        return "experts with LoRA"
    if parallel.enable_eplb:
        return "experts that move between ranks"
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        return f"experts behind {parallel.all2all_backend}"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "shared experts among the routed ones"
    return None


def _dtype_of(layer: Any) -> str:
    """A head learns its type only after its method."""
    return spelling_of(getattr(layer, "params_dtype", torch.get_default_dtype()))


def _why_left_dense(layer: Any, prefix: str) -> str | None:
    if isinstance(layer, ParallelLMHead):
        return "output head"
    if isinstance(layer, GateLinear) or (isinstance(layer, LinearBase) and _ROUTER.search(prefix)):
        return "router"
    return "image or audio encoder" if _ENCODER.search(prefix) else None


def _is_tied(model_config: Any) -> bool:
    configs = model_config.hf_config, model_config.hf_text_config
    tied = any(getattr(config, "tie_word_embeddings", False) for config in configs)
    return bool(tied or model_config.word_embeddings_untied_by_checkpoint)


def _linear_method(startup: Startup, layer: Any, prefix: str, stored: Stored | None, shared: _Shared) -> Any:
    format, widths = shared[0], layer.output_partition_sizes
    k = getattr(layer, "input_size_per_partition", layer.input_size)
    if k % FORMATS[format].codes_per_byte and not stored:
        return "an odd number of columns"
    integers = stored.integers if stored else None
    if stored and (
        reason := check_integer_shards(layer, prefix, integers) if integers else check_shards(layer, prefix, format)
    ):
        return reason
    is_gate_up = prefix.endswith("gate_up_proj") and len(widths) == 2 and widths[0] == widths[1]
    may_fuse = is_gate_up and not (layer.has_bias or FORMATS[format].block_rows > 1 or _NOT_COMPILED.search(prefix))
    activation = startup.fused_activation() if may_fuse else None
    call = LinearCall(
        *shared, shape=(sum(widths), k), has_bias=layer.has_bias, activation=activation, integers=integers
    )
    return FalchionLinearMethod(startup, call, stored)


def _experts_method(startup: Startup, layer: Any, prefix: str, stored: Stored | None, shared: _Shared) -> Any:
    format, config = shared[0], layer.moe_config
    activation = activation_of(layer, startup.config.model_config.hf_text_config)
    if isinstance(activation, str):
        return activation
    kind = type(stored.method).__name__ if stored else ""
    if activation.loads_interleaved and stored and format != "mxfp4":
        return f"gpt-oss as {format}"
    width = config.intermediate_size_per_partition
    integers = stored.integers if stored else None
    if integers and (width | config.hidden_dim) % integers.per_word:
        return "sizes that do not fill the checkpoint's words"
    if stored:
        width = expert_width(config, prefix, format, activation.loads_interleaved, integers)
    elif (width | config.hidden_dim) % FORMATS[format].codes_per_byte:
        return "an odd number of columns"
    call = ExpertsCall(
        *shared,
        experts=config.num_local_experts,
        hidden=config.hidden_dim,
        width=width,
        has_bias=config.has_bias,
        activation=activation.name,
        interleaves=config.is_act_and_mul and not activation.loads_interleaved,
        integers=integers,
    )
    method = FalchionModelOptExpertsMethod if "ModelOpt" in kind else FalchionExpertsMethod
    return method(startup, call, stored, config, activation)
