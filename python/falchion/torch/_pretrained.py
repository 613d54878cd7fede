"""The way in to the loader, which alone needs transformers and safetensors."""

from pathlib import Path
from typing import Any


def from_pretrained(name_or_folder: str | Path, quantize: str | None = None, *, device: Any = None) -> Any:
    """A transformers model of the Llama, Qwen3, Qwen3-MoE or gpt-oss architecture, running on Falchion.

    Weights that are stored quantized keep their values. `quantize` names a format for the other projections and
    experts; embeddings, routers and the output head stay dense. `device` is a GPU if there is one, unless told.
    Tensors are read one at a time, and no code that comes with the checkpoint is run.
    """
    from falchion.torch._loading import load_model

    return load_model(name_or_folder, quantize, device)
