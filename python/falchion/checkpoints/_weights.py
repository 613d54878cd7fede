"""Sorts stored tensors into plain ones and the parts of quantized weights, from their headers alone."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from falchion._ops.formats import FORMATS
from falchion._ops.native import native
from falchion.checkpoints._files import FLOATS, Entry
from falchion.checkpoints._integers import SHAPE, IntegerLayout, Packing
from falchion.checkpoints._schemes import FP8_SCALE, GPT_OSS, Grid, Layout

_STORED_AS = {
    "uint8": ("U8",),
    "float8_e4m3fn": ("F8_E4M3",),
    "float8_e8m0fnu": ("U8", "F8_E8M0"),
    "float32": (*FLOATS, "F8_E8M0"),
}

_WEIGHT_PART = re.compile(
    r"(?:^|(?<=\.))(?:weight(?:_packed|_scale|_scale_2|_scale_inv|_global_scale|_zero_point|_g_idx|_shape)?"
    r"|qweight|qzeros|g_idx)\Z"
)
_GPTQ_SCALES = re.compile(r"(?:^|(?<=\.))scales\Z")
_EXPERTS_PART = re.compile(r"(?<=_proj)_(?:blocks|scales)\Z")
_OF_ACTIVATIONS = re.compile(
    r"(?:\.(?:input|output|activation|q|k|v|kv|prob|prob_output)|_proj_input)_(?:scale|scale_ub|global_scale|zero_point)\Z"
    r"|_proj\.[kv]_bias\Z|_quantizer\._amax\Z"
)
_UNSUPPORTED = {
    re.compile(r"pre_quant_scale\Z"): "is an AWQ pre-scale",
    re.compile(r"svdquant_lora_[ab]\Z"): "is a low-rank residual",
    re.compile(
        r"_proj_(?:weight_scale|weight_scale_2|scale_inv|scale|zero_point|g_idx)\Z"
    ): "scales a stack of experts",
}


@dataclass(frozen=True)
class Weight:
    """A quantized weight whose parts fit one another. `shape` is logical, and `scale_shape` is Falchion's."""

    layout: Layout | IntegerLayout
    shape: tuple[int, ...]
    scale_shape: tuple[int, ...]
    data: Entry
    scale: Entry
    global_scale: Entry | None = None
    zero_point: Entry | None = None
    g_idx: Entry | None = None


_Misfit = tuple[int, ValueError]
"""How far the checks got, and what stopped them."""


def logical_tensors(
    entries: Mapping[str, Entry],
    layouts: Sequence[Layout | IntegerLayout] | None,
    read_shape: Callable[[Entry], list[int] | None],
    grids: Mapping[str, Grid],
) -> dict[str, Entry | Weight]:
    """Scales of activations are left out. With no quantization config, a tensor so named is the model's own.

    `read_shape` gives the numbers in a `weight_shape`, if its file is at hand.
    """
    tensors: dict[str, Entry | Weight] = {}
    weights: dict[str, dict[str, Entry]] = {}
    for name, entry in entries.items():
        has_codes = f"{name.removesuffix('scales')}qweight" in entries
        if part := _WEIGHT_PART.search(name) or (has_codes and _GPTQ_SCALES.search(name)):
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
        if name in grids:
            tensors[name] = _under_a_grid(parts, grids[name])
        else:
            tensors[name] = parts["weight"] if plain else _weight(parts, layouts, read_shape)
    return tensors


def _under_a_grid(parts: Mapping[str, Entry], grid: Grid) -> Weight:
    info, some = FORMATS[grid.format], next(iter(parts.values()))
    if parts.keys() != {grid.data, grid.scale} or any(len(each.shape) != 2 for each in parts.values()):
        raise some.error(f"must be one of two matrices, {grid.data} and {grid.scale}, that hold {grid.format}")
    data, scale, step = parts[grid.data], parts[grid.scale], -1 if grid.transposed else 1
    shape = (data.shape[0], data.shape[1] * info.codes_per_byte)[::step]
    codes = "I8" if info.codes_per_byte > 1 else "F8_E4M3"
    if data.dtype != codes or 0 in shape or shape[1] % info.codes_per_byte:
        raise data.error(f"must be {codes} and not empty for {grid.format}, but is {data.dtype} of shape {data.shape}")
    scale_shape = tuple(native.quantized_shapes("checkpoint", shape, grid.format, False)[1])
    types, needed = ("U8",) if info.scale_type == "float8_e8m0fnu" else FLOATS, (*scale_shape, 1, 1)[:2][::step]
    if scale.dtype not in types or scale.shape != needed:
        raise scale.error(f"must be {' or '.join(types)} of shape {needed}, but is {scale.dtype} of {scale.shape}")
    return Weight(grid, shape, scale_shape, data, scale)


