"""humming-kernels as a rival, where it is installed. No failure of its own may end a benchmark."""

import importlib
import importlib.util
import sys
from functools import partial
from typing import Any

from falchion._ops.tensors import Tensor
from falchion.bench._measurement import check, sample_rows
from falchion.bench._timing import Calls, race

_WEIGHT_CONFIGS = {
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "group_size": 16, "scale_2_type": "tensor"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32},
}


class Humming:
    def __init__(self, format: str) -> None:
        self._config = _WEIGHT_CONFIGS.get(format) if importlib.util.find_spec("humming") else None
        self._weight: Tensor | None = None
        self._layers: list[Any] = []

    def entrants(self, x: Tensor, weight: Tensor, out: Tensor, sets: int) -> dict[str, Calls]:
        """Calls on `sets` copies of `weight`, which it quantizes itself; or nothing, once it has failed."""
        if self._config is None:
            return {}
        try:
            if weight is not self._weight:
                self._weight, self._layers = weight, []
            self._layers += [_layer(weight, self._config) for _ in range(sets - len(self._layers))]
            calls = [partial(layer, x, outputs=out) for layer in self._layers[:sets]]
            rows = sample_rows(x)
            out.zero_()
            check("humming", calls[0]()[rows], x[rows] @ weight.T, 0.25)
            race({"humming": calls[:1]}, x.is_cuda, rounds=1)  # capturing it in a graph may fail too
        except Exception as error:
            print(f"falchion: going on without humming, which raised {error!r}", file=sys.stderr)
            self._config, self._layers = None, []
            return {}
        return {"Humming": calls}


def _layer(weight: Tensor, config: dict[str, Any]) -> Any:
    n, k = weight.shape
    kind = importlib.import_module("humming.layer").HummingLayer
    layer = kind(shape_n=n, shape_k=k, weight_config=dict(config), torch_dtype=weight.dtype).to(weight.device)
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer
