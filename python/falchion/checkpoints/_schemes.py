"""What a producer's quantization config declares: which formats, under which tensor names.

A config's targets and ignore lists name modules by class and by regular expression, which takes the model to resolve.
They are never evaluated: each layer's stored tensors tell which of the declared formats it has, if any.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from falchion.checkpoints._files import CONFIG, MODELOPT_CONFIG, brief, read_json


@dataclass(frozen=True)
class Layout:
    """A format, and what stands for `weight` in the names of its tensors."""

    format: str
    data: str = "weight"
    scale: str = "weight_scale"
    global_scale: str | None = None
    divides: bool = False


GPT_OSS = Layout("mxfp4", "_blocks", "_scales")
"""Its parts follow the name of the experts' parameter, and its codes are (E, N, K/32, 16)."""


@dataclass(frozen=True)
class CompressedFormat:
    """One of our formats as compressed-tensors has it: `name` is its `format`, and `weights` tells it from others."""

    layout: Layout
    name: str
    weights: dict[str, Any]
    scale_dtype: str | None = None


COMPRESSED = {
    each.layout.format: each
    for each in (
        CompressedFormat(
            Layout("nvfp4", "weight_packed", global_scale="weight_global_scale", divides=True),
            "nvfp4-pack-quantized",
            {"num_bits": 4, "strategy": "tensor_group", "group_size": 16},
            "torch.float8_e4m3fn",
        ),
        CompressedFormat(
            Layout("mxfp4", "weight_packed"),
            "mxfp4-pack-quantized",
            {"num_bits": 4, "strategy": "group", "group_size": 32},
            "torch.uint8",
        ),
        CompressedFormat(
            Layout("mxfp8"), "mxfp8-quantized", {"num_bits": 8, "strategy": "group", "group_size": 32}, "torch.uint8"
        ),
        CompressedFormat(
            Layout("fp8_1x128"), "float-quantized", {"num_bits": 8, "strategy": "group", "group_size": 128}
        ),
        CompressedFormat(
            Layout("fp8_128x128"),
            "float-quantized",
            {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
        ),
        CompressedFormat(Layout("fp8_row"), "float-quantized", {"num_bits": 8, "strategy": "channel"}),
        CompressedFormat(Layout("fp8_tensor"), "float-quantized", {"num_bits": 8, "strategy": "tensor"}),
    )
}

_MODELOPT_NVFP4 = Layout("nvfp4", global_scale="weight_scale_2")
_MODELOPT = {
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4"], (_MODELOPT_NVFP4, 16)),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], (Layout("mxfp4"), 32)),
    "MXFP8": (Layout("mxfp8"), 32),
    "FP8_PB_WO": (Layout("fp8_128x128"), 128),
    "FP8_PER_CHANNEL_PER_TOKEN": (Layout("fp8_row"), None),
    "FP8": (Layout("fp8_tensor"), None),
}


@dataclass(frozen=True)
class _Section:
    """An object in a config, which knows where it is."""

    file: Path
    path: str
    values: dict[str, Any]

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is not None and not isinstance(value, kind):
            wanted = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "true or false"}
            raise self.error(key, f"it must be {wanted[kind]}")
        return default if value is None else value

    def section(self, key: str) -> "_Section":
        return _Section(self.file, f"{self.path}{key}.", self.get(key, dict, {}))

    def sections(self, key: str) -> list["_Section"]:
        parent = self.section(key)
        return [parent.section(name) for name in parent.values]

    def error(self, key: str, cause: str) -> ValueError:
        value = self.values.get(key)
        return ValueError(f"{self.file}: {self.path}{key} is {'missing' if value is None else brief(value)}; {cause}")


