"""What `--quantization falchion` names. Every vLLM process imports this, so it imports little."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import vllm
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "falchion"
TESTED_RELEASES = ("0.36",)

logger = init_logger("vllm.falchion")  # vLLM prints only what is under its own name


class FalchionConfig(QuantizationConfig):  # type: ignore[misc]
    """For a dense checkpoint. A quantized one gets vLLM's own config for it, with `TakingLayers` mixed in."""

    def __init__(self) -> None:
        super().__init__()
        _warn_if_untested()

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # a GPU that is too old keeps vLLM's

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(cls, stored: dict[str, Any], asked: str | None, hf_config: Any = None) -> Any:
        if asked != NAME:
            return None
        # from_config() is not given the model's config, on which vLLM's choice depends, so this leaves it a note.
        for holder in (hf_config, getattr(hf_config, "text_config", None)):
            for key in ("quantization_config", "compression_config"):
                if isinstance(found := getattr(holder, key, None), dict):
                    found[NAME] = _reading_of(stored, hf_config)
        return NAME

    @classmethod
    def from_config(cls, stored: dict[str, Any]) -> QuantizationConfig:
        from falchion.vllm._integer_config import parse_with

        _warn_if_untested()
        stored = dict(stored)
        reading = stored.pop(NAME, None) or _reading_of(stored, None)
        theirs = parse_with(get_quantization_config(reading["method"]), reading.get("file") or stored)
        config = _blank(type(theirs))
        vars(config).update(vars(theirs))
        return config

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from falchion.vllm._choice import choose_method

        return choose_method(self, layer, prefix, None)


class TakingLayers:
    """Models ask for their config's class and name, so a checkpoint's config stays what it would be without us."""

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from falchion.vllm._choice import choose_method

        theirs: Callable[..., Any] = super().get_quant_method  # type: ignore[misc]
        return choose_method(self, layer, prefix, functools.partial(theirs, layer, prefix))

    def get_checkpoint_weight_mapper(self) -> Any:
        from falchion.vllm._integer_config import ACT_ORDER, hidden_from_vllm

        mapper = super().get_checkpoint_weight_mapper()  # type: ignore[misc]
        if ACT_ORDER in hidden_from_vllm(self):
            del mapper.orig_to_new_suffix[".g_idx"]  # which vLLM would drop
        return mapper

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers get the config by pickle, which cannot name a class that was made at run time."""
        return _blank, (type(self).__bases__[1],), vars(self)


@functools.cache
def _taking_layers(theirs: type) -> type:
    return type(theirs.__name__, (TakingLayers, theirs), {})


def _blank(theirs: type) -> Any:
    return object.__new__(_taking_layers(theirs))


def _reading_of(stored: dict[str, Any], hf_config: Any) -> dict[str, Any]:
    """The method by which vLLM alone would read a checkpoint, and the file that it would read in place of `stored`."""
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    method = stored["quant_method"]
    for name in QUANTIZATION_METHODS:  # those for one family of models come last
        method = get_quantization_config(name).override_quantization_method(stored, None, hf_config=hf_config) or method
    if method == NAME or method not in QUANTIZATION_METHODS:
        raise ValueError(f"falchion: the checkpoint's quant_method is {method!r}, which vLLM cannot read")
    if method == "modelopt_mixed" and "quantized_layers" not in stored.get("quantization", stored) and hf_config:
        model, revision = os.fspath(hf_config.name_or_path), getattr(hf_config, "_commit_hash", None)
        return {"method": method, "file": get_hf_file_to_dict("hf_quant_config.json", model, revision)}
    return {"method": method}


def _warn_if_untested() -> None:
    if ".".join(vllm.__version__.split(".")[:2]) not in TESTED_RELEASES:
        tested = " and ".join(TESTED_RELEASES)
        logger.warning_once("Falchion is tested with vLLM %s, but this is %s. Going on.", tested, vllm.__version__)
