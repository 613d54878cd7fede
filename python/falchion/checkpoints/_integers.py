"""Integer weights as their producers store them, and the way to and from Falchion's parts. No value changes.

All put 32 / bits unsigned codes in an int32, the first in the lowest bits, and differ in the rest. With `/` for the
axis that is packed, and G for the groups of a row:

                        codes       scales    zero points
    GPTQ                (K/, N)     (G, N)    (G, N/), less one in the first version
    AWQ                 (K, N/)     (G, N)    (G, N/); a word has columns 0, 2, 4, 6, 1, 3, 5, 7, as for the codes
    compressed-tensors  (N, K/)     (N, G)    (N/, G)

With act-order the codes stay in the tokens' order, and `g_idx` has each column's group.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
import torch.nn.functional as F

from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor

BLOCKS = {4: (128, 64, 32), 8: (128,)}
"""Of Falchion's formats, by their bits. A group that is several blocks gives each its scale."""

_PLACES_IN_AWQ = [0, 4, 1, 5, 2, 6, 3, 7]


class Packing(Enum):
    GPTQ = "GPTQ"
    GPTQ_V2 = "GPTQ v2"
    AWQ = "AWQ"
    COMPRESSED = "pack-quantized"
    SIGNED = "int-quantized"
    """compressed-tensors' INT8, in signed bytes."""


class Names(NamedTuple):
    """What stands for `weight` in the names of a weight's tensors."""

    data: str
    scale: str
    zero_point: str
    g_idx: str


GPTQ_NAMES = Names("qweight", "scales", "qzeros", "g_idx")
COMPRESSED_NAMES = Names("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx")
SHAPE = "weight_shape"
"""compressed-tensors stores (N, K), since it fills up the last word of a row."""


