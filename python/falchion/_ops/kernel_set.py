"""Collects the kernels that calls would launch, from tensors that have no memory. C++ says which those are."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from falchion._ops.backends import is_torch
from falchion._ops.building import Kernel
from falchion._ops.formats import FORMATS
from falchion._ops.linear import result_shape
from falchion._ops.native import native
from falchion._ops.numeric import spelling_of
from falchion._ops.operand import Encoded, Operand, Parts, flatten
from falchion._ops.packed import PackedWeight, packed_as, packed_bytes
from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor

_ALIGNMENT = 256  # of a GPU's allocations
_MOST_PLANNED_TOKENS = 16384  # to plan for more takes longer than to compile every tile
_ROWS = 2  # any number would do


@dataclass(frozen=True)
class Sketch:
    """A tensor at `offset` elements into an allocation of its own, contiguous unless it has `strides`."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None
    offset: int = 0


class KernelSet:
    """Methods take sketches or PyTorch's fake tensors, and stand for their calls with any number of rows."""

    def __init__(self, target: int) -> None:
        self.target = target
        self.kernels: set[Kernel] = set()

    def quantize(self, x: Tensor, format: str, symmetric: bool = True) -> QuantizedTensor:
        """With a global scale that it finds, or that is given."""
        q = quantized_sketch(x.shape, format, spelling_of(x.dtype), has_zero_points=not symmetric)
        for given in (False, True) if q.global_scale else (False,):
            self._add(native.quantize_kernel_set, x, q, "up", given)
        return q

    def dequantize(self, q: QuantizedTensor, dtype: str) -> None:
        self._add(native.dequantize_kernel_set, q._as_stored(), Sketch(q._unchecked_shape(), dtype))

    def pack(self, q: QuantizedTensor) -> PackedWeight:
        w = packed_as(q, Sketch((packed_bytes(q),), "uint8"), q.global_scale)
        self._add(native.pack_kernel_set, q._as_stored(), w, q.columns)
        return w

    def norms(self, width: int, dtype: str, weight: Tensor | None, format: str | None = None) -> None:
        """`rms_norm` and `add_rms_norm`, with `quantize=format`."""
        x = Sketch((_ROWS, width), dtype)
        out = (quantized_sketch(x.shape, format), "up") if format else (x,)
        for residual in (None, x):
            self._add(native.norm_kernel_set, x, weight, 0.0, 0.0, residual, residual, *out)

    def linear(
        self,
        kind: str,
        w: Operand,
        bias: Tensor | None,
        activation: str | None,
        precision: str = "exact",
        batch_invariant: bool = False,
    ) -> None:
        """For tokens of a type or a format. With a stack of weights it is `grouped_linear`."""
        *groups, _, k = w.shape
        dense = kind not in FORMATS
        tokens = [Sketch((_ROWS, k), kind if dense else "bfloat16")]
        if dense and not groups:  # the last tokens of several sequences, as an output head gets them
            tokens.append(Sketch((_ROWS, _ROWS, k), kind, (2 * _ROWS * k, k, 1)))
        offsets = Sketch(tuple(groups), "int32") if groups else None
        for x in tokens:
            operands = offsets, x if dense else quantized_sketch(x.shape, kind), w
            out = Sketch(result_shape(x, w, activation), x.dtype)
            self._add(native.linear_kernel_set, *operands, out, bias, activation, precision, batch_invariant, None)

    def planned_linear(
        self, gpu: int, most_tokens: int, dtype: str, w: Operand, bias: Tensor | None, *options: Any
    ) -> None:
        """`linear` for dense tokens, but only with the tiles that this machine's GPU would choose for up to so many."""
        if most_tokens > _MOST_PLANNED_TOKENS:
            return self.linear(dtype, w, bias, *options)
        possible = KernelSet(self.target)
        possible.linear(dtype, w, bias, *options)
        x = Sketch((most_tokens, w.shape[-1]), dtype)
        tokens, *weight, out, placed_bias = _exported((x, w, Sketch(result_shape(x, w, options[0]), dtype), bias), gpu)
        planned = set()
        for rows in range(1, most_tokens + 1):
            operands = _with_rows(tokens, rows), *weight, _with_rows(out, rows)
            planned.add(native.linear_kernel(None, *operands, placed_bias, *options, None).partition(" ")[0])
        products = {kernel for kernel in possible.kernels if str(kernel[0]).startswith("falchion_gemm_")}
        self.kernels |= possible.kernels - {kernel for kernel in products if kernel[0] not in planned}

    def moe(
        self,
        dtype: str,
        gate_up: Operand,
        down: Operand,
        activation: str | None,
        *biases: Tensor | None,
        precision: str = "exact",
        batch_invariant: bool = False,
    ) -> None:
        x = Sketch((_ROWS, gate_up.shape[-1]), dtype)
        choices = Sketch((_ROWS, 1), "int64"), Sketch((_ROWS, 1), dtype)
        out = Sketch(result_shape(x, down, None), dtype)
        self._add(
            native.moe_kernel_set,
            x,
            gate_up,
            down,
            *choices,
            out,
            activation,
            *biases,
            precision,
            1.0,
            False,
            batch_invariant,
            None,
        )

    def _add(self, function: Callable[..., Any], *arguments: Any) -> None:
        for kernel in function(self.target, *_exported(arguments)):
            self.kernels.add(tuple(field if isinstance(field, int) else str(field) for field in kernel))


def _exported(arguments: Iterable[Any], gpu: int = 0) -> list[Any]:
    exported, free = [], _ALIGNMENT
    flat: Any = (flatten(each._parts()) if isinstance(each, Encoded) else [each] for each in arguments)
    for argument in itertools.chain.from_iterable(flat):
        if is_torch(argument):
            strides, offset = argument.stride(), argument.storage_offset()
            argument = Sketch(tuple(argument.shape), spelling_of(argument.dtype), strides, offset)
        if isinstance(argument, Sketch):
            argument, free = _placed(argument, free, gpu)
        exported.append(argument)
    return exported


def _with_rows(placed: tuple[Any, ...], rows: int) -> tuple[object, ...]:
    address, dtype, (_, width), strides, gpu = placed
    return address, dtype, (rows, width), strides, gpu


def _placed(sketch: Sketch, free: int, gpu: int) -> tuple[tuple[object, ...], int]:
    """The tensor as the native functions take it, and the next free address."""
    shape, element = sketch.shape, np.dtype(sketch.dtype).itemsize
    strides = sketch.strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    first = free + sketch.offset * element
    last = first + element * sum(stride * max(size - 1, 0) for size, stride in zip(shape, strides, strict=True))
    return (first, sketch.dtype, shape, strides, gpu), (last // _ALIGNMENT + 1) * _ALIGNMENT


def quantized_sketch(
    shape: tuple[int, ...],
    format: str,
    scale_type: str = "bfloat16",
    *,
    has_zero_points: bool = False,
    has_columns: bool = False,
) -> QuantizedTensor:
    """The last three are for integer formats."""
    data, scale = native.quantized_shapes("quantize", tuple(shape), format, False)
    info = FORMATS[format]
    parts = (
        Sketch(tuple(data), info.data_type),
        Sketch(tuple(scale), scale_type if info.is_integer else info.scale_type),
    )
    q = QuantizedTensor._of(Parts(*parts, Sketch((), "float32") if info.has_global_scale else None, format))
    q.zero_point = Sketch(tuple(scale), "uint8") if has_zero_points else None
    q.columns = Sketch((shape[-1],), "int32") if has_columns else None
    return q
