"""What a producer's quantization config declares: which formats, under which tensor names.

A config's targets and ignore lists name modules by class and by regular expression, which takes the model to resolve.
They are never evaluated: each layer's stored tensors tell which of the declared formats it has, if any.
"""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from falchion.checkpoints._files import CONFIG, MODELOPT_CONFIG, brief, read_json
from falchion.checkpoints._integers import BLOCKS, IntegerLayout, Packing, why_unsupported
from falchion.checkpoints._source import Source

METHOD = "falchion"
"""The `quant_method` of a FalchionConfig, which asks for dense weights to be quantized as they load."""
OWN_KEY = "falchion"
"""In a compressed-tensors config, what that format cannot say. Other readers pass over it."""
LARGEST_DIVISOR = 2.0**126
"""Stands for the global scale 0, which a weight of zeros may have."""
FP8_SCALE = "weight_scale_inv"
"""Despite its name, this scale multiplies."""


@dataclass(frozen=True)
class Layout:
    """A format, and what stands for `weight` in the names of its tensors."""

    format: str
    data: str = "weight"
    scale: str = "weight_scale"
    global_scale: str | None = None
    divides: bool = False


@dataclass(frozen=True)
class Grid(Layout):
    """Of one weight that only our own key describes, as `_grids.py` writes it. `multiplier` is its global scale."""

    scale: str = FP8_SCALE
    transposed: bool = False
    multiplier: float | None = None


GPT_OSS = Layout("mxfp4", "_blocks", "_scales")
"""Its parts follow the name of the experts' parameter, and its codes are (E, N, K/32, 16)."""


@dataclass(frozen=True)
class CompressedFormat:
    """One of our formats as compressed-tensors has it: `name` is its `format`, and `weights` tells it from others."""

    layout: Layout
    name: str
    weights: dict[str, Any]
    scale_dtype: str | None = None


