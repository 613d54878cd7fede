"""Times the plausible plans of many products on a Hopper GPU, as the samples that `fit_cost_model` reads.

    python tools/cost_model/measure.py > samples.tsv

With `--warm I N` it only compiles the I-th of N shares of the kernels, so that several processes can do that first.
"""

import argparse
import collections
import itertools
import random
import re
from collections.abc import Iterator
from typing import NamedTuple

import falchion as fc
import torch
from falchion._ops.plans import Plan, plans
from falchion.bench._timing import input_sets, race

# Llama-3-8B, an eighth of Llama-3-70B, and others.
FITTED = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1280, 8192), (8192, 1024), (7168, 8192)]
FITTED += [(8192, 3584), (8192, 8192), (5120, 2048), (2048, 4096), (10240, 5120), (8192, 28672)]
HELD_OUT = [(5120, 13824), (7168, 7168), (12288, 3072), (4608, 3584)]
EXPERTS = [(32, 5760, 2880), (32, 2880, 2880), (128, 1536, 2048), (128, 2048, 768), (256, 512, 7168), (256, 7168, 256)]
EXPERTS += [(128, 2880, 2880), (64, 2816, 2048)]

# Tokens, weights, precision, and the share of all the cases that is timed.
OPERANDS = [
    ("bfloat16", "nvfp4", "fp8", 0.8),
    ("bfloat16", "fp8_row", "fp8", 0.5),
    ("bfloat16", "mxfp4", "fp8", 0.8),
    ("bfloat16", "int4_1x128", "fp8", 0.3),
    ("bfloat16", "fp8_128x128", "fp8", 0.4),
    ("bfloat16", "bfloat16", "exact", 0.2),
    ("fp8_1x128", "fp8_128x128", "exact", 0.15),
    ("fp8_1x128", "mxfp4", "exact", 0.15),
]


class Case(NamedTuple):
    m: int
    n: int
    k: int
    groups: int
    x: str
    w: str
    precision: str
    held_out: bool = False


def cases() -> list[Case]:
    """By rising work, because a large product leaves the clock low for a while."""
    draw, found = random.Random(0), []
    for x, w, precision, share in OPERANDS:
        dense = itertools.product([1, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 4096], FITTED)
        found += [Case(m, n, k, 0, x, w, precision) for m, (n, k) in dense if draw.random() < share]
        grouped = itertools.product([8, 128, 512, 1024, 4096, 8192, 32768, 65536], EXPERTS)
        found += [Case(m, n, k, g, x, w, precision) for m, (g, n, k) in grouped if draw.random() < share]
    for w, m, (n, k) in itertools.product(["nvfp4", "fp8_row"], [5, 20, 56, 112, 300, 800], HELD_OUT):
        found.append(Case(m, n, k, 0, "bfloat16", w, "exact" if w == "nvfp4" else "fp8", held_out=True))
    return sorted(found, key=lambda case: case.m // max(case.groups, 1))


def plausible(found: list[Plan], case: Case) -> Iterator[int]:
    """The best few for each pair of types that the tensor cores may be fed."""
    seen: collections.Counter[str] = collections.Counter()
    most = 24 if case.held_out else 8 if case.m <= 512 * max(case.groups, 1) else 4
    for index, plan in enumerate(found):
        types = re.sub(r"_\d+x\d+t?_(direct|staged|reduce).*", "", plan.name)
        seen[types] += 1
        if seen[types] <= most and plan.predicted_microseconds < 1.4 * found[0].predicted_microseconds:
            yield index


def prepass_bytes(case: Case, name: str) -> tuple[int, int]:
    """What a plan's prepasses move, of the tokens and of the weights."""
    rounds_tokens = case.x == "bfloat16" and "gemm_float8" in name
    rounds_weights = "4" in case.w and case.w not in name
    return rounds_tokens * 3 * case.m * case.k, rounds_weights * int(1.55 * case.n * case.k)


def measure(case: Case, warm: bool) -> None:
    def normal(kind: str, *shape: int) -> object:
        dense = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        return dense if kind == "bfloat16" else fc.quantize(dense, kind)

    x, stored = normal(case.x, case.m, case.k), normal(case.w, *[case.groups] * (case.groups > 0), case.n, case.k)
    sets = 1 if warm or case.groups else input_sets(stored.nbytes, 2 if case.m > 512 else 16)
    weights = [stored.clone() if case.w == "bfloat16" else fc.pack(stored) for _ in range(sets)]
    out, offsets = torch.empty(case.m, case.n, device="cuda", dtype=torch.bfloat16), [None]
    if case.groups:
        routings = 1 if warm or case.m > 32 else 16  # a few tokens would find their experts in the cache
        chosen = torch.randint(case.groups, (routings, case.m), generator=torch.Generator().manual_seed(0))
        offsets = [torch.bincount(each, minlength=case.groups).cumsum(0).int().cuda() for each in chosen]
    by_weight = [plans(x, w, None, out, ends, precision=case.precision) for w in weights for ends in offsets]
    entrants = {by_weight[0][i].name: [each[i].run for each in by_weight] for i in plausible(by_weight[0], case)}
    if warm:
        for calls in entrants.values():
            calls[0]()
        return
    gpu = torch.cuda.get_device_properties()
    bytes_per_second = 2000 * gpu.memory_clock_rate * gpu.memory_bus_width // 8
    for name, time in race(entrants, on_gpu=True, rounds=3).items():
        label = f"{'held_out' if case.held_out else 'fitted'}/{case.x}/{case.w}"
        print(label, bytes_per_second, *case[:4], *prepass_bytes(case, name), f"{time:.2f}", name, sep="\t", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--warm", type=int, nargs=2, metavar=("I", "N"))
    share = parser.parse_args().warm
    for each in cases()[share[0] :: share[1]] if share else cases():
        measure(each, share is not None)
