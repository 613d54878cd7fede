"""What each suite's plot shows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from falchion.bench._measurement import Measurement
from falchion.bench._results import Results


@dataclass(frozen=True)
class Line:
    label: str
    points: dict[int, float]
    is_rival: bool


@dataclass(frozen=True)
class Chart:
    """Speeds against a size, as multiples of the speed of `baseline`."""

    title: str
    x_label: str
    y_label: str
    baseline: str
    lines: list[Line]


def linear(results: Results) -> Chart:
    """Lines may cover different layers, so each says how many it has."""
    baseline = "PyTorch BF16" if results.device.startswith("CPU") else "cuBLAS BF16"
    lines = []
    for name, label in (("falchion", "Falchion"), ("Humming", "Humming")):
        for format in dict.fromkeys(each.case for each in results.measurements):
            timed = [each for each in results.measurements if each.case == format and name in each.microseconds]
            by_tokens = defaultdict(list)
            for (tokens, *_), speed in _speeds(timed, name, "BF16").items():
                by_tokens[tokens].append(speed)
            if by_tokens:
                points = {tokens: geometric_mean(speeds) for tokens, speeds in sorted(by_tokens.items())}
                lines.append(Line(f"{label} {format}, {_layers(by_tokens.values())}", points, name != "falchion"))
    return Chart(f"linear on {results.device}", "Tokens, M", f"Speed-up on {baseline}, geometric mean", baseline, lines)


def rms_norm(results: Results) -> Chart:
    """Of each width only the most rows count: on few, latency sets the time and a copy is no measure.

    Rows that start off a 16-byte boundary are slower whatever their width, so they have lines of their own.
    """
    lines = []
    for aligned, suffix in ((True, ""), (False, ", misaligned rows")):
        timed = [each for each in results.measurements if (each.shape[1] % 8 == 0) == aligned]
        for name, label in (("falchion", "Falchion"), ("PyTorch", "PyTorch")):
            if by_width := {width: speed for (_, width), speed in sorted(_speeds(timed, name, "copy").items())}:
                lines.append(Line(label + suffix, dict(sorted(by_width.items())), name != "falchion"))
    return Chart(f"rms_norm on {results.device}", "Width of a row", "Share of a copy's speed", "A copy", lines)


CHARTS = {"linear": linear, "rms_norm": rms_norm}


def _speeds(measurements: Iterable[Measurement], name: str, baseline: str) -> dict[tuple[int, ...], float]:
    """By shape. Each ratio is from one race, and a shape that raced again weighs no more than the others."""
    ratios = defaultdict(list)
    for each in measurements:
        ratios[each.shape].append(each.microseconds[baseline] / each.microseconds[name])
    return {shape: geometric_mean(values) for shape, values in ratios.items()}


def _layers(points: Iterable[Sequence[float]]) -> str:
    counts = sorted(map(len, points))
    fewest, most = counts[0], counts[-1]
    return "1 layer" if most == 1 else f"{most} layers" if fewest == most else f"{fewest} to {most} layers"
