"""linear on each pair of operand formats, and what its options cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

import falchion as fc
from falchion._ops.operand import Operand
from falchion._ops.tensors import Tensor
from falchion.bench._linear import LAYERS
from falchion.bench._measurement import Measurement, Shapes, check, sample_rows
from falchion.bench._timing import Calls, input_sets, race, weight_sets

_DENSE = "bf16"
_TOKENS = {"cuda": [16, 4096], "cpu": [16, 256]}
_MANY_TOKENS = 256


@dataclass(frozen=True)
class _Case:
    x: str
    w: str
    precision: str = "exact"
    gelu: bool = False  # with a bias
    batch_invariant: bool = False

    @property
    def name(self) -> str:
        options = {"fast": self.precision == "fast", "bias+gelu": self.gelu, "batch_invariant": self.batch_invariant}
        return " ".join([self.x, "x", self.w, *(option for option, is_on in options.items() if is_on)])

    @property
    def plain(self) -> "_Case":
        return replace(self, gelu=False, batch_invariant=False)


_ALWAYS = [
    _Case(_DENSE, _DENSE),
    _Case("fp8_1x128", "fp8_128x128"),
    _Case("fp8_1x128", "mxfp4"),
    _Case(_DENSE, "nvfp4"),
    _Case(_DENSE, "nvfp4", batch_invariant=True),
]
_FEW = [*_ALWAYS, _Case(_DENSE, "fp8_128x128"), _Case(_DENSE, "mxfp8")]
_MANY = [
    *_ALWAYS,
    _Case("mxfp8", "mxfp8", precision="fast"),
    _Case("mxfp8", "mxfp8"),
    _Case("nvfp4", "nvfp4"),
    _Case(_DENSE, _DENSE, gelu=True),
    _Case(_DENSE, "nvfp4", gelu=True),
]


class _Layer:
    """A weight in each format, enough times over to miss the cache. Its results are about 1, where GELU bends."""

    def __init__(self, device: str, n: int, k: int) -> None:
        dense = torch.randn(n, k, device=device, dtype=torch.bfloat16) / math.sqrt(k)
        self.bias = torch.randn(n, device=device, dtype=torch.bfloat16)
        self.weights: dict[str, list[Operand]] = {_DENSE: [dense.clone() for _ in range(input_sets(dense.nbytes))]}
        self._sources: dict[str, Operand] = {_DENSE: dense}
        for format in dict.fromkeys(case.w for case in _FEW + _MANY if case.w != _DENSE):
            q = self._sources[format] = fc.quantize(dense, format)
            self.weights[format] = [fc.pack(q) for _ in range(input_sets(q.nbytes))]

    def checked_calls(self, case: _Case, dense: Tensor, out: Tensor) -> Calls:
        x = dense if case.x == _DENSE else fc.quantize(dense, case.x)
        run = partial(
            fc.linear,
            bias=self.bias if case.gelu else None,
            activation="gelu" if case.gelu else None,
            precision=case.precision,
            batch_invariant=case.batch_invariant,
            out=out,
        )
        calls = [partial(run, x, w) for w in self.weights[case.w][: weight_sets(len(dense))]]
        rows = sample_rows(dense)
        expected = _values(x)[rows] @ _values(self._sources[case.w]).T
        out.fill_(math.nan)
        check(
            case.name, calls[0]()[rows], torch.nn.functional.gelu(expected + self.bias) if case.gelu else expected, 4e-3
        )
        return calls


def _values(operand: Tensor) -> Tensor:
    return fc.dequantize(operand) if isinstance(operand, fc.QuantizedTensor) else operand.float()


def gemm(device: str, layers: Shapes | None, tokens: Sequence[int] | None) -> Iterator[Measurement]:
    """Weights are packed and activations quantized beforehand. All the cases of a shape share one race."""
    for n, k in layers or LAYERS[device]:
        layer = _Layer(device, n, k)
        for m in tokens or _TOKENS[device]:
            x = torch.randn(m, k, device=device, dtype=torch.bfloat16)
            out = x.new_empty(m, n)
            cases = _MANY if m >= _MANY_TOKENS else _FEW
            entrants = {case.name: layer.checked_calls(case, x, out) for case in cases}
            dense: list[Tensor] = layer.weights[_DENSE][: weight_sets(m)]
            entrants["BF16"] = [partial(torch.mm, x, w.T, out=out) for w in dense]
            times = race(entrants, device == "cuda", rounds=7)
            for case in cases:
                plain = {} if case == case.plain else {"plain": times[case.plain.name]}
                yield Measurement((m, n, k), {"falchion": times[case.name], "BF16": times["BF16"], **plain}, case.name)
