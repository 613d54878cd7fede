"""The user's settings: `--additional-config '{"falchion": {...}}'`, which vLLM hashes into its compile cache's key."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer

from falchion._ops.formats import FORMATS

# One scale for a whole tensor would be shared by fused projections, and by all of a layer's experts.
_FORMATS = tuple(name for name, info in FORMATS.items() if info.block_rows)
_PRECISIONS = "exact", "fast", "fp8"


@dataclass(frozen=True)
class Settings:
    format: str | None = None
    """Of the dense layers that are quantized as they load. None is NVFP4."""
    precision: str | None = None
    """None follows the checkpoint."""
    ignore: Sequence[str] = ()
    add: Sequence[str] = ()
    fuse_activation: bool = True

    @staticmethod
    def read(additional_config: Any) -> "Settings":
        given = additional_config.get("falchion", {}) if isinstance(additional_config, dict) else {}
        _require(isinstance(given, dict), "it must be an object", given)
        keys = [field.name for field in fields(Settings)]
        for key in given:
            if key not in keys:
                raise ValueError(f"{_WHERE}: there is no key {key!r}; the keys are {', '.join(keys)}")
        return Settings(**given)

    def __post_init__(self) -> None:
        for key, known in (("format", _FORMATS), ("precision", _PRECISIONS)):
            value = getattr(self, key)
            _require(value is None or value in known, f"{key} must be one of {', '.join(known)}", value)
        _require(isinstance(self.fuse_activation, bool), "fuse_activation must be true or false", self.fuse_activation)
        for key in ("ignore", "add"):
            patterns = getattr(self, key)
            is_list = isinstance(patterns, (list, tuple)) and all(isinstance(each, str) and each for each in patterns)
            _require(is_list, f"{key} must be a list of layers' names", patterns)
            for pattern in patterns:
                try:
                    re.compile(pattern[3:] if pattern.startswith("re:") else "")
                except re.error as error:
                    raise ValueError(
                        f"{_WHERE}: {key} has {pattern!r}, which is no regular expression: {error}"
                    ) from None


_WHERE = '"falchion" in --additional-config'


def _require(holds: bool, rule: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{_WHERE}: {rule}, but is {value!r}")


def matching(patterns: Sequence[str], layer: str, fused: Mapping[str, list[str]]) -> set[str]:
    """The patterns that name the layer, or a part of a fused one. All of its parts must then be named."""
    parent, _, last = layer.rpartition(".")
    names = [layer, *(f"{parent}.{part}" for part in fused.get(last, ()))]
    found = [{p for p in patterns if should_ignore_layer(name, _globs(p), use_fnmatch=True)} for name in names]
    if not found[0] and any(found[1:]) and not all(found[1:]):
        named, parts = ", ".join(sorted(set().union(*found))), ", ".join(fused[last])
        raise ValueError(f"{_WHERE}: {named} names only part of {layer}, in which vLLM fuses {parts}; name them all")
    return set().union(*found)


def _globs(pattern: str) -> list[str]:
    """A pattern stands for any run of whole parts of a dotted name."""
    return [pattern] if pattern.startswith("re:") else [pattern, f"*.{pattern}", f"{pattern}.*", f"*.{pattern}.*"]
