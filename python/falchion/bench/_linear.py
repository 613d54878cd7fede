"""linear beside BF16 matrix products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import falchion as fc
import falchion.operators as ops
from falchion._ops.tensors import Tensor
from falchion.bench._humming import Humming
from falchion.bench._measurement import Measurement, Shapes, check, sample_rows
from falchion.bench._timing import Calls, input_sets, race

FIVE_LAYERS = [(4096, 4096), (4096, 14336), (8192, 8192), (28672, 4096), (8192, 28672)]

LAYERS = {"cuda": FIVE_LAYERS, "cpu": [(576, 576), (1536, 576), (576, 1536)]}
_TOKENS = {"cuda": [1, 16, 64, 256, 1024, 4096], "cpu": [1, 16, 128]}


@dataclass(frozen=True)
class _Case:
    x: Tensor
    out: Tensor
    packed: list[fc.PackedWeight]
    dense: list[Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.out.shape, self.x.shape[1])

    def rival(self) -> Calls:
        return [partial(torch.mm, self.x, w.T, out=self.out) for w in self.dense]


def linear(
    device: str, format: str, precision: str, layers: Shapes | None, tokens: Sequence[int] | None
) -> Iterator[Measurement]:
    humming = Humming(format)
    for case in _cases(device, format, layers, tokens, precision):
        entrants: dict[str, Calls] = {
            "falchion": [partial(fc.linear, case.x, w, precision=precision, out=case.out) for w in case.packed],
            "BF16": case.rival(),
        }
        if device == "cuda":
            entrants |= humming.entrants(case.x, case.dense[0], case.out, len(case.packed))
        yield Measurement(
            case.shape, race(entrants, device == "cuda"), format if precision == "exact" else f"{format} {precision}"
        )


def portable(device: str, layers: Shapes | None, tokens: Sequence[int] | None) -> Iterator[Measurement]:
    """BF16 by BF16 through the Operator API. On a GPU that is the kernel for sm_80 and later."""
    for case in _cases(device, "mxfp8", layers or LAYERS[device][:1], tokens):
        calls = [ops.GemmArguments(case.x, w.T, case.out, fc.Float32) for w in case.dense]
        operator = ops.get_operators(calls[0], target_sm="80" if device == "cuda" else None)[0]
        operator.run(calls[0])
        check("portable", case.out, case.x.float() @ case.dense[0].float().T, 4e-3)
        entrants: dict[str, Calls] = {
            "falchion": [partial(operator.run, args, assume_supported_args=True) for args in calls],
            "BF16": case.rival(),
        }
        yield Measurement(case.shape, race(entrants, device == "cuda"))


def weight_sets(tokens: int) -> int | None:
    """The most to rotate through. With many tokens arithmetic dominates, and a long rotation only takes time."""
    return 4 if tokens >= 1024 else None


def _cases(
    device: str, format: str, layers: Shapes | None, tokens: Sequence[int] | None, precision: str = "exact"
) -> Iterator[_Case]:
    for n, k in layers or LAYERS[device]:
        dense = torch.randn(n, k, device=device).bfloat16()
        q = fc.quantize(dense, format)
        packed = [fc.pack(q) for _ in range(input_sets(q.nbytes))]
        rivals = [dense.clone() for _ in range(input_sets(dense.nbytes))]
        for m in tokens or _TOKENS[device]:
            x = torch.randn(m, k, device=device).bfloat16()
            out = fc.linear(x, packed[0], precision=precision)
            rows, sets = sample_rows(x), weight_sets(m)
            check("linear", out[rows], x[rows].float() @ fc.dequantize(q).T, 4e-2 if precision == "fp8" else 4e-3)
            yield _Case(x, out, packed[:sets], rivals[:sets])
