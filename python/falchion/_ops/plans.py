"""What a product runs on a GPU and what else it could, for tuning, benchmarks and tests."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from falchion._ops.linear import Operand, Options, exported_arguments, new_workspace
from falchion._ops.native import native
from falchion._ops.tensors import Tensor


def kernel_name(
    x: Operand, w: Operand, out: Tensor, bias: Tensor | None = None, offsets: Tensor | None = None, **options: Any
) -> str | None:
    """What `linear`, or with `offsets` `grouped_linear`, runs on a GPU for these arguments, or None on the CPU."""
    name: str | None = native.linear_kernel(
        *exported_arguments("linear", x, w, offsets, bias, out), *_options(**options), None
    )
    return name


@dataclass(frozen=True)
class Plan:
    """One way to run a `linear` or `grouped_linear` call with Hopper's kernel."""

    name: str
    predicted_microseconds: float
    run: Callable[[], None]
    keep: Callable[[], None]
    """Makes it the choice for such calls, in the tuning file."""


def plans(
    x: Operand, w: Operand, bias: Tensor | None, out: Tensor, offsets: Tensor | None = None, **options: Any
) -> list[Plan]:
    """Every plan for a call, the cost model's choice first. Other devices have none."""
    arguments = (*exported_arguments("linear", x, w, offsets, bias, out), *_options(**options))
    found = native.linear_plans(*arguments, None)
    size = max((size for _, _, size in found), default=0)
    arguments += (new_workspace(out, size) if size else None,)
    return [
        Plan(
            name,
            microseconds,
            partial(native.linear_with_plan, *arguments, index),
            partial(native.keep_plan, *arguments, index),
        )
        for index, (name, microseconds, _) in enumerate(found)
    ]


def _options(activation: str | None = None, precision: str = "exact", batch_invariant: bool = False) -> Options:
    return activation, precision, batch_invariant
