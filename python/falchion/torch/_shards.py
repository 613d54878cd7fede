"""Cuts one rank's share from a weight. Codes and scales are sliced as they are: nothing is quantized again."""

import math

from falchion._ops.formats import FORMATS
from falchion._ops.packed import PackedWeight, pack, unpack_plain
from falchion._ops.tensors import Tensor


def check_cut(operation: str, w: PackedWeight, axis: int, ranks: int, pairs: bool = False) -> None:
    """Refuses to cut `axis` of a matrix into unequal shares, or inside a block or a pair of gate and up rows."""
    if ranks > 1 and axis == len(w.shape) - 1 and w._integers and w._integers.has_columns:
        raise ValueError(
            f"{operation}: K cannot be cut, since the blocks of an act-order weight span all of the tokens"
        )
    size, block = w.shape[axis], _block(w, axis) or 1
    unit = math.lcm(block, 2 if pairs else 1)
    if ranks == 1 or size % (ranks * unit) == 0:
        return
    name, step = "NK"[axis], ranks * unit
    rule = "equal shares"
    if unit > 1:
        rule += f" of whole {w.format} blocks of {block}" if block > 1 else " of whole pairs of gate and up rows"
    counts = [1, *(count for count in range(2, size // unit + 1) if size % (count * unit) == 0)]
    nearest = [near for near in (size // step * step, size // step * step + step) if near]
    raise ValueError(
        f"{operation}: {name} = {size} does not divide into {ranks} {rule}; it does for "
        f"{', '.join(map(str, counts[:16]))} ranks, and {ranks} ranks take {name} = {' or '.join(map(str, nearest))}"
    )


def cut(w: PackedWeight, axis: int, start: int, stop: int) -> PackedWeight:
    """`w` from `start` up to `stop` along `axis`, both of which are ends of blocks."""
    q = unpack_plain(w)
    codes_per_byte = q.shape[axis] // q.data.shape[axis] if q.shape[axis] else 1
    data = _narrowed(q.data, axis, start, stop, codes_per_byte)
    scale = _narrowed(q.scale, axis, start, stop, _block(w, axis))
    global_scale = q.global_scale if q.global_scale is None else _narrowed(q.global_scale, axis, start, stop, 1)
    if q.zero_point is not None:
        q.zero_point = _narrowed(q.zero_point, axis, start, stop, _block(w, axis))
    if q.columns is not None and axis < len(w.shape) - 2:
        q.columns = _narrowed(q.columns, axis, start, stop, 1)
    return pack(q._with(data=data, scale=scale, global_scale=global_scale))


def _block(w: PackedWeight, axis: int) -> int:
    """How many elements along `axis` share a scale. 0 is all of them, and then every share takes that scale."""
    return [1, FORMATS[w.format].block_rows, FORMATS[w.format].block][axis - len(w.shape)]


def _narrowed(part: Tensor, axis: int, start: int, stop: int, unit: int) -> Tensor:
    if unit == 0 or part.ndim <= axis or part.shape[axis] == 1:
        return part
    return part.narrow(axis, start // unit, -(-(stop - start) // unit))
