import argparse
import os
from pathlib import Path

from falchion.bench._charts import CHARTS
from falchion.bench._drawing import draw
from falchion.bench._results import read_results
from falchion.cli._common import print_facts


def run(arguments: argparse.Namespace) -> None:
    suites, others = read_results(Path(file).expanduser() for file in arguments.results)
    folder = Path(arguments.output).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for suite, results in suites.items():
        path = folder / f"{suite}.png"
        _replace(path, draw(CHARTS[suite](results)))
        print_facts({suite: str(path)})
    if others:
        print_facts({"no plot": ", ".join(f"{count} of {suite!r}" for suite, count in others.items())})


def _replace(path: Path, content: bytes) -> None:
    """The old file stays until the new one is whole."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    except OSError as error:
        raise OSError(f"plot: {path} cannot be written: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
