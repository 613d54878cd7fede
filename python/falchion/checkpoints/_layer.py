"""Finds one linear layer of a model, and the norm that feeds it."""

import itertools
import operator
import re
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets safetensors return BF16 arrays)
import numpy as np
import safetensors

from falchion._ops.tensors import Tensor
from falchion.checkpoints._files import CONFIG, Entry, entries_of
from falchion.checkpoints._source import Source

_NO_LAYER = re.compile(r"embed|lm_head|shared|wte|wpe|relative_attention|router|\.gate\.weight")
_QUANTIZED = re.compile(r"(weight_scale\w*|weight_packed|[._]scales|qweight|\.SCB|\.absmax)$")
_NORM = re.compile(r"(norm|ln_?\w*)\.weight$", re.IGNORECASE)


@dataclass(frozen=True)
class Layer:
    name: str
    weight: Tensor
    norm_name: str | None = None
    norm_weight: Tensor | None = None


def load_layer(source: str, name: str | None, block: int) -> Layer:
    """`source` is a safetensors file, a folder of them, or a model on the Hugging Face hub.

    With no `name`, this takes the largest matrix that has whole blocks and is no embedding or router, preferring
    one with a norm.
    """
    entries = [entry for file in _files(source, name) for entry in entries_of(file)]
    norms = [entry for entry in entries if entry.is_float and _NORM.search(entry.name)]
    if name is None:
        usable = [entry for entry in entries if not _NO_LAYER.search(entry.name) and not _objection(entry, block)]
        if part := next((entry for entry in entries if _QUANTIZED.search(entry.name)), None):
            usable = [entry for entry in usable if entry.name.endswith("_proj.weight")]  # scales are matrices too
            if not usable:
                raise part.error("is part of a quantized weight, and no projection is dense; give the original model")
        if not usable:
            raise ValueError(f"{source} has no unquantized matrix whose K is a multiple of {block}")
        widths = {norm.shape for norm in norms}
        matrix = max(usable, key=lambda entry: (entry.shape[1:] in widths, entry.shape[0] * entry.shape[1]))
    else:
        named = [entry for entry in entries if entry.name in (name, f"{name}.weight")]
        if not named:
            raise ValueError(f"{source} has no tensor named {name}")
        matrix = named[0]
        if objection := _objection(matrix, block):
            raise matrix.error(objection)
    norm = _norm_of(matrix, norms)
    return Layer(matrix.name, _read(matrix), *((norm.name, _read(norm)) if norm else ()))


def _objection(entry: Entry, block: int) -> str | None:
    if not entry.is_float:
        return f"must be F32, F16 or BF16, but is {entry.dtype}"
    if len(entry.shape) != 2 or 0 in entry.shape or entry.shape[1] % block:
        return f"must be a matrix whose K is a multiple of {block}, but has shape {entry.shape}"
    return None


def _norm_of(matrix: Entry, norms: list[Entry]) -> Entry | None:
    """The norm of the right width with the nearest name. Of a block's two norms, the MLP's sorts last."""
    fitting = [norm for norm in norms if norm.shape == matrix.shape[1:]]
    if "mlp" in matrix.name:
        fitting.reverse()

    def shared_levels(norm: Entry) -> int:
        same = map(operator.eq, norm.name.split("."), matrix.name.split("."))
        return sum(itertools.takewhile(bool, same))

    return max(fitting, key=shared_levels, default=None)


def _read(entry: Entry) -> Tensor:
    with safetensors.safe_open(entry.file, "np") as file:
        return file.get_tensor(entry.name).astype(np.float32)


def _files(source: str, name: str | None) -> list[Path]:
    """Of a transformers model, those that it would load. Of any other folder, all."""

    def wanted(key: str) -> bool:
        return key in (name, f"{name}.weight") if name else not _NO_LAYER.search(key)

    path = Path(source).expanduser()
    if path.exists() and not path.is_dir():
        return [path]
    files = Source(source).some_weights(wanted) if (path / CONFIG).exists() or not path.exists() else []
    if path.is_dir() and not files:
        files = sorted(file for file in path.iterdir() if file.match("[!.]*.safetensors"))  # glob() hides errors
    if not files:
        raise ValueError(f"{source} holds no .safetensors file")
    return files
