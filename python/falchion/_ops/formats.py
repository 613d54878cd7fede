"""C++'s table of formats, and its other constants, as plain values that a compiler can trace."""

from typing import NamedTuple

from falchion._ops.native import native


class Format(NamedTuple):
    data_type: str
    scale_type: str
    codes_per_byte: int
    block_rows: int
    """The rows that share a scale. 0 is all of them, here and in `block`."""
    block: int
    has_global_scale: bool


class ScaleTile(NamedTuple):
    """A tile of swizzled scales: those that it holds, and the shape in which it is stored."""

    rows: int
    blocks: int
    height: int
    width: int


FORMATS = {str(name): Format(str(data), str(scale), *rest) for name, data, scale, *rest in native.format_table()}
SCALE_TILE = ScaleTile(*native.scale_tile())
PACKED_LAYOUT = int(native.packed_layout_version())
GATED = tuple(map(str, native.gated_activations()))
GPT_OSS_LIMIT, GPT_OSS_SLOPE = map(float, native.gpt_oss_constants())
