import argparse
import contextlib
import statistics
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from falchion.checkpoints._conversion import Conversion, open_to_convert
from falchion.checkpoints._rounding import check_rounding
from falchion.checkpoints._writer import require_empty
from falchion.cli._calibrate import Calibration
from falchion.cli._common import choose_device, print_error, print_facts, print_table
from falchion.torch._planning import plan_for


def run(arguments: argparse.Namespace) -> None:
    output = require_empty(Path(arguments.output).expanduser())  # these checks come before a download
    device, description = choose_device(arguments.device)
    format = arguments.format
    check_rounding("quantize", format, arguments.rounding)
    if arguments.calibrate is None and (arguments.samples or arguments.sample_tokens):
        raise ValueError("--samples and --sample-tokens need --calibrate FILE")
    calibration = None if arguments.calibrate is None else Calibration(arguments)
    checkpoint = open_to_convert(arguments.model)
    plan = plan_for(checkpoint, format, arguments.ignore)
    conversion = Conversion(checkpoint, plan, format, device, arguments.rounding)
    for note in conversion.notes:
        print_error(f"note: {note}")

    console = Console(stderr=True)
    applied = (
        calibration.applied(checkpoint, plan, conversion, device, output) if calibration else contextlib.nullcontext()
    )
    with applied, Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("quantize", total=len(checkpoint.names()))
        outcomes = conversion.write(output, lambda: progress.advance(task))

    rows = [[each.layer, " x ".join(map(str, each.shape)), f"{each.error:.2%}"] for each in outcomes]
    print_table(f"Quantized to {format}", ["layer", "N x K", "relative error"], rows)
    if plan.kept:
        print_table("Left as they are", ["layer", "reason"], plan.kept.items())
    if calibration:
        calibration.print_fallbacks()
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
    if calibration:
        calibration.print_scores()
