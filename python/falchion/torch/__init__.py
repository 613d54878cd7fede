"""PyTorch modules that run on Falchion."""

import importlib
from typing import Any

import falchion._backends.torch.calls  # noqa: F401  (defines torch.ops.falchion, which an exported program needs)
from falchion.torch._modules import Experts, Linear, RMSNorm
from falchion.torch._parallel import ColwiseParallel, ExpertParallel, RowwiseParallel
from falchion.torch._pretrained import from_pretrained
from falchion.torch._swap import quantize_
from falchion.torch._weight import PackedTensor as PackedTensor  # pickles name it

__all__ = [
    "ColwiseParallel",
    "ExpertParallel",
    "Experts",
    "Linear",
    "RMSNorm",
    "RowwiseParallel",
    "from_pretrained",
    "quantize_",
]

# Pickles and tracebacks then name the public place, which will not move.
for _name in __all__:
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> Any:
    """FalchionConfig needs transformers, so it is not in `__all__`, and is imported at its first use."""
    if name != "FalchionConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("falchion.torch._quantizer").FalchionConfig
