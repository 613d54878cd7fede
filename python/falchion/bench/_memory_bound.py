"""Operations whose floor is the time that it takes to move their bytes."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

import falchion as fc
from falchion._ops.formats import FORMATS
from falchion._ops.norm_backward import gradients
from falchion._ops.tensors import Tensor
from falchion.bench._measurement import Measurement, Shapes, check
from falchion.bench._timing import Calls, input_sets, race

_EPS = 1e-6
_SMALL_ELEMENTS = 1 << 22  # up to here launches and latency set the time, and a copy is not the rival to beat


def _large(*widths: int) -> list[tuple[int, int]]:
    """BF16 tensors of 128 MiB or just over."""
    return [(-(-(1 << 26) // width), width) for width in widths]


_NORM_SHAPES = {
    "cuda": [
        *[(1, 4096), (32, 4096), (32, 65536)],
        *_large(128, 576, 1024, 2880, 4096, 4099, 7168, 16384, 32768),
        *[(2048, 65536), (1024, 131072), (512, 262144)],
    ],
    "cpu": [(1, 576), (512, 576), (512, 4096)],
}
_BACKWARD_SHAPES = {"cuda": _large(4096, 5120, 8192, 16384, 32768), "cpu": [(512, 576)]}
_QUANTIZE_SHAPES = {"cuda": _large(4096), "cpu": [(1536, 576)]}


class _Inputs:
    """Enough pairs of tensors that a rotation through them misses the cache, and a weight."""

    def __init__(self, device: str, shape: tuple[int, int]) -> None:
        count = input_sets(4 * shape[0] * shape[1])
        normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
        self.pairs = [(normal(shape), normal(shape)) for _ in range(count)]
        self.x, self.y = self.pairs[0]
        self.weight = normal(shape[1])

    def calls(self, call: Callable[[Tensor, Tensor], object]) -> Calls:
        return [partial(call, x, y) for x, y in self.pairs]

    def race_with_a_copy(self, nbytes: int, entrants: dict[str, Calls], case: str = "") -> Measurement:
        """The copy is the faster of a device copy and an elementwise kernel, scaled to `nbytes` read and written."""
        copies = {"copy": self.calls(lambda x, y: y.copy_(x)), "negate": self.calls(lambda x, y: torch.neg(x, out=y))}
        times = race(entrants | copies, self.x.is_cuda)
        times["copy"] = min(times["copy"], times.pop("negate")) * nbytes / (2 * self.x.nbytes)
        return Measurement(tuple(self.x.shape), times, case)


def _pytorch_norm(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, _EPS)


def _rival_norms(x: Tensor) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    rivals: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"PyTorch": _pytorch_norm}
    if x.is_cuda and x.numel() <= _SMALL_ELEMENTS:
        rivals["torch.compile"] = torch.compile(_pytorch_norm, dynamic=False)
        if importlib.util.find_spec("liger_kernel") and x.shape[1] <= 65536:
            liger = importlib.import_module("liger_kernel.ops.rms_norm").rms_norm_forward
            rivals["Liger"] = lambda x, weight: liger(x, weight, _EPS, 0.0, "llama", None)[0]
    return rivals


def rms_norm(device: str, shapes: Shapes | None) -> Iterator[Measurement]:
    def measure(inputs: _Inputs) -> Measurement:
        entrants: dict[str, Calls] = {}
        for name, norm in {"falchion": fc.rms_norm, **_rival_norms(inputs.x)}.items():
            check(name, norm(inputs.x, inputs.weight), _pytorch_norm(inputs.x, inputs.weight), 1e-2)
            entrants[name] = [partial(norm, x, inputs.weight) for x, _ in inputs.pairs]
        return inputs.race_with_a_copy(2 * inputs.x.nbytes, entrants)

    return (measure(_Inputs(device, shape)) for shape in shapes or _NORM_SHAPES[device])


def backward(device: str, shapes: Shapes | None) -> Iterator[Measurement]:
    """The gradients of the input and the weight."""

    def measure(inputs: _Inputs) -> Measurement:
        leaves = [tensor.float().requires_grad_() for tensor in (inputs.x, inputs.weight)]
        d_x, _, d_weight = gradients(inputs.x, inputs.weight, _EPS, 0.0, inputs.y)
        expected = torch.autograd.grad(_pytorch_norm(*leaves), leaves, inputs.y.float())
        check("backward", d_x, expected[0], 1e-2)
        check("backward", d_weight, expected[1], 1e-2)
        ours = inputs.calls(lambda x, d_out: gradients(x, inputs.weight, _EPS, 0.0, d_out))
        return inputs.race_with_a_copy(3 * inputs.x.nbytes, {"falchion": ours})

    return (measure(_Inputs(device, shape)) for shape in shapes or _BACKWARD_SHAPES[device])


def fused(device: str, formats: Sequence[str], shapes: Shapes | None) -> Iterator[Measurement]:
    """add_rms_norm into each format whose scales are local to a row."""

    def measure(inputs: _Inputs, format: str) -> Measurement:
        expected = _pytorch_norm(inputs.x + inputs.y, inputs.weight)
        recipe = fc.Recipe(format, global_scale=fc.quantize(expected, format).global_scale)
        run = partial(fc.add_rms_norm, weight=inputs.weight, quantize=recipe)
        q, _ = run(inputs.x, inputs.y)
        check("fused", fc.dequantize(q), expected, 0.2)
        return inputs.race_with_a_copy(3 * inputs.x.nbytes + q.nbytes, {"falchion": inputs.calls(run)}, format)

    for shape in shapes or _QUANTIZE_SHAPES[device]:
        inputs = _Inputs(device, shape)
        yield from (
            measure(inputs, format)
            for format in formats
            if FORMATS[format].block_rows == 1 and not FORMATS[format].is_integer
        )


def quantize(device: str, formats: Sequence[str], shapes: Shapes | None) -> Iterator[Measurement]:
    """NVFP4 is given its global scale. fp8_tensor must read its input twice, so its copy does too."""

    def measure(inputs: _Inputs, format: str) -> Measurement:
        q = fc.quantize(inputs.x, format)
        check("quantize", fc.dequantize(q), inputs.x, 0.2)
        ours = inputs.calls(lambda x, _: fc.quantize(x, format, global_scale=q.global_scale))
        reads = 2 if format == "fp8_tensor" else 1
        return inputs.race_with_a_copy(reads * inputs.x.nbytes + q.nbytes, {"falchion": ours}, format)

    for shape in shapes or _QUANTIZE_SHAPES[device]:
        inputs = _Inputs(device, shape)
        yield from (measure(inputs, format) for format in formats)
