"""Providers hold classes of operators, and a search asks each of them in turn."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import ClassVar, TypeVar

from falchion.operators._arch import TargetSm
from falchion.operators._arguments import RuntimeArguments
from falchion.operators._epilogue import EpilogueArguments
from falchion.operators._operator import MetadataFilter, Operator
from falchion.operators._status import Status

_OperatorClass = TypeVar("_OperatorClass", bound=type[Operator])
_ProviderClass = TypeVar("_ProviderClass", bound="type[Provider]")


class Provider:
    """Derive from it, and decorate operator classes with the subclass's `register`."""

    _operator_classes: ClassVar[list[type[Operator]]]

    def __init_subclass__(cls) -> None:
        cls._operator_classes = []

    @classmethod
    def register(cls, operator_class: _OperatorClass) -> _OperatorClass:
        if not (isinstance(operator_class, type) and issubclass(operator_class, Operator)):
            raise TypeError(f"{cls.__name__}: only a subclass of Operator can be registered, not {operator_class!r}")
        if not hasattr(operator_class, "supported_args_type"):
            raise TypeError(f"{cls.__name__}: {operator_class.__name__} must set supported_args_type")
        operator_class._provider = cls
        if operator_class not in cls._operator_classes:
            cls._operator_classes.append(operator_class)
        return operator_class

    @classmethod
    def generate_operators(
        cls,
        metadata_filter: MetadataFilter | None = None,
        epilogue_args: EpilogueArguments | None = None,
        target_sm: TargetSm | str | None = None,
        args: RuntimeArguments | None = None,
    ) -> list[Operator]:
        """The candidates for a search, which has yet to ask whether they support the arguments."""
        target = TargetSm.ensure(target_sm)
        return [
            operator
            for kind in cls._operator_classes
            if args is None or isinstance(args, kind.supported_args_type)
            if target is None or kind.designed_for_min_cc <= target.cc
            for operator in kind.generate_operators(metadata_filter or (lambda _: True), epilogue_args, target, args)
        ]


available_providers: dict[str, type[Provider]] = {}


def _is_provider(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Provider)


def register_provider(name: str) -> Callable[[_ProviderClass], _ProviderClass]:
    """A class decorator that adds a Provider to every search, after those already there or in place of its namesake."""
    if not isinstance(name, str):
        raise TypeError(f"register_provider: it takes a name, as in @register_provider('mine'), not {name!r}")

    def register(provider: _ProviderClass) -> _ProviderClass:
        if not _is_provider(provider):
            raise TypeError(f"register_provider: only a subclass of Provider can be registered, not {provider!r}")
        available_providers[name] = provider
        return provider

    return register


def get_operators(
    args: RuntimeArguments | None = None,
    metadata_filter: MetadataFilter | None = None,
    target_sm: TargetSm | str | None = None,
    providers: Sequence[type[Provider]] | None = None,
) -> list[Operator]:
    """The operators that support `args`, each provider's best first. If there are none, `explain` says why.

    With a `target_sm` the tensors' device does not count, and no operator of the CPU's is returned.
    """
    return [operator for operator, status in _search(args, metadata_filter, target_sm, providers) if status]


def explain(
    args: RuntimeArguments | None = None,
    metadata_filter: MetadataFilter | None = None,
    target_sm: TargetSm | str | None = None,
    providers: Sequence[type[Provider]] | None = None,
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
        providers: Sequence[type[Provider]] | None = None,
    ) -> list[Operator]:
        return [
            operator
            for operator in self.operators
            if providers is None or operator.metadata.provider in providers
            if _verdict(operator, args, metadata_filter, target_sm)
        ]


def _search(
    args: RuntimeArguments | None,
    metadata_filter: MetadataFilter | None,
    target_sm: TargetSm | str | None,
    providers: Sequence[type[Provider]] | None,
) -> Iterator[tuple[Operator, Status]]:
    if not (args is None or isinstance(args, RuntimeArguments)):
        raise TypeError(
            f"get_operators: args must be RuntimeArguments such as GemmArguments, not {type(args).__name__}"
        )
    if not (metadata_filter is None or callable(metadata_filter)):
        raise TypeError(f"get_operators: metadata_filter must be a function, but is {metadata_filter!r}")
    if not (providers is None or (isinstance(providers, Collection) and all(map(_is_provider, providers)))):
        raise TypeError(f"get_operators: providers must be a list of Provider classes, but is {providers!r}")
    target = TargetSm.ensure(target_sm)
    names: set[str] = set()
    for provider in dict.fromkeys(available_providers.values() if providers is None else providers):
        for operator in provider.generate_operators(None, args.epilogue if args else None, target, args):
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
