"""How the arguments of Falchion's own operators reach C++."""

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from falchion._ops.native import native
from falchion._ops.operand import Parts, flatten
from falchion._ops.tensors import Tensor
from falchion.operators.arguments.base import RuntimeArguments
from falchion.operators.arguments.operand import AnyOperand, DenseTensor, ScaledOperand, wrapper_of
from falchion.operators.utils.tensor import TensorWrapper

Binder: TypeAlias = tuple[list[str], Callable[[dict[str, Any]], "NativeArguments"]]
"""The names of a compiled function's parameters, and what makes arguments of their values. It holds no tensor."""


class Exporter:
    """Lays out one call's tensors for the native functions, and notes which they are."""

    def __init__(self, operation: str) -> None:
        self._operation = operation
        self.saw_fake = False
        self.read: list[Tensor] = []
        self.written: list[Tensor] = []

    def tensor(self, name: str, tensor: Tensor | None, written: bool = False) -> object:
        if tensor is None:
            return None
        wrapper = tensor if isinstance(tensor, TensorWrapper) else wrapper_of(self._operation, name, tensor)
        self.saw_fake |= wrapper._is_fake
        (self.written if written else self.read).append(wrapper.runtime_tensor)
        return wrapper._export(self._operation, name, written)

    def operand(self, name: str, operand: AnyOperand, written: bool = False) -> tuple[object, ...]:
        if isinstance(operand, DenseTensor):
            return (self.tensor(name, operand, written),)
        if isinstance(operand, ScaledOperand):  # with no format, its block takes the place of a packed shape
            block, swizzled = operand._layout()
            parts = Parts(operand.quantized, operand.scale, format="", swizzled=swizzled, packed=block)
        else:
            parts = operand._parts()
        return flatten(parts, lambda part, tensor: self.tensor(f"{name}'s {part}", tensor, written))


class NativeArguments(RuntimeArguments):
    _OPERATION: ClassVar[str]
    _anchor: Any  # type: ignore[misc]

    def _export(self, exporter: Exporter) -> tuple[object, ...]:
        raise NotImplementedError

    def _binder(self) -> Binder:
        raise NotImplementedError

    def _flat(self) -> tuple[object, ...]:
        return self._OPERATION, *self._export(Exporter(self._OPERATION))

    def _check(self) -> None:
        # A type that Falchion cannot take is no mistake: someone else's operator may. Ours give it as their reason.
        with contextlib.suppress(TypeError):
            native.check_arguments(*self._flat())
