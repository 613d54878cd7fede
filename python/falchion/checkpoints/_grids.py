"""Weights as transformers' `fp8` method dequantizes them: codes in the parameter's own layout, under a grid of scales.

That method takes any module's weight, FP4 too, where compressed-tensors takes only an `nn.Linear`'s. It has no global
scale, so NVFP4's is multiplied into the grid, and the config keeps it for Falchion to divide by.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from falchion._ops.formats import FORMATS
from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import DType, Tensor
from falchion.checkpoints._compressed import Encoder, Kind, Written, is_packed, one_global_scale
from falchion.checkpoints._schemes import FP8_SCALE, OWN_KEY, Grid

_SERVED = "fp8_128x128"  # in which this layout is DeepSeek's


def encoder_for(layers: Sequence[Written], model_type: object, dtype: str) -> Encoder:
    """compressed-tensors, unless transformers cannot load that and can load this, and no server reads only that."""
    quantized = [layer for layer in layers if layer.format]
    experts = {(layer.kind, layer.format) for layer in layers if layer.is_experts}
    in_blocks = {(Kind.JOINED_EXPERTS, format) for format in (_SERVED, "fp8_1x128")}
    gains = experts & in_blocks or any(
        layer.kind is Kind.TRANSPOSED or (layer.needs_its_weight and is_packed(str(layer.format)))
        for layer in quantized
    )
    loads = (_is_served(quantized) or all(layer.fits_a_grid for layer in quantized)) and all(
        kind is not Kind.LISTED_EXPERTS and (not format or (kind is Kind.JOINED_EXPERTS and not is_packed(format)))
        for kind, format in experts
    )
    return (GridEncoder if gains and loads else Encoder)(layers, model_type, dtype)


def _is_served(quantized: Sequence[Written]) -> bool:
    return all(layer.format == _SERVED and layer.kind is not Kind.TRANSPOSED for layer in quantized)


class GridEncoder(Encoder):
    def __init__(self, layers: Sequence[Written], model_type: object, dtype: str) -> None:
        super().__init__(layers, model_type, dtype)
        self._named = {name: layer for layer in self._quantized for name in layer.names}
        self._described: dict[str, dict[str, Any]] = {}

    def tensors(self, name: str, q: QuantizedTensor, divisor: Tensor | None = None) -> dict[str, Tensor]:
        layer = self._named.get(name)  # an expert has none
        transposed = layer is not None and layer.kind is Kind.TRANSPOSED
        codes, scale, grid = _to_grid(
            name, q, transposed, torch.float32 if self._dtype == "float32" else torch.bfloat16
        )
        if layer and (transposed or is_packed(q.format)):
            described = {"format": q.format, "transposed": transposed or None, "global_scale": grid.multiplier}
            described = {key: value for key, value in described.items() if value is not None}
            self._described |= dict.fromkeys(layer.names, described)
        parts = {"weight": codes, FP8_SCALE: scale}
        return {f"{name}.{part}": tensor.to("cpu", copy=True).contiguous() for part, tensor in parts.items()}

    def config(self, written_dtype: str) -> dict[str, Any]:
        own = {"formats": self._formats, "layers": self._described}
        config = {"quant_method": "fp8", "dequantize": True, OWN_KEY: own}
        if not _is_served(self._quantized):  # vLLM refuses a config with no activation_scheme
            return config
        dense = [name for layer in self._layers if not layer.format for name in layer.names]
        served = {"activation_scheme": "dynamic", "weight_block_size": [128, 128], "modules_to_not_convert": dense}
        reason = self.unread_by_transformers  # it checks this key, and vLLM asks only whether it is "ue8m0"
        return config | served | ({"scale_fmt": f"transformers misreads {reason}"} if reason else {})

    @property
    def unread_by_transformers(self) -> str | None:
        return None if all(layer.fits_a_grid for layer in self._quantized) else "matrices with a partial block"

    @property
    def notes(self) -> list[str]:
        if _is_served(self._quantized):
            return self._refusal
        note = "vLLM will refuse this checkpoint, which is in the only layout that transformers loads for it."
        is_for_old = all(each.kind is Kind.LINEAR for each in self._quantized)
        return [note + " Beside transformers 5.27, it is written as compressed-tensors, which both load." * is_for_old]

    @property
    def needs_bfloat16(self) -> bool:
        return False


def fits_a_grid(format: str, shapes: Iterable[tuple[int, int]]) -> bool:
    """transformers finds a block's size by dividing the matrix by its grid, so it misreads a partial block."""
    info = FORMATS[format]
    sides = (pair for shape in shapes for pair in zip(shape, (info.block_rows, info.block), strict=True))
    return not info.is_integer and all(
        (size < block or size % (block or 1) == 0) and size % info.codes_per_byte == 0 for size, block in sides
    )


def _to_grid(name: str, q: QuantizedTensor, transposed: bool, scale_dtype: DType) -> tuple[Tensor, Tensor, Grid]:
    """The codes, the scales and how to read them. `scale_dtype` is for NVFP4's, and may be as narrow as BF16."""
    has_pairs = FORMATS[q.format].codes_per_byte > 1
    codes = q.data.view(torch.int8 if has_pairs else q.data.dtype)
    scale, global_scale = q.scale.reshape(len(q.scale) if q.scale.ndim else 1, -1), None
    if scale.dtype == torch.float8_e8m0fnu:
        scale = scale.view(torch.uint8)
    elif FORMATS[q.format].has_global_scale:
        global_scale = float(one_global_scale(name, q))
        scale = (scale.float() * global_scale).to(scale_dtype)
    if transposed:
        codes, scale = _transposed(codes, has_pairs), scale.T
    return codes, scale, Grid(q.format, transposed=transposed, multiplier=global_scale)


def from_grid(
    grid: Grid, codes: Tensor, scale: Tensor, scale_shape: tuple[int, ...], error: Callable[[str], ValueError]
) -> QuantizedTensor:
    info, global_scale = FORMATS[grid.format], None
    if grid.transposed:
        codes, scale = _transposed(codes, info.codes_per_byte > 1), scale.T
    scale = scale.reshape(scale_shape).contiguous()
    if grid.multiplier is not None:
        global_scale = torch.tensor(grid.multiplier, dtype=torch.float32, device=scale.device)
        products, scale = scale, (scale.float() / (grid.multiplier or 1)).to(torch.float8_e4m3fn)
        if not bool(((scale.float() * grid.multiplier).to(products.dtype) == products).all()):
            raise error(f"must hold E4M3 numbers times {grid.multiplier}, the global scale in the config")
    elif scale.dtype != torch.uint8:
        scale = scale.float()
    return QuantizedTensor(codes.view(torch.uint8), scale, grid.format, global_scale=global_scale)


def _transposed(codes: Tensor, has_pairs: bool) -> Tensor:
    """A byte of FP4 holds two neighbours in a row, the first in its low half."""
    octets = codes.view(torch.uint8)
    if has_pairs:
        single = torch.stack((octets & 15, octets >> 4), -1).flatten(1).T
        return (single[:, 0::2] | single[:, 1::2] << 4).contiguous().view(codes.dtype)
    return octets.T.contiguous().view(codes.dtype)
