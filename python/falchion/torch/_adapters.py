"""Shows PEFT a model's experts under the names and in the layouts that they had before they became Falchion's.

So an adapter that was trained on the dense experts loads, and one that is trained on ours loads into the dense model.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from falchion._ops.tensors import Tensor
from falchion.torch._modules import Experts
from falchion.torch._source import Source
from falchion.torch._weight import PackedTensor

_aten = torch.ops.aten


class SwappedExperts(Experts):
    """PEFT finds a parameter by its name, and parametrizes it for the time of each call."""

    _parametrized: frozenset[str] = frozenset()

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Any:
        ours = super().named_parameters(prefix, recurse, remove_duplicate)
        # PEFT has no hook for this, and any other caller would look the names up in `_parameters`.
        if recurse or prefix or not sys._getframe(1).f_globals.get("__name__", "").startswith("peft."):
            return ours
        return iter([*ours, *((key, self._parameters[source.name]) for key, source in self._matrices())])

    def __delattr__(self, name: str) -> None:
        """A parametrization takes its tensor out of the module, and `register_buffer` is how it gives it back."""
        if name in self._buffers and name in (self._sources or {}):
            self._parametrized |= {name}
        super().__delattr__(name)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._parametrized -= {name}
        if not isinstance(tensor, _StandIn):
            super().register_buffer(name, tensor, persistent)

    def _matrices(self) -> Iterator[tuple[str, Source]]:
        return ((key, source) for key, source in (self._sources or {}).items() if not source.is_bias)

    def _weights(self) -> tuple[Tensor, Tensor]:
        if not self._parametrized:
            return self.gate_up, self.down
        adapted = {
            source.name: source.arranged(getattr(self, key)).contiguous()
            for key, source in self._matrices()
            if key in self._parametrized
        }
        return adapted.get("gate_up", self.gate_up), adapted.get("down", self.down)


def _old_name(key: str) -> property:
    def stand_in(module: SwappedExperts) -> Tensor:
        if (source := (module._sources or {}).get(key)) is None or key in module._parametrized:
            raise AttributeError(key)
        module._buffers[key] = None  # only a parameter or a buffer can be parametrized, and this one is never listed
        return _StandIn(module, source)

    return property(stand_in)


for _key in "gate_up_proj", "up_proj", "down_proj":
    setattr(SwappedExperts, _key, _old_name(_key))


class _StandIn(torch.Tensor):  # type: ignore[misc]
    """One of a module's weights as `source` laid it out. It has no memory, and a write reaches the weight."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    _module: SwappedExperts
    _source: Source

    def __new__(cls, module: SwappedExperts, source: Source) -> "_StandIn":
        ours = module._parameters[source.name]
        with torch.inference_mode(False):
            self = torch.Tensor._make_wrapper_subclass(cls, source.shape(ours), dtype=ours.dtype, device=ours.device)
        self._module, self._source = module, source
        return self  # type: ignore[no-any-return]

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self, **_: Any) -> str:
        return repr(self._values())

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, _StandIn):
            self._module._parameters[self._source.name].data.copy_(self._source.arranged(values))

    def _values(self) -> Tensor:
        ours = self._module._parameters[self._source.name]
        return self._source.restored(ours.dequantize() if isinstance(ours, PackedTensor) else ours.detach())

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        first = args[0]
        if op in (_aten.detach.default, _aten.alias.default):
            return _StandIn(first._module, first._source)
        if op.overloadpacket is _aten.set_ and isinstance(args[1], _StandIn):  # as a parametrization begins
            return first
        dense_args, dense_kwargs = tree_map_only(_StandIn, _StandIn._values, (args, kwargs or {}))
        result = op(*dense_args, **dense_kwargs)
        if isinstance(first, _StandIn) and op._schema.is_mutable:
            first.data = dense_args[0]
            return first
        return result
