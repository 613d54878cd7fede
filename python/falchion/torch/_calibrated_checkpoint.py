"""`falchion quantize --calibrate`: calibrates a checkpoint's matrices with one block of it in memory."""

import functools
import io
from collections.abc import Callable
from typing import IO, Any

import torch

from falchion._ops.quantized import QuantizedTensor, dequantize
from falchion._ops.tensors import Tensor
from falchion.checkpoints._plan import Plan
from falchion.checkpoints._reader import Checkpoint
from falchion.checkpoints._rounding import Matrix, Rounder
from falchion.torch._calibration.batches import Batches
from falchion.torch._calibration.lockstep import Lockstep
from falchion.torch._calibration.run import Job, calibrate
from falchion.torch._hollow import BUILDING
from falchion.torch._loading import weight_of
from falchion.torch._placement import Placement
from falchion.torch._recognition import TIED, Layer, Module, recognise
from falchion.torch._selection import Weight
from falchion.torch._stacking import unstack_experts


class CalibratedCheckpoint:
    """Calibrates as it is made. The results wait in `scratch`, an open file, until `matrix` is asked for them."""

    def __init__(
        self, placement: Placement, plan: Plan, rounder: Rounder, format: str, batches: Batches, scratch: IO[bytes]
    ) -> None:
        self._placement, self._rounder, self._format, self._results = placement, rounder, format, _Spill(scratch)
        self._weights = _weights(placement, plan)
        self._places = {
            matrix.name: (parameter, at)
            for parameter, weight in self._weights.items()
            for at, matrix in enumerate(weight.matrices)
        }
        self._matrices = functools.lru_cache(maxsize=2)(self._split)  # experts' gate_up and down are written in turn

        layers = [layer for layer in recognise(placement.model, None) if layer.matrices]
        model, unread = self._skeleton(layers)
        for layer in layers:
            layer.module = model.get_submodule(layer.name)
        taken = [layer for layer in layers if any(f"{layer.name}.{key}" in self._weights for key in layer.matrices)]
        scale_dtype = next((matrix.scale_dtype for matrix in plan.quantized if matrix.scale_dtype), None)
        self.report = calibrate(Job(model, taken, format, self._nearest, self._results, unread, scale_dtype), batches)

    def matrix(self, matrix: Matrix) -> QuantizedTensor:
        parameter, at = self._places[matrix.name]
        return self._matrices(parameter)[at]

    def _split(self, parameter: str) -> list[QuantizedTensor]:
        q, weight = self._results[parameter], self._weights[parameter]
        if weight.experts is None:
            return [q]
        return list(unstack_experts(q, len(weight.matrices) // weight.experts, self._format))

    def _nearest(self, layer: Layer, key: str, _: Tensor) -> QuantizedTensor:
        q: QuantizedTensor = self._weights[f"{layer.name}.{key}"].joined(lambda each: self._rounder.quantized(each)[0])
        self._rounder.release()
        return q

    def _skeleton(self, layers: list[Layer]) -> tuple[Module, dict[tuple[Module, str], Callable[[], Tensor]]]:
        """The model on the CPU, with a single NaN in place of each of its blocks' matrices, and what reads those."""
        placement, hollow = self._placement, self._placement.model
        for error in placement.missing.values():
            raise error
        in_blocks = {module for block in Lockstep(hollow).blocks for module in block.modules()}
        later = {
            parameter: layer
            for layer in layers
            for key in layer.matrices
            if layer.module in in_blocks
            and layer.reason != TIED
            and placement.stored(parameter := f"{layer.name}.{key}")
        }
        stored = [placement.stored(each) for each in placement.whole | placement.by_expert if each not in later]
        names = {name for each in (*stored, *placement.rearranged.values()) for name in each}
        state = {name: _dense(placement.checkpoint, name) for name in sorted(names)}
        for parameter in later:
            like = placement.parameters[parameter]
            state[parameter] = torch.full((), torch.nan, dtype=like.dtype, device="cpu").expand(like.shape)
        with BUILDING:
            model = type(hollow).from_pretrained(None, config=hollow.config, state_dict=state, dtype=hollow.dtype)
        return model, {
            (model.get_submodule(layer.name), parameter.rpartition(".")[2]): functools.partial(
                self._read, parameter, layer
            )
            for parameter, layer in later.items()
        }

    def _read(self, parameter: str, layer: Layer) -> Tensor:
        """In the model's own layout."""
        ours = weight_of(self._placement, parameter, layer, None, True).joined(self._rounder.dense)
        self._rounder.release()
        return self._placement.source(parameter).restored(ours).contiguous()


class _Spill:
    """The calibrated weights of a large model may not fit in the host's memory either."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: dict[str, tuple[int, int]] = {}

    def __setitem__(self, name: str, q: QuantizedTensor) -> None:
        start = self._file.seek(0, io.SEEK_END)
        torch.save(q, self._file)
        self._places[name] = start, self._file.tell() - start

    def __getitem__(self, name: str) -> QuantizedTensor:
        start, size = self._places[name]
        self._file.seek(start)
        q: QuantizedTensor = torch.load(io.BytesIO(self._file.read(size)), weights_only=False)
        return q


def _weights(placement: Placement, plan: Plan) -> dict[str, Weight]:
    """The plan's matrices, by the parameter that they make up."""
    owners = {name: each for each in placement.whole | placement.by_expert for name in placement.stored(each)}
    matrices: dict[str, list[Matrix]] = {}
    for matrix in plan.quantized:
        matrices.setdefault(owners[matrix.stored], []).append(matrix)
    weights = {}
    for parameter, own in matrices.items():
        like = placement.parameters[parameter]
        is_whole = like.ndim == 2 or own[0].name == own[0].stored  # gpt-oss's experts may stay in their stack
        weights[parameter] = Weight(own, None if is_whole else len(like))
    return weights


def _dense(checkpoint: Checkpoint, name: str) -> Any:
    stored = checkpoint.load(name)
    return dequantize(stored, checkpoint.dtype) if isinstance(stored, QuantizedTensor) else stored
