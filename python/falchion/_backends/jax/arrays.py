"""JAX's arrays, which are never written in place. Importing this makes the weight types pytrees."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from falchion._backends.jax import xla
from falchion._backends.numpy import NUMPY
from falchion._ops.call import Call
from falchion._ops.native import native
from falchion._ops.operand import Encoded, Operand
from falchion._ops.packed import PackedWeight
from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Framework, Tensor

# The registry's operation that checks a function's arguments. The other functions' were checked as they were made.
_CHECKED_AS = {"rms_norm": "rms_norm", "add_rms_norm": "rms_norm", "quantize": "quantize"}


class JaxCall(Call):
    """Its new tensors are `Result`s, which get their arrays when the call is traced or run."""

    def __init__(self, operation: str, framework: Framework, like: Tensor) -> None:
        if operation in ("grouped_linear", "moe"):
            _refuse(operation, "x")
        super().__init__(operation, framework, like)

    def tensor(self, name: str, tensor: Tensor | None, written: bool = False) -> object:
        if written:
            raise TypeError(f"{self.operation}: JAX arrays cannot be written to, so out must be None")
        if tensor is None or isinstance(tensor, (jax.Array, xla.Result)):
            return tensor
        if isinstance(tensor, np.ndarray):
            return jnp.asarray(tensor)
        kind = type(tensor).__name__
        raise TypeError(f"{self.operation}: beside JAX arrays {name} must be a JAX or NumPy array, but is {kind}")

    def required(self, name: str, tensor: Tensor, written: bool = False) -> object:
        if tensor is None:
            raise TypeError(f"{self.operation}: {name} must be a JAX or NumPy array, but is None")
        return self.tensor(name, tensor, written)

    def empty_like(self, name: str, tensor: Tensor) -> Tensor:
        return self.framework.empty_like(self.tensor(name, tensor))

    def run(self, function: str, *arguments: object) -> None:
        if function in _CHECKED_AS:
            native.check_arguments(_CHECKED_AS[function], *xla.described(arguments))
        xla.call(function, arguments)

    def run_with_workspace(self, function: str, *arguments: object) -> None:
        xla.call_with_workspace(function, arguments)

    def number(self, name: str, value: float) -> float:
        if isinstance(value, jax.Array):
            raise TypeError(f"{self.operation}: {name} must be a Python number, static under jit, but is a JAX array")
        return value

    def result(self, written: Operand) -> Any:
        if isinstance(written, Encoded):
            return written._map(self.result)
        return written.array if isinstance(written, xla.Result) else written


class Jax(Framework):
    call_type = JaxCall

    def export(self, operation: str, name: str, tensor: Tensor, written: bool) -> object:
        """For a call that is not JAX's. QuantizedTensor's check reads only shapes and types."""
        return xla.describe(tensor) if operation == "QuantizedTensor" else _refuse(operation, name)

    def empty(self, like: Tensor, shape: Sequence[int], dtype: str | None = None) -> xla.Result:
        return xla.Result(tuple(shape), np.dtype(dtype or like.dtype))

    def scalar(self, like: Tensor, value: float) -> Tensor:
        return jnp.asarray(NUMPY.scalar(like, value))

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor

    def on_host(self, tensor: Tensor) -> Tensor | None:
        return None if isinstance(tensor, jax.core.Tracer) else np.asarray(tensor)

    def unsorted(self, values: Tensor, columns: Tensor) -> Tensor:
        sources = jnp.argsort(columns, -1)
        return values[..., sources] if columns.ndim == 1 else jnp.take_along_axis(values, sources[..., None, :], -1)


JAX = Jax()


def _refuse(operation: str, name: str) -> NoReturn:
    raise TypeError(
        f"{operation}: {name} is a JAX array, but only the norms, quantize, dequantize, pack, unpack and linear "
        "take those, and only where the first argument is one"
    )


def _register_pytree(kind: type[Encoded], *static: str) -> None:
    def split(value: Encoded) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(value, name) for name in kind._TENSORS], tuple(getattr(value, name) for name in static)

    def join(fields: Sequence[Any], leaves: Sequence[Any]) -> Encoded:
        """Unchecked: JAX rebuilds trees around leaves of any kind, such as shapes and axis numbers."""
        return object.__new__(kind)._with(**dict(zip((*static, *kind._TENSORS), (*fields, *leaves), strict=True)))

    jax.tree_util.register_pytree_node(kind, split, join)


_register_pytree(QuantizedTensor, "format", "swizzled")
_register_pytree(PackedWeight, "_format", "_packed", "_scale_shape", "_swizzled")
