"""Every operation from many threads and streams at once, and 100,000 calls that leave nothing behind."""

import contextlib
import gc
import itertools
import random
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import falchion as fc
import falchion.operators as ops
import pytest
import torch
from falchion._ops.norm_backward import gradients
from guards import tensors_in
from layers import operand
from operands import BF16, FP32
from reference import same_bits, varied


def operations(device, most_rows, n, k):
    """For each operation, a function from a number of rows to its results."""
    x, residual = varied(2, most_rows, k, dtype=BF16, device=device)
    gain, bias = torch.randn(k, device=device), torch.randn(n, device=device)
    (q, _), (dense, _) = operand("nvfp4", n, k, device=device), operand(FP32, n, k, device=device)
    w, mx = fc.pack(q), operand("mxfp4", n, k, device=device, packed=True)[0]
    gate_up, down = (operand("mxfp4", 3, *shape, device=device, packed=True)[0] for shape in [(2 * n, k), (k, n)])
    ids, weights = torch.randint(-1, 3, (most_rows, 2), device=device), torch.rand(most_rows, 2, device=device)
    offsets = (torch.arange(most_rows + 1, device=device)[:, None] * torch.arange(1, 4, device=device) // 3).int()
    codes, half = fc.quantize(x, "fp8_1x128"), dense.to(BF16)

    def fp8(m):
        return fc.QuantizedTensor(codes.data[:m], codes.scale[:m], codes.format)

    def operator(m):
        arguments = ops.GemmArguments(x[:m], half.T, out := x.new_empty(m, n), FP32)
        ops.get_operators(arguments)[0].run(arguments)
        return out

    return {
        "rms_norm": lambda m: fc.rms_norm(x[:m], gain),
        "add_rms_norm": lambda m: fc.add_rms_norm(x[:m], residual[:m], gain, quantize="mxfp8"),
        "backward": lambda m: gradients(x[:m], gain, 1e-6, 0.0, residual[:m]),
        "quantize": lambda m: fc.quantize(x[:m], "nvfp4", swizzled=True),
        "dequantize": lambda m: fc.dequantize(fp8(m)),
        "pack": lambda m: fc.unpack(fc.pack(fp8(m) if m % 2 else q)),
        "linear": lambda m: fc.linear(x[:m], w, bias),
        "unpacked linear": lambda m: fc.linear(x[:m], q, bias, quantize="mxfp4"),
        "FP8 linear": lambda m: fc.linear(fp8(m), mx),
        "portable linear": lambda m: fc.linear(x[:m], dense),
        "grouped_linear": lambda m: fc.grouped_linear(x[:m], gate_up, offsets[m], activation="swiglu"),
        "moe": lambda m: fc.moe(x[:m], gate_up, down, ids[:m], weights[:m]),
        "operator": operator,
    }


def test_many_threads_and_streams_at_once(device):
    """The threads go first, so that they also race to compile and load each kernel."""
    calls = list(itertools.product(operations(device, 150, 192, 640).items(), [1, 9, 40, 150]))
    threads, rounds = (8, 5) if device == "cuda" else (4, 1)
    start = threading.Barrier(threads, timeout=60)

    def work(seed):
        streams = [torch.cuda.Stream() for _ in range(2)] if device == "cuda" else []
        contexts = itertools.cycle([*map(torch.cuda.stream, streams)] or [contextlib.nullcontext()])
        results = []
        start.wait()
        for (name, call), m in random.Random(seed).sample(calls * rounds, len(calls) * rounds):
            with next(contexts):
                results.append((name, m, call(m)))
        return results

    synchronize(device)
    with ThreadPoolExecutor(threads) as pool:
        results = list(itertools.chain(*pool.map(work, range(threads))))
    synchronize(device)
    alone = {(name, m): tensors_in(call(m)) for (name, call), m in calls}
    for name, m, result in results:
        assert all(same_bits(*pair) for pair in zip(tensors_in(result), alone[name, m], strict=True)), (name, m)


def synchronize(device):
    if device == "cuda":
        torch.cuda.synchronize()


def memory_in_use(device):
    synchronize(device)
    gc.collect()
    return {
        "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(),
        "Python objects": sys.getallocatedblocks(),
        "device bytes": torch.cuda.memory_allocated() if device == "cuda" else 0,
    }


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hundred_thousand_calls_leave_nothing_behind(device):
    """On a GPU there are more shapes than a thread remembers plans for."""
    most_rows, n, k = (600, 64, 128) if device == "cuda" else (8, 4, 32)
    calls = operations(device, most_rows, n, k)
    operator, each_m = calls.pop("operator"), range(1, most_rows + 1)

    def run(rounds):
        for m in itertools.islice(itertools.cycle(each_m), rounds):
            for call in calls.values():
                call(m)
            if m % 8 == 0:  # it takes as long as all the others
                operator(m)

    run(600)
    before = memory_in_use(device)
    run(100_000 // len(calls) + 1)
    growth = {name: size - before[name] for name, size in memory_in_use(device).items()}
    # Each function has had over 8000 calls, so these are less than an object, and 128 bytes, for each of one's calls.
    assert growth["Python objects"] < 500, growth
    assert growth["resident bytes"] < 2**20, growth
    assert growth["device bytes"] == 0, growth
