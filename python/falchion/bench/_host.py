"""What a warm call costs the Python thread that makes it, the result's allocation included."""

from collections.abc import Iterator
from functools import partial

import torch

import falchion as fc
from falchion.bench._measurement import Measurement, check
from falchion.bench._timing import race

_CALLS = 200  # too few to fill the GPU's queue, each of which is over before the next is made


def calls(device: str) -> Iterator[Measurement]:
    x, weight = torch.randn(1, 4096, device=device).bfloat16(), torch.randn(4096, device=device).bfloat16()
    entrants = {
        "falchion": [partial(fc.rms_norm, x, weight, 1e-6)] * _CALLS,
        "PyTorch": [partial(torch.nn.functional.rms_norm, x, (4096,), weight, 1e-6)] * _CALLS,
    }
    yield Measurement(tuple(x.shape), race(entrants, on_gpu=False, rounds=31), "rms_norm")

    x, dense = torch.randn(1, 256, device=device).bfloat16(), torch.randn(256, 256, device=device).bfloat16()
    q = fc.quantize(dense, "nvfp4")
    ours = partial(fc.linear, x, fc.pack(q))
    check("linear", ours(), x.float() @ fc.dequantize(q).T, 4e-3)
    entrants = {"falchion": [ours] * _CALLS, "PyTorch": [partial(torch.mm, x, dense.T)] * _CALLS}
    yield Measurement((1, *dense.shape), race(entrants, on_gpu=False, rounds=31), "linear")
