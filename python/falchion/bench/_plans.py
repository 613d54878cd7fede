"""Every plausible plan of a GEMM, timed against the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

import falchion as fc
from falchion._ops.formats import FORMATS
from falchion._ops.operand import Operand
from falchion._ops.plans import Plan, plans
from falchion._ops.tensors import Tensor
from falchion.bench._linear import FIVE_LAYERS
from falchion.bench._measurement import Measurement, Shapes, check
from falchion.bench._timing import input_sets, race, weight_sets

TOKENS = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512]


@dataclass(frozen=True)
class Sweep:
    shape: tuple[int, int, int]
    plans: list[Plan]
    microseconds: dict[str, float]

    @property
    def usual(self) -> Plan:
        return self.plans[0]

    @property
    def fastest(self) -> Plan:
        return min(self.plans, key=lambda plan: self.microseconds[plan.name])


def sweep(
    command: str,
    format: str,
    layers: Shapes,
    tokens: Sequence[int],
    x_kind: str = "bfloat16",
    activation: str | None = None,
) -> Iterator[Sweep]:
    """Plans are plausible if the cost model does not expect them to take half as long again as its choice."""
    for n, k in layers:
        first = _operand(format, n, k, packed=True)
        weights = [first, *(_operand(format, n, k, packed=True) for _ in range(input_sets(first.nbytes) - 1))]
        for m in tokens:
            x = _operand(x_kind, m, k)
            expected = fc.linear(x, first, activation=activation)
            out = torch.empty_like(expected)
            by_weight = [plans(x, w, None, out, activation=activation) for w in weights[: weight_sets(m)]]
            if not by_weight[0]:
                raise ValueError(f"{command}: this GPU has no plans to choose from for {x_kind} by {format}")
            limit = 1.5 * by_weight[0][0].predicted_microseconds
            plausible = [same for same in zip(*by_weight, strict=True) if same[0].predicted_microseconds < limit]
            for same in plausible:
                out.zero_()
                same[0].run()
                check(same[0].name, out, expected, 4e-3)
            times = race({same[0].name: [plan.run for plan in same] for same in plausible}, True, rounds=5)
            yield Sweep((m, n, k), [same[0] for same in plausible], times)


def choices(device: str, format: str, layers: Shapes | None, tokens: Sequence[int] | None) -> Iterator[Measurement]:
    """The cost model's choice against the fastest plan."""
    if device != "cuda":
        raise ValueError("bench: plans need a GPU")
    for each in sweep("bench", format, layers or FIVE_LAYERS, tokens or TOKENS):
        times = {"falchion": each.microseconds[each.usual.name], "best plan": each.microseconds[each.fastest.name]}
        yield Measurement(each.shape, times, format)


def _operand(kind: str, rows: int, columns: int, packed: bool = False) -> Operand:
    dense: Tensor = torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16)
    if kind not in FORMATS:
        return dense.to(getattr(torch, kind))
    return fc.pack(fc.quantize(dense, kind)) if packed else fc.quantize(dense, kind)
