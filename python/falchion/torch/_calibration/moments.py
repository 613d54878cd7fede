"""Gathers the Hessians of a block's layers from the inputs that they are called with."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from falchion._backends.torch.activations import activated
from falchion._ops.formats import GPT_OSS_LIMIT
from falchion._ops.tensors import Tensor
from falchion.torch._calibration.feedback import Moments
from falchion.torch._probes import arguments_of
from falchion.torch._recognition import Layer, Module


@dataclass
class _Input:
    """One tensor, and the linear layers that have read it, as q, k and v do."""

    tensor: Tensor
    version: int
    hessian: Tensor
    tokens: int
    readers: list[Module] = field(default_factory=list)


class Recorder:
    """`mask` says which tokens of the present batch are not padding.

    All experts' Hessians may not fit in memory, so it is their inputs that are kept.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.mask: Tensor | None = None
        self._layers = {layer.module: layer for layer in layers}
        self._latest: _Input | None = None
        self._sums: dict[tuple[Module, ...], tuple[Tensor, int]] = {}
        self._routed: dict[Module, list[Sequence[Tensor]]] = {}

    def observe(self, module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if (layer := self._layers.get(module)) is None:
            return
        x, *routes = *args, *(kwargs[name] for name in arguments_of(module)[len(args) :] if name in kwargs)
        if layer.kind == "experts":
            routed = map(self._unpadded, (x, *routes)) if routes else _runs_of_rows(x, len(_stack(layer, "down")))
            self._routed.setdefault(module, []).append([each.clone() for each in routed])
            return
        version = 0 if x.is_inference() else x._version
        if not (self._latest and self._latest.tensor is x and self._latest.version == version):
            self._add_latest()
            rows = self._unpadded(x)
            self._latest = _Input(x, version, _hessian(rows), len(rows))
        self._latest.readers.append(module)

    def linear_layers(self) -> Iterator[tuple[list[Layer], Moments]]:
        """Those that have had the same inputs come together."""
        self._add_latest()
        alike: dict[object, list[Layer]] = {}
        for layer in (each for each in self._layers.values() if each.kind == "linear"):
            sums = tuple(readers for readers in self._sums if layer.module in readers)
            alike.setdefault(sums or layer.module, []).append(layer)
        for layers in alike.values():
            weight = _stack(layers[0], "weight")
            parts = [sums for readers, sums in self._sums.items() if layers[0].module in readers]
            hessians, tokens = zip(*parts or [(_hessian(weight[:0]), 0)], strict=True)
            yield layers, Moments(functools.reduce(torch.add, hessians).to(weight.device)[None], [sum(tokens)])

    def experts(self, layer: Layer, name: str, which: range) -> Moments:
        """For `gate_up` or `down`. A token counts by the weight that its router gave the expert."""
        like = _stack(layer, name)
        hessians, tokens = like.new_zeros(len(which), *like.shape[-1:] * 2, dtype=torch.float32), [0] * len(which)
        if len(batches := self._routed.get(layer.module, [])) > 1:
            batches[:] = [[torch.cat(parts) for parts in zip(*batches, strict=True)]]
        for x, ids, shares in ([each.to(like.device) for each in batch] for batch in batches):
            for at, expert in enumerate(which):
                rows, slots = ((ids == expert) & (shares != 0)).nonzero(as_tuple=True)
                inputs = x[rows] if name == "gate_up" else _hidden(layer, expert, x[rows])
                hessians[at], tokens[at] = _hessian(inputs * shares[rows, slots, None].to(x.dtype)), len(rows)
        return Moments(hessians, tokens)

    def _add_latest(self) -> None:
        if latest := self._latest:
            before, tokens = self._sums.get(readers := tuple(latest.readers), (0, 0))
            self._sums[readers], self._latest = (latest.hessian.add_(before), tokens + latest.tokens), None

    def _unpadded(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if self.mask is None or x.shape[:-1] not in (self.mask.shape, (self.mask.numel(),)):
            return rows
        return rows[self.mask.flatten().to(x.device)]


def _hessian(rows: Tensor) -> Tensor:
    if rows.is_cuda and rows.itemsize == 2 and len(rows):  # on the tensor cores, whose products are exact
        return torch.mm(rows.mT, rows, out_dtype=torch.float32)
    rows = rows.float()
    with torch.autocast(rows.device.type, enabled=False):
        return rows.mT @ rows


def _runs_of_rows(x: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Llama 4 gives each expert a copy of every token, already weighted, and so mostly zero."""
    x = x.reshape(experts, -1, x.shape[-1])
    ids, rows = x.any(2).nonzero(as_tuple=True)
    return x[ids, rows], ids[:, None], x.new_ones(len(ids), 1)


def _stack(layer: Layer, name: str, expert: Any = ...) -> Tensor:
    """Our parameter `name`, or one expert's share of it. Without one, its rows may be in any order."""
    key, source = next(((key, each) for key, each in layer.sources.items() if each.name == name), (name, None))
    held = getattr(layer.module, key, None)
    if held is None or source is None:
        return held if held is None or held.ndim == 1 else held[expert]
    return (source._replace(halves=False) if expert is ... else source).arranged(held[expert])


def _hidden(layer: Layer, expert: int, x: Tensor) -> Tensor:
    """What the expert's second product reads."""
    settings = vars(layer.module) | layer.settings
    z = x @ _stack(layer, "gate_up", expert).to(x.dtype).mT
    if (bias := _stack(layer, "gate_up_bias", expert)) is not None:
        z += bias
    if settings["activation"]:
        return activated(z, settings["activation"], settings.get("swiglu_limit", GPT_OSS_LIMIT))
    if settings.get("_halves"):
        z = torch.cat((z[:, 0::2], z[:, 1::2]), 1)
    return (
        settings["_gate"](layer.module, z) if "_gate" in settings else getattr(layer.module, "act_fn", torch.clone)(z)
    )
