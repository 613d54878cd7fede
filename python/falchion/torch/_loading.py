"""Builds a transformers model with no memory, and fills it from a checkpoint one tensor at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from falchion._ops.native import native
from falchion._ops.quantized import QuantizedTensor, dequantize, quantize
from falchion._ops.tensors import Tensor, float_type_name
from falchion.checkpoints._files import CONFIG, Entry, Source, brief, read_json
from falchion.checkpoints._reader import Checkpoint
from falchion.checkpoints._schemes import read_config
from falchion.torch._modules import Linear, RMSNorm
from falchion.torch._stacking import stack_experts
from falchion.torch._swap import GptOssExperts, Module, Qwen3Experts, quantize_

_ARCHITECTURES = "llama", "qwen3", "qwen3_moe", "gpt_oss"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_GENERATION, _TOKENIZER = "generation_config.json", "tokenizer.json"
_MOST_LAYERS = 4096  # transformers' work on a config grows with them, and comes before any tensor is checked


def load_model(
    name_or_folder: str | Path, format: str | None, device: Any, track: Callable[[list[str]], Iterable[str]] = iter
) -> Module:
    """`from_pretrained`. `track` passes on the names of the modules to fill, and may show progress."""
    if format is not None:
        native.quantized_shapes("from_pretrained", (0,), format, False)
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    torch.empty(0, device=device)  # a missing device is no fault of the checkpoint's
    checkpoint = Checkpoint(name_or_folder)
    model = model_of(checkpoint, device)
    model.name_or_path = model.config.name_or_path = str(name_or_folder)
    if (path := checkpoint.folder / _GENERATION).is_file():
        model.generation_config = _generation_config(path)
    fill_model(model, checkpoint, format, device, track)
    swap_norms(model)
    return model.eval()


def fill_model(
    model: Module, checkpoint: Checkpoint, format: str | None, device: Any, track: Callable[[list[str]], Iterable[str]]
) -> None:
    loader = _Loader(checkpoint, model, format, device)
    with torch.no_grad():
        for name in track([name for name, module in model.named_modules() if list(module.parameters(recurse=False))]):
            loader.fill(name)


def load_tokenizer(name_or_folder: str | Path) -> Any:
    folder = Source(name_or_folder).folder
    if not (folder / _TOKENIZER).is_file():
        raise ValueError(f"{folder} has no {_TOKENIZER}")
    config = _config_of(folder / CONFIG, read_config(folder)[0])
    config.name_or_path = str(name_or_folder)  # by which transformers corrects some models' tokenizer class
    with blaming(f"the tokenizer in {folder} cannot be read"):
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Around transformers' use of a checkpoint's settings, where a wrong value may raise any kind of error."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{culprit}: {type(error).__name__}: {error}") from error


def hollow_model(config: Any, dtype: Any, device: Any) -> Module:
    """The parameters are on the meta device. The rotary frequencies, which no checkpoint stores, are on `device`."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    return model


def swap_norms(model: Module) -> None:
    """A norm is not quantized, so the format is any."""
    quantize_(model, "mxfp8", lambda module, _: "RMSNorm" in type(module).__name__ and not isinstance(module, RMSNorm))


def model_of(checkpoint: Checkpoint, device: Any) -> Module:
    path = checkpoint.folder / CONFIG
    config = _config_of(path, checkpoint.config)
    with blaming(f"{path} describes no {config.model_type} model"):
        return hollow_model(config, config.dtype, device)


def _config_of(path: Path, stored: dict[str, Any]) -> Any:
    # transformers' models fail without return_dict. The other keys left out can name code to fetch and run.
    settings = {
        key: value
        for key, value in stored.items()
        if not (key in ("return_dict", "auto_map") or key.startswith("_") or key.endswith("_implementation"))
    }
    if (kind := settings.get("model_type")) not in _ARCHITECTURES:
        raise ValueError(f"{path}: model_type must be one of {', '.join(_ARCHITECTURES)}, but is {brief(kind)}")
    if kind == "qwen3_moe" and (found := settings.get("hidden_act", "silu")) != "silu":
        raise ValueError(f"{path}: the experts' hidden_act must be silu, but is {brief(found)}")
    if kind == "gpt_oss" and (found := settings.get("swiglu_limit", 7)) != 7:
        raise ValueError(f"{path}: swiglu_limit must be 7, but is {brief(found)}")
    if isinstance(layers := settings.get("num_hidden_layers"), int) and layers > _MOST_LAYERS:
        raise ValueError(f"{path} has {layers} layers, but may have at most {_MOST_LAYERS}")
    dtype = float_type_name(str(path), "dtype", settings.get("dtype") or settings.get("torch_dtype") or "bfloat16")
    with blaming(f"{path} describes no {kind} model"):
        config = transformers.AutoConfig.for_model(**settings | {"dtype": dtype})
    if kind in ("qwen3_moe", "gpt_oss") and (chosen := config.num_experts_per_tok) > config.num_local_experts > 0:
        raise ValueError(f"{path}: num_experts_per_tok is {chosen}, but there are {config.num_local_experts} experts")
    return config


def _generation_config(path: Path) -> Any:
    settings = read_json(path)
    ends = settings.get("eos_token_id")
    if ends is not None and not all(isinstance(end, int) for end in (ends if isinstance(ends, list) else [ends])):
        raise ValueError(f"{path}: eos_token_id must be a whole number or a list of them, but is {brief(ends)}")
    with blaming(f"{path} is no generation config"):
        return transformers.GenerationConfig.from_dict(settings)


