"""The way in to the loader, which alone needs transformers and safetensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from falchion._ops.formats import FORMATS
from falchion.checkpoints._rounding import check_rounding
from falchion.torch._modules import check_precision


def from_pretrained(
    name_or_folder: str | Path,
    quantize: str | None = None,
    *,
    device: Any = None,
    precision: str = "exact",
    ignore: Sequence[str] = (),
    rounding: str = "up",
    requantize: bool = False,
    **transformers_arguments: Any,
) -> Any:
    """A transformers model, dense or quantized, running on Falchion.

    Weights that are stored quantized keep their values. `quantize` names a format for the other linear layers and
    experts, but for those that `ignore` matches; embeddings, routers and heads stay dense. With `requantize`, a 4-bit
    format also replaces stored FP8. `device` is a GPU if there is one, unless told. Other arguments are those of
    transformers' `from_pretrained`. Tensors are read one at a time, and no code that comes with the checkpoint is run.
    """
    from falchion.torch._loading import load_model
    from falchion.torch._quantizer import FalchionConfig

    if quantize is not None:
        check_rounding("from_pretrained", quantize, rounding)
    check_precision("from_pretrained", precision)
    settings = FalchionConfig(quantize, precision=precision, ignore=ignore, rounding=rounding)
    if (given := transformers_arguments.pop("quantization_config", None)) is None:
        settings._for_servers = requantize
    elif isinstance(given, FalchionConfig) and settings.to_dict() == FalchionConfig(None).to_dict():
        settings = given
    else:
        raise ValueError(
            "from_pretrained: quantization_config must be a FalchionConfig, in place of the other settings"
        )
    if requantize and (settings.format is None or FORMATS[settings.format].codes_per_byte == 1):
        raise ValueError(f"from_pretrained: requantize needs a 4-bit format, but quantize is {settings.format!r}")
    return load_model(name_or_folder, settings, device, requantize, **transformers_arguments)
