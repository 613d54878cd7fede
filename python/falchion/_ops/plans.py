"""What a product runs on a GPU and what else it could, for tuning, benchmarks and tests."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from falchion._ops.call import call_on
from falchion._ops.linear import Options
from falchion._ops.native import native
from falchion._ops.operand import Operand
from falchion._ops.tensors import Tensor


def kernel_name(
    x: Operand, w: Operand, out: Tensor, bias: Tensor | None = None, offsets: Tensor | None = None, **options: Any
) -> str | None:
    """What `linear`, or with `offsets` `grouped_linear`, runs on a GPU for these arguments, or None on the CPU."""
    name: str | None = native.linear_kernel(*linear_arguments(x, w, bias, out, offsets, **options), None)
    return name


@dataclass(frozen=True)
class Plan:
    """One way to run a `linear` or `grouped_linear` call with a tuned kernel."""

    name: str
    predicted_microseconds: float
    run: Callable[[], None]
    keep: Callable[[], None]
    """Makes it the choice for such calls, in the tuning file."""


def plans(
    x: Operand, w: Operand, bias: Tensor | None, out: Tensor, offsets: Tensor | None = None, **options: Any
) -> list[Plan]:
    """Every plan for a call, the cost model's choice first. The CPU and the portable kernel have none."""
    arguments = linear_arguments(x, w, bias, out, offsets, **options)
    found = native.linear_plans(*arguments, None)
    size = max((size for _, _, size in found), default=0)
    arguments += (call_on("linear", "out", out).workspace(size) if size else None,)
    return [
        Plan(
            name,
            microseconds,
            partial(native.linear_with_plan, *arguments, index),
            partial(native.keep_plan, *arguments, index),
        )
        for index, (name, microseconds, _) in enumerate(found)
    ]


def linear_arguments(
    x: Operand, w: Operand, bias: Tensor | None, out: Tensor, offsets: Tensor | None = None, **options: Any
) -> tuple[object, ...]:
    """What the native functions take before the workspace."""
    call = call_on("linear", "x", x)
    operands = call.tensor("offsets", offsets), *call.operand("x", x), *call.operand("w", w)
    return *operands, call.tensor("out", out, True), call.tensor("bias", bias), *Options(**options)
