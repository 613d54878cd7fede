"""Reads back what `falchion bench --json` printed, for the suites that have a plot."""

import json
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from falchion.bench._measurement import Measurement

# The length of each suite's shapes, and the times that all its lines have.
_SUITES = {"linear": (3, ("falchion", "BF16")), "rms_norm": (2, ("falchion", "PyTorch", "copy"))}


@dataclass(frozen=True)
class Results:
    device: str
    measurements: list[Measurement] = field(default_factory=list)


def read_results(files: Iterable[Path]) -> tuple[dict[str, Results], Counter[str]]:
    """By suite, and how many lines each other suite has."""
    suites: dict[str, Results] = {}
    others: Counter[str] = Counter()
    for file in files:
        for number, line in enumerate(file.read_bytes().splitlines(), 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    _add(suites, others, json.loads(text))
            except UnicodeDecodeError:
                raise ValueError(f"plot: {file}, line {number}: this is not UTF-8") from None
            except (json.JSONDecodeError, RecursionError):
                raise ValueError(
                    f"plot: {file}, line {number}: each line must be a whole JSON object, as `falchion bench --json` "
                    f"prints them, but this is {reprlib.repr(text)}"
                ) from None
            except ValueError as error:
                raise ValueError(f"plot: {file}, line {number}: {error}") from None
    if not suites:
        raise ValueError(f"plot: the files have no measurement of {' or '.join(_SUITES)}")
    return suites, others


def _add(suites: dict[str, Results], others: Counter[str], record: Any) -> None:
    if not isinstance(record, dict):
        raise ValueError(f"each line must be a JSON object, but this is {reprlib.repr(record)}")
    suite = _get(record, "suite", "printable text", _is_text)
    if suite not in _SUITES:
        others[suite] += 1
        return
    device = _get(record, "device", "printable text", _is_text)
    device = device.partition(", because ")[0]  # why it had to be the CPU
    results = suites.setdefault(suite, Results(device))
    if device != results.device:
        raise ValueError(f"a plot shows one device, but this is {device!r} and an earlier line has {results.device!r}")
    results.measurements.append(_measurement(record, *_SUITES[suite]))


def _measurement(record: dict[str, Any], rank: int, names: tuple[str, ...]) -> Measurement:
    def is_shape(value: Any) -> bool:
        return isinstance(value, list) and len(value) == rank and all(map(_is_size, value))

    shape = _get(record, "shape", f"{rank} whole numbers from 1 to 2^30", is_shape)
    times = _get(record, "microseconds", "an object", lambda value: isinstance(value, dict))
    for name in (*names, *times):
        _get(times, name, "a time from 0.001 to 1e12 microseconds", _is_time)
    return Measurement(tuple(shape), times, _get(record, "case", "printable text", _is_text))


def _get(values: dict[str, Any], key: str, rule: str, holds: Callable[[Any], bool]) -> Any:
    if not holds(values.get(key)):
        raise ValueError(f"{key} must be {rule}, but is {reprlib.repr(values[key]) if key in values else 'missing'}")
    return values[key]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable()


def _is_size(value: Any) -> bool:
    return type(value) is int and 1 <= value <= 1 << 30


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 1e-3 <= value <= 1e12
