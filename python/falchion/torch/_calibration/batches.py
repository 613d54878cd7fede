"""The calls of a model that calibration makes: from text, or as the user gave them."""

import inspect
import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from falchion._ops.tensors import DType, Tensor
from falchion.torch._calibration.text import SAMPLE_TOKENS, SAMPLES, Text
from falchion.torch._recognition import Module, is_transformers_model

_MOST_BATCHES = 1024  # each has a thread
_WITHOUT_TOKENIZER = "calibration must be a list of this model's inputs, and not text"
_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    predicted: Tensor | None = None
    """The tokens that the model's logits continue."""

    @property
    def mask(self) -> Tensor | None:
        """Of the tokens that are not padding, if some are."""
        mask = self.kwargs.get("attention_mask")
        return mask.bool() if isinstance(mask, torch.Tensor) and mask.ndim == 2 and not mask.all() else None


@dataclass
class Batches:
    """Blocks that are on the CPU visit `device`. 16-bit tensors are widened to `dtype` meanwhile, if there is one."""

    device: torch.device | None
    calibration: list[Batch]
    held_out: list[Batch] = field(default_factory=list)
    dtype: DType | None = None
    tokens: tuple[int, int] = 0, 0


def batches_for(model: Module, calibration: Any) -> Batches:
    """From `quantize_`'s argument."""
    batches = _batches(model, calibration)
    if any(hasattr(module, "_hf_hook") for module in model.modules()):  # accelerate has placed it, and moves its inputs
        batches.device = batches.dtype = None
    return batches


def _batches(model: Module, calibration: Any) -> Batches:
    if isinstance(calibration, str | os.PathLike):
        return _from_own_tokenizer(model, Text(calibration))
    if isinstance(calibration, torch.Tensor | Mapping) or not isinstance(calibration, Iterable):
        raise TypeError(
            "quantize_: calibration must be a file's path, or a list of strings or of the model's inputs, "
            f"but is {type(calibration).__name__}"
        )
    items = iter(calibration)
    given = list(itertools.islice(items, _MOST_BATCHES + 1))
    if not given:
        raise ValueError("quantize_: calibration is empty")
    if isinstance(given[0], str):
        return _from_own_tokenizer(model, Text(itertools.chain(given, items)))
    if len(given) > _MOST_BATCHES:
        raise ValueError(f"quantize_: calibration has over {_MOST_BATCHES} batches: put more samples in each")
    batches = [_given(model, each) for each in given]
    device = _first_gpu(*tree_leaves(batches[0]), *model.parameters())
    return Batches(device, tree_map_only(torch.Tensor, lambda each: each.to(device) if each.is_cpu else each, batches))


def from_text(model: Module, text: Text, tokenizer: Any, device: Any, count: int, length: int) -> Batches:
    """The model may be hollow."""
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"{type(model).__name__} reads {model.main_input_name}, not text: "
            "calibrate it with falchion.torch.quantize_ and a list of its inputs"
        )
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limits = (each for each in (positions, tokenizer.model_max_length) if isinstance(each, int) and each > 1)
    samples, device = text.samples(tokenizer, count, min([length, *limits])), torch.device(device)
    known = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if known and (largest := max(int(each.max()) for each in samples)) >= known:
        raise ValueError(f"the tokenizer gives the token {largest}, but the model has only {known}")
    rows = max(_BATCH_TOKENS[device.type] // samples.calibration.shape[1], -(-count // _MOST_BATCHES), 1)
    return Batches(
        device,
        [_of_tokens(model, each) for each in samples.calibration.to(device).split(rows)],
        [_of_tokens(model, each) for each in samples.held_out.to(device).split(1)],
        torch.float32 if device.type == "cpu" else None,  # most CPUs are several times slower in 16 bits
        (samples.calibration.numel(), samples.held_out.numel()),
    )


def _from_own_tokenizer(model: Module, text: Text) -> Batches:
    owner = next(filter(is_transformers_model, model.modules()), None)
    if owner is None or not owner.name_or_path:
        raise ValueError(f"quantize_: {_WITHOUT_TOKENIZER}, as it did not come from transformers' from_pretrained")
    from falchion.torch._tokenizer import load_tokenizer

    try:
        tokenizer = load_tokenizer(owner.name_or_path)
    except ValueError as error:
        raise ValueError(f"quantize_: {_WITHOUT_TOKENIZER}, as its tokenizer cannot be loaded: {error}") from error
    device = _first_gpu(*model.parameters()) or ("cuda" if torch.cuda.is_available() else "cpu")
    return from_text(owner, text, tokenizer, device, SAMPLES, SAMPLE_TOKENS)


def _first_gpu(*values: object) -> torch.device | None:
    return next((each.device for each in values if isinstance(each, torch.Tensor) and each.is_cuda), None)


def _of_tokens(model: Module, tokens: Tensor) -> Batch:
    if not model.config.is_encoder_decoder:
        return Batch((), _uncached(model, {"input_ids": tokens}), tokens if model.can_generate() else None)
    source, target = tokens.tensor_split(2, 1)  # the decoder continues the encoder's text
    if (start := getattr(model.config, "decoder_start_token_id", None)) is not None:
        target = torch.cat((torch.full_like(target[:, :1], start), target), 1)
    return Batch((), _uncached(model, {"input_ids": source.contiguous(), "decoder_input_ids": target}), target)


def _given(model: Module, item: Any) -> Batch:
    if isinstance(item, Mapping):
        return Batch((), _uncached(model, dict(item)))
    return Batch(tuple(item) if isinstance(item, tuple | list) else (item,), _uncached(model, {}))


def _uncached(model: Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A cache would keep every block's keys and values for every batch."""
    takes = inspect.signature(model.forward).parameters
    has_cache = "use_cache" in takes or ("past_key_values" in takes and "kwargs" in takes)
    return {"use_cache": False, **kwargs} if has_cache else kwargs
