"""One engine in this process, and its figures."""

import json
import os
import time
import zlib
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import materialize_layer
from vllm.model_executor.models import ModelRegistry, llama, qwen3_moe

from falchion.vllm.bench._models import Trial

_BATCHES = 1, 16, 64, 256
_PROMPT, _STEPS = 32, 64
_PREFILL = 4, 2048
_ODD_LENGTHS = 3, 45, 130, 333, 777, 1500  # which would need kernels that the timed sizes do not
_CACHED_TOKENS = 32768
_REPEATS = 3


class _RandomWeights(DummyModelLoader):  # type: ignore[misc]
    """vLLM's dummy values make no sense as scales. These give weights of about 0.013, the same for every back end."""

    gigabytes: ClassVar[dict[str, float]] = {}

    def load_model(self, *arguments: Any, **named: Any) -> Any:
        model = super().load_model(*arguments, **named)
        for name, size in ("model", torch.cuda.memory_allocated()), ("peak", torch.cuda.max_memory_allocated()):
            self.gigabytes[name] = round(size / 1e9, 2)
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        for layer in model.modules():
            materialize_layer(layer, get_layerwise_info(layer))
        parameters = dict(model.named_parameters())
        is_int4 = any(name.endswith("_packed") and each.dtype == torch.int32 for name, each in parameters.items())
        for name, parameter in parameters.items():
            data = parameter.data
            random = torch.Generator(data.device).manual_seed(zlib.crc32(name.encode()))
            if data.dtype == torch.int32 and name.endswith(("_packed", "_zero_point")):
                _fill_int4(data.view(torch.uint8), 7 if name.endswith("_packed") else 1, random)
            elif name.endswith("_packed"):
                data.random_(0, 256, generator=random)
            elif name.endswith("_global_scale"):
                data.fill_(32768)
            elif name.endswith("_scale") and data.itemsize == 1:
                data.view(torch.uint8).random_(0x68, 0x78, generator=random)  # 64 to 240
            elif name.endswith("weight_scale"):
                data.fill_(0.003 if is_int4 else 0.013)
            elif name.endswith("_scale") or "norm" in name:
                data.fill_(1)
            elif data.dtype == torch.float8_e4m3fn:
                data.copy_(torch.randn(data.shape, device=data.device, generator=random))
            elif data.is_floating_point():
                data.normal_(0, 1 if "embed" in name else 0.013, generator=random)


def _fill_int4(pairs: torch.Tensor, spread: int, random: torch.Generator) -> None:
    """Codes around 8, so that the weights' mean is zero."""
    low, high = (torch.empty_like(pairs).random_(8 - spread, 9 + spread, generator=random) for _ in range(2))
    pairs.copy_(low | high << 4)


class Engine:
    def __init__(self, trial: Trial, folder: Path, settings: dict[str, Any], more: dict[str, Any]) -> None:
        self._trial, self._config = trial, trial.config()
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self._config))
        register_model_loader("dummy")(_RandomWeights)
        for model in (llama.LlamaForCausalLM, qwen3_moe.Qwen3MoeForCausalLM):
            ModelRegistry.register_model(model.__name__, model)  # or vLLM would import it in a new process
        start = time.perf_counter()
        self._llm = LLM(str(folder), **self._arguments(settings) | more)
        self._startup_seconds, self._kernels = time.perf_counter() - start, _cached_kernels()
        for batch in _BATCHES:
            self._run(batch, _PROMPT, 4)
        for length in _ODD_LENGTHS:
            self._run(1, length, 1)
        self._run(*_PREFILL, 1)

    def measure(self, profile: bool) -> dict[str, Any]:
        speeds = {}
        for batch in _BATCHES:  # the difference leaves out the prompts
            seconds = self._best(batch, _PROMPT, 4 + _STEPS) - self._best(batch, _PROMPT, 4)
            speeds[f"batch {batch}"] = round(batch * _STEPS / seconds)
        speeds["prefill"] = round(_PREFILL[0] * _PREFILL[1] / self._best(*_PREFILL, 1))
        answer = self._run(1, _PROMPT, 8, logprobs=1)[1][0].outputs[0]
        chosen = zip(answer.token_ids, answer.logprobs, strict=True)
        result = self._trial._asdict() | {
            "layers": self._config["num_hidden_layers"],
            "gpu": torch.cuda.get_device_name(),
            "tokens_per_second": speeds,
            "startup_seconds": round(self._startup_seconds, 1),
            "loading_gigabytes": _RandomWeights.gigabytes,
            "tokens": list(answer.token_ids),
            "logprobs": [round(found[token].logprob, 2) for token, found in chosen],
            "methods": self._llm.apply_model(_methods)[0],
            "kernels_at_startup": len(self._kernels),
            "compiled_after_startup": sorted(_cached_kernels() - self._kernels),
        }
        if profile:
            result["profile"] = {"50 steps": self._profile(1, 1, 50), "prefill": self._profile(*_PREFILL, 1)}
        return result

    def _arguments(self, settings: dict[str, Any]) -> dict[str, Any]:
        config = self._config
        bytes_per_token = config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] * 4
        ours = {"quantization": "falchion", "additional_config": {"falchion": settings}}
        return (ours if self._trial.backend == "falchion" else {}) | {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "dtype": "bfloat16",
            "max_model_len": 2304,
            "max_num_seqs": max(_BATCHES),
            "max_num_batched_tokens": _PREFILL[0] * _PREFILL[1],
            "enable_prefix_caching": False,
            "attention_backend": "FLASH_ATTN",
            # Engines that start together share the GPU.
            "gpu_memory_utilization": 0.05,
            "kv_cache_memory_bytes": bytes_per_token * _CACHED_TOKENS,
            "compilation_config": {"cudagraph_capture_sizes": list(_BATCHES)},
        }

    def _run(self, batch: int, length: int, new: int, **options: Any) -> tuple[float, Any]:
        ids = torch.randint(3, self._config["vocab_size"], (batch, length), generator=torch.Generator().manual_seed(0))
        prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
        sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **options)
        start = time.perf_counter()
        outputs = self._llm.generate(prompts, sampling, use_tqdm=False)
        seconds = time.perf_counter() - start
        if any(len(output.outputs[0].token_ids) != new for output in outputs):
            raise RuntimeError(f"the engine ended a sequence before its {new} tokens")
        return seconds, outputs

    def _best(self, *sizes: int) -> float:
        return min(self._run(*sizes)[0] for _ in range(_REPEATS))

    def _profile(self, *sizes: int) -> list[tuple[str, int, float]]:
        """Name, calls and milliseconds. A dependent launch starts early, so times overlap."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            self._run(*sizes)
        longest = sorted(trace.key_averages(), key=lambda row: -row.device_time_total)[:12]
        return [(row.key[:64], row.count, round(row.device_time_total / 1e3, 1)) for row in longest]


def _methods(model: Any) -> dict[str, int]:
    """How many layers run on each kernel."""
    found: Counter[str] = Counter()
    for layer in model.modules():
        if (method := getattr(layer, "quant_method", None)) is None:
            continue
        if type(method).__name__.startswith("Falchion"):
            found[f"falchion {method.call}"] += 1
        else:
            holder = getattr(layer, "scheme", method)
            kernel = getattr(holder, "kernel", None) or getattr(holder, "fp8_linear", method)
            found[(getattr(method, "experts_cls", None) or type(kernel)).__name__] += 1
    return dict(found)


def _cached_kernels() -> set[str]:
    return {path.name for path in Path(os.environ["FALCHION_CACHE_DIR"]).rglob("falchion_*")}