class _Loader:
    """Checks every name and shape before it reads anything."""

    def __init__(self, checkpoint: Checkpoint, model: Module, format: str | None, device: Any) -> None:
        self._checkpoint, self._model, self._format, self._device = checkpoint, model, format, device
        self._dtype, self._stored = model.dtype, set(checkpoint.names())
        self._gpt_oss = model.config.model_type == "gpt_oss"
        expected = set()
        for name, shape in self._expected():
            self._check(name, shape)
            expected.add(name)
        for name in checkpoint.names():
            if name not in expected and not name.endswith(".rotary_emb.inv_freq"):
                raise self._entry(name).error(f"has no place in the {model.config.model_type} model of {CONFIG}")

    def fill(self, name: str) -> None:
        module = self._model.get_submodule(name)
        if name == "lm_head":
            self._fill_head(module)
        elif name.endswith(".experts"):
            build = self._gpt_oss_experts if self._gpt_oss else self._qwen3_experts
            self._model.set_submodule(name, build(name, module.num_experts))
        elif type(module) is torch.nn.Linear:
            self._fill_linear(name, module, self._quantized(self._read(f"{name}.weight")))
        else:
            for key, _ in list(module.named_parameters(recurse=False)):
                setattr(module, key, self._parameter(f"{name}.{key}"))

    def _expected(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            shape = tuple(parameter.shape)
            if name == _HEAD and name not in self._stored and self._model.config.tie_word_embeddings:
                continue
            if len(shape) != 3:
                yield name, shape
            elif self._gpt_oss:  # dense ones are (E, K, N)
                quantized = name in self._stored and self._format_of(name)
                yield name, (shape[0], shape[2], shape[1]) if quantized else shape
            elif name in self._stored:
                yield name, shape
            else:
                names = _matrices_of(name, shape[0])
                yield from ((each, (shape[1] * shape[0] // len(names), shape[2])) for each in names)
                self._check_one_format(names)

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._stored:
            raise ValueError(f"{name} is in no file of {self._checkpoint.folder}, but {CONFIG} needs it")
        header = self._checkpoint.header(name)
        if header.shape != shape:
            raise self._entry(name).error(f"has shape {header.shape}, but {CONFIG} needs {shape}")
        if isinstance(header, Entry) and not header.is_float:
            raise header.error(f"must be F32, F16 or BF16, but is {header.dtype}")

    def _check_one_format(self, names: list[str]) -> None:
        first = self._format_of(names[0])
        for name in names:
            if (found := self._format_of(name)) != first:
                raise self._entry(name).error(
                    f"is {found or 'not quantized'}, but runs in one product with {names[0]}, "
                    f"which is {first or 'not quantized'}"
                )

    def _entry(self, name: str) -> Entry:
        header = self._checkpoint.header(name)
        return header if isinstance(header, Entry) else header.data

    def _format_of(self, name: str) -> str | None:
        header = self._checkpoint.header(name)
        return None if isinstance(header, Entry) else header.layout.format

    def _read(self, name: str) -> Tensor:
        return self._checkpoint.load(name, self._device)

    def _quantized(self, matrix: Tensor) -> Tensor:
        """As it is to run: what was stored quantized stays as it is."""
        if isinstance(matrix, QuantizedTensor):
            return matrix
        return quantize(matrix, self._format) if self._format else matrix.to(self._dtype)

    def _parameter(self, name: str) -> Tensor:
        """Embeddings and routers run dense, however they were stored."""
        stored = self._read(name)
        dense = dequantize(stored, self._dtype) if isinstance(stored, QuantizedTensor) else stored.to(self._dtype)
        return torch.nn.Parameter(dense)

    def _fill_linear(self, name: str, module: Module, weight: Tensor) -> None:
        bias = None if module.bias is None else self._parameter(f"{name}.bias")
        if isinstance(weight, QuantizedTensor):
            self._model.set_submodule(name, Linear(weight, bias))
        else:
            module.weight, module.bias = torch.nn.Parameter(weight.to(self._dtype)), bias

    def _fill_head(self, module: Module) -> None:
        config, embedding = self._model.config, self._model.get_parameter(_EMBEDDING)
        weight = self._read(_HEAD) if _HEAD in self._stored else None
        if weight is None or (config.tie_word_embeddings and torch.is_tensor(weight) and weight.equal(embedding)):
            module.weight = embedding
        else:
            config.tie_word_embeddings = False
            self._fill_linear("lm_head", module, weight)

    def _qwen3_experts(self, name: str, experts: int) -> Module:
        def weight(key: str, turns: int) -> Tensor:
            if key in self._stored:  # as transformers holds them: each expert's gate rows, then its up rows
                matrices = (half for matrix in self._read(key) for half in matrix.chunk(turns))
            else:
                matrices = (self._read(each) for each in _matrices_of(key, experts))
            return stack_experts(map(self._quantized, matrices), experts, turns)

        return Qwen3Experts(weight(f"{name}.gate_up_proj", 2), weight(f"{name}.down_proj", 1))

    def _gpt_oss_experts(self, name: str, experts: int) -> Module:
        def weight(key: str) -> Tensor:
            stored = self._read(f"{name}.{key}_proj")
            if isinstance(stored, QuantizedTensor):
                return stored
            return stack_experts(map(self._quantized, stored.mT), experts)

        biases = {f"{key}_bias": self._parameter(f"{name}.{key}_proj_bias") for key in ("gate_up", "down")}
        return GptOssExperts(weight("gate_up"), weight("down"), activation="gpt_oss_swiglu", **biases)


def _matrices_of(stack: str, experts: int) -> list[str]:
    """The names under which Qwen3's checkpoints store a stack of experts."""
    parent, _, last = stack.rpartition(".")
    projections = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
    return [f"{parent}.{expert}.{projection}.weight" for expert in range(experts) for projection in projections]
