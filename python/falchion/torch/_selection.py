"""Which layers of a transformers model are quantized, and the matrices that each is quantized as."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from falchion._ops.tensors import Tensor
from falchion.checkpoints._compressed import block_of, is_packed
from falchion.checkpoints._plan import left_with_partners, matching
from falchion.checkpoints._rounding import Matrix
from falchion.checkpoints._schemes import COMPRESSED
from falchion.torch._fusion import fused_groups, heads
from falchion.torch._hollow import initialized_by_name
from falchion.torch._placement import ByExpert, Conversions
from falchion.torch._recognition import HEAD, IGNORED, TIED, Layer, Module, recognise
from falchion.torch._source import Source
from falchion.torch._stacking import stack_experts

GPT_OSS_ATTENTION = "gpt-oss's layout has only the experts in mxfp4"


def select(
    model: Module,
    format: str | None,
    ignore: Sequence[str],
    *,
    for_servers: bool,
    other_names: Mapping[str, Sequence[str]] | None = None,
) -> list[Layer]:
    """`quantize_`'s layers, less the heads and those that are ignored by a name of theirs.

    `for_servers` also leaves what compressed-tensors cannot hold, and layers that are fused with one that is left.
    """
    layers, conversions = recognise(model, format), Conversions(model)
    weighty = [layer for layer in layers if any(each.ndim > 1 for each in layer.module.parameters(recurse=False))]
    names = {layer.name: [*layer.names, *(other_names or {}).get(layer.name, ())] for layer in weighty}
    for layer in (each for each in weighty if each.kind == "experts"):
        for key in layer.matrices:
            names[layer.name] += conversions.by_expert(f"{layer.name}.{key}").layers(len(getattr(layer.module, key)))
    ignored, outputs = matching(ignore, names), heads(model)
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    block = block_of(format) if for_servers and format in COMPRESSED else 1

    for layer in (each for each in weighty if each.reason is None):
        parameters = [f"{layer.name}.{key}" for key in layer.matrices]
        if layer.name in ignored:
            layer.reason = IGNORED
        elif layer.module in outputs:
            layer.reason = HEAD
        elif tied.intersection(parameters):  # a model that is being loaded is not tied yet
            layer.reason = TIED
        elif any(0 in shape for shape in shapes_of(layer).values()):
            layer.reason = "empty"
        elif for_servers and (model.config.model_type, format, layer.kind) == ("gpt_oss", "mxfp4", "linear"):
            layer.reason = GPT_OSS_ATTENTION
        elif any(shape[-1] % block for shape in shapes_of(layer).values()):
            layer.reason = f"K is not a multiple of {block}"
        elif for_servers and any(map(conversions.rearranges, parameters)):
            layer.reason = "transformers rearranges it as it loads"
    if for_servers and format in COMPRESSED and is_packed(format):
        _leave_for_transformers(model, [layer for layer in weighty if layer.reason is None])
    if for_servers:
        left = {layer.name for layer in weighty if layer.reason}
        partners = left_with_partners(fused_groups(model, layers), left)
        for layer in weighty:
            layer.reason = layer.reason or partners.get(layer.name)
    return layers


def _leave_for_transformers(model: Module, taken: Sequence[Layer]) -> None:
    """Layers that would keep it from loading the model, such as a vision tower's, unless they are most of it."""
    sizes = {layer.name: sum(map(math.prod, shapes_of(layer).values())) for layer in taken}
    by_name = initialized_by_name(model) & sizes.keys()
    if 2 * sum(sizes[name] for name in by_name) < sum(sizes.values()):
        for layer in (each for each in taken if each.name in by_name):
            layer.reason = "transformers cannot load it in 4 bits"


def shapes_of(layer: Layer) -> dict[str, tuple[int, ...]]:
    return {key: source.shape(getattr(layer.module, key)) for key, source in layer.matrices.items()}


@dataclass(frozen=True)
class Weight:
    """The matrices of one parameter. A stack has those of each of its `experts` in turn."""

    matrices: list[Matrix]
    experts: int | None = None

    def joined(self, load: Callable[[Matrix], Tensor]) -> Tensor:
        """In our layout."""
        if self.experts is None:
            return load(self.matrices[0])
        return stack_experts(map(load, self.matrices), self.experts, len(self.matrices) // self.experts)


def stored_apart(names: ByExpert, experts: int) -> Weight:
    """An expert's gate and up have one global scale, here and below."""
    turns, layers = len(names.leaves), enumerate(names.layers(experts))
    return Weight([Matrix(name, f"{name}.weight", (names, at // turns)) for at, name in layers], experts)


def stored_stacked(stored: str, source: Source, names: ByExpert, experts: int) -> Weight:
    turns, layers = len(names.leaves), enumerate(names.layers(experts))
    cuts = ((name, *divmod(at, turns)) for at, name in layers)
    matrices = [
        Matrix(name, stored, (names, expert), partial(_cut, source, expert, turn, turns)) for name, expert, turn in cuts
    ]
    return Weight(matrices, experts)


def stored_whole(name: str, stored: str, source: Source, group: Hashable | None, scale_dtype: Any = None) -> Weight:
    cut = source.arranged if source.transposed or source.halves else None
    return Weight([Matrix(name, stored, group, cut, scale_dtype)])


def _cut(source: Source, expert: int, turn: int, turns: int, stack: Tensor) -> Tensor:
    matrix = stack[expert].mT if source.transposed else stack[expert]
    return matrix.chunk(turns)[turn] if source.halves else matrix[turn::turns]
