"""What calibration gained, on samples that it did not see."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.nn import functional

from falchion._ops.tensors import Tensor

DENSE, NEAREST, CALIBRATED = VERSIONS = "dense", "nearest", "calibrated"

_LOGITS_AT_ONCE = 1 << 24
_SHOWN = 3


@dataclass(repr=False)
class Report:
    """Each score is by "dense", "nearest" and "calibrated". One that the model's output cannot give is empty."""

    tokens: int = 0
    held_out_tokens: int = 0
    divergence: dict[str, float] = field(default_factory=dict)
    """The mean Kullback-Leibler divergence from the dense model's predictions, in nats."""
    perplexity: dict[str, float] = field(default_factory=dict)
    error: dict[str, float] = field(default_factory=dict)
    """Of an output that is not logits: relative, in the Frobenius norm."""
    fallbacks: dict[str, str] = field(default_factory=dict)
    """The reason for each matrix that had its scales searched, but no error feedback."""

    def scores(self) -> list[tuple[str, dict[str, float], str]]:
        """Those that there are, each with its name and how to print it."""
        digits = {"divergence": ".3g", "error": ".2%", "perplexity": ".2f"}
        return [(name, getattr(self, name), digits[name]) for name in digits if getattr(self, name)]

    def __repr__(self) -> str:
        lines = []
        if self.tokens:
            lines.append(f"Calibrated on {self.tokens:,} tokens, and scored on {self.held_out_tokens:,} others.")
        for name, score, digits in self.scores():
            lines.append(f"{name}: " + ", ".join(f"{score[each]:{digits}} {each}" for each in VERSIONS))
        for reason in dict.fromkeys(self.fallbacks.values()):
            names = [name for name, found in self.fallbacks.items() if found == reason]
            listed = ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if names[_SHOWN:] else "")
            lines.append(f"Scale search only, as {reason}: {listed}")
        return "\n".join(lines)


class Scorer:
    """Takes the outputs of each sample's versions, and holds them only until the last has come."""

    def __init__(self) -> None:
        self._waiting: dict[int, dict[str, Tensor]] = {}
        self._sums: dict[str, dict[str, float]] = {}
        self._counts: dict[str, float] = {}

    def add(self, sample: int, version: str, tokens: Tensor | None, output: Any) -> None:
        """The logits at each of `tokens` predict the next, if they are given."""
        has_logits = isinstance(output, Mapping) and "logits" in output
        outputs = self._waiting.setdefault(sample, {})
        outputs[version] = (output["logits"] if has_logits else output[0]).flatten(0, -2)
        if len(outputs) < len(VERSIONS):
            return
        del self._waiting[sample]
        step = max(_LOGITS_AT_ONCE // outputs[DENSE].shape[1], 1)
        for first in range(0, len(outputs[DENSE]), step):
            rows = {name: each[first : first + step].float() for name, each in outputs.items()}
            if has_logits:
                self._add_logits(rows, None if tokens is None else tokens.flatten()[first + 1 : first + step + 1])
            else:
                squares = {name: (each - rows[DENSE]).square() for name, each in rows.items()}
                self._add("error", squares, float(rows[DENSE].square().sum()))

    def fill(self, report: Report) -> None:
        for name, finished in ("divergence", float), ("perplexity", _exp), ("error", math.sqrt):
            if count := self._counts.get(name):
                setattr(report, name, {each: finished(self._sums[name][each] / count) for each in VERSIONS})

    def _add_logits(self, logits: Mapping[str, Tensor], following: Tensor | None) -> None:
        logs = {name: each.log_softmax(1) for name, each in logits.items()}
        expected = logs[DENSE].exp()
        terms = {name: (expected * (logs[DENSE] - each)).where(expected != 0, 0) for name, each in logs.items()}
        self._add("divergence", terms, len(expected))
        if following is not None:
            following = following.to(expected.device)
            losses = {
                name: functional.nll_loss(each[: len(following)], following, reduction="none")
                for name, each in logs.items()
            }
            self._add("perplexity", losses, len(following))

    def _add(self, name: str, terms: Mapping[str, Tensor], count: float) -> None:
        sums = self._sums.setdefault(name, dict.fromkeys(VERSIONS, 0.0))
        for version, each in terms.items():
            sums[version] += float(each.sum())
        self._counts[name] = self._counts.get(name, 0) + count


def _exp(x: float) -> float:
    return math.inf if x > 700 else math.exp(x)
