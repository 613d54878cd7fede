"""The values that a format can hold: its elements, and the scales that are worth trying for a block."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

from falchion._ops.formats import FORMATS
from falchion._ops.tensors import DType, Tensor

# Of the scale under which nothing clips. Integers gain by clipping. Floats do not, so theirs are the reciprocals.
_FACTORS = 1.0, 1.05, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7, 0.64, 0.57, 0.5
_EXPONENT_BITS = 0x7F800000
_SEARCHED_AT_ONCE = 1 << 25

_finfo: Any = ml_dtypes.finfo  # which has no annotations


class Scales(NamedTuple):
    """`value` is without the global scale. Only integers have a `zero_point`."""

    value: Tensor
    zero_point: Tensor | None = None


class Grid:
    """An element is a value over its scales, in FP32. So that of an integer is its code less the zero point."""

    def __init__(self, format: str, scale_dtype: DType, has_zero_points: bool, device: torch.device) -> None:
        info = FORMATS[format]
        self._bits, self._is_integer = 8 // info.codes_per_byte, info.is_integer
        self._scale_dtype, self._has_zero_points = scale_dtype, has_zero_points
        self._factors = torch.tensor(_FACTORS, dtype=torch.float32, device=device)[:, None, None, None]
        if self._is_integer:
            self._top = (2**self._bits - 1) / 2
        else:
            name = info.element_type.removesuffix("_x2")
            self._element, self._magnitudes = _finfo(name), _magnitudes(name, device)
            self._top, self._factors = float(self._element.max), self._factors.reciprocal()
        if scale_dtype.itemsize == 1:
            byte = _finfo(info.scale_type)
            scales = _magnitudes(info.scale_type, device)
            self._byte_scales = scales[scales >= max(float(byte.smallest_normal), 2.0**-126)]
            # Upwards for almost an octave, after which the same values come again. Downwards it clips.
            octave = 2**byte.nmant
            steps = sorted(range(-max(octave // 2, 2), octave), key=abs)
            self._steps = torch.tensor(steps, device=device)[:, None, None, None]

    def nearest(self, x: Tensor, zero_point: Tensor | None) -> Tensor:
        """Ties go to even, and what is out of range saturates."""
        if zero_point is not None:
            return x.round().add_(zero_point).clamp_(0, 2**self._bits - 1).sub_(zero_point)
        x = x.clamp(-self._top, self._top)
        binade = (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=2.0**self._element.minexp)
        shift = 1.5 * 2.0 ** (23 - self._element.nmant)  # FP32's addition then drops the bits that an element lacks
        return x.add_(binade, alpha=shift).sub_(binade, alpha=shift)

    def search(self, block: Tensor, importance: Tensor) -> Scales:
        """The scales (G, 1, N) with the least squared error in a block (G, K, N), weighted by (G, 1, K)."""
        values, zero_points = self._candidates(block)
        errors, count = [], max(_SEARCHED_AT_ONCE // block.numel(), 1)
        for first in range(0, len(values), count):
            some = slice(first, first + count)
            x = block / values[some]
            errors.append(importance @ x.sub_(self.nearest(x, _at(zero_points, some))).square_())
        relative = values / values[:1]  # a scale's own square may underflow
        best = (torch.cat(errors) * relative.square()).nan_to_num_(torch.inf).argmin(0, keepdim=True)
        return Scales(values.gather(0, best)[0], None if zero_points is None else zero_points.gather(0, best)[0])

    def encoded(self, elements: Tensor, zero_point: Tensor | None) -> Tensor:
        """The bytes of `data`, from elements (..., K) and the zero point of each."""
        if zero_point is not None:
            codes = (elements + zero_point).to(torch.uint8)
        else:
            codes = torch.bucketize(elements.abs(), self._magnitudes, out_int32=True).to(torch.uint8)
            codes |= (elements < 0).to(torch.uint8) << (self._bits - 1)
        return codes[..., 0::2] | codes[..., 1::2] << 4 if self._bits == 4 else codes

    def _candidates(self, block: Tensor) -> Scales:
        """(candidates, G, 1, N). The first clips nothing, and wins a tie."""
        low, high = block.amin(1, keepdim=True).clamp_(max=0), block.amax(1, keepdim=True).clamp_(min=0)
        whole = (high / 2 - low / 2 if self._has_zero_points else torch.maximum(high, -low)) / self._top
        if self._scale_dtype.itemsize == 1:
            places = torch.bucketize(whole, self._byte_scales).clamp_(max=len(self._byte_scales) - 1) + self._steps
            return Scales(self._byte_scales[places.clamp_(0, len(self._byte_scales) - 1)])
        limits = torch.finfo(self._scale_dtype)
        smallest = max(limits.tiny * limits.eps, 2.0**-126)
        values = (whole * self._factors).clamp_(smallest, limits.max).to(self._scale_dtype).float()
        if self._has_zero_points:
            centred = self._top - (high / 2 + low / 2) / values
            return Scales(values, centred.round_().clamp_(0, 2**self._bits - 1))
        return Scales(values, torch.full_like(values, 2 ** (self._bits - 1)) if self._is_integer else None)


def _at(tensor: Tensor | None, index: slice) -> Tensor | None:
    return None if tensor is None else tensor[index]


def _magnitudes(dtype: str, device: torch.device) -> Tensor:
    """The finite numbers of a narrow type that are not negative, each at the index that is its code."""
    numbers = np.arange(2 ** _finfo(dtype).bits, dtype=np.uint8).view(dtype).astype(np.float32)
    return torch.from_numpy(numbers[np.isfinite(numbers) & ~np.signbit(numbers)]).to(device)
