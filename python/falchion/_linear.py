from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from falchion._native import OperandKind, native
from falchion._packed import PackedWeight
from falchion._quantized import QuantizedTensor
from falchion._tensors import DType, Tensor, export, float_type_name, framework_of

Operand: TypeAlias = Tensor | QuantizedTensor | PackedWeight


def linear(
    x: Operand, w: Operand, bias: Tensor | None = None, *, out_dtype: DType | None = None, out: Tensor | None = None
) -> Tensor:
    """`x @ w.T + bias` for `x` (..., K) and `w` (N, K), with FP32 sums and one rounding.

    Either side is FP32, FP16 or BF16, or quantized. The result is of `x`'s type, or BF16 where `x` is quantized, unless
    `out_dtype` or `out` says otherwise. The fast way is a 16-bit `x` and a `w` from `pack`.
    """
    quantized = isinstance(x, (QuantizedTensor, PackedWeight))
    like = x._storage if quantized else x
    framework = framework_of("linear", "x", like)
    wanted = None if out_dtype is None else float_type_name("linear", "out_dtype", out_dtype)
    operands = (*_operand("x", x), *_operand("w", w))
    if out is None:
        out = framework.empty(like, (*x.shape[:-1], *w.shape[:1]), wanted or ("bfloat16" if quantized else None))
    arguments = (*operands, export("linear", "out", out, True), export("linear", "bias", bias))
    if wanted and wanted != float_type_name("linear", "out", out.dtype):
        raise TypeError(f"linear: out_dtype is {wanted} but out is {out.dtype}")
    if workspace_bytes := native.linear(*arguments, None):
        native.linear(*arguments, framework.empty(like, (workspace_bytes,), "uint8"))
    return out


def kernel_name(x: Tensor, w: Operand, out: Tensor) -> str | None:
    """What `linear` runs on a GPU for these tensors, or None on the CPU."""
    name: str | None = native.linear_kernel(*_arguments(x, w, None, out))
    return name


@dataclass(frozen=True)
class Plan:
    """One way to run a `linear` call with Hopper's kernel."""

    name: str
    predicted_microseconds: float
    run: Callable[[], None]


def plans(x: Tensor, w: PackedWeight, bias: Tensor | None, out: Tensor) -> list[Plan]:
    """Every plan for a call that needs no workspace, the one that `linear` takes first. Other devices have none."""
    arguments = _arguments(x, w, bias, out)
    return [
        Plan(name, microseconds, partial(native.linear_with_plan, *arguments, index))
        for index, (name, microseconds) in enumerate(native.linear_plans(*arguments))
    ]


def _arguments(x: Tensor, w: Operand, bias: Tensor | None, out: Tensor) -> tuple[object, ...]:
    return (
        *_operand("x", x),
        *_operand("w", w),
        export("linear", "out", out, True),
        export("linear", "bias", bias),
        None,
    )


def _operand(name: str, operand: Operand) -> tuple[object, ...]:
    if isinstance(operand, (QuantizedTensor, PackedWeight)):
        return operand._KIND, *operand._export("linear")
    return OperandKind.DENSE, framework_of("linear", name, operand).export("linear", name, operand, False)
