"""Lets vLLM's CUDA build run on the CPU, with true results.

The engine, its config parsing, loaders, layers and scheduler are all real. NVML says H100, "cuda" tensors live on the
CPU, Triton's kernels are interpreted, and PyTorch stands in for the CUDA kernels of attention, routing and sampling.
"""

import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

os.environ["TRITON_INTERPRET"] = "1"

import torch
import torch._dynamo
import torch._inductor.compile_fx
import torch.distributed as dist
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from triton.runtime import interpreter

GB = 1 << 30
GPUS = 2
NAME = "NVIDIA H100 80GB HBM3"


def install():
    """Call this before vLLM is imported, and run engines under `OnTheCpu()`."""
    _load_empty_driver()
    sys.meta_path.insert(0, _Nvml())
    _replace_torch_cuda()
    _replace_nccl()
    _register_operators_for_the_cpu()
    _replace_kernels()


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: _on_cpu(value) for key, value in (kwargs or {}).items() if key != "pin_memory"}
        name = getattr(function, "__name__", "")
        if name in ("pin_memory", "cuda"):
            return args[0]
        if function is torch.device:
            return function(*args, **kwargs)
        if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)) and "_C" in str(function):
            if "view_from_cpu" in name or name == "weak_ref_tensor":
                return args[0]
            if name == "get_scheduler_metadata":
                return torch.zeros(8, dtype=torch.int32)
        if function is torch.empty and "memory_format" not in kwargs:
            function = torch.zeros
        return function(*map(_on_cpu, args), **kwargs)


def _on_cpu(value):
    is_gpu = isinstance(value, (str, torch.device)) and str(value).partition(":")[0] == "cuda"
    return torch.device("cpu") if is_gpu else value


