"""Checks and times RMSNorm on the best device present, with the interface of CUTLASS's RMSNorm example."""

import importlib.util
from functools import partial

import numpy as np

import falchion as fc
from falchion._ops.native import native
from falchion._ops.tensors import DType, Tensor, float_type_name
from falchion.bench._timing import input_sets, race
from falchion.testing import assert_close_with_reference_conversion

__all__ = ["get_sm_version", "run", "supports_cluster"]

_CHECKED_AT_ONCE = 1 << 22


def get_sm_version() -> int:
    """The first GPU's compute capability, such as 90, or 0 with no GPU."""
    return int(native.sm_of(0) or 0)


def supports_cluster() -> bool:
    return get_sm_version() >= 90


def run(
    M: int,
    N: int,
    dtype: DType,
    has_weight: bool = True,
    eps: float = 1e-6,
    tolerance: float = 1e-2,
    warmup_iterations: int = 2,
    iterations: int = 100,
    skip_ref_check: bool = False,
    benchmark: bool = False,
) -> float | None:
    """Normalises M seeded rows of N, and returns microseconds per call if `benchmark`.

    Raises AssertionError where the result is further than `tolerance`, absolute plus relative, from FP64 rounded to
    `dtype`. It runs on the GPU if PyTorch has one that Falchion supports, and otherwise on the CPU.
    """
    name = float_type_name("rmsnorm", "dtype", dtype)
    if min(M, N, warmup_iterations) < 0 or iterations < 1:
        raise ValueError(
            f"rmsnorm: M, N and warmup_iterations must not be negative and iterations must be positive, "
            f"but they are {M}, {N}, {warmup_iterations} and {iterations}"
        )
    on_gpu = get_sm_version() >= 80 and bool(importlib.util.find_spec("torch")) and _torch().cuda.is_available()
    x = _normal((M, N), name, on_gpu, seed=0)
    weight = _normal((N,), name, on_gpu, seed=1) if has_weight else None
    y = fc.rms_norm(x, weight, eps)

    if not skip_ref_check:
        rows = max(_CHECKED_AT_ONCE // max(N, 1), 1)
        for first in range(0, M, rows):
            wide = _widened(x[first : first + rows])
            expected = wide / ((wide * wide).sum(-1)[:, None] / max(N, 1) + eps) ** 0.5
            expected = expected if weight is None else expected * _widened(weight)
            assert_close_with_reference_conversion(
                y[first : first + rows], expected, name, tolerance, tolerance, msg=f"rmsnorm, from row {first}"
            )
    if not benchmark:
        return None

    count = min(input_sets(max(2 * x.nbytes, 1)), iterations)
    pairs = [(x, y), *((x + 0, y + 0) for _ in range(count - 1))] if on_gpu else [(x, y)]
    calls = [
        partial(fc.rms_norm, pairs[i % len(pairs)][0], weight, eps, out=pairs[i % len(pairs)][1])
        for i in range(iterations)
    ]
    for _ in range(warmup_iterations):
        calls[0]()
    return race({"falchion": calls}, on_gpu, rounds=3 if on_gpu else 1)["falchion"]


def _torch() -> Tensor:
    return importlib.import_module("torch")


def _normal(shape: tuple[int, ...], dtype: str, on_gpu: bool, seed: int) -> Tensor:
    if not on_gpu:
        return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)
    generator = _torch().Generator("cuda:0").manual_seed(seed)
    return _torch().randn(shape, generator=generator, device="cuda:0", dtype=getattr(_torch(), dtype))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.astype(np.float64) if isinstance(tensor, np.ndarray) else tensor.double()
