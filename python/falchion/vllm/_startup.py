"""What a model's layers share while it loads: the settings, the log line, and the kernels to compile."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger

from falchion.vllm import _fusion
from falchion.vllm._kernels import Call, compile_kernels
from falchion.vllm._settings import Settings, matching

logger = init_logger("vllm.falchion")


class Startup:
    def __init__(self, is_stored: bool) -> None:
        self.settings = Settings.read(self.config.additional_config)
        if is_stored and self.settings.format and not self.settings.add:
            raise ValueError(
                f'falchion: "format" is {self.settings.format!r}, but the checkpoint is quantized already, and runs as '
                'it is stored. Remove "format", or name under "add" the dense layers that it is for'
            )
        self._most_tokens = self.config.scheduler_config.max_num_batched_tokens
        self._sees_all_layers = self.config.parallel_config.pipeline_parallel_size == 1
        self._taken: dict[str, Call] = {}
        self._left: dict[str, str] = {}
        self._matched: set[str] = set()
        self._fusion = _fusion.install(self.config, self.settings.fuse_activation)

    @staticmethod
    def of(quant_config: Any, is_stored: bool) -> "Startup":
        if quant_config.online_quantization_config is not None:
            raise ValueError("falchion: --quantization-config is for vLLM's own methods; use --additional-config")
        if not hasattr(quant_config, "falchion_startup"):
            quant_config.falchion_startup = Startup(is_stored)
        startup: Startup = quant_config.falchion_startup
        return startup

    @property
    def config(self) -> Any:
        """vLLM's, while it builds the model."""
        return get_current_vllm_config()

    def names(self, patterns: Sequence[str], prefix: str, fused: Mapping[str, list[str]]) -> bool:
        found = matching(patterns, prefix, fused)
        self._matched |= found
        return bool(found)

    def fused_activation(self) -> str | None:
        return self._fusion

    def take(self, prefix: str, call: Call) -> None:
        self._taken[prefix] = call

    def leave(self, prefix: str, reason: str, method: Any) -> None:
        """The line is due even if vLLM keeps every layer, so the first such method writes it."""
        if method is not None and not self._taken and not hasattr(self, "_is_awaited"):
            self._is_awaited = True
            process = method.process_weights_after_loading

            def finish_and_process(layer: Any) -> None:
                del method.process_weights_after_loading
                if not self._taken:
                    self.finish(torch.device("cpu"))
                process(layer)

            method.process_weights_after_loading = finish_and_process
        self._left[prefix] = reason

    def finish(self, device: torch.device) -> None:
        """For when the first layer has loaded, by which time all have been made. Later calls do nothing."""
        if not (self._taken or self._left):
            return
        line, start = self._summary(), time.perf_counter()
        if device.type == "cuda":
            needed, built = compile_kernels(set(self._taken.values()), device.index, self._most_tokens)
            line += f" Compiled {built} of {needed} kernels in {time.perf_counter() - start:.1f} s."
        self._taken, self._left = {}, {}
        if get_tensor_model_parallel_rank() != 0:
            return
        logger.info("%s", line)
        unmatched = [each for each in (*self.settings.ignore, *self.settings.add) if each not in self._matched]
        if unmatched and self._sees_all_layers:
            logger.warning(
                "Falchion's settings name %s, but no layer has such a name.", ", ".join(map(repr, unmatched))
            )

    def _summary(self) -> str:
        ours, theirs = _counted(map(str, self._taken.values())), _counted(self._left.values())
        return f"Falchion runs {len(self._taken)} layers{ours}. vLLM runs {len(self._left)}{theirs}."


def _counted(kinds: Iterable[str]) -> str:
    listed = "; ".join(f"{count} {kind}" for kind, count in Counter(kinds).most_common())
    return f" ({listed})" if listed else ""