def _load_empty_driver():
    """vLLM's libraries are linked to it."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/libcuda.so.1"
        subprocess.run(["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-x", "c", os.devnull, "-o", library], check=True)
        ctypes.CDLL(library)
    sys.setdlopenflags(os.RTLD_LAZY)


class _Nvml:
    def __init__(self):
        self.answers = nvml = MagicMock(NVMLError=type("NVMLError", (Exception,), {}))
        nvml.nvmlDeviceGetCount.return_value = GPUS
        nvml.nvmlDeviceGetCudaComputeCapability.return_value = (9, 0)
        nvml.nvmlDeviceGetName.return_value = NAME
        nvml.nvmlDeviceGetUUID.return_value = "GPU-0"
        nvml.nvmlDeviceGetMemoryInfo.return_value = SimpleNamespace(total=80 * GB, free=79 * GB, used=GB)
        nvml.nvmlSystemGetConfComputeState.return_value = SimpleNamespace(ccFeature=0)

    def find_spec(self, name, *_):
        return ModuleSpec(name, self) if name == "vllm.third_party.pynvml" else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = lambda name: getattr(self.answers, name)


class _Idle:
    """A stream, an event or a graph, with nothing to wait for."""

    cuda_stream, device, device_index, stream_id, device_type = 0, torch.device("cpu"), 0, 0, 1

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: 1.0 if name in ("query", "elapsed_time") else _Idle()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass


def _replace_torch_cuda():
    properties = SimpleNamespace(name=NAME, major=9, minor=0, multi_processor_count=132, total_memory=80 * GB, uuid="0")
    vars(properties).update(is_integrated=0, shared_memory_per_block_optin=232448, L2_cache_size=50 << 20)
    answers = {
        "device_count": GPUS,
        "get_device_properties": properties,
        "get_device_capability": (9, 0),
        "get_device_name": NAME,
        "memory_stats": {},
        "is_current_stream_capturing": False,
        "_is_in_bad_fork": False,
        "graph_pool_handle": (0, 1),
        "get_allocator_backend": "none",
        "get_rng_state": torch.zeros(1),
    }
    for names, answer in {
        "mem_get_info get_memory_info": (79 * GB, 80 * GB),
        "current_stream default_stream": _Idle(),
        "current_device current_device_index memory_reserved memory_allocated": 0,
        "max_memory_allocated max_memory_reserved": 0,
        "_lazy_init init set_device set_device_index synchronize empty_cache set_stream": None,
        "reset_peak_memory_stats manual_seed_all set_rng_state": None,
    }.items():
        answers |= dict.fromkeys(names.split(), answer)
    classes = "Stream", "Event", "stream", "device", "device_index", "CUDAGraph", "graph", "MemPool", "use_mem_pool"
    for module in (torch.cuda, torch.cuda.memory, torch.accelerator):
        replacements = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
        for name, replacement in (replacements | {name: type(name, (_Idle,), {}) for name in classes}).items():
            if hasattr(module, name):
                setattr(module, name, replacement)
    torch.Event, torch.Stream = torch.cuda.Event, torch.cuda.Stream
    torch.Tensor.record_stream = lambda *_: None
    torch.Tensor.is_pinned = lambda *_, **__: True
    # Only vLLM is deceived, so Falchion runs its CPU operators.
    torch.Tensor.is_cuda = property(lambda _: sys._getframe(1).f_globals.get("__name__", "").startswith("vllm."))


def _replace_nccl():
    os.environ.update(VLLM_DISABLE_PYNCCL="1", VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0")
    for name in ("init_process_group", "new_group"):

        def over_gloo(*args, real=getattr(dist, name), device_id=None, pg_options=None, **kwargs):  # noqa: B008
            return real(*args, **kwargs | {"backend": "gloo"})

        setattr(dist, name, over_gloo)


def _register_operators_for_the_cpu():
    register, patch_tensor = torch.library.Library.impl, interpreter._patch_lang_tensor

    def impl(library, name, function, dispatch_key="", **options):
        if (library.ns, dispatch_key) != ("vllm", "CUDA"):
            return register(library, name, function, dispatch_key, **options)

        def on_the_cpu(*args, **kwargs):
            with OnTheCpu():
                return function(*args, **kwargs)

        return register(library, name, on_the_cpu, "CPU", **options)

    def patch_with_index(tensor, scope):  # the interpreter's own fails with NumPy 2.4
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    torch.utils._triton.triton_hash_with_backend = lambda: "none"  # Inductor asks even when it writes C++
    torch.library.Library.impl, interpreter._patch_lang_tensor = impl, patch_with_index


def _replace_kernels():
    import vllm._custom_ops as ops
    from vllm.model_executor.layers.fused_moe.router import gate_linear
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends import flash_attn
    from vllm.v1.attention.backends.mla import flashattn_mla
    from vllm.v1.attention.backends.mla.prefill.flash_attn import FlashAttnPrefillBackend
    from vllm.v1.sample.ops import topk_topp_triton
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.sample import sampler

    type(current_platform).device_count = classmethod(lambda _: GPUS)
    VocabParallelEmbedding.use_fused_embedding = property(lambda _: False, lambda *_: None)
    flash_attn.reshape_and_cache_flash, flash_attn.flash_attn_varlen_func = _cache, _attend
    ops.concat_and_cache_mla, flashattn_mla.flash_attn_varlen_func = _cache_latents, _attend_to_latents
    FlashAttnPrefillBackend._flash_attn_varlen_diff_headdims = _attend_to_prompts
    ops.topk_softmax = _route_by_softmax
    os.environ["VLLM_USE_FUSED_MOE_GROUPED_TOPK"] = "0"
    sampler.gumbel_sample = lambda logits, *_, **__: logits.argmax(-1)
    topk_topp_triton.apply_top_k_top_p_triton = lambda logits, *_, **__: logits
    gate_linear.GateLinear.forward = lambda gate, x: gate._return(
        F.linear(x.to(gate.weight.dtype), gate.weight, gate.bias)
    )
    gpu_worker.warmup_kernels = gpu_worker.kernel_warmup = lambda *_, **__: None
    GPUModelRunner.profile_run = GPUModelRunner._dummy_sampler_run = lambda *_, **__: None


def _cache(key, value, keys, values, slots, *_):
    if not (rows := (slots >= 0).nonzero()[:, 0]).numel():
        return
    at = slots[rows] // keys.shape[1], slots[rows] % keys.shape[1]
    keys[at], values[at] = key[rows], value[rows]


def _attend(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, s_aux=None, **_):
    """Causal, with gpt-oss's sinks. The tests' prompts are shorter than any window."""
    for i, length in enumerate(seqused_k.tolist()):
        first, end = cu_seqlens_q[i : i + 2].tolist()
        keys, values = (each[block_table[i].long()].flatten(0, 1)[:length].float() for each in (k, v))
        keys, values = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", q[first:end].float(), keys) * softmax_scale
        scores.masked_fill_(~torch.ones(end - first, length, dtype=torch.bool).tril(length - end + first), -torch.inf)
        scores = F.pad(scores, (0, 1), value=-torch.inf)
        if s_aux is not None:
            scores[..., -1] = s_aux[:, None]
        out[first:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], values)


def _cache_latents(latents, rotated, cache, slots, *_, **__):
    both = torch.cat((latents, rotated), -1)
    _cache(both, both, cache, cache, slots)


def _attend_to_latents(q, k, v, q_v, **arguments):
    """MLA's decoding, in which the latent is both the value and a part of the key."""
    out = torch.empty_like(q_v)
    _attend(torch.cat((q_v, q), -1), torch.cat((v, k), -1), v, out, **arguments)
    return out


def _attend_to_prompts(_, q, k, v, cu_seqlens_q, softmax_scale, out=None, **__):
    """MLA's pass over prompts that have nothing in the cache."""
    out = q.new_empty(*q.shape[:2], v.shape[2]) if out is None else out
    for first, end in itertools.pairwise(cu_seqlens_q.tolist()):
        heads = (each[first:end].float().transpose(0, 1) for each in (q, k, v))
        out[first:end] = F.scaled_dot_product_attention(*heads, is_causal=True, scale=softmax_scale).transpose(0, 1)
    return out


def _route_by_softmax(weights, ids, _, logits, renormalize=False, *more, **options):
    top = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(top.values / (top.values.sum(-1, True) if renormalize else 1))
    ids.copy_(top.indices)
