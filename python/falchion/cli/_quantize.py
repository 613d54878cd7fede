import argparse
import statistics
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from falchion.checkpoints._conversion import Conversion
from falchion.checkpoints._reader import Checkpoint
from falchion.checkpoints._writer import require_empty
from falchion.cli._common import choose_device, print_error, print_facts, print_table

_MISREAD = """transformers 5.17 would load this model's experts from {} with wrong weights, and no error.
  For transformers, give --format fp8_row or fp8_tensor; or mxfp4, if every expert is quantized.
  For vLLM, give --format nvfp4. Falchion reads every format."""


def run(arguments: argparse.Namespace) -> None:
    output = require_empty(Path(arguments.output).expanduser())  # before a download
    device, description = choose_device(arguments.device)
    checkpoint = Checkpoint(arguments.model)
    format = arguments.format or "nvfp4"
    conversion = Conversion(checkpoint, format, arguments.ignore, device)
    if conversion.misread_by_transformers:
        if arguments.format is None:
            raise ValueError(f"quantize: choose a format, because {_MISREAD.format('the default, nvfp4,')}")
        print_error(f"note: {_MISREAD.format(format)}")

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("quantize", total=len(checkpoint.names()))
        outcomes = conversion.write(output, lambda: progress.advance(task))

    rows = [[each.layer, " x ".join(map(str, each.shape)), f"{each.error:.2%}"] for each in outcomes]
    print_table(f"Quantized to {format}", ["layer", "N x K", "relative error"], rows)
    if conversion.kept:
        print_table("Left as they are", ["layer", "reason"], conversion.kept.items())
    print()
    worst = max(outcomes, key=lambda each: each.error)
    mean = statistics.fmean(each.error for each in outcomes)
    before, after = sum(each.bytes_before for each in outcomes), sum(each.bytes_after for each in outcomes)
    print_facts(
        {
            "layers": f"{len(outcomes)}, from {before / 1e6:,.1f} MB to {after / 1e6:,.1f} MB",
            "error": f"{mean:.2%} on average, and at most {worst.error:.2%}, in {worst.layer}",
            "device": description,
            "folder": str(output),
        }
    )
    if conversion.not_copied:
        print_facts({"left out": ", ".join(conversion.not_copied)})