_FLOATS = {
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

PACK_QUANTIZED = {
    layout.format: layout
    for bits, blocks in BLOCKS.items()
    for layout in (IntegerLayout(Packing.COMPRESSED, bits, block) for block in (*blocks, 0))
}

COMPRESSED = _FLOATS | {
    format: CompressedFormat(
        Layout(format, layout.names.data),
        layout.packing.value,
        {"num_bits": layout.bits, "type": "int"}
        | ({"strategy": "group", "group_size": layout.group} if layout.group else {"strategy": "channel"}),
    )
    for format, layout in PACK_QUANTIZED.items()
}


def _compressed_integers(bits: int, group: int, symmetric: bool = True, reordered: bool = False) -> list[IntegerLayout]:
    packings = (Packing.COMPRESSED, Packing.SIGNED) if bits == 8 else (Packing.COMPRESSED,)
    return [IntegerLayout(packing, bits, group, symmetric, reordered) for packing in packings]


_FLOAT_PRESETS = {
    **{f"{format.upper()}{suffix}": format for format in ("nvfp4", "mxfp4", "mxfp8") for suffix in ("", "A16")},
    "MXFP4XFP8": "mxfp4",
    "FP8": "fp8_tensor",
    "FP8_DYNAMIC": "fp8_row",
    "FP8_BLOCK": "fp8_128x128",
}
_PRESETS: dict[str, Sequence[Layout | IntegerLayout]] = {
    **{name: [COMPRESSED[format].layout] for name, format in _FLOAT_PRESETS.items()},
    "W4A16": _compressed_integers(4, 128),
    "W4A16_ASYM": _compressed_integers(4, 128, symmetric=False),
    "W8A16": _compressed_integers(8, 128),
    "W8A8": _compressed_integers(8, 0),
}


def _either_scale(*formats: str) -> list[Layout]:
    return [Layout(format, scale=scale) for format in formats for scale in (FP8_SCALE, "weight_scale")]


_MODELOPT = {
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4"], ([Layout("nvfp4", global_scale="weight_scale_2")], 16)),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], ([Layout("mxfp4")], 32)),
    "MXFP8": ([Layout("mxfp8")], 32),
    **dict.fromkeys(["FP8_PB_WO", "FP8_BLOCK_SCALES"], (_either_scale("fp8_128x128")[::-1], 128)),
    "FP8_PER_CHANNEL_PER_TOKEN": ([Layout("fp8_row")], None),
    **dict.fromkeys(["FP8", "W8A16_FP8"], ([Layout("fp8_tensor")], None)),
}

# No tensor's shape shows these, and each producer has its own key for them.
_REARRANGED = re.compile(r"swap|swizzl|shuffl|transpos|interleav|permut|hadamard|rotat", re.IGNORECASE)


@dataclass
class Declared:
    """`layouts` is None for a model that declares no quantization. The last three are from our own key, `OWN_KEY`."""

    layouts: list[Layout | IntegerLayout] | None = None
    quantizes_activations: bool = False
    dtype: str | None = None
    global_scales: Sequence[float] = ()
    grids: dict[str, Grid] = field(default_factory=dict)

    def add(self, layouts: Iterable[Layout | IntegerLayout], quantizes_activations: bool) -> None:
        self.layouts = list(dict.fromkeys([*(self.layouts or ()), *layouts]))
        self.quantizes_activations |= quantizes_activations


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


def read_config(source: Source) -> tuple[dict[str, Any], Declared]:
    """The model's config without its quantization config, and what that declares."""
    config = copy.deepcopy(source.config)
    root = _Section(source.folder / CONFIG, "", config)
    sections = []
    for parent in (root, root.section("text_config")):
        for key in ("quantization_config", "compression_config"):  # early releases of compressed-tensors
            sections.append(parent.section(key))
            parent.values.pop(key, None)
    section = next((each for each in sections if each.values), sections[0])
    if "quantization_config" in section.values:
        section = section.section("quantization_config")

    method = section.get("quant_method", str, "").lower().replace("compressed_", "compressed-")
    if method.startswith("modelopt") or (not method and {"quant_algo", "quantization"} & set(section.values)):
        method = "modelopt"
    declared = Declared()
    if method in ("", "modelopt", "fp8") and (file := source.file(MODELOPT_CONFIG)):
        _modelopt(_Section(file, "", read_json(file)), declared)
        if method != "fp8":
            _refuse_rearranged(section)
            return config, declared
    if section.values and method != METHOD:
        if method not in _METHODS:
            raise section.error("quant_method", f"only {', '.join(_METHODS)} are supported")
        _refuse_rearranged(section)
        _METHODS[method](section, declared)
    return config, declared


def _refuse_rearranged(config: _Section) -> None:
    for key, value in config.values.items():
        if (value and _REARRANGED.search(key)) or (key.endswith("_layout") and value not in (None, "linear")):
            raise config.error(key, "only codes and scales in their plain order are supported")


def _compressed_tensors(config: _Section, declared: Declared) -> None:
    if config.section("transform_config").get("config_groups", dict):
        raise config.error("transform_config", "rotations are not supported")
    if config.section("sparsity_config").get("format", str, "dense") != "dense":
        raise config.section("sparsity_config").error("format", "sparse storage is not supported")
    if config.get("moe_sparsity_config", dict):
        raise config.error("moe_sparsity_config", "sparse experts are not supported")
    declared.add([], False)
    groups = config.section("config_groups")
    for name, group in groups.values.items():
        if not isinstance(group, list):
            scheme = groups.section(name)
            if (weights := scheme.section("weights")).values:
                declared.add(_compressed_layouts(weights), bool(scheme.values.get("input_activations")))
        elif name.upper() in _PRESETS:
            declared.add(_PRESETS[name.upper()], "A16" not in name.upper())
        elif name.upper() != "UNQUANTIZED":
            raise groups.error(name, f"of the presets only {', '.join(_PRESETS)} are supported")

    own = config.section(OWN_KEY)
    declared.dtype, declared.global_scales = own.get("dtype", str), own.get("global_scales", list, ())
    if not all(isinstance(each, float) for each in declared.global_scales):
        raise own.error("global_scales", "it must be a list of numbers")


def reorders_groups(weights: Mapping[str, Any]) -> bool:
    """compressed-tensors' other kinds of act-order leave no trace in a checkpoint."""
    return str(weights.get("actorder")).lower() in ("true", "group", "dynamic")


def _compressed_layouts(weights: _Section) -> Sequence[Layout | IntegerLayout]:
    if (kind := weights.get("type", str, "int").lower()) == "float":
        return [_compressed_floats(weights)]
    if kind != "int":
        raise weights.error("type", "only float and int are supported")
    group = weights.get("group_size", int)
    implied = "tensor" if group is None else "channel" if group == -1 else "group"
    if (strategy := weights.get("strategy", str, implied).lower()) not in ("group", "channel"):
        raise weights.error("strategy", "integers must have a scale for each group or channel")
    bits, group = _integer_sizes(weights, "num_bits", 8, "group_size", -1 if strategy == "channel" else group)
    reordered = reorders_groups(weights.values) and group > 0
    return _compressed_integers(bits, group, weights.get("symmetric", bool, True), reordered)


def _integer_sizes(
    config: _Section, bits_key: str, usual_bits: int | None, group_key: str, group: int | None
) -> tuple[int, int]:
    """The bits, and the group as an IntegerLayout has it. A config has -1 for a whole row."""
    bits = config.get(bits_key, int, usual_bits)
    if cause := why_unsupported(bits, 0):
        raise config.error(bits_key, cause)
    group = 0 if group == -1 else group or -1
    if cause := why_unsupported(bits, group):
        raise config.error(group_key, cause)
    return bits, group


def _compressed_floats(weights: _Section) -> Layout:
    if not weights.get("symmetric", bool, True):
        raise weights.error("symmetric", "zero points are supported for integers alone")
    if reorders_groups(weights.values):
        raise weights.error("actorder", "reordered groups are supported for integers alone")
    group, block = weights.values.get("group_size"), weights.values.get("block_structure")
    implied = "tensor" if group is None else "channel" if group == -1 else "group"
    given = {
        "num_bits": weights.values.get("num_bits", 8),
        "strategy": weights.get("strategy", str, implied).lower(),
        "group_size": group,
        "block_structure": [128, 128] if block == "128x128" else block,
    }
    candidates = list(_FLOATS.values())
    for key, value in given.items():
        fitting = [each for each in candidates if each.weights.get(key, value) == value]
        if not fitting:
            known = " or ".join(dict.fromkeys(str(each.weights[key]) for each in candidates))
            raise weights.error(key, f"only {known} is supported here")
        candidates = fitting
    return candidates[0].layout


def _modelopt(config: _Section, declared: Declared) -> None:
    _refuse_rearranged(config)
    if "quantization" in config.values:
        config = config.section("quantization")
    _refuse_rearranged(config)
    declared.add([], False)
    if (algorithm := config.get("quant_algo", str)) is None:  # only the KV cache is quantized
        return
    for layer in config.sections("quantized_layers") if algorithm.upper() == "MIXED_PRECISION" else [config]:
        _refuse_rearranged(layer)
        algorithm = layer.get("quant_algo", str, "").upper()
        if "AWQ" in algorithm or "SVD" in algorithm:
            raise layer.error("quant_algo", "AWQ pre-scales and low-rank residuals are not supported")
        if algorithm not in _MODELOPT:
            raise layer.error("quant_algo", f"only {', '.join(_MODELOPT)} and mixes of them are supported")
        layouts, block = _MODELOPT[algorithm]
        if block and layer.get("group_size", int, block) != block:
            raise layer.error("group_size", f"{algorithm} is supported with {block}")
        declared.add(layouts, "A16" not in algorithm and not algorithm.endswith("_WO"))


def _fp8(config: _Section, declared: Declared, usual_block: list[int] | None = None) -> None:
    if config.section(OWN_KEY).values:
        return _our_grids(config.section(OWN_KEY), declared)
    if config.get("fmt", str, "e4m3").lower().removeprefix("torch.") not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise config.error("fmt", "only e4m3 is supported")
    block = config.get("weight_block_size", list, usual_block)
    if block is None:  # vLLM takes that for one scale, and transformers for blocks of 128
        declared.add(_either_scale("fp8_tensor", "fp8_row", "fp8_128x128"), True)
    elif block in (blocks := [[128, 128], [1, 128], [1, 32]]):
        declared.add(_either_scale(("fp8_128x128", "fp8_1x128", "mxfp8")[blocks.index(block)]), True)
    else:
        raise config.error("weight_block_size", "only [128, 128], [1, 128] or [1, 32] is supported")
    if "quant_algo" in config.values:  # ModelOpt has quantized some of its layers again
        _modelopt(config, declared)


def _our_grids(own: _Section, declared: Declared) -> None:
    formats = own.get("formats", list, [])
    if not formats or not all(isinstance(each, str) and each in _FLOATS for each in formats):
        raise own.error("formats", f"it must list some of {', '.join(_FLOATS)}")
    declared.add((Layout(format, scale=FP8_SCALE) for format in formats), False)
    for name in (layers := own.section("layers")).values:
        layer = layers.section(name)
        if (format := layer.get("format", str)) not in formats:
            raise layer.error("format", "it must be one of the listed formats")
        multiplier = layer.values.get("global_scale")
        if (format == "nvfp4") != (isinstance(multiplier, float) and 0 <= multiplier < 2.0**127):
            raise layer.error("global_scale", "nvfp4, and no other format, needs a number that is not negative")
        transposed, multiplier = layer.get("transposed", bool, False), multiplier if format == "nvfp4" else None
        declared.grids[f"{name}.weight"] = Grid(format, transposed=transposed, multiplier=multiplier)


def gptq_packing(config: Mapping[str, Any]) -> Packing | None:
    """None for those in some kernel's own order."""
    if config.get("is_marlin_format") or config.get("pack_dtype") not in (None, "int32"):
        return None
    named = config.get("checkpoint_format") or config.get("format") or "gptq"
    return {"gptq": Packing.GPTQ, "gptq_v2": Packing.GPTQ_V2}.get(str(named).lower())


def _gptq(config: _Section, declared: Declared) -> None:
    for key in ("is_marlin_format", "pack_dtype", "checkpoint_format", "format"):
        if not gptq_packing({key: config.values.get(key)}):
            raise config.error(key, "only gptq and gptq_v2, in int32, are supported")
    _add_with_rules(config, declared, gptq_packing(config.values) or Packing.GPTQ)


def _awq(config: _Section, declared: Declared) -> None:
    for key in ("version", "checkpoint_format", "format"):
        if config.get(key, str, "gemm").lower() != "gemm":
            raise config.error(key, "only gemm is supported")
    if config.values.get("backend") == "llm-awq":
        raise config.error("backend", "only AutoAWQ's layout is supported")
    _add_with_rules(config, declared, Packing.AWQ)


def _add_with_rules(config: _Section, declared: Declared, packing: Packing) -> None:
    """GPTQModel's `dynamic` has rules that give some layers other settings."""
    rules = config.section("dynamic")
    sections = [config, *(rules.section(name) for name in rules.values if not name.startswith("-:"))]
    symmetric = packing is not Packing.AWQ and all(each.get("sym", bool, True) for each in sections)
    reordered = config.get("desc_act", bool, False) and not config.get("static_groups", bool, False)
    for each in sections:
        if each.values.get("adapter"):
            raise each.error("adapter", "low-rank residuals are not supported")
        group = each.get("group_size", int, config.get("group_size", int))
        bits, group = _integer_sizes(each, "bits", config.get("bits", int), "group_size", group)
        if packing is Packing.AWQ and bits != 4:
            raise each.error("bits", "AWQ must have 4")
        declared.add([IntegerLayout(packing, bits, group, symmetric, reordered and group > 0)], False)


_METHODS: dict[str, Callable[[_Section, Declared], None]] = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "mxfp8": lambda config, declared: _fp8(config, declared, [1, 32]),
    "fbgemm_fp8": lambda config, declared: declared.add([Layout("fp8_row")], True),
    "mxfp4": lambda config, declared: declared.add([GPT_OSS], False),
    "gptq": _gptq,
    "awq": _awq,
}
