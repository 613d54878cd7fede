"""Operations whose floor is the time that it takes to move their bytes."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

import falchion as fc
from falchion._tensors import Tensor
from falchion.bench._measurement import Measurement, check
from falchion.bench._timing import input_sets, race

Shapes = Sequence[tuple[int, int]]

_NORM_SHAPES = {
    "cuda": [(1, 4096), (32, 65536), (524288, 128), (16384, 4096), (16384, 4099), (2048, 65536), (512, 262144)],
    "cpu": [(1, 576), (512, 576), (512, 4096)],
}
_QUANTIZE_SHAPES = {"cuda": [(16384, 4096)], "cpu": [(1536, 576)]}


def rms_norm(device: str, shapes: Shapes | None) -> Iterator[Measurement]:
    for shape in shapes or _NORM_SHAPES[device]:
        pairs = _inputs_and_outputs(device, shape)
        weight = torch.randn(shape[1], device=device).bfloat16()
        theirs = partial(torch.nn.functional.rms_norm, normalized_shape=shape[1:], weight=weight, eps=1e-6)
        check("rms_norm", fc.rms_norm(pairs[0][0], weight), theirs(pairs[0][0]), 1e-2)
        ours = [partial(fc.rms_norm, x, weight, out=y) for x, y in pairs]
        yield _race_with_a_copy(
            shape, pairs, 1.0, {"falchion": ours, "PyTorch": [partial(theirs, x) for x, _ in pairs]}
        )


def quantize(device: str, format: str, shapes: Shapes | None) -> Iterator[Measurement]:
    """NVFP4 is given its global scale, so that every format makes one pass."""
    for shape in shapes or _QUANTIZE_SHAPES[device]:
        pairs = _inputs_and_outputs(device, shape)
        first = pairs[0][0]
        q = fc.quantize(first, format)
        check("quantize", fc.dequantize(q), first, 0.2)
        ours = [partial(fc.quantize, x, format, global_scale=q.global_scale) for x, _ in pairs]
        yield _race_with_a_copy(shape, pairs, (first.nbytes + q.nbytes) / (2 * first.nbytes), {"falchion": ours})


def _inputs_and_outputs(device: str, shape: tuple[int, int]) -> list[tuple[Tensor, Tensor]]:
    inputs = [torch.randn(shape, device=device).bfloat16() for _ in range(input_sets(4 * shape[0] * shape[1]))]
    return [(x, torch.empty_like(x)) for x in inputs]


def _race_with_a_copy(
    shape: tuple[int, int], pairs: list[tuple[Tensor, Tensor]], share: float, entrants: dict[str, list[partial[Tensor]]]
) -> Measurement:
    """The copy is the faster of a device copy and an elementwise kernel, scaled to `share` of their bytes."""
    copies = {
        "copy": [partial(y.copy_, x) for x, y in pairs],
        "negate": [partial(torch.neg, x, out=y) for x, y in pairs],
    }
    times = race(entrants | copies, pairs[0][0].is_cuda)
    times["copy"] = share * min(times["copy"], times.pop("negate"))
    return Measurement(shape, times)
