"""Quantized weights and their config as compressed-tensors has them, and what other runtimes make of the result."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch

from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor
from falchion.checkpoints._integers import encode
from falchion.checkpoints._schemes import COMPRESSED, GPT_OSS, LARGEST_DIVISOR, OWN_KEY, PACK_QUANTIZED

HEAD = "lm_head"
"""Recipes and servers name it whatever the model, even where it is tied and has no tensor."""

# transformers checks that this is a number, and shows it if it is not. Servers do not read it.
_REFUSAL_KEY = "global_compression_ratio"


class Kind(Enum):
    """What transformers does with a layer's tensors."""

    LINEAR = "loads them into an nn.Linear"
    TRANSPOSED = "holds (K, N), in a Conv1D"
    JOINED_EXPERTS = "dequantizes each expert, and joins them"
    STACKED_EXPERTS = "expects one dense stack"
    LISTED_EXPERTS = "makes an nn.Linear of each"


class Scheme(NamedTuple):
    """What a config's group says of its layers."""

    format: str
    zero_points: bool = False
    reordered: bool = False


@dataclass(frozen=True)
class Written:
    """A layer of a checkpoint. Runtimes know a module by different names, so `names` has them all."""

    names: tuple[str, ...]
    format: str | None = None
    kind: Kind = Kind.LINEAR
    whole_blocks: bool = True
    initialized_by_name: bool = False
    zero_points: bool = False
    reordered: bool = False
    fits_a_grid: bool = False
    needs_its_weight: bool = False
    """It is initialized by name, and the transformers that is installed fails if it has no `weight`."""

    @property
    def scheme(self) -> Scheme | None:
        return Scheme(self.format, self.zero_points, self.reordered) if self.format else None

    @property
    def is_head(self) -> bool:
        return any(name.rpartition(".")[2] == HEAD for name in self.names)

    @property
    def is_experts(self) -> bool:
        return self.kind not in (Kind.LINEAR, Kind.TRANSPOSED)

    @property
    def patterns(self) -> list[str]:
        return [rf"re:^{re.escape(name)}\." for name in self.names] if self.is_experts else list(self.names)


def block_of(format: str) -> int:
    """What K must be a multiple of."""
    if format not in COMPRESSED:
        raise ValueError(f"compressed-tensors has {', '.join(COMPRESSED)}, but not {format}")
    return int(COMPRESSED[format].weights.get("group_size", 1))


