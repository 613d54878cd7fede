"""Turns an unquantized checkpoint into a weight-only compressed-tensors one, a tensor at a time."""

import fnmatch
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from falchion._ops.quantized import QuantizedTensor, dequantize, quantize
from falchion._ops.tensors import Tensor
from falchion.checkpoints._files import Entry
from falchion.checkpoints._reader import Checkpoint
from falchion.checkpoints._schemes import COMPRESSED
from falchion.checkpoints._writer import write_checkpoint

# Only names tell a linear layer from an embedding or a router, so a matrix with an unknown name is left alone.
_PROJECTION = re.compile(r"(?!.*router).*\.\d+\.(.*\.)?(\w*proj\w*|w[123qkvo]|fc[12]|dense\w*|query_key_value|qkv)")
_EXPERT = re.compile(r"\.experts\.\d+\.")
_STORED_TRANSPOSED = ("gpt2", "openai-gpt", "imagegpt")
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa"))
_NVFP4_RANGE = 6 * 448


@dataclass(frozen=True)
class Outcome:
    """Of one quantized layer. `error` is relative, in the Frobenius norm."""

    layer: str
    shape: tuple[int, ...]
    error: float
    bytes_before: int
    bytes_after: int


class Conversion:
    """Decides from the headers what is quantized.

    `kept` gives the reason for each matrix that is not, and `not_copied` has the files that are not the model's.
    """

    def __init__(self, checkpoint: Checkpoint, format: str, ignore: Sequence[str] = (), device: str = "cpu") -> None:
        if format not in COMPRESSED:
            raise ValueError(f"compressed-tensors has {', '.join(COMPRESSED)}, but not {format}")
        if (kind := checkpoint.config.get("model_type")) in _STORED_TRANSPOSED:
            raise ValueError(f"{checkpoint.folder} is a {kind} model, whose matrices are not stored as (N, K)")
        self._checkpoint, self._format, self._device = checkpoint, COMPRESSED[format], device
        self._divisors: dict[tuple[str, ...], Tensor] = {}
        self._layers: dict[str, Entry] = {}
        self.kept: dict[str, str] = {}

        matrices = {}
        for name in checkpoint.names():
            entry = checkpoint.header(name)
            if not isinstance(entry, Entry):
                raise entry.data.error(f"is already {entry.layout.format}; start from the unquantized model")
            if name.endswith(".weight") and len(entry.shape) == 2:
                matrices[name.removesuffix(".weight")] = entry
            elif "experts" in name and len(entry.shape) == 3:
                self.kept[name] = "a stack of experts"
        ignored = {layer for pattern in ignore for layer in _matching(pattern, list(matrices))}
        for layer, entry in matrices.items():
            if reason := "matches an ignore pattern" if layer in ignored else self._objection(layer, entry):
                self.kept[layer] = reason
            else:
                self._layers[layer] = entry
        if not self._layers:
            reasons = "; ".join(dict.fromkeys(self.kept.values())) or "it has no matrix"
            raise ValueError(f"{checkpoint.folder} has no layer to quantize to {format}: {reasons}")
        self._copied, self.not_copied = checkpoint.source.companions()

    @property
    def misread_by_transformers(self) -> bool:
        """Version 5.17 joins the experts as it loads them, and reports no error in these cases.

        It drops their global scales. In a 4-bit checkpoint it also passes over the unquantized ones, which stay random.
        """
        if self._format.weights["num_bits"] == 4 and any(map(_EXPERT.search, self.kept)):
            return True
        return self._format.layout.global_scale is not None and any(map(_EXPERT.search, self._layers))

    def write(self, folder: Path, advance: Callable[[], object] = lambda: None) -> list[Outcome]:
        """Calls `advance` after each of the checkpoint's tensors."""
        outcomes = []

        def layers() -> Iterator[dict[str, Tensor]]:
            for name in self._checkpoint.names():
                layer = name.removesuffix(".weight")
                if name != layer and layer in self._layers:
                    parts, outcome = self._quantized(layer)
                    outcomes.append(outcome)
                    yield parts
                else:
                    yield {name: self._checkpoint.load(name)}
                advance()

        config = {**self._checkpoint.config, "quantization_config": self._config()}
        write_checkpoint(folder, config, layers(), {name: self._checkpoint.folder / name for name in self._copied})
        return outcomes

    def _objection(self, layer: str, entry: Entry) -> str | None:
        if not _PROJECTION.fullmatch(layer):
            return "not a projection"
        if not entry.is_float or 0 in entry.shape:
            return "empty" if entry.is_float else f"stored as {entry.dtype}"
        group = self._format.weights.get("group_size", 1)
        return f"K is not a multiple of {group}" if entry.shape[1] % group else None

    def _config(self) -> dict[str, Any]:
        weights = {**self._format.weights, "type": "float", "symmetric": True, "dynamic": False}
        if self._format.scale_dtype:
            weights["scale_dtype"] = self._format.scale_dtype
        group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "format": self._format.name}
        return {
            "quant_method": "compressed-tensors",
            "format": self._format.name,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            # A head that is tied to the embedding has no tensor, but is a linear layer all the same.
            "ignore": list(dict.fromkeys([*self.kept, "lm_head"])),
        }

    def _quantized(self, layer: str) -> tuple[dict[str, Tensor], Outcome]:
        layout = self._format.layout
        parts, multiplier = {}, None
        if layout.global_scale:
            divisor = self._divisor(layer)
            parts[layout.global_scale] = divisor.reshape(1).clone()
            multiplier = divisor.reciprocal().to(self._device)  # as the reader will compute it
        weight, _ = self._finite(layer)
        q = quantize(weight, layout.format, global_scale=multiplier)
        scale = q.scale.view(torch.uint8) if q.scale.dtype == torch.float8_e8m0fnu else q.scale
        parts[layout.data], parts[layout.scale] = q.data.cpu(), torch.atleast_1d(scale).cpu()
        outcome = Outcome(layer, q.shape, _relative_error(q, weight), weight.nbytes, q.nbytes)
        return {f"{layer}.{part}": tensor for part, tensor in parts.items()}, outcome

    def _divisor(self, layer: str) -> Tensor:
        """One for all the projections that a server fuses, because it applies one to their joint product."""
        parent, _, leaf = layer.rpartition(".")
        leaves = next((leaves for leaves in _FUSED if leaf in leaves), (leaf,))
        fused = tuple(name for each in leaves if (name := f"{parent}.{each}") in self._layers)
        if fused not in self._divisors:
            largest = max(self._finite(name)[1] for name in fused)
            # The floor keeps the divisor and its reciprocal normal numbers.
            divisor = _NVFP4_RANGE / max(largest, 1e-30) if largest else 1.0
            self._divisors[fused] = torch.tensor(divisor, dtype=torch.float32, device="cpu")
        return self._divisors[fused]

    def _finite(self, layer: str) -> tuple[Tensor, float]:
        """The weight, and its largest magnitude."""
        entry = self._layers[layer]
        weight: Tensor = self._checkpoint.load(entry.name, self._device)
        largest = weight.abs().max().item()
        if not math.isfinite(largest):
            raise entry.error("holds NaN or Inf")
        return weight, largest


def _matching(pattern: str, layers: Sequence[str]) -> list[str]:
    """`re:` starts a regular expression, as in compressed-tensors. A wildcard pattern may leave out leading levels."""
    if pattern.startswith("re:"):
        try:
            expression = re.compile(pattern.removeprefix("re:"))
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"the ignore pattern {pattern!r} is no regular expression: {error}") from error
    else:
        expression = re.compile(rf"(.*\.)?{fnmatch.translate(pattern)}")
    # A head that is tied has no tensor, but recipes name it whatever the model.
    found = [layer for layer in (*layers, "lm_head") if expression.match(layer)]
    if not found:
        example = f", whose names are like {layers[-1]}" if layers else ""
        raise ValueError(f"the ignore pattern {pattern!r} matches none of the layers{example}")
    return found


def _relative_error(q: QuantizedTensor, weight: Tensor) -> float:
    def norm(matrix: Tensor) -> float:
        return float(torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).double().norm())

    size = norm(weight)
    return norm(dequantize(q).sub_(weight)) / size if size else 0.0
