"""The language of epilogues. Its functions also run on tensors, so that an epilogue is its own reference."""

from collections.abc import Callable

from falchion.operators.fusion import activation, evt_ops
from falchion.operators.fusion._parser import ParsedEpilogue

__all__ = ["activation", "evt_ops", "trace_in_out"]


def trace_in_out(fn: Callable[..., object] | str) -> tuple[list[str], list[str]]:
    """The names of an epilogue's parameters after `accum`, and those that it returns."""
    parsed = ParsedEpilogue(fn)
    return list(parsed.inputs), list(parsed.outputs)
