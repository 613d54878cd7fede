"""What a GEMM does with its accumulators before they leave the chip."""

import copy
import enum
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar

import numpy as np
import tvm_ffi

from falchion._ops.native import native
from falchion._ops.numeric import find_numeric
from falchion._ops.tensors import Tensor
from falchion.operators.arguments._native import Exporter
from falchion.operators.arguments.operand import wrapper_of
from falchion.operators.fusion._parser import ParsedEpilogue, View, refuse
from falchion.operators.fusion._views import as_read, as_written
from falchion.operators.utils.tensor import TensorWrapper

__all__ = ["EpilogueArguments", "Load", "Store", "Transport"]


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

    _TRANSPORTS: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        kind, bits = type(self).__name__, self.num_bits_per_copy
        via = self.via.value if isinstance(self.via, Transport) else self.via
        if via not in self._TRANSPORTS:
            raise ValueError(f"{kind} transport must be one of {', '.join(self._TRANSPORTS)}, but is {via!r}")
        self.via = Transport(via)
        if bits is not None and type(bits) is not int:
            raise TypeError(f"{kind} num_bits_per_copy must be an int, but is {type(bits).__name__}")
        if bits is not None and self.via is Transport.TMA:
            raise ValueError(f"{kind} num_bits_per_copy is only valid for non-TMA transports, but via is 'tma'")


class Load(_Hint):
    """How an epilogue's input might travel. Falchion's kernels choose for themselves, and results do not change."""

    _TRANSPORTS = "tma", "sync_gmem_load", "async_gmem_load"


class Store(_Hint):
    """As Load, for a result."""

    _TRANSPORTS = "tma", "sync_gmem_store"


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
        self._bind(fn, ParsedEpilogue(fn), operands)

    @property
    def tensors(self) -> Mapping[str, object]:
        """Each keyword's tensor or number: the parameters, then the results. To change one, make new arguments."""
        return MappingProxyType(self._tensors)

    @property
    def parameters(self) -> list[object]:
        return list(self._tensors.values())

    @property
    def parameter_names(self) -> list[str]:
        return list(self._tensors)

    def copy(self) -> "EpilogueArguments":
        """Another description of the same tensors."""
        other = copy.copy(self)
        other.transports = dict(self.transports)
        return other

    def _bind(self, fn: Callable[..., object] | str, parsed: ParsedEpilogue, operands: Mapping[str, object]) -> None:
        self.epilogue_fn, self._parsed = fn, parsed
        lines = parsed.inputs | parsed.outputs
        for name in operands.keys() - lines.keys():
            refuse(parsed.line, f"the keyword {name!r} is neither a parameter nor a returned name")
        for name, line in lines.items():
            if name not in operands:
                refuse(line, f"{name} needs a keyword, as in EpilogueArguments(fn, {name}=...)")
        self._tensors = {name: _without_hint(parsed, name, line, operands[name]) for name, line in lines.items()}
        self.transports = {name: value for name, value in operands.items() if isinstance(value, _Hint)}

        self._nodes = tvm_ffi.convert(parsed.nodes)
        self._operands: list[tuple[str, TensorWrapper | float, bool, tuple[View, ...]]] = []
        for node in parsed.nodes:
            if node.op not in ("<read>", "<write>"):
                continue
            (key, views), written = parsed.operands[node.operand], node.op == "<write>"
            name, given = (key, self._tensors[key]) if isinstance(key, str) else ("a number", key)
            value = _operand(node.line, name, given)
            if isinstance(value, TensorWrapper) and not written:
                value, views = as_read(name, value, views), ()
            self._operands.append((name, value, written, views))
        self._names = tvm_ffi.convert([name for name, *_ in self._operands])
        native.check_epilogue(*self._export(Exporter("EpilogueArguments"), None))

    def _binder(self) -> Callable[[Mapping[str, object]], "EpilogueArguments"]:
        """Makes the same epilogue for other operands. It holds no tensor."""
        fn, parsed = self.epilogue_fn, self._parsed

        def bind(operands: Mapping[str, object]) -> EpilogueArguments:
            epilogue = EpilogueArguments.__new__(EpilogueArguments)
            epilogue._bind(fn, parsed, operands)
            return epilogue

        return bind

    def _export(self, exporter: Exporter, shape: tuple[int, ...] | None) -> tuple[object, ...]:
        """`shape` is that of `accum`, once there is one."""
        values: list[object] = []
        for name, value, written, views in self._operands:
            if isinstance(value, TensorWrapper):
                tensor = as_written(name, value, views, shape) if views and shape else value
                values.append(exporter.tensor(name, tensor, written))
            else:
                values.append(value)
        return self._nodes, self._names, *values


def _without_hint(parsed: ParsedEpilogue, name: str, line: int, value: object) -> object:
    if isinstance(value, Load) and name not in parsed.inputs:
        refuse(line, f"{name} is only written, so its hint is a Store, not a Load: use Store for outputs")
    if isinstance(value, Store) and name not in parsed.outputs:
        refuse(line, f"{name} is only read, so its hint is a Load, not a Store: use Load for inputs")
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
