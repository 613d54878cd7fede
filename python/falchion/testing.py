"""Compares results with references of higher precision, after rounding those as a kernel would."""

import enum
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from falchion._ops.backends import is_torch
from falchion._ops.native import native
from falchion._ops.numeric import Boolean, Float4E2M1FN, Float8E8M0FNU, Numeric, find_numeric
from falchion._ops.tensors import DType, Tensor

__all__ = ["ClampMode", "assert_close_with_reference_conversion"]

_Array: TypeAlias = np.ndarray[Any, Any]


class ClampMode(enum.IntEnum):
    """Whether a reference is first brought within the range of its type. False and True are the first two."""

    NoClamp = 0
    Clamp = 1
    ClampOnRestrictedDtypes = 2
    """Only for floating-point types of 8 bits or fewer, into which kernels saturate."""


def assert_close_with_reference_conversion(
    result_tensors: Tensor | Sequence[Tensor],
    accumulator_reference_tensor: Tensor | Sequence[Tensor],
    output_dtypes: DType | Sequence[DType],
    rtols: float | Sequence[float] | None = None,
    atols: float | Sequence[float] | None = None,
    equal_nan: bool = False,
    msg: str | None = None,
    skip_check: bool = False,
    clamp: ClampMode | bool = ClampMode.ClampOnRestrictedDtypes,
) -> Tensor | list[Tensor]:
    """Rounds each reference to its output type, and asserts |result - reference| <= atol + rtol * |reference|.

    Tensors are PyTorch's, NumPy's or JAX's. A lone tolerance serves every result, and none means 0. Returns the rounded
    references, on the CPU: PyTorch's for PyTorch's, and otherwise NumPy's.
    """
    results, references, dtypes = map(_listed, (result_tensors, accumulator_reference_tensor, output_dtypes))
    if not len(results) == len(references) == len(dtypes):
        raise ValueError(
            "The number of result tensors, references, and output dtypes must be the same, "
            f"but they are {len(results)}, {len(references)} and {len(dtypes)}"
        )
    tolerances = zip(_tolerances("rtol", rtols, len(results)), _tolerances("atol", atols, len(results)), strict=True)
    rounded = []
    for index, (result, reference, dtype, (rtol, atol)) in enumerate(
        zip(results, references, dtypes, tolerances, strict=True)
    ):
        kind = _output_type(result, reference, dtype)
        actual, expected = _to_numpy(result), _convert(_to_numpy(reference), kind, ClampMode(clamp))
        rounded.append(_to_torch(expected) if is_torch(result) else expected)
        if not skip_check and (report := _report(actual, expected, kind, rtol, atol, equal_nan)):
            raise AssertionError(f"{f'{msg}: ' if msg else ''}{f'result {index}: ' if results[1:] else ''}{report}")
    return rounded if isinstance(result_tensors, (list, tuple)) else rounded[0]


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, (list, tuple)) else [values]


def _tolerances(name: str, given: float | Sequence[float] | None, count: int) -> list[float]:
    values = [float(value or 0) for value in _listed(given)]
    if len(values) not in (1, count):
        raise ValueError(f"The number of {name} values must be the same as that of results, {count}, or else 1")
    if not all(value >= 0 for value in values):
        raise ValueError(f"Each {name} must be 0 or more, but they are {values}")
    return values if len(values) == count else values * count


def _output_type(result: Tensor, reference: Tensor, dtype: DType) -> type[Numeric]:
    for tensor in (result, reference):
        if not hasattr(tensor, "dtype"):
            raise TypeError(f"Results and references must be tensors, but one is {type(tensor).__name__}")
    if is_torch(result) != is_torch(reference):
        names = "a numpy or jax array", "a torch tensor"
        raise ValueError(
            f"The reference is {names[is_torch(reference)]} and result tensor is {names[is_torch(result)]}"
        )
    kind = find_numeric(dtype)
    if kind is None:
        raise ValueError(f"Output dtype requires a torch.dtype or cutlass.Numeric, or NumPy's or JAX's, not {dtype!r}")
    if find_numeric(result.dtype) is not kind:
        raise ValueError(f"The result's dtype {result.dtype} does not match target dtype {kind.__name__}")
    return kind


def _to_numpy(tensor: Tensor) -> _Array:
    """Packed FP4 comes out with one code in each element, in its logical shape."""
    if not is_torch(tensor):
        return np.asarray(tensor)
    torch, kind = sys.modules["torch"], find_numeric(tensor.dtype)
    tensor = tensor.detach().resolve_neg()
    if kind is None or kind.width > 16 or kind is Boolean:
        return np.asarray(tensor.cpu().numpy())
    codes = tensor.view(torch.int16 if kind.width == 16 else torch.uint8).cpu().numpy()
    if kind is Float4E2M1FN:
        from falchion.operators.utils.tensor import TensorWrapper

        shape = TensorWrapper(tensor, 1).shape
        axis = next((axis for axis, size in enumerate(shape) if size != codes.shape[axis]), codes.ndim - 1)
        codes = np.stack([codes & 15, codes >> 4], axis + 1).reshape(shape)
    return np.asarray(codes.view(kind._name))


