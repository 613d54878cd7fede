"""The parameters that vLLM's loaders fill from an integer checkpoint, and the weight that they then hold.

vLLM's own methods would choose a kernel as they make these, and have none for `g_idx`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.model_executor import parameter as parameters
from vllm.model_executor.utils import set_weight_attrs

from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor
from falchion.checkpoints._integers import SHAPE, IntegerLayout, Packing, column_order, decode
from falchion.vllm._weights import set_parameter

_SHARDS = {"q": 0, "k": 1, "v": 2, "w1": 0, "w2": 0, "w3": 1}


def create_linear(
    layout: IntegerLayout,
    layer: Any,
    input_size_per_partition: int,
    output_partition_sizes: Sequence[int],
    input_size: int,
    output_size: int,
    params_dtype: torch.dtype,
    weight_loader: Callable[..., Any],
) -> None:
    """Takes the arguments of `create_weights`.

    With act-order, a group's columns lie in every rank's shard. A rank then takes whole groups: it loads all the codes,
    on the host, and keeps those of its own.
    """
    names, n, k = layout.names, sum(output_partition_sizes), input_size_per_partition
    rows, columns = (1, 0) if layout.is_transposed else (0, 1)
    shapes, takes_groups = layout.shapes(n, k), layout.reordered and layout.group > 0 and k != input_size

    def register(name: str, data: Tensor, packed_dim: int, per_word: int, has_own_columns: bool) -> None:
        axes = {"output_dim": rows} | ({"input_dim": columns} if has_own_columns else {})
        kind = parameters.PackedvLLMParameter if has_own_columns else parameters.PackedColumnParameter
        made = kind(data=data, packed_dim=packed_dim, packed_factor=per_word, weight_loader=weight_loader, **axes)
        layer.register_parameter(name, made)

    register(names.scale, torch.zeros(shapes[names.scale], dtype=params_dtype), rows, 1, layout.group > 0)
    if _stores_zero_points(layout):
        register(names.zero_point, _words(shapes[names.zero_point]), rows, layout.per_word, layout.group > 0)
    codes = _words(layout.shapes(n, input_size)[names.data], "cpu") if takes_groups else _words(shapes[names.data])
    register(names.data, codes, rows if layout.packing is Packing.AWQ else columns, layout.per_word, not takes_groups)
    if layout.reordered:
        _register(layer, names.g_idx, _plain_g_idx(layout, len(output_partition_sizes), input_size), _load_g_idx)
    if layout.packing is Packing.COMPRESSED:
        _register(layer, SHAPE, torch.empty(0), _load_nothing)


def create_experts(
    layout: IntegerLayout, layer: Any, shapes: Sequence[tuple[int, int, int]], has_bias: bool, loader: Any
) -> None:
    """`shapes` are those of gate_up and of down."""
    names, turns = layout.names, 1 + layer.moe_config.is_act_and_mul
    attributes = {"is_transposed": layout.is_transposed, "quant_method": "group" if layout.group else "channel"}

    def load_g_idx(
        param: Any, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int, **_: Any
    ) -> bool:
        if (local := layer._map_global_expert_id_to_local_expert_id(expert_id)) >= 0:
            param.data[local, _SHARDS[shard_id]].copy_(loaded_weight)
        return bool(local >= 0)

    for stem, (experts, n, k), parts in zip(("w13_", "w2_"), shapes, (turns, 1), strict=True):
        stored = {name: (experts, *shape) for name, shape in layout.shapes(n, k).items()}
        tensors = {names.scale: torch.zeros(stored[names.scale], dtype=layer.params_dtype)}
        tensors |= {
            name: _words(stored[name]) for name in (names.data, names.zero_point)[: 1 + _stores_zero_points(layout)]
        }
        if has_bias or layout.is_transposed:  # AutoGPTQ stores one, whatever the model
            tensors["bias"] = torch.zeros(experts, n, dtype=layer.params_dtype)
        for name, tensor in tensors.items():
            _register(layer, stem + name, tensor, loader, **attributes)
        if layout.reordered:
            _register(layer, stem + names.g_idx, _plain_g_idx(layout, experts, parts, k), load_g_idx)
        if layout.packing is Packing.COMPRESSED:
            _register(layer, stem + SHAPE, torch.empty(0), _load_nothing)


def take_integers(
    layout: IntegerLayout, layer: Any, stem: str, shape: tuple[int, ...]
) -> tuple[QuantizedTensor, Tensor | None]:
    """Removes a loaded weight's parameters from the layer. With act-order, also gives the tokens' column for each."""
    names = layout.names
    tensors = {name: layer._parameters.pop(stem + name).data for name in names if stem + name in layer._parameters}
    tensors[names.data] = tensors[names.data].to(tensors[names.scale].device)
    if layout.symmetric:
        tensors.pop(names.zero_point, None)
    if not (layout.reordered and layout.group):
        return decode(layout, tensors, shape), None

    def error(cause: str) -> ValueError:
        return ValueError(f"falchion: the g_idx of {getattr(layer, 'layer_name', None) or layer.prefix} {cause}")

    g_idx, k = tensors[names.g_idx], shape[-1]
    if not (g_idx == g_idx[..., :1, :]).all():
        raise error("differs between the projections that vLLM fuses")
    order: Tensor = column_order(layout, g_idx[..., 0, :], error)
    if order.shape[-1] != k:
        order = order[layer.tp_rank * k :][:k].clone()
    return decode(layout, tensors, shape, order), order


def _stores_zero_points(layout: IntegerLayout) -> bool:
    return layout.is_transposed or not layout.symmetric


def _words(shape: tuple[int, ...], device: str | None = None) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32, device=device)


def _plain_g_idx(layout: IntegerLayout, *shape: int) -> Tensor:
    """For the dummy loader, which leaves integers as they are."""
    return (torch.arange(shape[-1], dtype=torch.int32) // (layout.group or shape[-1])).expand(shape).clone()


def _register(layer: Any, name: str, tensor: Tensor, loader: Callable[..., Any], **attributes: Any) -> None:
    set_parameter(layer, name, tensor)
    set_weight_attrs(getattr(layer, name), {"weight_loader": loader, **attributes})


def _load_g_idx(param: Any, loaded_weight: Tensor, shard_id: str | int | tuple[int, ...] | None = None) -> None:
    """A row for each fused projection. One tensor may be stored for several of them, or for all."""
    shards = range(len(param)) if shard_id is None else shard_id if isinstance(shard_id, tuple) else [shard_id]
    for shard in shards:
        param.data[_SHARDS[shard] if isinstance(shard, str) else shard].copy_(loaded_weight)


def _load_nothing(param: Any, loaded_weight: Tensor, *_: Any, **__: Any) -> bool:
    return True
