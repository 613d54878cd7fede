"""Makes transformers' config and model, with no weights, from a checkpoint's config.json."""

import contextlib
import copy
import json
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

from falchion._ops.tensors import float_type_name
from falchion.checkpoints._files import CONFIG, brief
from falchion.checkpoints._schemes import read_config
from falchion.checkpoints._source import Source

BUILDING = threading.RLock()
"""transformers sets the process's default type while it builds a model."""

_LAYERS = re.compile(r"(\w+_)?(layers?|depth)")
_MOST_LAYERS = 4096  # transformers' work on a config grows with them, and comes before any tensor is checked


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Around transformers' use of a checkpoint's settings, where a wrong value may raise any kind of error."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{culprit}: {type(error).__name__}: {error}") from error


def is_known(model_type: object) -> bool:
    return isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING


def config_of(source: Source, **arguments: Any) -> tuple[Any, dict[str, Any]]:
    """With no quantization config. Arguments that name a setting replace it, and the others are given back."""
    path, settings = source.folder / CONFIG, _harmless(source.folder / CONFIG, read_config(source)[0])
    kind = settings.get("model_type")
    if not is_known(kind):
        unknown = f"{path}: model_type is {brief(kind)}, which transformers {transformers.__version__} does not know"
        advice = ". To run the model's own code, load it with transformers and a FalchionConfig"
        raise ValueError(unknown + advice * ("auto_map" in source.config))
    if dtype := settings.get("dtype") or settings.get("torch_dtype"):
        float_type_name(str(path), "dtype", dtype)
    with tempfile.TemporaryDirectory() as folder, blaming(f"{path} describes no {kind} model"):
        Path(folder, CONFIG).write_text(json.dumps(settings))
        config, rest = transformers.AutoConfig.from_pretrained(
            folder, return_unused_kwargs=True, trust_remote_code=False, **arguments
        )
    config.name_or_path = source.name
    text = config.get_text_config()
    chosen = getattr(text, "num_experts_per_tok", None)
    for key in ("num_local_experts", "num_experts", "n_routed_experts"):
        if isinstance(chosen, int) and isinstance(count := getattr(text, key, None), int) and chosen > count > 1:
            raise ValueError(f"{path}: num_experts_per_tok is {chosen}, but there are {count} experts")
    return config, {key: value for key, value in rest.items() if key in arguments}


def _harmless(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """transformers' models fail without return_dict. The other keys left out can name code to fetch and run."""
    kept = {}
    for key, value in settings.items():
        if _LAYERS.fullmatch(key) and isinstance(value, int) and value > _MOST_LAYERS:
            raise ValueError(f"{path} has {value} layers, but may have at most {_MOST_LAYERS}")
        if not (
            key in ("return_dict", "auto_map", "transformers_weights") or re.match(r"_[^_]|.*_implementation", key)
        ):
            kept[key] = _harmless(path, value) if isinstance(value, dict) else value
    return kept


def model_classes(config: Any) -> list[Any]:
    """What the checkpoint may hold, the likeliest first. A bare decoder with a tied head is a language model too."""
    mappings = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", "MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_MAPPING"
    *generating, bare = (_class_in(mapping, config) for mapping in mappings)
    name = next(iter(config.architectures), None) if isinstance(config.architectures, list) else None
    named = getattr(transformers, name, None) if isinstance(name, str) else None
    if named is not bare and _takes(named, config):
        return [named]
    is_encoder = named is bare and hasattr(type(config), "is_decoder") and not config.is_decoder
    return [each for each in ((bare,) if is_encoder else (*generating, bare)) if each]


def relatives(config: Any) -> list[Any]:
    """Classes whose other heads a checkpoint may still hold, as BERT's does."""
    return [
        each for mapping in ("MODEL_FOR_PRETRAINING_MAPPING", "MODEL_MAPPING") if (each := _class_in(mapping, config))
    ]


def hollow_model(model_class: Any, config: Any, dtype: Any) -> Any:
    with BUILDING, torch.device("meta"):
        return model_class._from_config(copy.deepcopy(config), dtype=dtype)


def initialized_by_name(model: Any) -> set[str]:
    """The linear layers whose `weight` transformers asks for after loading, though a 4-bit one of its own has none."""
    try:
        probe = hollow_model(type(model), model.config, torch.float32)
    except TypeError:  # it takes more than a config
        return set()
    names = {module: name for name, module in probe.named_modules() if isinstance(module, torch.nn.Linear)}
    weights = {module: module._parameters.pop("weight", None) for module in names}
    while True:
        try:
            with torch.device("meta"):
                probe.initialize_weights()  # which goes on from where it failed
            break
        except AttributeError as error:
            if error.name != "weight" or error.obj not in weights:
                break
            asked: Any = error.obj
            asked.weight = weights.pop(asked)
    return {name for module, name in names.items() if module not in weights}


def fails_without_weights() -> bool:
    """On those layers. Later releases than 5.17 can dequantize compressed-tensors first."""
    return not hasattr(CompressedTensorsHfQuantizer, "get_load_operations")


def _class_in(mapping: str, config: Any) -> Any:
    found = getattr(transformers, mapping).get(type(config), None)
    found = found[0] if isinstance(found, (tuple, list)) else found
    return found if _takes(found, config) else None


def _takes(model_class: Any, config: Any) -> bool:
    is_model = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    return is_model and isinstance(config, model_class.config_class or ())
