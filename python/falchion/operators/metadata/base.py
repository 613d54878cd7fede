from dataclasses import dataclass
from typing import Any

from falchion.operators.arch import TargetSm
from falchion.operators.arguments import RuntimeArguments
from falchion.operators.metadata.design import DesignMetadata
from falchion.operators.metadata.epilogue import EpilogueMetadata
from falchion.operators.metadata.operands import OperandsMetadata
from falchion.operators.status import Status

__all__ = ["OperatorMetadata"]


@dataclass
class OperatorMetadata:
    operator_name: str
    """Unique, and free to change between releases."""

    operator_class: type[Any]
    """A subclass of Operator."""

    supported_targets: list[TargetSm]
    """Empty for an operator that runs on the CPU."""

    operands: OperandsMetadata | None = None
    design: DesignMetadata | None = None
    epilogue: EpilogueMetadata | None = None

    @property
    def provider(self) -> Any:
        """The Provider with which the operator's class is registered, or None."""
        return self.operator_class._provider

    def supports(self, args: RuntimeArguments | None, *, target_sm: TargetSm | str | None = None) -> Status:
        target = TargetSm.ensure(target_sm)
        if target and not target.supports_operators_from(self.supported_targets):
            runs_on = ", ".join(map(str, self.supported_targets)) or "the CPU"
            return Status.fail(f"it is for {runs_on}, but the target is {target}")
        if args is None:
            return Status.success()
        wanted = self.operator_class.supported_args_type
        if not isinstance(args, wanted):
            return Status.fail(f"it takes {wanted.__name__}, but is given {type(args).__name__}")
        if self.epilogue is None and getattr(args, "epilogue", None) is not None:
            return Status.fail("it has no epilogue, but the arguments do")
        for part in (self.operands, self.design or DesignMetadata(), self.epilogue):
            if part is not None and not (status := part.supports(args)):
                return status if isinstance(status, Status) else Status.fail(f"its {type(part).__name__} refuses them")
        return Status.success()
