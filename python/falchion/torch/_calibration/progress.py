"""Shows how far calibration is, and the time left: a bar in a terminal or a notebook, and lines in a log."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_SECONDS_A_LINE = 5


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the work which has just been done."""
    console, done = Console(stderr=True), 0
    has_bar, started = console.is_terminal or console.is_jupyter, time.monotonic()
    printed = started
    columns = TextColumn("calibrating"), BarColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("", total=total)

    def advance(work: int) -> None:
        nonlocal done, printed
        done, now = done + work, time.monotonic()
        left = datetime.timedelta(seconds=round((now - started) * (total - done) / max(done, 1)))
        state = f"{done / max(total, 1):.0%}, {left} left"
        bar.update(task, completed=done, description=state)
        if not has_bar and now - printed >= _SECONDS_A_LINE:
            print(f"calibrating: {state}", file=sys.stderr, flush=True)
            printed = now

    with bar if has_bar else contextlib.nullcontext():
        yield advance
