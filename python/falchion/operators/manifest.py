"""Searching for operators."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeAlias

from falchion.operators.arch import TargetSm
from falchion.operators.arguments import RuntimeArguments
from falchion.operators.base import MetadataFilter, Operator
from falchion.operators.heuristics import Heuristic
from falchion.operators.providers import Provider, available_providers
from falchion.operators.status import Status

__all__ = ["Manifest", "explain", "get_operators"]

_Providers: TypeAlias = Sequence[Provider | type[Provider]]


def get_operators(
    args: RuntimeArguments | None = None,
    metadata_filter: MetadataFilter | None = None,
    target_sm: TargetSm | str | None = None,
    providers: _Providers | None = None,
    heuristic: Heuristic | None = None,
    limit: int | None = None,
) -> list[Operator]:
    """The operators that support `args`, each provider's best first. If there are none, `explain` says why.

    With a `target_sm` the tensors' device does not count, and no operator of the CPU's is returned. A `heuristic`
    reorders them and may drop some, and then at most `limit` are kept.
    """
    if not (limit is None or (isinstance(limit, int) and limit > 0)):
        raise ValueError(f"get_operators: limit must be a positive integer, but is {limit!r}")
    if not (heuristic is None or isinstance(heuristic, Heuristic)):
        raise TypeError(f"get_operators: heuristic must be an instance of a Heuristic, but is {heuristic!r}")
    found = [operator for operator, status in _search(args, metadata_filter, target_sm, providers) if status]
    if heuristic is None:
        return found[:limit]
    ranked = list(heuristic.rank(args, found.copy(), target_sm=target_sm, limit=limit))
    if Counter(map(id, ranked)) - Counter(map(id, found)):
        raise RuntimeError(f"get_operators: {type(heuristic).__name__} repeated an operator, or added one")
    return ranked[:limit]


def explain(
    args: RuntimeArguments | None = None,
    metadata_filter: MetadataFilter | None = None,
    target_sm: TargetSm | str | None = None,
    providers: _Providers | None = None,
) -> dict[str, Status]:
    """What `get_operators` makes of each candidate, by name."""
    return {op.metadata.operator_name: status for op, status in _search(args, metadata_filter, target_sm, providers)}


class Manifest:
    """A list of operators that you keep, and can search."""

    get_operators = staticmethod(get_operators)

    def __init__(self) -> None:
        self.operators: list[Operator] = []

    def add_operators(self, operators: Iterable[Operator]) -> None:
        self.operators.extend(operators)

    def filter_operators(
        self,
        args: RuntimeArguments | None = None,
        metadata_filter: MetadataFilter | None = None,
        target_sm: TargetSm | str | None = None,
        providers: _Providers | None = None,
    ) -> list[Operator]:
        wanted = None if providers is None else _classes_of(providers)
        return [
            operator
            for operator in self.operators
            if wanted is None or operator.metadata.provider in wanted
            if _verdict(operator, args, metadata_filter, target_sm)
        ]


def _classes_of(providers: Collection[Provider | type[Provider]]) -> list[type[Provider]]:
    if isinstance(providers, Collection):
        classes = [each if isinstance(each, type) else type(each) for each in providers]
        if all(issubclass(each, Provider) for each in classes):
            return list(dict.fromkeys(classes))
    raise TypeError(f"get_operators: providers must be a list of Provider classes, but is {providers!r}")


def _search(
    args: RuntimeArguments | None,
    metadata_filter: MetadataFilter | None,
    target_sm: TargetSm | str | None,
    providers: _Providers | None,
) -> Iterator[tuple[Operator, Status]]:
    if not (args is None or isinstance(args, RuntimeArguments)):
        raise TypeError(
            f"get_operators: args must be RuntimeArguments such as GemmArguments, not {type(args).__name__}"
        )
    if not (metadata_filter is None or callable(metadata_filter)):
        raise TypeError(f"get_operators: metadata_filter must be a function, but is {metadata_filter!r}")
    target = TargetSm.ensure(target_sm)
    names: set[str] = set()
    for provider in _classes_of(available_providers.values() if providers is None else providers):
        for operator in provider.generate_operators(None, getattr(args, "epilogue", None), target, args):
            if (name := operator.metadata.operator_name) in names:
                raise ValueError(f"get_operators: {provider.__name__} has a second operator named {name!r}")
            names.add(name)
            yield operator, _verdict(operator, args, metadata_filter, target)


def _verdict(
    operator: Operator,
    args: RuntimeArguments | None,
    metadata_filter: MetadataFilter | None,
    target_sm: TargetSm | str | None,
) -> Status:
    """The filter sees only operators that pass the rest, so it may assume their kind."""
    status = operator.supports(args, target_sm) if args else operator.metadata.supports(None, target_sm=target_sm)
    if status and metadata_filter and not metadata_filter(operator.metadata):
        return Status.fail("metadata_filter leaves it out")
    return status
