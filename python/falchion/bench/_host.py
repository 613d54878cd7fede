"""What a warm call costs the Python thread that makes it, the result's allocation included."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import falchion as fc
import falchion.torch as ft
from falchion._ops.tensors import Tensor
from falchion.bench._measurement import Measurement, check
from falchion.bench._timing import race

_CALLS = 200  # too few to fill the GPU's queue, each of which is over before the next is made
_CHAIN = 50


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

    with torch.no_grad():
        layer: torch.nn.Module = ft.Linear(q)
        theirs = torch.nn.Linear(256, 256, bias=False, device=device, dtype=torch.bfloat16)
        entrants = {"falchion": [partial(layer, x)] * _CALLS, "PyTorch": [partial(theirs, x)] * _CALLS}
        times = race(entrants, on_gpu=False, rounds=31)
    yield Measurement((1, *dense.shape), times, "Linear module")


def compiled_calls(device: str) -> Iterator[Measurement]:
    x, dense, gain = (torch.randn(shape, device=device).bfloat16() for shape in ((1, 256), (256, 256), (256,)))
    w, stack = fc.pack(fc.quantize(dense, "nvfp4")), fc.pack(fc.quantize(torch.stack([dense, dense]), "nvfp4"))
    ids, shares = torch.tensor([[0, 1]], device=device), torch.ones(1, 2, device=device)
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "linear": lambda x: fc.linear(x, w),
        "rms_norm": lambda x: fc.rms_norm(x, gain),
        "add_rms_norm": lambda x: fc.add_rms_norm(x, x, gain)[0],
        "moe": lambda x: fc.moe(x, stack, stack, ids, shares, activation=None),
    }
    for name, function in functions.items():
        yield Measurement(tuple(x.shape), _compiled_beside_eager(function, x), name)


def _compiled_beside_eager(function: Callable[[Tensor], Tensor], x: Tensor) -> dict[str, float]:
    """The time of one call in a chain, so that entering the compiled graph counts for little, as in a model."""

    def chain(x: Tensor) -> Tensor:
        for _ in range(_CHAIN):
            x = function(x)
        return x

    torch.compiler.reset()
    entrants = {"falchion": [partial(torch.compile(chain, fullgraph=True), x)], "eager": [partial(chain, x)]}
    return {name: time / _CHAIN for name, time in race(entrants, on_gpu=False, rounds=31).items()}
