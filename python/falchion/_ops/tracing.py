"""Tells the calls that PyTorch traces from those that run at once, without importing it."""

import sys
from typing import Any

# The short ways first ask `type(x) is not PLAIN_TENSOR or is_compiling()`, in a third of the time of is_traced(). If
# PyTorch is not loaded yet, that is true of everything.
_loaded = sys.modules.get("torch")
PLAIN_TENSOR = _loaded and _loaded.Tensor
is_compiling: Any = _loaded and _loaded.compiler.is_dynamo_compiling


def is_torch(tensor: object) -> bool:
    """Not by a look at sys.modules, which torch.compile would copy, and fail to if a module loaded meanwhile."""
    if not hasattr(type(tensor), "__torch_dispatch__"):
        return False
    import torch

    return isinstance(tensor, torch.Tensor)


def is_traced(operand: object) -> bool:
    """Whether the operand must go through PyTorch's dispatcher: under torch.compile, or as a fake or wrapper tensor."""
    if type(operand) is PLAIN_TENSOR:
        return bool(is_compiling())
    tensor: Any = getattr(operand, "_storage", operand)
    if not is_torch(tensor):
        return False
    import torch

    return (
        torch.compiler.is_dynamo_compiling() or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def on_torch() -> Any:
    """The module with each operation as PyTorch traces and differentiates it."""
    import falchion._backends.torch.calls as calls  # torch.compile follows this statement, but not importlib

    return calls
