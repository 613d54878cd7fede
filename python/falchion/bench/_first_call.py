"""How long a process waits for its first result, with an empty cache folder and with a full one."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial

import torch

import falchion as fc
from falchion.bench._measurement import Figure, check, sample_rows

_LAYER = 14336, 4096
_TOKENS = 1, 64, 4096
# In this order, each with the folder that the one before left, and its FALCHION_NO_COMPILE.
_CACHES = {"cold": "0", "warm": "0", "warm, no compiler": "1"}


def first_calls(
    device: str, format: str, layers: Sequence[tuple[int, int]] | None, tokens: Sequence[int] | None
) -> Iterator[Figure]:
    if device != "cuda":
        raise ValueError("bench: first_call needs a GPU, since the CPU compiles nothing")
    tokens = tokens or _TOKENS
    for n, k in layers or [_LAYER]:
        yield _figure(f"{tokens[0]}x{k} rms_norm", "rms_norm", tokens[0], n, k)
        for m in tokens:
            yield _figure(f"{m}x{n}x{k} linear {format}", format, m, n, k)


def _figure(case: str, *arguments: object) -> Figure:
    values = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, no_compile in _CACHES.items():
            # The driver keeps a cache of NVRTC's results too.
            settings = {"FALCHION_CACHE_DIR": folder, "FALCHION_NO_COMPILE": no_compile, "CUDA_CACHE_DISABLE": "1"}
            command = [sys.executable, "-m", __name__, *map(str, arguments)]
            child = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
            if child.returncode:
                raise RuntimeError(f"bench: the process for {case} failed:\n{child.stderr.strip()}")
            values[name] = 1e3 * float(child.stdout)
    return Figure(case, "ms", values)


def _seconds(kind: str, m: int, n: int, k: int) -> float:
    """Of Falchion's first call on the GPU, up to its result. Weights are packed on the CPU so that it is the first."""
    x = torch.randn(m, k).bfloat16()
    rows = sample_rows(x)
    if kind == "rms_norm":
        gain = torch.randn(k).bfloat16()
        call, expected = partial(fc.rms_norm, x.cuda(), gain.cuda()), fc.rms_norm(x[rows], gain)
    else:
        w = fc.pack(fc.quantize(torch.randn(n, k), kind))
        on_gpu = w._map(lambda tensor: tensor.cuda())
        call, expected = partial(fc.linear, x.cuda(), on_gpu), fc.linear(x[rows], w)
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    check(kind, result.cpu()[rows], expected, 4e-3)
    return seconds


if __name__ == "__main__":
    print(_seconds(sys.argv[1], *map(int, sys.argv[2:])))
