"""Five large layers, and the product that GPUs other than Hopper get on them."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

import falchion as fc
import falchion.operators as ops
from falchion.bench._measurement import Measurement, Shapes, check
from falchion.bench._timing import Calls, input_sets, race, weight_sets

FIVE_LAYERS = [(4096, 4096), (4096, 14336), (8192, 8192), (28672, 4096), (8192, 28672)]

LAYERS = {"cuda": FIVE_LAYERS, "cpu": [(576, 576), (1536, 576), (576, 1536)]}
_TOKENS = {"cuda": [1, 16, 64, 256, 1024, 4096], "cpu": [1, 16, 128]}


def portable(device: str, layers: Shapes | None, tokens: Sequence[int] | None) -> Iterator[Measurement]:
    """BF16 by BF16 through the Operator API. On a GPU that is the kernel for sm_80 and later."""
    for n, k in layers or LAYERS[device][:1]:
        dense = [torch.randn(n, k, device=device).bfloat16() for _ in range(input_sets(2 * n * k))]
        for m in tokens or _TOKENS[device]:
            x, weights = torch.randn(m, k, device=device).bfloat16(), dense[: weight_sets(m)]
            out = x.new_empty(m, n)
            calls = [ops.GemmArguments(x, w.T, out, fc.Float32) for w in weights]
            operator = ops.get_operators(calls[0], target_sm="80" if device == "cuda" else None)[0]
            operator.run(calls[0])
            check("portable", out, x.float() @ weights[0].float().T, 4e-3)
            entrants: dict[str, Calls] = {
                "falchion": [partial(operator.run, args, assume_supported_args=True) for args in calls],
                "BF16": [partial(torch.mm, x, w.T, out=out) for w in weights],
            }
            yield Measurement((m, n, k), race(entrants, device == "cuda"))
