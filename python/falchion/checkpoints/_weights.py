"""Sorts stored tensors into plain ones and the parts of quantized weights, from their headers alone."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from falchion._ops.formats import FORMATS
from falchion._ops.native import native
from falchion.checkpoints._files import FLOATS, Entry
from falchion.checkpoints._schemes import FP8_SCALE, GPT_OSS, Layout

_STORED_AS = {
    "uint8": ("U8",),
    "float8_e4m3fn": ("F8_E4M3",),
    "float8_e8m0fnu": ("U8", "F8_E8M0"),
    "float32": (*FLOATS, "F8_E8M0"),
}

_WEIGHT_PART = re.compile(r"(?:^|(?<=\.))weight(?:_packed|_scale|_scale_2|_scale_inv|_global_scale)?\Z")
_EXPERTS_PART = re.compile(r"(?<=_proj)_(?:blocks|scales)\Z")
_OF_ACTIVATIONS = re.compile(
    r"(?:\.(?:input|output|activation|q|k|v|kv|prob|prob_output)|_proj_input)_(?:scale|scale_ub|global_scale|zero_point)\Z"
    r"|_proj\.[kv]_bias\Z|_quantizer\._amax\Z"
)
_UNSUPPORTED = {
    re.compile(r"pre_quant_scale\Z"): "is an AWQ pre-scale",
    re.compile(r"svdquant_lora_[ab]\Z"): "is a low-rank residual",
    re.compile(r"(?:weight_zero_point|\.qzeros)\Z"): "holds zero points",
    re.compile(r"[._]g_idx\Z"): "reorders groups",
    re.compile(r"_proj_(?:weight_scale|weight_scale_2|scale_inv|scale)\Z"): "scales a stack of experts",
}


@dataclass(frozen=True)
class Weight:
    """A quantized weight whose parts fit one another. `shape` is logical, and `scale_shape` is Falchion's."""

    layout: Layout
    shape: tuple[int, ...]
    scale_shape: tuple[int, ...]
    data: Entry
    scale: Entry
    global_scale: Entry | None


def logical_tensors(entries: Mapping[str, Entry], layouts: Sequence[Layout] | None) -> dict[str, Entry | Weight]:
    """Scales of activations are left out. With no quantization config, a tensor so named is the model's own."""
    tensors: dict[str, Entry | Weight] = {}
    weights: dict[str, dict[str, Entry]] = {}
    for name, entry in entries.items():
        if part := _WEIGHT_PART.search(name):
            weights.setdefault(f"{name[: part.start()]}weight", {})[part[0]] = entry
        elif part := _EXPERTS_PART.search(name):
            weights.setdefault(name[: part.start()], {})[part[0]] = entry
        elif layouts is None or not _OF_ACTIVATIONS.search(name):
            for pattern, what in _UNSUPPORTED.items():
                if pattern.search(name):
                    raise entry.error(f"{what}, which is not supported")
            tensors[name] = entry
    for name, entry in entries.items():
        if name in tensors and (name in weights or entry.dtype.startswith(("F8", "F6", "F4"))):
            raise entry.error("is also stored quantized" if name in weights else f"is {entry.dtype}, but has no scales")
    for name, parts in weights.items():
        plain = list(parts) == ["weight"] and parts["weight"].dtype in (*FLOATS, "F64")
        tensors[name] = parts["weight"] if plain else _weight(parts, layouts)
    return tensors


def _weight(parts: Mapping[str, Entry], layouts: Sequence[Layout] | None) -> Weight:
    """In the first layout that fits. Where two do, as a row's and a block's scales may, their values are the same."""
    if not layouts:
        entry = min(parts.values(), key=lambda entry: entry.name)
        raise entry.error(f"is {entry.dtype} and part of a quantized weight, but the config declares no format")
    misfits = []
    for layout in layouts:
        fit = _fit(parts, layout)
        if isinstance(fit, Weight):
            return fit
        misfits.append(fit)
    raise max(misfits, key=lambda misfit: misfit[0])[1]


def _fit(parts: Mapping[str, Entry], layout: Layout) -> Weight | tuple[int, ValueError]:
    """The weight, or how far the checks got and what stopped them."""
    format = layout.format
    wanted = [part for part in (layout.data, layout.scale, layout.global_scale) if part]
    if layout.data not in parts:
        part, entry = next(iter(parts.items()))
        return 0, entry.error(f"has no {entry.name.removesuffix(part)}{layout.data}, which holds {format}'s codes")
    data = parts[layout.data]
    data_type, scale_type = FORMATS[format].data_type, FORMATS[format].scale_type
    if data.dtype not in _STORED_AS[data_type]:
        return 1, data.error(f"must be {_STORED_AS[data_type][0]} for {format}, but is {data.dtype}")
    shape: tuple[int, ...]
    if layout == GPT_OSS:
        if len(data.shape) != 4 or data.shape[3] != 16:
            return 2, data.error(f"must have shape (E, N, K/32, 16), but has {data.shape}")
        shape = (*data.shape[:2], data.shape[2] * 32)
    elif len(data.shape) == 2:
        shape = (data.shape[0], data.shape[1] * (2 if data_type == "uint8" else 1))
    else:
        return 2, data.error(f"must be a matrix, but has shape {data.shape}")
    if 0 in shape:
        return 2, data.error(f"is empty, with shape {data.shape}")
    if layout.scale not in parts:
        return 3, data.error(f"has no {data.name.removesuffix(layout.data)}{layout.scale}, which {format} needs")

    scale = parts[layout.scale]
    types = _STORED_AS[scale_type] + (FLOATS if layout.scale == FP8_SCALE else ())
    if scale.dtype not in types:
        return 4, scale.error(f"must be {' or '.join(dict.fromkeys(types))} for {format}, but is {scale.dtype}")
    scale_shape = tuple(native.quantized_shapes("checkpoint", shape, format, False)[1])
    if scale.shape not in _spellings(format, scale_shape):
        return 5, scale.error(f"has shape {scale.shape}, but {format} of shape {shape} needs {scale_shape}")

    global_scale = parts.get(layout.global_scale or "")
    if layout.global_scale and not global_scale:
        return 6, data.error(f"has no {data.name.removesuffix(layout.data)}{layout.global_scale}, which {format} needs")
    if global_scale and not (global_scale.is_float and math.prod(global_scale.shape) == 1):
        return 6, global_scale.error(f"must be one float, but is {global_scale.dtype} of shape {global_scale.shape}")
    for part, entry in parts.items():
        if part not in wanted:
            return 6, entry.error(f"has no place beside {data.name} in {format}")
    return Weight(layout, shape, scale_shape, data, scale, global_scale)


def _spellings(format: str, scale_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Producers differ in their axes of length 1."""
    info = FORMATS[format]
    if info.block_rows == 0:
        return [(), (1,), (1, 1)]
    if info.block == 0:
        return [scale_shape, scale_shape[:1]]
    if info.block_rows > 1:
        return [scale_shape, (scale_shape[0], 1, scale_shape[1], 1)]
    return [scale_shape]


def quantized_part(entries: Iterable[Entry]) -> Entry | None:
    """A tensor that shows a file not to be dense."""
    for entry in entries:
        part = _WEIGHT_PART.search(entry.name) or _EXPERTS_PART.search(entry.name)
        if (part and part[0] != "weight") or entry.dtype.startswith(("F8", "F6", "F4")):
            return entry
    return None
