"""What `falchion quantize` does with each tensor, and how that is decided when there are only names to go by."""

import fnmatch
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from falchion.checkpoints._compressed import HEAD, Written, block_of
from falchion.checkpoints._files import Entry
from falchion.checkpoints._reader import Checkpoint
from falchion.checkpoints._rounding import Matrix

# Only names tell a linear layer from an embedding or a router, so a matrix with an unknown name is left alone.
_PROJECTION = re.compile(r"(?!.*router).*\.\d+\.(.*\.)?(\w*proj\w*|w[123qkvo]|fc[12]|dense\w*|query_key_value|qkv)")
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.")
# These read the result of their siblings. The others read their parent's input, and so a server may fuse them.
_READS_A_RESULT = re.compile(
    r"(o|out|output|down|c|\w+_b)_proj|o|wo|w2|out|output|proj|dense|dense_4h_to_h|(fc|linear_?|linear_fc|lin)2|fc_out"
)
_FUSED = tuple(
    map(re.compile, (r"[qkv]_proj|w[qkv]", r"(gate|up)_proj", r"w[13]", r"q_a_proj|kv_a_proj_with_mqa", r"in_proj_\w+"))
)


@dataclass
class Plan:
    """Tensors that no matrix comes from are copied."""

    quantized: list[Matrix] = field(default_factory=list)
    split: list[Matrix] = field(default_factory=list)
    """Experts that stay dense, but are written one by one."""
    layers: list[Written] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)
    """The reason for each layer that is not quantized."""
    uncast: set[str] = field(default_factory=set)
    """Dense tensors that transformers does not cast to the model's type when the checkpoint is quantized."""


def plan_by_names(checkpoint: Checkpoint, format: str, ignore: Sequence[str]) -> Plan:
    plan, block = Plan(), block_of(format)
    shapes = {name: checkpoint.header(name).shape for name in checkpoint.names()}
    layers = [name.removesuffix(".weight") for name in shapes if name.endswith(".weight") and len(shapes[name]) == 2]
    ignored = matching(ignore, {layer: [layer] for layer in layers})
    for layer in layers:
        header = checkpoint.header(f"{layer}.weight")
        if layer in ignored:
            plan.kept[layer] = "matches an ignore pattern"
        elif not _PROJECTION.fullmatch(layer):
            plan.kept[layer] = "not a projection"
        elif 0 in header.shape or (isinstance(header, Entry) and not header.is_float):
            plan.kept[layer] = (
                "empty" if 0 in header.shape else f"stored as {checkpoint.entry(f'{layer}.weight').dtype}"
            )
        elif header.shape[1] % block:
            plan.kept[layer] = f"K is not a multiple of {block}"
    one_product = {layer: found[1] if (found := _EXPERT.match(layer)) else _fused(layer) for layer in layers}
    plan.kept |= left_with_partners(one_product, plan.kept)
    for layer in layers:
        plan.layers.append(Written((layer,), None if layer in plan.kept else format))
        if layer not in plan.kept:
            stored = f"{layer}.weight"
            plan.quantized.append(Matrix(layer, stored, sharing_an_input(layer, shapes[stored][1])))
    plan.layers.append(Written((HEAD,)))
    plan.kept |= {name: "a stack of experts" for name, shape in shapes.items() if "experts" in name and len(shape) == 3}
    return plan


def sharing_an_input(layer: str, k: int) -> Hashable:
    """The same for the linear layers of one module that read its input, which a server may fuse."""
    parent, _, leaf = layer.rpartition(".")
    return layer if leaf.isdigit() or _READS_A_RESULT.fullmatch(leaf) else (parent, k)


def left_with_partners(groups: Mapping[str, Hashable], left: Collection[str]) -> dict[str, str]:
    """A server runs a group of layers as one product, in one format. So one that is left takes the others with it."""
    partners = {group: layer for layer, group in reversed(list(groups.items())) if layer in left}
    return {
        layer: f"servers fuse it with {partners[group]}"
        for layer, group in groups.items()
        if group in partners and layer not in left
    }


def matching(patterns: Sequence[str], layers: Mapping[str, Sequence[str]]) -> set[str]:
    """The layers that have a name which matches, or which is inside a module that does.

    `re:` starts a regular expression, as in compressed-tensors. A wildcard pattern may leave out leading levels.
    """
    matched: set[str] = set()
    for pattern in patterns:
        if pattern.startswith("re:"):
            try:
                expression = re.compile(pattern.removeprefix("re:"))
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"the ignore pattern {pattern!r} is no regular expression: {error}") from error
        else:
            expression = re.compile(rf"(.*\.)?({fnmatch.translate(pattern)}|{fnmatch.translate(f'{pattern}.*')})")
        found = {layer for layer, names in layers.items() if any(map(expression.match, names))}
        if not found and not expression.match(HEAD):
            example = f", whose names are like {list(layers)[len(layers) // 2]}" if layers else ""
            raise ValueError(f"the ignore pattern {pattern!r} matches none of the layers{example}")
        matched |= found
    return matched


def _fused(layer: str) -> Hashable:
    parent, _, leaf = layer.rpartition(".")
    return parent, next((pattern for pattern in _FUSED if pattern.fullmatch(leaf)), leaf)
