from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from falchion._native import native
from falchion._packed import PackedWeight
from falchion._quantized import QuantizedTensor
from falchion._tensors import DType, Tensor, export, float_type_name, framework_of


def linear(
    x: Tensor,
    w: PackedWeight | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: DType | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ w.T + bias` for `x` (..., K) and a block-scaled `w` (N, K), with FP32 sums and one rounding.

    `x` is BF16 or FP16, or on the CPU also FP32. The result is of its type, unless `out_dtype` or `out` says otherwise.
    Pack the weight first: on a GPU a `QuantizedTensor` is packed again in every call.
    """
    framework = framework_of("linear", "x", x)
    if not isinstance(w, (PackedWeight, QuantizedTensor)):
        kind = type(w).__name__
        raise TypeError(f"linear: w must be a QuantizedTensor, or in the packed layout of pack(), but is {kind}")
    wanted = None if out_dtype is None else float_type_name("linear", "out_dtype", out_dtype)
    if out is None:
        out = framework.empty(x, (*x.shape[:-1], w.shape[0]), wanted)
    arguments = _arguments(x, w, bias, out)
    if wanted and wanted != float_type_name("linear", "out", out.dtype):
        raise TypeError(f"linear: out_dtype is {wanted} but out is {out.dtype}")
    if workspace_bytes := native.linear(*arguments, None):
        native.linear(*arguments, framework.empty(x, (workspace_bytes,), "uint8"))
    return out


@dataclass(frozen=True)
class Plan:
    """One way to run a `linear` call on a GPU."""

    name: str
    predicted_microseconds: float
    run: Callable[[], None]


def plans(x: Tensor, w: PackedWeight, bias: Tensor | None, out: Tensor) -> list[Plan]:
    """Every plan for a call that needs no workspace, the one that `linear` takes first. The CPU has none."""
    arguments = (*_arguments(x, w, bias, out), None)
    return [
        Plan(name, microseconds, partial(native.linear_with_plan, *arguments, index))
        for index, (name, microseconds) in enumerate(native.linear_plans(*arguments))
    ]


def _arguments(x: Tensor, w: PackedWeight | QuantizedTensor, bias: Tensor | None, out: Tensor) -> tuple[object, ...]:
    return (
        export("linear", "x", x),
        isinstance(w, PackedWeight),
        *w._export("linear"),
        export("linear", "out", out, True),
        export("linear", "bias", bias),
    )
