"""How a module moves, saves and loads its packed weights. Its state holds them in the plain layouts."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from falchion._ops.packed import PackedWeight, check_same_layout, pack, unpack_plain
from falchion._ops.quantized import QuantizedTensor, dequantize
from falchion._ops.tensors import Tensor
from falchion.torch._linked import Linked, unlinked
from falchion.torch._offloading import serve_hook
from falchion.torch._source import Source
from falchion.torch._weight import WIDE, PackedTensor

# What follows a weight's name in the key of each part. The first three are ModelOpt's.
_SUFFIXES = {
    "data": "",
    "scale": "_scale",
    "global_scale": "_scale_2",
    "zero_point": "_zero_point",
    "columns": "_columns",
}


class PackedModule(torch.nn.Module):  # type: ignore[misc]
    precision = "exact"
    _split: Any = None
    """Set by a parallel style."""
    _sources: Mapping[str, Source] | None = None
    """The parameters of the module that this one was, unless that was a plain `nn.Linear`. While its weights are dense,
    its state has their names and layouts."""

    def _packed(self) -> dict[str, PackedTensor]:
        return {name: value for name, value in self._parameters.items() if isinstance(value, PackedTensor)}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_hf_hook":
            serve_hook(self)

    def _keys_of(self, name: str) -> list[str]:
        return list(_keys(name, self._parameters[name]).values())

    def _weight_from(self, state: dict[str, Any], name: str) -> QuantizedTensor:
        return _checked(name, self._parameters[name], _taken(state, name), True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """0.1.0 pickled packed weights as plain attributes."""
        super().__setstate__(state)
        packed = {name: self.__dict__.pop(name) for name, value in state.items() if isinstance(value, PackedWeight)}
        dtype = dtype_beside(*self._parameters.values())
        self._parameters: dict[str, Any] = {
            name: PackedTensor(w, dtype) for name, w in packed.items()
        } | self._parameters

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """PyTorch's own way with a tensor subclass fails once the module has been compiled."""
        packed = {name: _applied(w, fn) for name, w in self._packed().items()}
        self._parameters.update(dict.fromkeys(packed))
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(packed)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        own: dict[str, Tensor] = {}
        super()._save_to_state_dict(own, "", keep_vars)
        packed = self._packed()
        with torch.inference_mode(False):  # where a tensor has no version, by which a write is noticed
            for name, w in packed.items():
                del own[name]
                q = unpack_plain(w.packed)
                for part, key in _keys(prefix + name, w).items():
                    write = functools.partial(_write_part, weakref.ref(self), name, part)
                    destination[key] = Linked.of(_stored(getattr(q, part)), write)
            for key, source in ({} if packed else self._sources or {}).items():
                ours = own.pop(source.name).detach()
                write = functools.partial(_write_dense, ours, source)
                destination[prefix + key] = Linked.of(source.restored(ours).contiguous().clone(), write)
        destination.update({prefix + key: value for key, value in own.items()})

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As PyTorch's, which would find wrong keys only after it had written the others."""
        keys = {key for name, w in self._packed().items() for key in _keys(name, w).values()}
        keys.update(name for name, _ in self.named_parameters(recurse=False))
        if strict and not (self._modules or self._buffers or self._sources) and keys != set(state_dict):
            raise RuntimeError(
                f"load_state_dict: {type(self).__name__} has the keys {sorted(keys)}, "
                f"but the state dict has {sorted(state_dict)}"
            )
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        assign, rest = local_metadata.get("assign_to_params_buffers", False), dict(state_dict)
        try:
            dense = self._dense_entries(rest, prefix, assign)
            quantized = self._quantized_entries(rest, prefix, assign, dense, missing_keys)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"load_state_dict: {error}")
            return
        for name, q in quantized.items():
            w = self._parameters[name]
            if assign:
                self._parameters[name] = PackedTensor(q, w.dtype)
            else:
                pack(q._map(operator.methodcaller("to", w.device)), out=w.packed)
        for name, values in dense.items():
            if isinstance(w := self._parameters[name], PackedTensor):
                room = torch.empty(w.shape, dtype=w.dtype, device="meta" if assign else w.device)
                self._parameters[name] = torch.nn.Parameter(room, requires_grad=False)
            rest[prefix + name] = values
        packed = self._packed()
        self._parameters.update(dict.fromkeys(packed))
        try:
            super()._load_from_state_dict(
                rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        finally:
            self._parameters.update(packed)

    def _dense_entries(self, state: dict[str, Any], prefix: str, assign: bool) -> dict[str, Tensor]:
        """Takes out the state of the module that this one was, which 0.1.0 saved where it left a layer dense."""
        sources = self._sources or {}
        if not all(prefix + key in state and prefix + key + "_scale" not in state for key in sources):
            return {}
        found = {}
        for key, source in sources.items():
            stored, ours = unlinked(state.pop(prefix + key)), self._parameters[source.name]
            shape = source.shape(ours)
            if not (torch.is_tensor(stored) and stored.is_floating_point() and stored.shape == shape):
                raise ValueError(
                    f"{prefix}{key} has no scale, so must be dense and {shape}, but is {_describe(stored)}"
                )
            if ours.is_meta and not assign:
                raise ValueError(f"{prefix}{key} is on the meta device, where it loads only with assign=True")
            found[source.name] = source.arranged(stored if stored.dtype in WIDE else stored.to(ours.dtype)).contiguous()
        return found

    def _quantized_entries(
        self, state: dict[str, Any], prefix: str, assign: bool, dense: Mapping[str, Tensor], missing: list[str]
    ) -> dict[str, QuantizedTensor]:
        """Takes out the entries of the packed weights, and checks those of the other parameters."""
        found = {}
        for name, parameter in self._parameters.items():
            key = prefix + name
            if parameter is None or name in dense:
                continue
            if isinstance(parameter, PackedTensor):
                if parts := _taken(state, key):
                    found[name] = _checked(key, parameter, parts, assign)
                else:
                    missing.extend(_keys(key, parameter).values())
            elif key + "_scale" in state:
                raise ValueError(f"{key} is dense in the module, but quantized in the state dict")
            elif key in state and getattr(state[key], "shape", None) != parameter.shape:
                raise ValueError(f"{key} must have shape {tuple(parameter.shape)}, but is {_describe(state[key])}")
        return found


def _entry(key: str) -> property:
    def read(module: PackedModule) -> Tensor:
        state: dict[str, Tensor] = {}
        module._save_to_state_dict(state, "", False)
        if key not in state:
            raise AttributeError(key)
        return state[key]

    def refuse(module: PackedModule, value: Any) -> None:
        raise TypeError(f"{key} is a part of a quantized weight, which only load_state_dict replaces")

    return property(read, refuse)


# torch.distributed.checkpoint's get_model_state_dict looks up each key of the state as an attribute.
for _name, _suffix in itertools.product(("weight", "gate_up", "down"), filter(None, _SUFFIXES.values())):
    setattr(PackedModule, _name + _suffix, _entry(_name + _suffix))


def dtype_beside(*others: Any) -> Any:
    """The type that a quantized weight reports when it never had one: that of the module's dense parameters."""
    return next((each.dtype for each in others if getattr(each, "dtype", None) in WIDE), torch.get_default_dtype())


def dequantize_entry(format: str, module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before loading, for a linear layer that 0.1.0 quantized and that now stays dense."""
    if f"{prefix}weight_scale" in state and f"{prefix}weight" in state and not isinstance(module, PackedModule):
        q = _quantized(f"{prefix}weight", format, _taken(state, f"{prefix}weight"))
        state[f"{prefix}weight"] = dequantize(q).to(module.weight.dtype)


dequantize_entry.__module__ = "falchion.torch._swap"  # where pickles find it


def _applied(w: PackedTensor, fn: Callable[[Tensor], Tensor]) -> PackedTensor:
    """What `fn` makes of a weight. A new type is only the one that it reports."""

    def moved(part: Tensor) -> Tensor:
        probe = fn(part.new_empty(0))
        return fn(part) if probe.dtype == part.dtype else part.to(probe.device)

    result = w.mapped(moved, fn(torch.empty(0, dtype=w.dtype, device=w.device)).dtype)
    if all(map(operator.is_, result.packed._tensors(), w.packed._tensors())):
        w.packed._forget_addresses()  # share_memory() gives the same tensors new ones
        result.packed = w.packed
    if result.is_meta != w.is_meta:
        return result
    w.data = result
    return w


def _stored(part: Tensor) -> Tensor:
    return part.view(torch.uint8) if part.dtype == torch.float8_e8m0fnu else part


def _write_part(owner: Callable[[], Any], name: str, part: str, value: Tensor) -> None:
    """The other parts are read from the weight, which may have changed since the state was taken."""
    module = owner()
    if module is not None and (w := module._packed().get(name)) is not None and not (w.is_meta or value.is_meta):
        q = unpack_plain(w.packed)
        _stored(getattr(q, part)).copy_(value)
        q._check_columns("state_dict")
        pack(q, out=w.packed)


def _write_dense(ours: Tensor, source: Source, value: Tensor) -> None:
    ours.copy_(source.arranged(value))


def _keys(key: str, w: PackedTensor) -> dict[str, str]:
    """The key of each part that `w` has."""
    _, has_zero_points, has_columns = w.packed._integers or (None, False, False)
    has = {"global_scale": w.packed._global_scale is not None, "zero_point": has_zero_points, "columns": has_columns}
    return {part: key + end for part, end in _SUFFIXES.items() if has.get(part, True)}


def _taken(state: dict[str, Any], key: str) -> dict[str, Any]:
    return {part: state.pop(key + end) for part, end in _SUFFIXES.items() if key + end in state}


def _describe(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__


def _quantized(key: str, format: str, parts: Mapping[str, Any]) -> QuantizedTensor:
    for part, value in parts.items():
        if not torch.is_tensor(value):
            raise TypeError(f"{key}{_SUFFIXES[part]} must be a tensor, but is {type(value).__name__}")
    try:
        return QuantizedTensor(format=format, **{part: unlinked(value) for part, value in parts.items()})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{key} is not {format}: {error}") from None


def _checked(key: str, w: PackedTensor, parts: Mapping[str, Any], assign: bool) -> QuantizedTensor:
    """The stored `parts`, if they can take the place of `w`."""
    keys = _keys(key, w)
    # Assigned integers bring their own zero points and columns, or none.
    open_parts = {"zero_point", "columns"} if assign and w.packed._integers else set()
    if parts.keys() - open_parts != keys.keys() - open_parts:
        given = ", ".join(key + _SUFFIXES[part] for part in parts)
        raise ValueError(f"{w.packed} is loaded from {', '.join(keys.values())}, but the state dict has {given}")
    q = _quantized(key, w.format, parts)
    if q.shape != w.shape:
        raise ValueError(f"{key} must have logical shape {tuple(w.shape)}, but has {q.shape}")
    if assign:
        return q
    if w.is_meta:
        raise ValueError(f"{key} is on the meta device, where it loads only with assign=True")
    check_same_layout(key, w.packed, "the state dict", q, "; pass assign=True")
    held, stored = w.packed._global_scale, parts.get("global_scale")
    if held is not None and stored is not None and stored.numel() != 1 and stored.shape != held.shape:
        raise ValueError(
            f"{keys['global_scale']} must be one number or have shape {tuple(held.shape)} to load in place, but has "
            f"shape {tuple(stored.shape)}; pass assign=True"
        )
    return q