class Encoder:
    """For one checkpoint: `tensors` for each quantized matrix, and then `config`."""

    def __init__(self, layers: Sequence[Written], model_type: object, dtype: str) -> None:
        self._layers, self._dtype, self._global_scales = layers, dtype, set[float]()
        self._quantized = [layer for layer in layers if layer.format]
        self._schemes = [scheme for scheme, _ in Counter(each.scheme for each in layers).most_common() if scheme]
        self._formats = [scheme.format for scheme in self._schemes]
        for format in self._formats:
            block_of(format)
        self.has_gpt_oss_layout = model_type == "gpt_oss" and all(
            layer.whole_blocks and layer.format == ("mxfp4" if layer.is_experts else None) for layer in layers
        )
        """Whether experts stay stacked, as that model is published: other runtimes read no other layout of it."""

    def tensors(self, name: str, q: QuantizedTensor, divisor: Tensor | None = None) -> dict[str, Tensor]:
        """`name` is a linear layer's, or that of gpt-oss's stack. `divisor` is what gave q's global scale."""
        scale = q.scale.view(torch.uint8) if q.scale.dtype == torch.float8_e8m0fnu else q.scale
        if self.has_gpt_oss_layout:
            parts = {GPT_OSS.data: q.data.unflatten(2, (-1, 16)), GPT_OSS.scale: scale}
        elif q.format in PACK_QUANTIZED:
            parts = {f".{part}": tensor for part, tensor in encode(PACK_QUANTIZED[q.format], q).items()}
        else:
            layout = COMPRESSED[q.format].layout
            if q.format == "fp8_row":
                scale = scale.reshape(-1, 1)
            if scale.dtype == torch.float32 and (narrow := scale.to(getattr(torch, self._dtype))).float().equal(scale):
                scale = narrow
            parts = {f".{layout.data}": q.data, f".{layout.scale}": torch.atleast_1d(scale)}
            if layout.global_scale:
                parts[f".{layout.global_scale}"] = (self._divisor(name, q) if divisor is None else divisor).reshape(1)
        return {name + part: tensor.to("cpu", copy=True).contiguous() for part, tensor in parts.items()}

    def config(self, written_dtype: str) -> dict[str, Any]:
        """For a model's config that names this type, which need not be the model's."""
        ignore = _unique(pattern for layer in self._layers if not layer.format for pattern in layer.patterns)
        if self.has_gpt_oss_layout:
            return {"quant_method": "mxfp4", "modules_to_not_convert": ignore}
        main, *others = self._schemes
        groups = [_group(main, ["Linear"])]
        for head in (each for each in self._quantized if each.scheme == main and each.is_head):
            groups[0]["targets"] += [*head.names, rf"re:.*\.{HEAD}$"]  # vLLM's is no Linear, and may be nested
        for scheme in others:
            patterns = (pattern for layer in self._quantized if layer.scheme == scheme for pattern in layer.patterns)
            groups.append(_group(scheme, _unique(patterns)))
        if self._experts(Kind.JOINED_EXPERTS) == {None} and is_packed(main.format):
            # Under a 4-bit scheme transformers passes over dense experts, ignored or not. Under FP8 it loads them.
            groups.append(_group(Scheme("fp8_row"), [r"re:.*\.experts\.\d+\."]))
        config: dict[str, Any] = {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision" if others else COMPRESSED[main.format].name,
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": ignore,
        }
        if reason := self.unread_by_transformers:
            config[_REFUSAL_KEY] = f"transformers misreads {reason}"
        if not others and (self._lacks_weights or (self.needs_bfloat16 and written_dtype != "bfloat16")):
            config["dequantize"] = True  # with which newer releases of transformers keep the model's own modules
        own = {"dtype": self._dtype != written_dtype and self._dtype, "global_scales": sorted(self._global_scales)}
        if own := {key: value for key, value in own.items() if value}:
            config[OWN_KEY] = own
        return config

    @property
    def unread_by_transformers(self) -> str | None:
        """Most of these it would load with wrong weights and no error, so the config makes it refuse them."""
        if self.has_gpt_oss_layout:
            return None
        if any(layer.kind is Kind.TRANSPOSED for layer in self._quantized):
            return "quantized Conv1D layers"
        if not all(layer.whole_blocks for layer in self._quantized):
            return "rows with a partial block"
        if self._experts(Kind.STACKED_EXPERTS) - {None}:
            return "this model's experts"
        formats = self._experts(Kind.JOINED_EXPERTS)
        if any(layer.kind is Kind.JOINED_EXPERTS and layer.zero_points for layer in self._quantized):
            return "experts with zero points"
        if len(formats) == 1 and formats <= PACK_QUANTIZED.keys():
            return None
        if formats <= {None, "fp8_row", "fp8_tensor"} or formats == {"mxfp4"}:
            return None
        return f"{formats.pop()} experts" if len(formats) == 1 else "experts in mixed formats"

    @property
    def notes(self) -> list[str]:
        """Where the checkpoint will not load."""
        if notes := self._refusal:
            if self._experts(Kind.JOINED_EXPERTS) - {None}:
                notes[0] += " It reads experts in fp8_row or fp8_tensor, or all in mxfp4 or in symmetric integers."
        elif self._lacks_weights:
            notes.append("transformers 5.17 will fail on this model in 4 bits. It reads 8 bits, and 5.27 reads both.")
        if any(scheme.reordered for scheme in self._schemes):
            notes.append(
                "Only Falchion reads act-order: compressed-tensors 0.21 and vLLM's own kernels will refuse it."
            )
        if "fp8_1x128" in self._formats:
            notes.append("vLLM's own kernels will refuse fp8_1x128 weights.")
        if any(layer.is_experts and str(layer.format).startswith("fp8") for layer in self._quantized):
            notes.append(
                "vLLM's own kernels will refuse these FP8 experts. They take nvfp4, mxfp4, mxfp8 and fp8_128x128."
            )
        return notes

    @property
    def needs_bfloat16(self) -> bool:
        """compressed-tensors decodes byte scales to BF16 weights, whatever the model's type."""
        return not self.has_gpt_oss_layout and any(COMPRESSED[format].scale_dtype for format in self._formats)

    @property
    def _refusal(self) -> list[str]:
        reason = self.unread_by_transformers
        note = f"transformers will refuse this checkpoint, because it misreads {reason}. Falchion reads it."
        return [note] if reason else []

    @property
    def _lacks_weights(self) -> bool:
        return any(layer.initialized_by_name and is_packed(str(layer.format)) for layer in self._quantized)

    def _experts(self, kind: Kind) -> set[str | None]:
        return {layer.format for layer in self._layers if layer.kind is kind}

    def _divisor(self, name: str, q: QuantizedTensor) -> Tensor:
        multipliers = one_global_scale(name, q)
        divisor = multipliers.reciprocal().clamp(max=LARGEST_DIVISOR)
        if not divisor.reciprocal().equal(multipliers):
            self._global_scales.add(multipliers.item())
        return divisor


def one_global_scale(name: str, q: QuantizedTensor) -> Tensor:
    multipliers = torch.ones(1) if q.global_scale is None else q.global_scale.cpu().unique()
    if len(multipliers) > 1:
        raise ValueError(f"{name} has several global scales, but a checkpoint stores one for a matrix")
    return multipliers


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    stored = COMPRESSED[scheme.format]
    weights = {"type": "float", **stored.weights, "symmetric": not scheme.zero_points, "dynamic": False}
    if scheme.reordered:
        weights["actorder"] = "group"
    if stored.scale_dtype:
        weights["scale_dtype"] = stored.scale_dtype
    return {"targets": targets, "weights": weights, "input_activations": None, "format": stored.name}


def is_packed(format: str) -> bool:
    """Whether a layer has a `weight_packed` in place of its `weight`, as in 4 bits and in integers."""
    return COMPRESSED[format].layout.data != "weight"


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
