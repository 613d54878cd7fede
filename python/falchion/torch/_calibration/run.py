"""Calibrates a model's layers a block at a time, and leaves the model itself as it was.

Every block is calibrated on the dense model's activations, so it runs only once for each batch. The held-out samples
come along in three versions: through the dense weights, through the nearest codes, and through the calibrated ones.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch

from falchion._ops.quantized import QuantizedTensor, dequantize
from falchion._ops.tensors import DType, Tensor
from falchion.torch._calibration.batches import Batch, Batches
from falchion.torch._calibration.feedback import Stack, rounded
from falchion.torch._calibration.lockstep import Lockstep, Pass, Unread, replaced, resident
from falchion.torch._calibration.moments import Recorder
from falchion.torch._calibration.progress import progress
from falchion.torch._calibration.scores import CALIBRATED, DENSE, NEAREST, VERSIONS, Report, Scorer
from falchion.torch._recognition import Layer, Module
from falchion.torch._weight import WIDE

_EXPERTS_BYTES = 1 << 30  # of the Hessians and FP32 weights that are rounded at once


class Results(Protocol):
    """Calibrated weights in our layout, on the CPU, by the names of their parameters."""

    def __getitem__(self, name: str, /) -> QuantizedTensor: ...
    def __setitem__(self, name: str, q: QuantizedTensor, /) -> None: ...


@dataclass
class Job:
    """`nearest` quantizes the values of a layer's parameter, and so sets global scales and the scales' type."""

    model: Module
    layers: Sequence[Layer]
    format: str
    nearest: Callable[[Layer, str, Tensor], QuantizedTensor]
    results: Results
    unread: Unread = field(default_factory=dict)
    scale_dtype: DType | None = None
    """In which FP32 scales must be exact."""


def calibrate(job: Job, batches: Batches) -> Report:
    """Fills `job.results`."""
    for layer in job.layers:
        if _size(layer) and _weight(layer).is_meta:
            raise ValueError(f"calibration needs the weights' values, but those of {layer.name} are on the meta device")
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for module in job.model.modules():
            stack.enter_context(replaced(vars(module), {"training": False}))
        advance = stack.enter_context(progress(sum(map(_size, job.layers))))
        return _Run(job, batches, advance).run()


class _Run:
    def __init__(self, job: Job, batches: Batches, advance: Callable[[int], None]) -> None:
        self._job, self._batches, self._advance = job, batches, advance
        self._lockstep, self._scorer, self._report = Lockstep(job.model), Scorer(), Report(*batches.tokens)
        self._layers = {layer.module: layer for layer in job.layers if _size(layer)}
        self._dtypes = {
            (each.module, key): getattr(each.module, key).dtype for each in job.layers for key in each.matrices
        }
        self._to_do = dict(self._layers)
        self._calibrating = {Pass(self._call(batch)): batch.mask for batch in batches.calibration}
        self._scoring = {
            Pass(self._call(batch), partial(self._scorer.add, sample, version, batch.predicted)): version
            for sample, batch in enumerate(batches.held_out)
            for version in VERSIONS
        }

    def run(self) -> Report:
        in_blocks = {module for block in self._lockstep.blocks for module in block.modules()}
        rest = [module for module in self._job.model.modules() if module not in in_blocks]
        with self._resident(rest), self._lockstep.running([*self._calibrating, *self._scoring]) as awaited:
            for module in awaited:
                self._visit(module, in_blocks)
            for module in list(self._to_do):  # such as a vision tower, which text does not reach
                self._visit(module, in_blocks)
        self._scorer.fill(self._report)
        return self._report

    def _call(self, batch: Batch) -> Callable[[], object]:
        return partial(self._job.model, *batch.args, **batch.kwargs)

    def _resident(self, modules: Sequence[Module]) -> contextlib.AbstractContextManager[None]:
        return resident(modules, self._batches.device, self._batches.dtype, self._job.unread)

    def _visit(self, block: Module, in_blocks: set[Module]) -> None:
        layers = [self._layers[module] for module in block.modules() if module in self._layers]
        new = [self._to_do.pop(layer.module) for layer in layers if layer.module in self._to_do]
        with self._resident([module for module in block.modules() if module in in_blocks]):
            recorder = Recorder(new)
            self._lockstep.observe = recorder.observe
            for each, recorder.mask in self._calibrating.items():
                if each.module is block:
                    each.advance()
                if not self._to_do:
                    each.abandon()
            self._lockstep.observe = None
            if new:
                with torch.autocast(_weight(new[0]).device.type, enabled=False):
                    self._round_linear_layers(recorder)
                    for layer in (each for each in new if each.kind == "experts"):
                        self._round_experts(layer, recorder)
            del recorder
            self._score(block, layers)
        if new:
            self._advance(sum(map(_size, new)))

    def _round_linear_layers(self, recorder: Recorder) -> None:
        for layers, moments in recorder.linear_layers():
            stacks = [
                Stack(layer.matrices["weight"].arranged(_weight(layer))[None], self._nearest(layer, "weight", None))
                for layer in layers
            ]
            results, (reason,) = rounded(stacks, moments, self._job.format, self._job.scale_dtype)
            for layer, q in zip(layers, results, strict=True):
                self._job.results[f"{layer.name}.weight"] = q._map(lambda part: part[0].cpu())
                self._report.fallbacks |= {layer.name: reason} if reason else {}

    def _round_experts(self, layer: Layer, recorder: Recorder) -> None:
        for key, source in layer.matrices.items():
            dense, nearest, pieces = getattr(layer.module, key), self._nearest(layer, key), []
            experts, n, k = source.shape(dense)
            count = max(_EXPERTS_BYTES // (4 * k * (k + n)), 1)
            for which in (range(experts)[first : first + count] for first in range(0, experts, count)):
                some = slice(which.start, which.stop)
                stack = Stack(source.arranged(dense[some]), nearest._map(lambda part: part[some]))  # noqa: B023
                moments = recorder.experts(layer, source.name, which)
                (q,), reasons = rounded([stack], moments, self._job.format, self._job.scale_dtype)
                pieces.append(q._map(lambda part: part.cpu()))
                named = zip((f"{layer.name}.{expert}.{key}" for expert in which), reasons, strict=True)
                self._report.fallbacks |= {name: reason for name, reason in named if reason}
            self._job.results[f"{layer.name}.{key}"] = _joined(pieces)

    def _nearest(self, layer: Layer, key: str, index: object = ...) -> QuantizedTensor:
        dense = getattr(layer.module, key).to(self._dtypes[layer.module, key])  # as it was before it was widened
        return self._job.nearest(layer, key, dense)._map(lambda part: part[index])

    def _score(self, block: Module, layers: Sequence[Layer]) -> None:
        waiting = [each for each in self._scoring if each.module is block]
        # With no weights to change, samples go one by one, so that the logits of all are never held at once.
        for version in VERSIONS if layers and waiting else (None,):
            with self._weights(layers if version in (NEAREST, CALIBRATED) else (), version or DENSE):
                for each in waiting:
                    if version in (None, self._scoring[each]):
                        each.advance()

    @contextlib.contextmanager
    def _weights(self, layers: Sequence[Layer], version: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in layers:
                for key, source in layer.matrices.items():
                    dense = getattr(layer.module, key)
                    q = self._nearest(layer, key) if version == NEAREST else self._job.results[f"{layer.name}.{key}"]
                    q = q._map(lambda part: part.to(dense.device))  # noqa: B023
                    values = source.restored(dequantize(q, dense.dtype if dense.dtype in WIDE else None))
                    stack.enter_context(replaced(layer.module._parameters, {key: values.contiguous()}))
            yield


def _weight(layer: Layer) -> Tensor:
    return getattr(layer.module, next(iter(layer.matrices)))


def _size(layer: Layer) -> int:
    return sum(getattr(layer.module, key).numel() for key in layer.matrices)


def _joined(pieces: Sequence[QuantizedTensor]) -> QuantizedTensor:
    names = (name for name in pieces[0]._TENSORS if getattr(pieces[0], name) is not None)
    return pieces[0]._with(**{name: torch.cat([getattr(piece, name) for piece in pieces]) for name in names})
