"""One call of a native function: its arguments, its results and its workspace."""

from collections.abc import Sequence
from typing import Any

from falchion._ops.backends import framework_of
from falchion._ops.native import native
from falchion._ops.operand import Encoded, Operand, flatten, storage_of
from falchion._ops.tensors import Framework, Tensor


class Call:
    """Results are of the framework of `like`, and on its device. The caller keeps its tensors alive meanwhile."""

    def __init__(self, operation: str, framework: Framework, like: Tensor) -> None:
        self.operation, self.framework, self.like = operation, framework, like

    def tensor(self, name: str, tensor: Tensor | None, written: bool = False) -> object:
        if tensor is None:
            return None
        return framework_of(self.operation, name, tensor).export(self.operation, name, tensor, written)

    def required(self, name: str, tensor: Tensor, written: bool = False) -> object:
        if tensor is None:
            framework_of(self.operation, name, tensor)
        return self.tensor(name, tensor, written)

    def operand(self, name: str, operand: Operand, written: bool = False) -> tuple[object, ...]:
        if not isinstance(operand, Encoded):
            return (self.required(name, operand, written),)
        return flatten(operand._parts(), lambda part, t: self.tensor(part, t, written and part != "global_scale"))

    def number(self, name: str, value: float) -> float:
        return value

    def empty(self, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        return self.framework.empty(self.like, shape, dtype)

    def empty_like(self, name: str, tensor: Tensor) -> Tensor:
        return framework_of(self.operation, name, tensor).empty_like(tensor)

    def run(self, function: str, *arguments: object) -> None:
        getattr(native, function)(*arguments)

    def run_with_workspace(self, function: str, *arguments: object) -> None:
        """For a function whose last argument is the workspace, and which returns the size of one that it lacks."""
        run = getattr(native, function)
        if size := run(*arguments, None):
            run(*arguments, self.workspace(size))

    def workspace(self, size: int) -> object:
        return self.empty((size,), "uint8")

    def result(self, written: Operand) -> Any:
        """What the user gets for a result of `empty`, or for an operand that is made of such results."""
        return written


def call_on(operation: str, name: str, first: Operand) -> Call:
    like = storage_of(first)
    framework = framework_of(operation, name, like)
    return (framework.call_type or Call)(operation, framework, like)
