"""Lets accelerate offload Falchion's modules, to the CPU or to disk.

Its hook asks a mapping for each parameter by name before a call. But what was stored is the module's state, in which a
quantized weight is several tensors, and a dense one may have the name and layout of the module that this one was.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from falchion._ops.tensors import Tensor
from falchion.torch._linked import unlinked
from falchion.torch._weight import PackedTensor


class Restored(Mapping[str, Tensor]):
    """A module's parameters, each made from `stored` when it is asked for."""

    def __init__(self, module: Any, stored: Mapping[str, Tensor], device: Any) -> None:
        self._module, self._stored, self._device = module, stored, device

    def __getitem__(self, name: str) -> Tensor:
        held = self._module._parameters.get(name)
        key, source = next(((k, s) for k, s in (self._module._sources or {}).items() if s.name == name), (name, None))
        if isinstance(held, PackedTensor):
            return self._packed(name, key, held)
        if source is None or (theirs := self._stored.get(key)) is None:
            return self._stored[name]
        return source.arranged(unlinked(theirs)).contiguous()

    def __iter__(self) -> Iterator[str]:
        return (name for name, parameter in self._module._parameters.items() if parameter is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _packed(self, name: str, old_name: str, hollow: PackedTensor) -> PackedTensor:
        """It was stored taken `apart`, whole, or as entries of a state, which are packed on the device."""
        parts, context = hollow.__tensor_flatten__()
        if found := {part: each for part in parts if (each := self._stored.get(f"{old_name}.{part}")) is not None}:
            # A tensor that is mapped from a file may start at any byte.
            aligned = {part: each.clone() if each.data_ptr() % 16 else each for part, each in found.items()}
            return PackedTensor.__tensor_unflatten__(aligned, context)
        entries = {key: self._stored.get(key) for key in (*self._module._keys_of(name), old_name)}
        if whole := [each for each in entries.values() if isinstance(each, PackedTensor)]:
            return whole[0]
        state = {key: each.to(self._device) for key, each in entries.items() if each is not None}
        return PackedTensor(self._module._weight_from(state, name), hollow.dtype)


def apart(name: str, weight: PackedTensor) -> dict[str, Tensor]:
    """Plain tensors that hold it in the packed layout, for a folder that lasts no longer than the model."""
    return {f"{name}.{part}": getattr(weight, part) for part in weight.__tensor_flatten__()[0]}


def serve_hook(module: Any) -> None:
    """Has the hook that offloads `module`, if one does, read through `Restored`."""
    for hook in _offloading_hooks(module):
        if not isinstance(hook.weights_map, Restored):
            hook.weights_map = Restored(module, hook.weights_map, hook.execution_device)
        for key, source in (module._sources or {}).items():  # where the parameters go when the hook is removed
            if key in hook.original_devices:
                hook.original_devices[source.name] = hook.original_devices.pop(key)


def parameter_of(module: Any, name: str) -> Tensor:
    """With its values, even if it is offloaded."""
    parameter = getattr(module, name)
    return next((hook.weights_map[name] for hook in _offloading_hooks(module) if parameter.is_meta), parameter)


def _offloading_hooks(module: Any) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]
