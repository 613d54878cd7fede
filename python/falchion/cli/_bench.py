import argparse
import dataclasses
import json
import statistics
from collections.abc import Iterator, Sequence

import torch
from rich.console import Console
from rich.progress import track

from falchion.bench import _linear, _memory_bound
from falchion.bench._measurement import Measurement
from falchion.cli._common import choose_device, print_facts, print_table


def run(arguments: argparse.Namespace) -> None:
    device, description = choose_device(arguments.device)
    torch.manual_seed(0)
    if not arguments.json:
        print_facts({"device": description, "PyTorch": torch.__version__})
    for suite in [arguments.suite] if arguments.suite else ["rms_norm", "quantize", "linear"]:
        progress = Console(stderr=True)
        steps = _measure(suite, arguments, device)
        measurements = list(track(steps, suite, console=progress, transient=True, disable=not progress.is_terminal))
        if arguments.json:
            for each in measurements:
                print(json.dumps({"suite": suite, "device": description, **dataclasses.asdict(each)}))
        else:
            _print(suite if suite in ("rms_norm", "portable") else f"{suite}, {arguments.format}", measurements)


def _measure(suite: str, arguments: argparse.Namespace, device: str) -> Iterator[Measurement]:
    if suite == "rms_norm":
        return _memory_bound.rms_norm(device, arguments.shapes)
    if suite == "quantize":
        return _memory_bound.quantize(device, arguments.format, arguments.shapes)
    if suite == "portable":
        return _linear.portable(device, arguments.shapes, arguments.tokens)
    measure = _linear.linear if suite == "linear" else _linear.plans
    return measure(device, arguments.format, arguments.shapes, arguments.tokens)


def _print(title: str, measurements: Sequence[Measurement]) -> None:
    names = list(measurements[0].microseconds)
    rivals = names[1:]
    ratio_names = [f"vs {rival}" for rival in rivals]
    print_table(
        f"{title}: microseconds, and the rival's time over ours",
        ["shape", *names, *ratio_names],
        [
            [
                "x".join(map(str, each.shape)),
                *(f"{time:,.1f}" for time in each.microseconds.values()),
                *(f"{each.speed_up(rival):.2f}" for rival in rivals),
            ]
            for each in measurements
        ],
    )
    if len(measurements[0].shape) == 3:
        by_tokens: dict[int, list[Measurement]] = {}
        for each in measurements:
            by_tokens.setdefault(each.shape[0], []).append(each)
        print_table(
            "Geometric mean over the layers",
            ["M", *ratio_names],
            [
                [
                    str(m),
                    *(f"{statistics.geometric_mean(each.speed_up(rival) for each in group):.2f}" for rival in rivals),
                ]
                for m, group in by_tokens.items()
            ],
        )