def _to_torch(array: _Array) -> Tensor:
    """PyTorch has no unpacked FP4, so that becomes FP32."""
    torch = sys.modules["torch"]
    array = array.astype(np.float32) if array.dtype == ml_dtypes.float4_e2m1fn else array
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def _is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iub"


def _convert(reference: _Array, kind: type[Numeric], clamp: ClampMode) -> _Array:
    dtype = np.dtype(kind._name)
    if reference.dtype.kind == "c":
        raise TypeError(f"A reference must be real, but is {reference.dtype}")
    if kind is Boolean:
        return reference.astype(dtype)
    if _is_integer(dtype):
        return _to_integers(reference, dtype, clamp is ClampMode.Clamp)
    with np.errstate(all="ignore"):
        values = reference.astype(np.float64)
        if clamp is ClampMode.Clamp or (clamp is ClampMode.ClampOnRestrictedDtypes and kind.width <= 8):
            largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call, unused-ignore]
            values = np.asarray(np.clip(values, -largest, largest))
        if kind.width >= 32:
            return values.astype(dtype)
        codes = native.narrow(kind._name, _round_to_odd(values).tobytes(), False)
    return np.frombuffer(bytes(codes), dtype).reshape(reference.shape).copy()


def _round_to_odd(values: _Array) -> _Array:
    """To FP32, in the one way after which a second rounding gives what a single one would have."""
    single = values.astype(np.float32).reshape(-1)
    bits, exact = single.view(np.uint32), values.reshape(-1)
    inexact = (single != exact) & ~np.isnan(exact)
    bits -= inexact & (np.abs(single) > np.abs(exact))
    bits |= inexact
    return single


def _to_integers(reference: _Array, dtype: np.dtype[Any], clamp: bool) -> _Array:
    """Towards zero, and then modulo the type's range."""
    if not _is_integer(reference.dtype):
        reference = np.nan_to_num(np.trunc(reference.astype(np.float64)))
        reference = np.asarray(np.clip(reference, -(2.0**63), np.nextafter(2.0**63, 0))).astype(np.int64)
    if clamp and reference.dtype.kind != "b":
        ours, theirs = np.iinfo(dtype), np.iinfo(reference.dtype)
        reference = np.asarray(np.clip(reference, max(ours.min, theirs.min), min(ours.max, theirs.max)))
    return reference.astype(dtype)


def _report(
    actual: _Array, expected: _Array, kind: type[Numeric], rtol: float, atol: float, equal_nan: bool
) -> str | None:
    if actual.shape != expected.shape:
        return f"the result has shape {actual.shape}, but the reference has shape {expected.shape}"
    shape, actual, expected = actual.shape, actual.reshape(-1), expected.reshape(-1)
    with np.errstate(all="ignore"):
        a, b = actual.astype(np.float64), expected.astype(np.float64)
        if _is_integer(actual.dtype):  # FP64 would merge neighbouring 64-bit integers
            high, low = np.maximum(actual, expected), np.minimum(actual, expected)
            gap = (high.astype(np.uint64) - low.astype(np.uint64)).astype(np.float64)
        else:
            gap = np.where((a == b) | (equal_nan & np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
        excess = np.where(np.isfinite(gap), gap - (atol + rtol * np.abs(b)), np.inf)
    wrong = (gap != 0) & (excess > 0)
    if not wrong.any():
        return None
    worst = int(np.argmax(np.where(wrong, excess, 0)))
    pair = actual[worst : worst + 1], expected[worst : worst + 1]
    distance = (
        "an undefined number of"
        if np.isnan([a[worst], b[worst]]).any()
        else abs(_rank(pair[0], kind) - _rank(pair[1], kind))
    )
    ours, theirs = (each.item() if _is_integer(each.dtype) else each.astype(np.float64).item() for each in pair)
    return (
        f"{wrong.sum()} of {wrong.size} elements differ by more than rtol={rtol:g} and atol={atol:g} allow. "
        f"The worst is at index {tuple(map(int, np.unravel_index(worst, shape)))}: "
        f"the result is {ours} and the reference is {theirs}, {distance} ULP apart in {kind.__name__}"
    )


def _rank(element: _Array, kind: type[Numeric]) -> int:
    """Where a value stands among all those of its type, counted from zero."""
    if _is_integer(element.dtype):
        return int(element.item())
    code, sign = int(element.view(f"u{element.itemsize}").item()), 1 << (kind.width - 1)
    return code if code < sign or kind is Float8E8M0FNU else sign - code
