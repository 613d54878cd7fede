"""Which parameter of a transformers model each stored tensor belongs to, by transformers' own rules of conversion."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from falchion.checkpoints._files import CONFIG, FLOATS
from falchion.checkpoints._reader import Checkpoint
from falchion.torch._hollow import blaming, hollow_model, model_classes, relatives
from falchion.torch._recognition import Module, recognise
from falchion.torch._source import Source

_ONE_EXPERT = re.compile(r"(.*)\.(\d+)\.(\w+)\.weight")
_EVERY_EXPERT = re.compile(r".*\*\.(\w+)\.weight")
_USUAL_LEAVES = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class ByExpert:
    """The names of a stack that is stored as a matrix for each expert, or as one for its gate and one for its up."""

    module: str
    leaves: tuple[str, ...]

    def layers(self, experts: int) -> Iterator[str]:
        return (f"{self.module}.{expert}.{leaf}" for expert in range(experts) for leaf in self.leaves)


class Conversions:
    """What transformers does to a model's tensors as it loads them."""

    def __init__(self, model: Module, key_mapping: Mapping[str, str] | None = None) -> None:
        self.all = get_model_conversion_mapping(model, key_mapping)
        self.renamings = [each for each in self.all if isinstance(each, loading.WeightRenaming)]
        self.converters = [each for each in self.all if isinstance(each, loading.WeightConverter)]
        used = getattr(model, "_weight_conversions", None)
        if used is None:  # it was not loaded, or not yet
            used = [each for each in self.renamings if not isinstance(each, loading.PrefixChange)]
        self._undone = [each.reverse_transform() for each in used[::-1] if isinstance(each, loading.WeightRenaming)]

    def saved_name(self, module: str) -> str:
        """In what `save_pretrained` writes."""
        name, _ = loading.rename_source_key(f"{module}.weight", self._undone, [], reverse=True)
        return str(name).removesuffix(".weight")

    def joins(self, parameter: str) -> ByExpert | None:
        """The names that it would join into this stack of experts."""
        for converter in filter(_leaves_of, self.converters):
            source, target = (_plain(each[0]) for each in (converter.source_patterns, converter.target_patterns))
            if parameter.endswith(target):
                return ByExpert(parameter.removesuffix(target) + source.partition(".*.")[0], _leaves_of(converter))
        return None

    def by_expert(self, parameter: str) -> ByExpert:
        module, _, key = parameter.rpartition(".")
        return self.joins(parameter) or ByExpert(module, _USUAL_LEAVES[key])

    def rearranges(self, parameter: str) -> bool:
        """Whether it cuts, joins or permutes other tensors to make this one, in some way of its own."""
        others = (each for each in self.converters if not (_leaves_of(each) or _may_transpose(each)))
        return any(each.reverse_transform().rename_source_key(parameter)[1] for each in others)


