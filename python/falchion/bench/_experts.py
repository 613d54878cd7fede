"""grouped_linear and moe on MXFP4 experts, routed uniformly at random. The GPU's sizes are gpt-oss-20b's."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch

import falchion as fc
from falchion._ops.tensors import Tensor
from falchion.bench._measurement import Measurement, Shapes, check, sample_rows
from falchion.bench._timing import input_sets, race

_EXPERTS = {"cuda": 32, "cpu": 8}
_GATE_UP = {"cuda": [(5760, 2880)], "cpu": [(384, 192)]}
_GROUPED_ROWS = {"cuda": [64, 16384], "cpu": [16, 256]}
_MOE_TOKENS = {"cuda": [1, 4, 16, 64], "cpu": [1, 16]}
_TOP_K = 4
_ROUTINGS = 8  # how many experts a few tokens meet is a matter of luck, so a race averages over several draws
_ACTIVATION = "gpt_oss_swiglu"


class _Experts:
    """One projection of every expert. Its results are about 1."""

    def __init__(self, device: str, n: int, k: int) -> None:
        normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
        self.dense = normal(_EXPERTS[device], n, k) / math.sqrt(k)
        self.bias = normal(_EXPERTS[device], n)
        self._q = fc.quantize(self.dense, "mxfp4")
        self.packed = [fc.pack(self._q) for _ in range(input_sets(self._q.nbytes))]

    def reference(self, rows: Tensor, ids: Tensor) -> Tensor:
        """Each FP32 row by its own expert, without the bias."""
        weights = (fc.QuantizedTensor(self._q.data[e], self._q.scale[e], "mxfp4") for e in ids.tolist())
        return torch.stack([fc.dequantize(w) @ row for w, row in zip(weights, rows, strict=True)])


def _offsets(ids: Tensor, experts: int) -> Tensor:
    return torch.bincount(ids.flatten(), minlength=experts).cumsum(0).int()


def grouped(device: str, layers: Shapes | None, tokens: Sequence[int] | None) -> Iterator[Measurement]:
    """FP8 activations are quantized beforehand."""
    count = _EXPERTS[device]
    for n, k in layers or _GATE_UP[device]:
        experts = _Experts(device, n, k)
        rivals = [experts.dense, *(experts.dense.clone() for _ in range(input_sets(experts.dense.nbytes) - 1))]
        for m in tokens or _GROUPED_ROWS[device]:
            ids = torch.randint(count, (m,), device=device).sort().values
            offsets, rows = _offsets(ids, count), sample_rows(ids)
            x = torch.randn(m, k, device=device, dtype=torch.bfloat16)
            q, out = fc.quantize(x, "fp8_1x128"), x.new_empty(m, n)
            cases = {"bf16 x mxfp4": (x, x), "fp8_1x128 x mxfp4": (q, fc.dequantize(q))}
            entrants = {"BF16": [partial(torch._grouped_mm, x, w.mT, offsets) for w in rivals]}
            for case, (operand, values) in cases.items():
                entrants[case] = [partial(fc.grouped_linear, operand, w, offsets, out=out) for w in experts.packed]
                out.fill_(math.nan)
                check(case, entrants[case][0]()[rows], experts.reference(values[rows].float(), ids[rows]), 4e-3)
            times = race(entrants, device == "cuda")
            for case in cases:
                yield Measurement((m, count, n, k), {"falchion": times[case], "BF16": times["BF16"]}, case)


class _MoeLayer:
    def __init__(self, device: str, n: int, k: int) -> None:
        self.gate_up, self.down = _Experts(device, n, k), _Experts(device, k, n // 2)

    def _weights(self, turn: int) -> list[fc.PackedWeight]:
        return [part.packed[turn % len(part.packed)] for part in (self.gate_up, self.down)]

    def run(self, turn: int, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        gate_up, down = self._weights(turn)
        return fc.moe(
            x,
            gate_up,
            down,
            ids,
            shares,
            activation=_ACTIVATION,
            gate_up_bias=self.gate_up.bias,
            down_bias=self.down.bias,
        )

    def run_gemms(self, turn: int, routed: Tensor, offsets: Tensor) -> Tensor:
        gate_up, down = self._weights(turn)
        hidden = fc.grouped_linear(routed, gate_up, offsets, self.gate_up.bias, activation=_ACTIVATION)
        return fc.grouped_linear(hidden, down, offsets, self.down.bias)

    def reference(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        flat = ids.flatten().long()
        both = self.gate_up.reference(x.float().repeat_interleave(_TOP_K, 0), flat) + self.gate_up.bias[flat]
        gate, up = both[:, 0::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        results = self.down.reference(gate * torch.sigmoid(1.702 * gate) * (up + 1), flat) + self.down.bias[flat]
        return (results.unflatten(0, ids.shape) * shares[..., None]).sum(1)


def moe(device: str, layers: Shapes | None, tokens: Sequence[int] | None) -> Iterator[Measurement]:
    """The rival is the layer's two grouped GEMMs alone, on tokens that are already sorted. N and K are gate_up's."""
    count = _EXPERTS[device]
    for n, k in layers or _GATE_UP[device]:
        layer = _MoeLayer(device, n, k)
        for m in tokens or _MOE_TOKENS[device]:
            x = torch.randn(m, k, device=device, dtype=torch.bfloat16)
            logits, ids = torch.randn(_ROUTINGS, m, count, device=device).topk(_TOP_K)
            shares, ids = logits.softmax(-1), ids.int()
            routed = [x[each.flatten().argsort() // _TOP_K] for each in ids]
            turns = range(_ROUTINGS)
            entrants = {
                "falchion": [partial(layer.run, i, x, ids[i], shares[i]) for i in turns],
                "two GEMMs": [partial(layer.run_gemms, i, routed[i], _offsets(ids[i], count)) for i in turns],
            }
            rows = sample_rows(x, 4)
            check("moe", entrants["falchion"][0]()[rows], layer.reference(x[rows], ids[0, rows], shares[0, rows]), 1e-2)
            yield Measurement((m, count, n, k), race(entrants, device == "cuda"))
