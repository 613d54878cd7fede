"""humming-kernels as a rival, where it is installed. No failure of its own may end a benchmark."""

import copy
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from falchion._ops.tensors import Tensor
from falchion.bench._measurement import check, sample_rows
from falchion.bench._timing import Calls, race

_WEIGHTS = {
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "group_size": 16, "scale_2_type": "tensor"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32},
    "int4_1x128": {"dtype": "int4", "group_size": 128},
}
_TOKENS = {"16-bit": {}, "FP8": {"dtype": "float8e4m3", "group_size": 0}}


class Humming:
    """Its variants that a precision allows. On Hopper it has none for NVFP4 by FP8 tokens."""

    def __init__(self, format: str, precision: str) -> None:
        self._format = format
        rounds = precision == "fp8" and format != "nvfp4"
        runs = format in _WEIGHTS and importlib.util.find_spec("humming")
        self._layers: dict[str, list[Any]] = {tokens: [] for tokens in _TOKENS if runs and (rounds or tokens != "FP8")}
        self._weight: Tensor | None = None

    def entrants(
        self, weight: Tensor, sets: int, x: Tensor, expected: Tensor, offsets: Sequence[Tensor] = ()
    ) -> dict[str, Calls]:
        """Calls on `sets` copies of `weight`, which it quantizes itself, and for experts on each of the `offsets`."""
        if weight is not self._weight:
            self._weight, self._layers = weight, {tokens: [] for tokens in self._layers}
        found: dict[str, Calls] = {}
        for tokens, layers in list(self._layers.items()):
            try:
                layers += [] if layers else [_layer(weight, _WEIGHTS[self._format], _TOKENS[tokens])]
                layers += [copy.deepcopy(layers[0]) for _ in range(sets - len(layers))]
                calls = _calls(layers[:sets], x, offsets)
                rows = sample_rows(x)
                check("humming", calls[0]()[rows], expected[rows], 0.25)
                race({"humming": calls[:1]}, x.is_cuda, rounds=1)  # capturing it in a graph may fail too
                found[f"Humming, {tokens} tokens"] = calls
            except Exception as error:
                print(f"falchion: going on without humming on {tokens} tokens, which raised {error!r}", file=sys.stderr)
                del self._layers[tokens]
        return found


def with_best_humming(times: dict[str, float]) -> dict[str, float]:
    """The times with Humming's fastest variant in place of them all."""
    others = {name: time for name, time in times.items() if not name.startswith("Humming")}
    return others if others == times else others | {"Humming": min(times[name] for name in times.keys() - others)}


def _layer(weight: Tensor, weights: dict[str, Any], tokens: dict[str, Any]) -> Any:
    layer = importlib.import_module("humming.layer").HummingLayer(
        shape_n=weight.shape[-2],
        shape_k=weight.shape[-1],
        num_experts=len(weight) if weight.ndim == 3 else None,
        weight_config=dict(weights),
        input_config=dict(tokens),
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        torch_dtype=weight.dtype,
    )
    layer.to(weight.device).load_from_unquantized(weight)
    layer.transform()
    return layer


def _calls(layers: Sequence[Any], x: Tensor, offsets: Sequence[Tensor]) -> list[partial[Any]]:
    kind = "grouped_contiguous" if offsets else "dense"
    # Its own choice for so many rows. Left to itself it compiles those for every other number too.
    choose = importlib.import_module("humming.tune").get_heuristics_config
    options = {
        "compute_config": {"gemm_type": kind},
        "tuning_config": choose(layers[0].humming_config, len(x), gemm_type=kind),
    }
    starts = [ends.new_tensor([0, *ends.tolist()]).long() for ends in offsets] or [None]
    turns = range(max(len(layers), len(starts)))
    return [partial(layers[i % len(layers)], x, expert_layout=starts[i % len(starts)], **options) for i in turns]
