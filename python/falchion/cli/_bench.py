import argparse
import dataclasses
import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from falchion._ops.formats import FORMATS
from falchion.bench import _experts, _first_call, _gemm, _host, _linear, _memory_bound, _plans, _served
from falchion.bench._measurement import Figure, Measurement
from falchion.cli import USUAL_SUITES
from falchion.cli._common import choose_device, print_facts, print_table

# The suites that give figures, and what differs between a figure's values.
_VARIED = {"model": "weights", "lora": "weights", "perplexity": "weights", "first_call": "cache"}


def run(arguments: argparse.Namespace) -> None:
    if arguments.suite == "fused" and arguments.format and FORMATS[arguments.format].block_rows != 1:
        raise ValueError(f"bench: fused needs a format whose scales are local to a row, unlike {arguments.format}")
    if arguments.suite == "fused" and arguments.format and FORMATS[arguments.format].is_integer:
        raise ValueError(f"bench: fused needs a format for tokens, but {arguments.format} is only for weights")
    device, description = choose_device(arguments.device)
    torch.manual_seed(0)
    if not arguments.json:
        print_facts({"device": description, "PyTorch": torch.__version__})
    for suite in [arguments.suite] if arguments.suite else USUAL_SUITES:
        measure, show = (_figures, _print_figures) if suite in _VARIED else (_measure, _print)
        steps: Iterator[Any] = measure(suite, arguments, device)
        if arguments.json:
            for each in steps:
                print(json.dumps({"suite": suite, "device": description, **dataclasses.asdict(each)}), flush=True)
            continue
        progress = Console(stderr=True)
        measurements = list(track(steps, suite, console=progress, transient=True, disable=not progress.is_terminal))
        if measurements:
            show(suite, measurements)


def _figures(suite: str, arguments: argparse.Namespace, device: str) -> Iterator[Figure]:
    if suite == "first_call":
        return _first_call.first_calls(device, arguments.format or "nvfp4", arguments.shapes, arguments.tokens)
    from falchion.bench import _lora, _model, _perplexity  # which alone need transformers

    if suite == "model":
        return _model.model(device, arguments.format or "nvfp4")
    if suite == "lora":
        return _lora.lora(device, arguments.format or "nvfp4")
    return _perplexity.perplexity(device, arguments.model, arguments.format)


def _print_figures(title: str, figures: Sequence[Figure]) -> None:
    rows = []
    for each in figures:
        first = next(iter(each.values.values()))
        for name, value in each.values.items():
            rows.append([each.case, name, f"{value:,.2f}", each.unit, f"{value / first:.3f}"])
    print_table(title, ["case", _VARIED[title], "value", "unit", "over the first"], rows)


def _measure(suite: str, arguments: argparse.Namespace, device: str) -> Iterator[Measurement]:
    shapes, tokens, format = arguments.shapes, arguments.tokens, arguments.format
    formats = [format] if format else list(FORMATS)
    return {
        "rms_norm": _memory_bound.rms_norm(device, shapes),
        "backward": _memory_bound.backward(device, shapes),
        "fused": _memory_bound.fused(device, formats, shapes),
        "quantize": _memory_bound.quantize(device, formats, shapes),
        "host": _host.calls(device),
        "compiled": _host.compiled_calls(device),
        "linear": _served.linear(device, format or "nvfp4", arguments.precision, shapes, tokens),
        "experts": _served.experts(device, format or "mxfp4", arguments.precision, shapes, tokens),
        "gemm": _gemm.gemm(device, shapes, tokens),
        "grouped": _experts.grouped(device, shapes, tokens),
        "moe": _experts.moe(device, shapes, tokens),
        "plans": _plans.choices(device, format or "nvfp4", shapes, tokens),
        "portable": _linear.portable(device, shapes, tokens),
    }[suite]


def _print(title: str, measurements: Sequence[Measurement]) -> None:
    names = list(dict.fromkeys(name for each in measurements for name in each.microseconds))
    rivals = names[1:]
    ratio_names = [f"vs {rival}" for rival in rivals]
    print_table(
        f"{title}: microseconds, and the rival's time over ours",
        ["shape", *names, *ratio_names],
        [
            [
                f"{'x'.join(map(str, each.shape))} {each.case}".strip(),
                *(f"{each.microseconds[name]:,.1f}" if name in each.microseconds else "" for name in names),
                *(f"{each.speed_up(rival):.2f}" if rival in each.microseconds else "" for rival in rivals),
            ]
            for each in measurements
        ],
    )
    if all(len(each.shape) == 3 for each in measurements):
        groups: dict[tuple[int, str], list[Measurement]] = {}
        for each in measurements:
            groups.setdefault((each.shape[0], each.case), []).append(each)
        print_table(
            "Geometric mean over the layers",
            ["M", *ratio_names],
            [
                [f"{m} {case}".strip(), *(_mean(group, rival) for rival in rivals)]
                for (m, case), group in groups.items()
            ],
        )


def _mean(group: Sequence[Measurement], rival: str) -> str:
    """Nothing for a rival that missed a layer, whose mean would not compare with the others."""
    if any(rival not in each.microseconds for each in group):
        return ""
    return f"{statistics.geometric_mean(each.speed_up(rival) for each in group):.2f}"
