"""Finds what a foreign module computes by running it on a few numbers. The module itself is not touched."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from falchion._backends.torch.activations import CURVES, activated
from falchion._ops.formats import GATED, GPT_OSS_LIMIT
from falchion._ops.tensors import Tensor


def arguments_of(module: Any) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def norm_offset(module: Any, eps: float) -> float | None:
    """The `weight_offset` with which `rms_norm` computes what the module does, with a result of the input's type."""
    with _probing():
        weight, x = _normal(len(module.weight)), _normal(2, 3, 5, len(module.weight)) + 1
        x[0] *= eps**0.5  # where it matters how eps is added
        half = weight.bfloat16()
        for dtype in torch.float32, torch.bfloat16:
            if getattr(_run(module, x.to(dtype), weight=half), "dtype", None) != dtype:
                return None
        normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        for offset in 0.0, 1.0:
            expected = normed * (weight + offset)
            if all(_same(_run(module, x[at], weight=weight), expected[at]) for at in ((), (0,), (1, 0))):
                return offset
        return None


def result_type(norm: Any) -> Any:
    """For BF16 input and an FP32 weight."""
    with _probing():
        weight = _normal(len(norm.weight))
        return getattr(_run(norm, weight[None].bfloat16(), weight=weight), "dtype", None)


def is_linear(module: Any) -> bool:
    with _probing():
        x, weight, bias = _normal(2, 3, 8), _normal(4, 8), None if module.bias is None else _normal(4)
        return _same(_run(module, x, weight=weight, bias=bias), functional.linear(x, weight, bias))


def activation_of(function: Callable[[Tensor], Tensor]) -> str | None:
    with _probing():
        found = _called(function, _points())
        return next((name for name in CURVES if name not in GATED and _same(found, activated(_points(), name))), None)


def gate_of(function: Callable[[Tensor], Tensor], halves: bool, limit: float = GPT_OSS_LIMIT) -> str | None:
    """`function` takes gate and up side by side, or in turn."""
    with _probing():
        pairs = torch.meshgrid(_points(), _points(), indexing="ij")
        found, z = _called(function, torch.stack(pairs, -2 if halves else -1).flatten(-2)), torch.stack(pairs, -1)
        return next((name for name in GATED if _same(found, activated(z.flatten(-2), name, limit))), None)


def is_portable(method: Callable[[Any, Tensor], Tensor], module: Any) -> bool:
    """Whether a method gives the same for a module that has these attributes, but another class."""
    with _probing():
        x, other = _points()[None], copy.copy(module)
        other.__class__ = torch.nn.Module
        expected = _called(method, module, x.clone())
        return torch.is_tensor(expected) and _same(_called(method, other, x.clone()), expected)


@contextlib.contextmanager
def _probing() -> Iterator[None]:
    with _disable_current_modes(), torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=torch.float32)


def _points() -> Tensor:
    """Close together where activations differ, and far enough out to meet any clamp."""
    positive = torch.logspace(-2, 10, 25, base=3, dtype=torch.float32)
    return torch.cat((-positive, positive))


def _run(module: Any, x: Tensor, **parameters: Tensor | None) -> Any:
    """Without its hooks, and with other parameters."""
    other = copy.copy(module)
    other._parameters = parameters
    return _called(type(module).forward, other, x.clone())


def _called(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception:  # whatever it does with these arguments, ours does not
        return None


def _same(found: Any, expected: Tensor) -> bool:
    if not torch.is_tensor(found) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(torch.allclose(found, expected, rtol=1e-4, atol=1e-5 * float(expected.abs().median()) + 1e-6))
