"""Orderings of your own for a search. Without one, Falchion's operators come in the order of its cost model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from falchion.operators.arch import TargetSm
from falchion.operators.arguments import RuntimeArguments
from falchion.operators.base import Operator

__all__ = ["Heuristic", "available_heuristics", "get_heuristic", "register_heuristic"]

_HeuristicClass = TypeVar("_HeuristicClass", bound="type[Heuristic]")


class Heuristic(ABC):
    @abstractmethod
    def rank(
        self,
        args: RuntimeArguments | None,
        operators: list[Operator],
        *,
        target_sm: TargetSm | str | None = None,
        limit: int | None = None,
    ) -> list[Operator]:
        """Some or all of `operators`, the best first. The caller keeps `limit` of them."""


available_heuristics: dict[str, type[Heuristic]] = {}


def register_heuristic(name: str) -> Callable[[_HeuristicClass], _HeuristicClass]:
    """A class decorator that lets `get_heuristic` find a Heuristic, in place of any namesake."""
    if not isinstance(name, str):
        raise TypeError(f"register_heuristic: it takes a name, as in @register_heuristic('mine'), not {name!r}")

    def register(heuristic: _HeuristicClass) -> _HeuristicClass:
        if not (isinstance(heuristic, type) and issubclass(heuristic, Heuristic)):
            raise TypeError(f"register_heuristic: only a subclass of Heuristic can be registered, not {heuristic!r}")
        available_heuristics[name] = heuristic
        return heuristic

    return register


def get_heuristic(name: str) -> type[Heuristic]:
    if name not in available_heuristics:
        raise KeyError(f"get_heuristic: none is registered as {name!r}; there are {sorted(available_heuristics)}")
    return available_heuristics[name]