def _weight(
    parts: Mapping[str, Entry],
    layouts: Sequence[Layout | IntegerLayout] | None,
    read_shape: Callable[[Entry], list[int] | None],
) -> Weight:
    """In the first layout that fits. Where two do, as a row's and a block's scales may, their values are the same."""
    if not layouts:
        entry = min(parts.values(), key=lambda entry: entry.name)
        raise entry.error(f"is {entry.dtype} and part of a quantized weight, but the config declares no format")
    if (shape := parts.get(SHAPE)) and (shape.shape != (2,) or shape.dtype not in ("I32", "I64")):
        raise shape.error(f"must be two integers, but is {shape.dtype} of shape {shape.shape}")
    # Stored zero points also fit a symmetric layout, where they must be in the middle.
    layouts = sorted(layouts, key=lambda each: isinstance(each, IntegerLayout) and each.symmetric)
    misfits, stated = [], read_shape(shape) if shape else None
    for layout in layouts:
        fit = _fit_integers(parts, layout, stated) if isinstance(layout, IntegerLayout) else _fit(parts, layout)
        if isinstance(fit, Weight):
            return fit
        misfits.append(fit)
    raise max(misfits, key=lambda misfit: misfit[0])[1]


def _fit(parts: Mapping[str, Entry], layout: Layout) -> Weight | _Misfit:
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


def _fit_integers(parts: Mapping[str, Entry], layout: IntegerLayout, stated: list[int] | None) -> Weight | _Misfit:
    names = layout.names
    if names.data not in parts:
        part, entry = next(iter(parts.items()))
        return 0, entry.error(f"has no {entry.name.removesuffix(part)}{names.data}, which holds the codes of {layout}")
    data, word = parts[names.data], "I8" if layout.packing is Packing.SIGNED else "I32"
    if data.dtype != word:
        return 1, data.error(f"must be {word} for {layout}, but is {data.dtype}")
    if len(data.shape) != 2 or 0 in data.shape:
        return 2, data.error(f"must be a matrix that is not empty, but has shape {data.shape}")
    n, k = stated or layout.shape_of(data.shape)
    if min(n, k) < 1 or k * layout.bits % 8:
        return 2, parts[SHAPE].error(f"is {stated}, but both sizes must be positive, and K even for 4 bits")
    shapes = layout.shapes(n, k)
    needs_zero_points = layout.is_transposed or not layout.symmetric
    for part in (names.scale, names.zero_point)[: 1 + needs_zero_points]:
        if part not in parts:
            return 3, data.error(f"has no {data.name.removesuffix(names.data)}{part}, which {layout} needs")

    scale, zero_point, g_idx = parts[names.scale], parts.get(names.zero_point), parts.get(names.g_idx)
    types = {names.data: (word,), names.scale: FLOATS, names.zero_point: (word,), names.g_idx: ("I32", "I64")}
    if zero_point and zero_point.dtype == "I8" and not layout.is_transposed:
        types[names.zero_point], shapes[names.zero_point] = ("I8",), shapes[names.scale]
    for part, entry in parts.items():
        if part == SHAPE and not layout.is_transposed:
            continue
        if part not in shapes:
            return 6, entry.error(f"has no place beside {data.name} in {layout}")
        if entry.dtype not in types[part]:
            return 4, entry.error(f"must be {' or '.join(types[part])} for {layout}, but is {entry.dtype}")
        if entry.shape != shapes[part]:
            return 5, entry.error(f"has shape {entry.shape}, but {layout} of shape {(n, k)} needs {shapes[part]}")
    if layout.reordered and not g_idx:
        return 6, data.error(f"has no {data.name.removesuffix(names.data)}{names.g_idx}, which act-order needs")
    return Weight(layout, (n, k), (n, -(k // -(layout.block or k))), data, scale, None, zero_point, g_idx)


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