@dataclass(frozen=True)
class IntegerLayout:
    packing: Packing
    bits: int
    group: int
    """0 is a whole row."""
    symmetric: bool = True
    reordered: bool = False

    @property
    def block(self) -> int:
        return self.group and next(block for block in BLOCKS[self.bits] if self.group % block == 0)

    @property
    def format(self) -> str:
        return f"int{self.bits}_1x{self.block}" if self.group else f"int{self.bits}_row"

    @property
    def is_transposed(self) -> bool:
        return self.packing not in (Packing.COMPRESSED, Packing.SIGNED)

    @property
    def per_word(self) -> int:
        return 1 if self.packing is Packing.SIGNED else 32 // self.bits

    @property
    def names(self) -> Names:
        if self.packing is Packing.SIGNED:
            return COMPRESSED_NAMES._replace(data="weight")
        return GPTQ_NAMES if self.is_transposed else COMPRESSED_NAMES

    def shapes(self, n: int, k: int) -> dict[str, tuple[int, ...]]:
        """Of every tensor that an (N, K) weight may have."""
        groups, words = -(k // -(self.group or k)), -(n // -self.per_word)
        data = (words, k) if self.packing is Packing.AWQ else (n, -(k // -self.per_word))
        matrices = (shape[::-1] if self.is_transposed else shape for shape in (data, (n, groups), (words, groups)))
        return dict(zip(self.names, (*matrices, (k,)), strict=True))

    def shape_of(self, data: tuple[int, ...]) -> tuple[int, int]:
        """(N, K), from the shape of the codes, if their words are full."""
        n, k = data[::-1] if self.is_transposed else data
        return (n * self.per_word, k) if self.packing is Packing.AWQ else (n, k * self.per_word)

    def __str__(self) -> str:
        return f"{self.bits}-bit {self.packing.value} in {f'groups of {self.group}' if self.group else 'whole rows'}"


def why_unsupported(bits: int, group: int) -> str | None:
    """The reason why no format holds such weights."""
    if bits not in BLOCKS:
        return "integers must have 4 or 8 bits"
    if group < 0 or group % BLOCKS[bits][-1]:
        return f"a group of {bits}-bit integers must be a multiple of {BLOCKS[bits][-1]}, or a whole row"
    return None


def column_order(layout: IntegerLayout, g_idx: Tensor, error: Callable[[str], ValueError]) -> Tensor | None:
    """The columns of (..., K) by group, or None if they are so already and the layout does not say otherwise."""
    k = g_idx.shape[-1]
    plain = torch.arange(k, dtype=g_idx.dtype, device=g_idx.device) // (layout.group or k)
    if not layout.reordered and bool((g_idx == plain).all()):
        return None
    groups, order = g_idx.sort(stable=True)
    if not bool((groups == plain).all()):
        raise error(f"is no permutation of whole groups: each in turn must have {layout.group or k} of the {k} columns")
    return order.int()


def decode(
    layout: IntegerLayout, tensors: Mapping[str, Tensor], shape: tuple[int, ...], order: Tensor | None = None
) -> QuantizedTensor:
    """The weight, (..., N, K), whose column i is the stored column `order[..., i]`. Its zero points are optional."""
    (n, k), names, bits = shape[-2:], layout.names, layout.bits
    stored, scale = tensors[names.data], tensors[names.scale]
    if layout.packing is Packing.AWQ:
        data = _bytes_of(_awq_codes(stored).mT, bits)
    else:
        data = _as_unsigned(stored.mT if layout.is_transposed else stored, bits)
    if order is not None:
        codes = _codes_of(data, bits)
        data = _bytes_of(codes.gather(-1, order.long().unsqueeze(-2).expand(*codes.shape[:-1], k)), bits)

    def by_block(by_group: Tensor) -> Tensor:
        if layout.group == layout.block:
            return by_group.contiguous()
        return by_group.repeat_interleave(layout.group // layout.block, -1)[..., : -(k // -layout.block)].contiguous()

    zero_point = tensors.get(names.zero_point)
    return QuantizedTensor(
        data[..., : k * bits // 8].contiguous(),
        by_block(scale.mT if layout.is_transposed else scale),
        layout.format,
        zero_point=None if zero_point is None else by_block(zero_points_of(layout, zero_point)[..., :n, :]),
    )


def zero_points_of(layout: IntegerLayout, stored: Tensor) -> Tensor:
    """(..., N, G), with the rows that fill up the last word."""
    if stored.dtype == torch.int8:  # compressed-tensors did not always pack them
        return _as_unsigned(stored, layout.bits)
    if layout.packing is Packing.AWQ:
        return _awq_codes(stored).mT
    if layout.packing is Packing.GPTQ:
        # GPTQModel subtracts from the whole word, so a zero point of 0 has borrowed from the next one.
        stored = stored + 0xFFFFFFFF // (2**layout.bits - 1)
    return _codes_of(_as_unsigned(stored if layout.is_transposed else stored.mT, layout.bits), layout.bits).mT


def encode(layout: IntegerLayout, q: QuantizedTensor) -> dict[str, Tensor]:
    """As `pack-quantized`, which is the only packing that is written."""
    (n, k), names, bits, group = q.shape, layout.names, layout.bits, layout.group
    codes, tensors = _codes_of(q.data, bits), {names.scale: q.scale.reshape(n, -1), SHAPE: torch.tensor((n, k))}
    if q.columns is not None:
        places = q.columns.argsort()
        codes = codes[:, places]
        if group:
            tensors[names.g_idx] = (places // group).int()
    tensors[names.data] = _words_of(codes, bits)
    if q.zero_point is not None:
        tensors[names.zero_point] = _words_of(q.zero_point.reshape(n, -1).T, bits).T
    return tensors


def _as_unsigned(stored: Tensor, bits: int) -> Tensor:
    """The bytes of words, or signed bytes moved up to start at 0."""
    as_bytes = stored.flatten().view(torch.uint8).unflatten(0, (*stored.shape[:-1], -1))
    return as_bytes + 2 ** (bits - 1) if stored.dtype == torch.int8 else as_bytes


def _awq_codes(words: Tensor) -> Tensor:
    return _codes_of(_as_unsigned(words, 4), 4).unflatten(-1, (-1, 8))[..., _PLACES_IN_AWQ].flatten(-2)


def _codes_of(data: Tensor, bits: int) -> Tensor:
    return torch.stack((data & 15, data >> 4), -1).flatten(-2) if bits == 4 else data


def _bytes_of(codes: Tensor, bits: int) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4 if bits == 4 else codes


def _words_of(codes: Tensor, bits: int) -> Tensor:
    data = _bytes_of(F.pad(codes, (0, -codes.shape[-1] % (32 // bits))), bits)
    return data.flatten().view(torch.int32).unflatten(0, (len(codes), -1))
