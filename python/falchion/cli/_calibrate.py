"""The part of `falchion quantize` that --calibrate adds."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import transformers

from falchion.checkpoints._conversion import Conversion
from falchion.checkpoints._plan import Plan
from falchion.checkpoints._reader import Checkpoint
from falchion.checkpoints._source import Source
from falchion.cli._common import print_table
from falchion.torch._calibrated_checkpoint import CalibratedCheckpoint
from falchion.torch._calibration.batches import from_text
from falchion.torch._calibration.scores import CALIBRATED, NEAREST, VERSIONS, Report
from falchion.torch._calibration.text import SAMPLE_TOKENS, SAMPLES, Text
from falchion.torch._hollow import is_known
from falchion.torch._planning import placement_of
from falchion.torch._tokenizer import load_tokenizer

_SHORTEST_SAMPLE = 16


class Calibration:
    """Making one checks the text, before any weight is downloaded."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._format, self._text = arguments.format, Text(arguments.calibrate)
        self._sizes = arguments.samples or SAMPLES, arguments.sample_tokens or SAMPLE_TOKENS
        if self._sizes[1] < _SHORTEST_SAMPLE:
            raise ValueError(f"--sample-tokens must be at least {_SHORTEST_SAMPLE}, but is {self._sizes[1]}")
        if not is_known(Source(arguments.model).config.get("model_type")):
            raise _unknown(arguments.model)
        self._tokenizer = load_tokenizer(arguments.model)
        self._text.samples(self._tokenizer, *self._sizes)
        self._report = Report()

    @contextlib.contextmanager
    def applied(
        self, checkpoint: Checkpoint, plan: Plan, conversion: Conversion, device: str, output: Path
    ) -> Iterator[None]:
        """Within it, the conversion writes calibrated weights. They wait in a nameless file on the output's disk."""
        if (placement := placement_of(checkpoint)) is None:
            raise _unknown(checkpoint.source.name)
        batches = from_text(placement.model, self._text, self._tokenizer, device, *self._sizes)
        transformers.logging.disable_progress_bar()
        with tempfile.TemporaryFile(dir=next(each for each in (output, *output.parents) if each.exists())) as scratch:
            calibrated = CalibratedCheckpoint(placement, plan, conversion.rounder, self._format, batches, scratch)
            conversion.calibrated, self._report = calibrated.matrix, calibrated.report
            yield

    def print_fallbacks(self) -> None:
        if self._report.fallbacks:
            print_table(
                "Scale search only, with no error feedback", ["layer", "reason"], self._report.fallbacks.items()
            )

    def print_scores(self) -> None:
        report, rows = self._report, []
        for name, score, digits in report.scores():
            recovered = (
                f"{1 - score[CALIBRATED] / score[NEAREST]:.0%}" if name == "divergence" and score[NEAREST] else ""
            )
            rows.append([name, *(f"{score[each]:{digits}}" for each in VERSIONS), recovered])
        title = f"Calibrated on {report.tokens:,} tokens, and scored on {report.held_out_tokens:,} that were held out"
        print_table(title, ["", *VERSIONS, "recovered"], rows)


def _unknown(model: str) -> ValueError:
    return ValueError(
        f"--calibrate runs the model, but transformers has no code for {model}: load it with its own, "
        "and call falchion.torch.quantize_ with a list of its inputs"
    )
