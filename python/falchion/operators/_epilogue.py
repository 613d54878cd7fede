import enum
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import tvm_ffi

from falchion._ops.native import native
from falchion._ops.numeric import find_numeric
from falchion._ops.tensors import Tensor
from falchion.operators._epilogue_parser import ParsedEpilogue, refuse
from falchion.operators._operands import Exporter, wrapper_of
from falchion.operators.utils.tensor import TensorWrapper


class Transport(enum.Enum):
    TMA = "tma"
    SYNC_GMEM_LOAD = "sync_gmem_load"
    SYNC_GMEM_STORE = "sync_gmem_store"
    ASYNC_GMEM_LOAD = "async_gmem_load"


@dataclass
class _Hint:
    tensor: Tensor
    via: Transport | str = Transport.TMA
    num_bits_per_copy: int | None = None

    def __post_init__(self) -> None:
        self.via = Transport(self.via)


class Load(_Hint):
    """How an epilogue's input might travel. Falchion's kernels choose for themselves, and results do not change."""


class Store(_Hint):
    """As Load, for a result."""


class EpilogueArguments:
    """`EpilogueArguments(fn, **operands)`: what a GEMM does with its sums before they leave the chip.

    `fn` is a function, or its source: single assignments, then a return of names. Its first parameter is `accum`, and
    it returns `D`. Every other parameter takes a keyword, which is a number or a tensor that broadcasts to the result,
    and so does every returned name, whose tensor is written. The function is parsed and never run.
    """

    def __init__(self, fn: Callable[..., object] | str | None = None, /, **operands: object) -> None:
        if fn is None:
            fn = operands.pop("fn" if "fn" in operands else "epilogue_fn", None)  # type: ignore[assignment]
        if fn is None:
            raise TypeError("EpilogueArguments: the first argument must be a function or its source")
        self.epilogue_fn = fn
        parsed = ParsedEpilogue(fn)
        lines = parsed.outputs | parsed.inputs
        for name in operands.keys() - lines.keys():
            refuse(parsed.line, f"the keyword {name!r} is neither a parameter nor a returned name")
        for name, line in lines.items():
            if name not in operands:
                refuse(line, f"{name} needs a keyword, as in EpilogueArguments(fn, {name}=...)")
        self._tensors = {name: _without_hint(parsed, name, line, operands[name]) for name, line in lines.items()}

        self._nodes = tvm_ffi.convert(parsed.nodes)
        self._operands: list[tuple[str, TensorWrapper | float, bool]] = []
        for node in parsed.nodes:
            if node.op in ("<read>", "<write>"):
                key = parsed.operands[node.operand]
                name, value = (key, self._tensors[key]) if isinstance(key, str) else ("a number", key)
                self._operands.append((name, _operand(node.line, name, value), node.op == "<write>"))
        self._names = tvm_ffi.convert([name for name, _, _ in self._operands])
        native.check_epilogue(*self._export(Exporter("EpilogueArguments")))

    @property
    def tensors(self) -> Mapping[str, object]:
        """Each keyword's tensor or number. To change one, make new arguments."""
        return MappingProxyType(self._tensors)

    @property
    def parameter_names(self) -> list[str]:
        return list(self.tensors)

    def _export(self, exporter: Exporter) -> tuple[object, ...]:
        values = (
            exporter.tensor(name, value, written) if isinstance(value, TensorWrapper) else value
            for name, value, written in self._operands
        )
        return self._nodes, self._names, *values


def _without_hint(parsed: ParsedEpilogue, name: str, line: int, value: object) -> object:
    if isinstance(value, Load) and name not in parsed.inputs:
        refuse(line, f"{name} is only written, so its hint is a Store, not a Load")
    if isinstance(value, Store) and name not in parsed.outputs:
        refuse(line, f"{name} is only read, so its hint is a Load, not a Store")
    return value.tensor if isinstance(value, _Hint) else value


def _operand(line: int, name: str, value: object) -> TensorWrapper | float:
    if isinstance(value, np.generic) and find_numeric(value.dtype):
        value = value.item()  # the scalars of ml_dtypes are not numbers to Python
    if isinstance(value, numbers.Integral):
        if int(value).bit_length() > 63:
            refuse(line, f"{name} is an integer that does not fit in 32 bits; write it as a float")
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    return wrapper_of(f"EpilogueArguments: line {line} of the epilogue", name, value)
