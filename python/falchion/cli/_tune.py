import argparse

import torch
from rich.console import Console
from rich.progress import track

from falchion._ops.native import native
from falchion.bench._plans import TOKENS, sweep
from falchion.cli._common import choose_device, print_facts, print_table


def run(arguments: argparse.Namespace) -> None:
    _, description = choose_device("cuda")
    torch.manual_seed(0)
    tokens = arguments.tokens or TOKENS
    sweeps = sweep("tune", arguments.format, arguments.shapes, tokens, arguments.input, arguments.activation)
    progress, count = Console(stderr=True), len(tokens) * len(arguments.shapes)
    rows = []
    for each in track(sweeps, "tune", count, console=progress, transient=True, disable=not progress.is_terminal):
        each.fastest.keep()
        usual, fastest = each.microseconds[each.usual.name], each.microseconds[each.fastest.name]
        rows.append(["x".join(map(str, each.shape)), f"{usual:,.1f}", f"{fastest:,.1f}"])
    print_table("Microseconds", ["shape", "by the cost model", "tuned"], rows)
    print_facts({"device": description, "file": native.tuning_file()})
