"""Tensor parallelism against a checkpoint's blocks of scales, which vLLM's loaders cannot cut."""

from collections.abc import Callable
from typing import Any

from falchion._ops.formats import FORMATS
from falchion.checkpoints._integers import IntegerLayout

_MOST_RANKS = 64


def check_shards(layer: Any, prefix: str, format: str) -> str | None:
    """Raises if another number of ranks would serve. If none would, returns why vLLM keeps the layer."""
    info, widths, ranks = FORMATS[format], layer.output_partition_sizes, getattr(layer, "tp_size", 1)
    _check_columns(layer, prefix, format, info.block)
    if info.block_rows <= 1:
        return None
    if sum(widths) == layer.output_size or ranks == 1:
        is_aligned = all(width % info.block_rows == 0 for width in widths[:-1])
        return None if is_aligned else "fused projections that share a block of scales"
    if narrow := [width for width in widths if width % info.block_rows]:
        cut = f"{narrow[0] * ranks} rows into shards of {narrow[0]}"
        raise _cut_error(
            prefix,
            ranks,
            cut,
            format,
            info.block,
            lambda n: all(w * ranks % (n * info.block_rows) == 0 for w in widths),
        )
    return None


def check_integer_shards(layer: Any, prefix: str, layout: IntegerLayout) -> str | None:
    """As `check_shards`. Nor can a loader cut a word of codes or zero points."""
    _check_columns(layer, prefix, layout.format, layout.group or layout.per_word)
    packs_rows = layout.is_transposed or not layout.symmetric
    sizes = [layer.input_size, *(layer.output_partition_sizes if packs_rows else ())]
    return "sizes that do not fill the checkpoint's words" if any(size % layout.per_word for size in sizes) else None


def _check_columns(layer: Any, prefix: str, format: str, block: int) -> None:
    k = getattr(layer, "input_size_per_partition", layer.input_size)
    if k != layer.input_size and block and k % block:
        cut = f"{layer.input_size} columns into shards of {k}"
        raise _cut_error(prefix, layer.tp_size, cut, format, block, lambda n: layer.input_size % (n * block) == 0)


def expert_width(config: Any, prefix: str, format: str, pads_biases: bool, integers: IntegerLayout | None) -> int:
    """A rank's share of an expert's intermediate size, padded to whole blocks."""
    block = integers.group if integers else FORMATS[format].block
    width, whole = config.intermediate_size_per_partition, config.intermediate_size
    if config.tp_size > 1 and integers and integers.reordered:
        raise ValueError(
            f"falchion: {prefix} has act-order, so ranks cannot split an expert; use --enable-expert-parallel"
        )
    if config.tp_size == 1 or not block or width % block == 0:
        return int(width)
    if whole % block or (config.has_bias and not pads_biases):
        cut = f"{whole} columns into shards of {width}"
        remedy = ", or any with --enable-expert-parallel"
        raise _cut_error(prefix, config.tp_size, cut, format, block, lambda n: whole % (n * block) == 0, remedy)
    return int(width + -width % block)


def _cut_error(
    prefix: str, ranks: int, cut: str, format: str, block: int, fits: Callable[[int], bool], more: str = ""
) -> Exception:
    sizes = ", ".join(str(n) for n in range(1, _MOST_RANKS + 1) if n == 1 or fits(n))
    return ValueError(
        f"falchion: {ranks} ranks split {prefix}'s {cut}, which cuts the checkpoint's {format} blocks of "
        f"{block}. The tensor-parallel sizes that keep this layer's blocks whole are {sizes}{more}"
    )
