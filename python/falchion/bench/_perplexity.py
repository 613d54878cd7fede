"""What each format costs a real model, on a text that comes with Python."""

import math
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics

import torch

from falchion._ops.tensors import Tensor
from falchion.bench._measurement import Figure
from falchion.checkpoints._schemes import read_config
from falchion.checkpoints._source import Source
from falchion.torch import from_pretrained
from falchion.torch._swap import Module
from falchion.torch._tokenizer import load_tokenizer

_MAIN_FORMATS = "mxfp8", "fp8_128x128", "nvfp4", "mxfp4"
_TOPICS = "objects", "naming", "exceptions", "types"
_WINDOW = 512


def perplexity(device: str, name: str, format: str | None) -> Iterator[Figure]:
    """Of the model as it is stored, and in `format`; without one, in each main format unless it is quantized."""
    tokenizer, dense = load_tokenizer(name), not read_config(Source(name))[1].layouts
    formats: Sequence[str] = [format] if format else _MAIN_FORMATS if dense else ()
    windows = [torch.tensor([tokenizer.encode(topics[topic], verbose=False)[:_WINDOW]]) for topic in _TOPICS]
    case = f"{sum(window.numel() for window in windows)} tokens"
    values = {
        each or "as stored": _of(from_pretrained(name, each, device=device), windows) for each in (None, *formats)
    }
    yield Figure(case, "perplexity", values)


def _of(model: Module, windows: Sequence[Tensor]) -> float:
    loss = 0.0
    with torch.no_grad():
        for window in windows:
            tokens = window.to(model.device)
            logits = model(tokens, use_cache=False).logits[0, :-1].float()
            loss += float(torch.nn.functional.cross_entropy(logits, tokens[0, 1:], reduction="sum"))
    return math.exp(loss / sum(window.numel() - 1 for window in windows))
