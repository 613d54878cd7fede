"""The layers that servers run, beside BF16 and Humming. Every entrant takes BF16 tokens, so quantizing them counts."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch

import falchion as fc
from falchion._ops.tensors import Tensor
from falchion.bench._humming import Humming, with_best_humming
from falchion.bench._measurement import Measurement, Shapes, check, sample_rows
from falchion.bench._timing import Calls, input_sets, race, weight_sets

_Layer = TypeVar("_Layer")


class ExpertLayer(NamedTuple):
    experts: int
    top_k: int
    n: int
    k: int


# Llama-3-8B, and one of eight ranks of Llama-3-70B.
EIGHT_LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
EIGHT_LAYERS += [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]
# Both products of gpt-oss-20b, of Qwen3-30B-A3B, and of one of eight ranks of DeepSeek-V3.
EXPERT_LAYERS = [ExpertLayer(32, 4, 5760, 2880), ExpertLayer(32, 4, 2880, 2880), ExpertLayer(128, 8, 1536, 2048)]
EXPERT_LAYERS += [ExpertLayer(128, 8, 2048, 768), ExpertLayer(256, 8, 512, 7168), ExpertLayer(256, 8, 7168, 256)]

_LAYERS = {"cuda": EIGHT_LAYERS, "cpu": [(576, 576), (1536, 576), (576, 1536)]}
_TOKENS = {"cuda": [1, 16, 64, 128, 256, 512, 4096], "cpu": [1, 16, 128]}
_EXPERT_LAYERS = {"cuda": EXPERT_LAYERS, "cpu": [ExpertLayer(8, 2, 384, 192)]}
_EXPERT_TOKENS = {"cuda": [1, 16, 128, 1024, 8192], "cpu": [1, 16]}
_TOLERANCE = {"exact": 4e-3, "fast": 4e-3, "fp8": 4e-2}


def linear(
    device: str, format: str, precision: str, layers: Shapes | None, tokens: Sequence[int] | None
) -> Iterator[Measurement]:
    humming = Humming(format, precision)
    for (n, k), counts in _lightest_first(layers or _LAYERS[device], tokens or _TOKENS[device], [128, 256]):
        dense = torch.randn(n, k, device=device).bfloat16()
        q = fc.quantize(dense, format)
        packed = [fc.pack(q) for _ in range(input_sets(q.nbytes))]
        rivals = [dense.clone() for _ in range(input_sets(dense.nbytes))]
        for m in counts:
            x = torch.randn(m, k, device=device).bfloat16()
            out, rows, sets = fc.linear(x, packed[0], precision=precision), sample_rows(x), weight_sets(m)
            check("linear", out[rows], x[rows].float() @ fc.dequantize(q).T, _TOLERANCE[precision])
            entrants: dict[str, Calls] = {
                "falchion": [partial(fc.linear, x, w, precision=precision, out=out) for w in packed[:sets]],
                "BF16": [partial(torch.mm, x, w.T, out=out) for w in rivals[:sets]],
            }
            if device == "cuda":
                entrants |= humming.entrants(dense, len(packed[:sets]), x, out)
            yield _measurement((m, n, k), entrants, device, format, precision)


def experts(
    device: str, format: str, precision: str, layers: Shapes | None, tokens: Sequence[int] | None
) -> Iterator[Measurement]:
    """`grouped_linear` on tokens that are routed at random. Other shapes have as many experts as the first layer."""
    humming, usual = Humming(format, precision), _EXPERT_LAYERS[device]
    chosen = [usual[0]._replace(n=n, k=k) for n, k in layers] if layers else usual
    for layer, counts in _lightest_first(chosen, tokens or _EXPERT_TOKENS[device], [128]):
        dense = torch.randn(layer.experts, layer.n, layer.k, device=device, dtype=torch.bfloat16) / math.sqrt(layer.k)
        q = fc.quantize(dense, format)
        packed, values = fc.pack(q), fc.dequantize(q, torch.bfloat16)
        for m in counts:
            # A few tokens meet a few experts, so it takes many routings to outsize the cache.
            met = q.nbytes * min(m * layer.top_k, layer.experts) // layer.experts
            offsets = [_routed(layer, m, device) for _ in range(input_sets(met, 32))]
            x = torch.randn(m * layer.top_k, layer.k, device=device, dtype=torch.bfloat16)
            run = partial(fc.grouped_linear, x, packed, precision=precision, out=x.new_empty(len(x), layer.n))
            out = run(offsets[0])
            check("experts", out, torch._grouped_mm(x, values.mT, offsets[0]), _TOLERANCE[precision])
            entrants: dict[str, Calls] = {
                "falchion": [partial(run, ends) for ends in offsets],
                "BF16": [partial(torch._grouped_mm, x, dense.mT, ends) for ends in offsets],
            }
            if device == "cuda":
                entrants |= humming.entrants(dense, 1, x, out, offsets)
            yield _measurement((m, layer.n, layer.k), entrants, device, format, precision)


def _routed(layer: ExpertLayer, tokens: int, device: str) -> Tensor:
    ids = torch.rand(tokens, layer.experts, device=device).topk(layer.top_k).indices
    return torch.bincount(ids.flatten(), minlength=layer.experts).cumsum(0).int()


def _lightest_first(
    layers: Sequence[_Layer], tokens: Sequence[int], limits: Sequence[int]
) -> Iterator[tuple[_Layer, list[int]]]:
    """A pass over the layers for each range of tokens, because large products leave the clock low for a while."""
    for low, high in zip([0, *limits], [*limits, math.inf], strict=True):
        if counts := [m for m in tokens if low < m <= high]:
            yield from ((layer, counts) for layer in layers)


def _measurement(
    shape: tuple[int, ...], entrants: dict[str, Calls], device: str, format: str, precision: str
) -> Measurement:
    times = with_best_humming(race(entrants, device == "cuda"))
    return Measurement(shape, times, format if precision == "exact" else f"{format} {precision}")
