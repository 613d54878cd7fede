"""The timing method: rivals take shuffled turns over inputs that outsize the cache, and the median counts."""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

Calls: TypeAlias = Sequence[Callable[[], object]]
"""The same operation, once for each set of inputs."""

Stopwatch: TypeAlias = Callable[[], float]
"""Takes one turn, and returns microseconds per call."""

_COLD_BYTES = 256 << 20


def input_sets(nbytes: int, most: int = 64) -> int:
    """How many sets of inputs it takes for a rotation through them to miss the cache."""
    return max(2, min(most, math.ceil(_COLD_BYTES / nbytes)))


def weight_sets(tokens: int) -> int | None:
    """The most to rotate through. With many tokens arithmetic dominates, and a long rotation only takes time."""
    return 4 if tokens >= 1024 else None


def race(entrants: Mapping[str, Calls], on_gpu: bool, rounds: int = 11) -> dict[str, float]:
    """Median microseconds per call.

    Each round has another order, because under a power limit a kernel's clock depends on what ran before it.
    """
    stopwatches = {name: (_on_gpu if on_gpu else _on_cpu)(calls) for name, calls in entrants.items()}
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for seed in range(rounds):
        for name in random.Random(seed).sample(list(entrants), len(entrants)):
            times[name].append(stopwatches[name]())
    return {name: statistics.median(turns) for name, turns in times.items()}


@functools.cache
def _capture_stream() -> Any:
    import torch

    return torch.cuda.Stream()


def _on_gpu(calls: Calls) -> Stopwatch:
    """A CUDA graph keeps the host's costs out of the figure."""
    import torch

    calls = list(calls) * math.ceil(8 / len(calls))
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # Earlier graphs' memory stays reserved until the allocator's cache is emptied, which no capture can do. But that
    # takes longer than most races, so torch.cuda.graph(), which always does it, is not used.
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 2:
        torch.cuda.empty_cache()
    with torch.cuda.stream(_capture_stream()):
        calls[0]()
        graph.capture_begin()
        try:
            results = [call() for call in calls]  # or else they would share one buffer, which stays in the cache
        finally:
            graph.capture_end()
    del results
    torch.cuda.synchronize()

    def turn() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / len(calls)

    return turn


def _on_cpu(calls: Calls) -> Stopwatch:
    calls[0]()

    def turn() -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) * 1e6 / len(calls)

    return turn
