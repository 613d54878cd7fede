from collections.abc import Callable
from typing import ClassVar, TypeVar

from falchion.operators.arch import TargetSm
from falchion.operators.arguments import EpilogueArguments, RuntimeArguments
from falchion.operators.base import MetadataFilter, Operator

__all__ = ["Provider", "available_providers", "register_provider"]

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


def register_provider(name: str) -> Callable[[_ProviderClass], _ProviderClass]:
    """A class decorator that adds a Provider to every search, after those already there or in place of its namesake."""
    if not isinstance(name, str):
        raise TypeError(f"register_provider: it takes a name, as in @register_provider('mine'), not {name!r}")

    def register(provider: _ProviderClass) -> _ProviderClass:
        if not (isinstance(provider, type) and issubclass(provider, Provider)):
            raise TypeError(f"register_provider: only a subclass of Provider can be registered, not {provider!r}")
        available_providers[name] = provider
        return provider

    return register