def read_config(folder: Path) -> tuple[dict[str, Any], list[Layout] | None]:
    """The model's config without its quantization_config, and the layouts that its weights may have, if it has one."""
    config = read_json(folder / CONFIG)
    root = _Section(folder / CONFIG, "", config)
    layouts: list[Layout] | None = None
    # Early releases of compressed-tensors wrote compression_config.
    key = next((key for key in ("quantization_config", "compression_config") if root.get(key, dict)), None)
    section = root.section(key) if key else None
    method = section and section.get("quant_method", str)
    if method in (None, "modelopt") and (folder / MODELOPT_CONFIG).is_file():
        own = _Section(folder / MODELOPT_CONFIG, "", read_json(folder / MODELOPT_CONFIG))
        layouts = _modelopt(own.section("quantization") if "quantization" in own.values else own)
    elif section:
        if method is None and "quant_algo" in section.values:
            method = "modelopt"
        if method not in _METHODS:
            raise section.error("quant_method", f"only {', '.join(_METHODS)} are supported")
        layouts = _METHODS[method](section)
    model = {name: value for name, value in config.items() if name not in ("quantization_config", key)}
    return model, layouts and list(dict.fromkeys(layouts))


def _compressed_tensors(config: _Section) -> list[Layout]:
    if config.section("transform_config").get("config_groups", dict):
        raise config.error("transform_config", "rotations are not supported")
    if config.section("sparsity_config").get("format", str, "dense") != "dense":
        raise config.section("sparsity_config").error("format", "sparse storage is not supported")
    if config.get("moe_sparsity_config", dict):
        raise config.error("moe_sparsity_config", "sparse experts are not supported")
    groups = [group.section("weights") for group in config.sections("config_groups")]
    return [_compressed_layout(weights) for weights in groups if weights.values]


def _compressed_layout(weights: _Section) -> Layout:
    if weights.get("type", str, "int") != "float":
        raise weights.error("type", "integer and codebook formats are not supported")
    if not weights.get("symmetric", bool, True):
        raise weights.error("symmetric", "zero points are not supported")
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        raise weights.error("actorder", "reordered groups are not supported")
    candidates = list(COMPRESSED.values())
    for key in ("num_bits", "strategy", "group_size", "block_structure"):
        fitting = [
            each for each in candidates if key not in each.weights or each.weights[key] == weights.values.get(key)
        ]
        if not fitting:
            known = " or ".join(dict.fromkeys(str(each.weights[key]) for each in candidates))
            raise weights.error(key, f"only {known} is supported here")
        candidates = fitting
    return candidates[0].layout


def _modelopt(config: _Section) -> list[Layout]:
    algorithm = config.get("quant_algo", str)
    if algorithm is None:  # only the KV cache is quantized
        return []
    mixed = algorithm.upper() == "MIXED_PRECISION"
    return [_modelopt_layout(layer) for layer in (config.sections("quantized_layers") if mixed else [config])]


def _modelopt_layout(config: _Section) -> Layout:
    algorithm = config.get("quant_algo", str, "").upper()
    if "AWQ" in algorithm or "SVD" in algorithm:
        raise config.error("quant_algo", "AWQ pre-scales and low-rank residuals are not supported")
    if algorithm not in _MODELOPT:
        raise config.error("quant_algo", f"only {', '.join(_MODELOPT)} and mixes of them are supported")
    layout, block = _MODELOPT[algorithm]
    if block and config.get("group_size", int, block) != block:
        raise config.error("group_size", f"{algorithm} is supported with {block}")
    return layout


def _fp8(config: _Section) -> list[Layout]:
    if config.get("fmt", str, "e4m3") != "e4m3":
        raise config.error("fmt", "only e4m3 is supported")
    block = config.get("weight_block_size", list)
    if block is None:
        return [Layout("fp8_tensor"), Layout("fp8_tensor", scale="weight_scale_inv")]
    if block not in ([128, 128], [1, 128]):
        raise config.error("weight_block_size", "only [128, 128] or [1, 128] is supported")
    # Despite its name, this scale multiplies.
    return [Layout("fp8_1x128" if block[0] == 1 else "fp8_128x128", scale="weight_scale_inv")]


_METHODS: dict[str, Callable[[_Section], list[Layout]]] = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "mxfp4": lambda config: [GPT_OSS],
}