class Placement:
    """`missing`, `misshapen` and `extra` have an error for each such tensor, by its name."""

    def __init__(self, model: Module, checkpoint: Checkpoint, key_mapping: Mapping[str, str] | None = None) -> None:
        self.model, self.checkpoint, self.conversions = model, checkpoint, Conversions(model, key_mapping)
        self.parameters = model.state_dict(keep_vars=True)
        self.whole: dict[str, str] = {}
        """The stored name of each parameter that is one tensor."""
        self.by_expert: dict[str, ByExpert] = {}
        self.rearranged: dict[str, set[str]] = {}
        """The tensors from which transformers makes each of the other parameters."""
        self.sources = {
            f"{name}.{key}": source
            for layer in recognise(model, None)
            for name in layer.names
            for key, source in layer.matrices.items()
        }
        self._transposing: set[str] = set()
        self._names = set(checkpoint.names())
        self.missing: dict[str, ValueError] = {}
        self.misshapen: dict[str, ValueError] = {}
        renamed = {name: self._place(name) for name in checkpoint.names()}
        self._check_shapes()
        self.extra = self._check_names(renamed)

    def stored(self, parameter: str) -> list[str]:
        """A stack has each expert's tensors in turn."""
        if parameter in self.by_expert:
            return [f"{layer}.weight" for layer in self.by_expert[parameter].layers(len(self.parameters[parameter]))]
        return [self.whole[parameter]] if parameter in self.whole else []

    def source(self, parameter: str) -> Source:
        """How the parameter is laid out in the model."""
        usual = Source(parameter, halves=parameter in self.by_expert and len(self.by_expert[parameter].leaves) > 1)
        return self.sources.get(parameter, usual)

    def stored_source(self, parameter: str) -> Source:
        """How a whole one is laid out in the checkpoint. Codes always have their blocks along the last axis."""
        source, name = self.source(parameter), self.whole[parameter]
        if self.checkpoint.format_of(name):
            return source._replace(transposed=False)
        turned = name in self._transposing and self.checkpoint.header(name).shape != self.parameters[parameter].shape
        return source._replace(transposed=source.transposed != turned)

    def _renamed(self, name: str) -> tuple[str, Any]:
        """The name in the model, and the converter that makes it."""
        rules, known = self.conversions, (self.model.base_model_prefix, self.parameters)
        renamed, pattern = loading.rename_source_key(name, rules.renamings, rules.converters, *known)
        if renamed not in self.parameters and name in self.parameters:
            return name, None
        return renamed, next((each for each in rules.converters if pattern in each.source_patterns), None)

    def _place(self, name: str) -> str:
        parameter, converter = self._renamed(name)
        expert = _ONE_EXPERT.fullmatch(name)
        if parameter not in self.parameters:
            for key, leaves in _USUAL_LEAVES.items():  # transformers cannot join these, but servers want them apart
                is_one = expert and parameter.split(".")[-2] in leaves
                if expert and is_one and (stack := self._renamed(f"{expert[1]}.{key}")[0]) in self.sources:
                    stored = tuple(self._stored_leaf(f"{expert[1]}.{expert[2]}", leaf) for leaf in leaves)
                    self.by_expert.setdefault(stack, ByExpert(expert[1], stored))
        elif converter is None or _may_transpose(converter):
            self.whole.setdefault(parameter, name)
            self._transposing.update([name] if converter else [])
        elif expert and (leaves := _leaves_of(converter)):
            self.by_expert.setdefault(parameter, ByExpert(expert[1], leaves))
        else:
            for target in converter.target_patterns:
                self.rearranged.setdefault(parameter.replace(converter.target_patterns[0], target), set()).add(name)
        return parameter

    def _stored_leaf(self, expert: str, leaf: str) -> str:
        """In saving, a rule that is meant for another layer may rename an expert's matrix too."""
        renamed = self.conversions.saved_name(f"{expert}.{leaf}").rpartition(".")[2]
        return renamed if f"{expert}.{renamed}.weight" in self._names else leaf

    def _check_shapes(self) -> None:
        for parameter in self.whole | self.by_expert:
            held = self.parameters[parameter]
            shape = self.source(parameter).shape(held)
            if parameter in self.by_expert:
                layers = self.by_expert[parameter].layers(len(held))
                if absent := next((name for layer in layers if (name := f"{layer}.weight") not in self._names), None):
                    self.missing[absent] = self._absence(absent)
                    del self.by_expert[parameter]
                    continue
                shape = shape[1] // len(self.by_expert[parameter].leaves), shape[2]
            elif self.stored_source(parameter).transposed:
                shape = *shape[:-2], shape[-1], shape[-2]
            for name in self.stored(parameter):
                found, entry = self.checkpoint.header(name), self.checkpoint.entry(name)
                if found.shape != shape:
                    self.misshapen[name] = entry.error(f"has shape {found.shape}, but {CONFIG} needs {shape}")
                elif found is entry and held.is_floating_point() and entry.dtype not in FLOATS:
                    self.misshapen[name] = entry.error(f"must be F32, F16 or BF16, but is {entry.dtype}")

    def _check_names(self, renamed: Mapping[str, str]) -> dict[str, ValueError]:
        placed = self.whole.keys() | self.by_expert.keys() | self.rearranged.keys()
        used = {name for each in placed for name in (*self.stored(each), *self.rearranged.get(each, ()))}
        filled = {id(self.parameters[name]) for name in placed if name in self.parameters}  # and what is tied to them
        # The model says which of these are harmless, such as layers for speculative decoding.
        names = SimpleNamespace(
            missing_keys={name for name, tensor in self.parameters.items() if id(tensor) not in filled},
            unexpected_keys={renamed[name] for name in renamed.keys() - used},
        )
        self.model._adjust_missing_and_unexpected_keys(names)
        self.missing |= {name: self._absence(name) for name in self.parameters if name in names.missing_keys}
        cause = f"has no place in the {self.model.config.model_type} model of {CONFIG}"
        extra = (name for name in renamed if name not in used and renamed[name] in names.unexpected_keys)
        return {name: self.checkpoint.error(name, cause) for name in extra if not self.checkpoint.is_idle_bias(name)}

    def _absence(self, name: str) -> ValueError:
        return ValueError(f"{name} is in no file of {self.checkpoint.folder}, but {CONFIG} needs it")


def place(checkpoint: Checkpoint, config: Any, dtype: Any, key_mapping: Mapping[str, str] | None = None) -> Placement:
    """In a hollow model of the class that the checkpoint holds."""

    def within(model_class: Any) -> Placement:
        with blaming(f"{checkpoint.folder / CONFIG} describes no {config.model_type} model"):
            model = hollow_model(model_class, config, dtype)
        return Placement(model, checkpoint, key_mapping)

    tried = []
    for model_class in model_classes(config):
        tried.append(placement := within(model_class))
        if not (placement.missing or placement.extra):
            return placement
    placement = min(tried, key=lambda each: len(each.missing) + len(each.extra))
    for model_class in relatives(config):
        if placement.extra and not placement.missing and model_class is not type(placement.model):
            unplaced = within(model_class).extra
            placement.extra = {name: error for name, error in placement.extra.items() if name in unplaced}
    return placement


def _plain(pattern: str) -> str:
    return pattern.replace("\\", "").strip("^$")


def _leaves_of(converter: Any) -> tuple[str, ...]:
    """The names of an expert's matrices, if it stacks those and puts the rows of one under the other's."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    found = [_EVERY_EXPERT.fullmatch(_plain(pattern)) for pattern in converter.source_patterns]
    stacks = steps == [(loading.MergeModulelist, 0), (loading.Concatenate, 1)][: len(found)] and len(found) <= 2
    return tuple(each[1] for each in found if each) if stacks and all(found) else ()


def _may_transpose(converter: Any) -> bool:
    return all(isinstance(step, loading.Transpose) and step.check_dims for step in converter.operations)
