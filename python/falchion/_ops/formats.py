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
    is_integer: bool
    """Its scales are of any floating-point type, and it may have zero points and an order of columns."""
    element_type: str


class IntegerLayout(NamedTuple):
    """What tells the packed layouts of integer weights apart."""

    scale_type: str
    has_zero_points: bool
    has_columns: bool


class ScaleTile(NamedTuple):
    """A tile of swizzled scales: those that it holds, and the shape in which it is stored."""

    rows: int
    blocks: int
    height: int
    width: int


FORMATS = {
    str(name): Format._make(field if isinstance(field, int) else str(field) for field in fields)
    for name, *fields in native.format_table()
}
SCALE_TILE = ScaleTile(*native.scale_tile())
PACKED_LAYOUT = int(native.packed_layout_version())
INTEGER_LAYOUTS = {int(version): IntegerLayout(str(scale), *rest) for version, scale, *rest in native.integer_layouts()}
GATED = tuple(map(str, native.gated_activations()))
GPT_OSS_LIMIT, GPT_OSS_SLOPE = map(float, native.gpt_oss_constants())
