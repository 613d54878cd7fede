"""What the commands share: the choice of device, and printing."""

import importlib.util
import os
import platform
import sys
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from falchion._ops.native import native

OLDEST_SM = 80

# Having no GPU needs no remedy. With --device cuda it is an error, which gives one.
_NO_GPU = {
    "no NVIDIA driver": "no NVIDIA driver was found",
    **dict.fromkeys(["finds no GPU", "CUDA error 100:"], "the NVIDIA driver finds no GPU"),
}


def choose_device(wanted: str | None) -> tuple[str, str]:
    """ "cpu" or "cuda", and a description that says why if it had to be the CPU."""
    cpu = f"CPU ({platform.machine()}, {len(os.sched_getaffinity(0))} threads)"
    if wanted == "cpu":
        return "cpu", cpu
    try:
        return "cuda", _usable_gpu()
    except RuntimeError as error:
        if wanted == "cuda":
            raise
        return "cpu", f"{cpu}, because {next((_NO_GPU[sign] for sign in _NO_GPU if sign in str(error)), error)}"


def _usable_gpu() -> str:
    gpu = native.gpus()[0]
    if gpu["sm"] < OLDEST_SM:
        raise RuntimeError(
            f"the {gpu['name']} is sm_{gpu['sm']}, and Falchion needs sm_{OLDEST_SM} or later: "
            "if there is a later GPU, choose it with CUDA_VISIBLE_DEVICES"
        )
    if importlib.util.find_spec("torch") is None or not importlib.import_module("torch").cuda.is_available():
        raise RuntimeError(
            f"GPU tensors need PyTorch with CUDA: install a build for the driver's CUDA {native.driver_version()}"
        )
    return f"{gpu['name']} (sm_{gpu['sm']}, {gpu['multiprocessors']} SMs)"


def _console() -> Console:
    """Names from a user's files are printed as they are. A pipe gets whole lines."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_error(message: str) -> None:
    """It may quote names from a user's files, so of the control characters only its line breaks stay."""
    print("falchion:", "\n".join(map(_printable, message.split("\n"))), file=sys.stderr)


def print_facts(facts: Mapping[str, str]) -> None:
    for label, text in facts.items():
        _console().print(f"{label:<9} {_printable(text)}", soft_wrap=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_printable, row))
    _console().print(f"\n{title}", table, sep="\n")
