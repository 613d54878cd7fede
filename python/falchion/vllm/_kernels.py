"""The calls that a model's layers make, and compiling their kernels before the first request."""

import fcntl
import hashlib
import json
import os
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import torch
import vllm.envs

from falchion._ops.building import Kernel, build_apart, check_writable
from falchion._ops.formats import GATED
from falchion._ops.kernel_set import KernelSet, Sketch, quantized_sketch
from falchion._ops.native import native
from falchion._ops.packed import PackedWeight
from falchion.checkpoints._integers import IntegerLayout
from falchion.vllm._weights import interleaved_format


@dataclass(frozen=True)
class Call:
    format: str
    dtype: str
    precision: str
    batch_invariant: bool
    integers: IntegerLayout | None = field(default=None, kw_only=True)
    """Of a checkpoint that stores them."""

    def add_to(self, kernels: KernelSet, gpu: int, most_tokens: int) -> None:
        raise NotImplementedError

    def _weight(self, kernels: KernelSet, shape: tuple[int, ...], format: str) -> PackedWeight:
        has_zero_points = bool(self.integers and not self.integers.symmetric)
        # A dense layer's tokens are gathered before the call.
        has_columns = bool(self.integers and self.integers.reordered and self.integers.group and len(shape) == 3)
        q = quantized_sketch(shape, format, self.dtype, has_zero_points=has_zero_points, has_columns=has_columns)
        return kernels.pack(q)


@dataclass(frozen=True)
class LinearCall(Call):
    shape: tuple[int, int]
    has_bias: bool
    activation: str | None
    """What the compiler may fuse in. The rows of gate and up then take turns."""

    def __str__(self) -> str:
        fused = f" with {self.activation}" if self.activation else ""
        return f"{self.format} linear{fused}, precision {self.precision}"

    def add_to(self, kernels: KernelSet, gpu: int, most_tokens: int) -> None:
        w = self._weight(kernels, self.shape, self.format)
        bias = Sketch(self.shape[:1], self.dtype) if self.has_bias else None
        for activation in {None, self.activation}:
            options = activation, self.precision, self.batch_invariant
            kernels.planned_linear(gpu, most_tokens, self.dtype, w, bias, *options)


@dataclass(frozen=True)
class ExpertsCall(Call):
    experts: int
    hidden: int
    width: int
    has_bias: bool
    activation: str
    interleaves: bool

    def __str__(self) -> str:
        return f"{self.format} experts, precision {self.precision}"

    @property
    def shapes(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """Of gate_up and of down."""
        rows = 2 * self.width if self.activation in GATED else self.width
        return (self.experts, rows, self.hidden), (self.experts, self.hidden, self.width)

    def add_to(self, kernels: KernelSet, gpu: int, most_tokens: int) -> None:
        formats = interleaved_format(self.format) if self.interleaves else self.format, self.format
        weights = [self._weight(kernels, *each) for each in zip(self.shapes, formats, strict=True)]
        biases = [Sketch(shape[:2], self.dtype) if self.has_bias else None for shape in self.shapes]
        options = {"precision": self.precision, "batch_invariant": self.batch_invariant}
        kernels.moe(self.dtype, *weights, self.activation, *biases, **options)  # type: ignore[arg-type]


def compile_kernels(calls: Collection[Call], gpu: int, most_tokens: int) -> tuple[int, int]:
    """Returns how many kernels the calls need, and how many of those the cache lacked."""
    records = Path(vllm.envs.VLLM_CACHE_ROOT, "falchion")
    try:
        check_writable(records)
    except ValueError:
        records = Path(tempfile.mkdtemp(prefix="falchion-"))
    with open(records / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one rank compiles on all cores, and the others find its work
        target = native.sm_of(gpu)
        kernels = _kernels_of(calls, target, gpu, most_tokens, records)
        if os.environ.get("FALCHION_NO_COMPILE") == "1":
            return len(kernels), 0
        folder = native.cache_folder()
        missing = [kernel for kernel in kernels if not (folder and native.find_kernel(folder, target, *kernel))]
        if missing:
            build_apart(_writable_cache(kernels, missing), target, missing)
        return len(kernels), len(missing)


def _writable_cache(kernels: list[Kernel], missing: list[Kernel]) -> Path:
    """The compilers are other processes, so their results need a folder. In a new one, all kernels are missing."""
    try:
        if folder := native.cache_folder():
            check_writable(Path(folder))
            return Path(folder)
    except ValueError:
        pass
    missing[:] = kernels
    os.environ["FALCHION_CACHE_DIR"] = tempfile.mkdtemp(prefix="falchion-")
    return Path(os.environ["FALCHION_CACHE_DIR"])


def _kernels_of(calls: Collection[Call], target: int, gpu: int, most_tokens: int, records: Path) -> list[Kernel]:
    """Planning for every number of tokens takes seconds, so the answer is kept under all that it depends on."""
    files = Path(__file__).parents[1] / "libfalchion_ffi.so", Path(__file__), Path(native.tuning_file())
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
    device = torch.cuda.get_device_properties(gpu)
    question = sorted(map(repr, calls)), most_tokens, device.name, device.multi_processor_count, stamps
    record = records / f"{hashlib.sha256(repr(question).encode()).hexdigest()[:32]}.json"
    try:
        return [tuple(kernel) for kernel in json.loads(record.read_text())]
    except (OSError, ValueError):
        kernels = KernelSet(target)
        for call in calls:
            call.add_to(kernels, gpu, most_tokens)
        record.write_text(json.dumps(sorted(kernels.kernels)))
        return sorted(kernels.kernels)
