"""How a module moves, saves and loads the packed weights among its attributes.

They are no buffers: PyTorch would cast their FP32 scales with the model, and put the packed layout in checkpoints.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from falchion._ops.packed import PackedWeight, pack, unpack_plain
from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor

# What follows a weight's name in the keys of its codes, scales and global scale. They are ModelOpt's.
_SUFFIXES = "", "_scale", "_scale_2"


class PackedModule(torch.nn.Module):  # type: ignore[misc]
    def _packed(self) -> dict[str, PackedWeight]:
        return {name: value for name, value in vars(self).items() if isinstance(value, PackedWeight)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for name, w in self._packed().items():
            moved = w._map(lambda tensor: _moved(tensor, fn))
            if all(map(operator.is_, moved._tensors(), w._tensors())):
                w._forget_addresses()  # share_memory() gives the same tensors new ones
            else:
                setattr(self, name, moved)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        for name, w in self._packed().items():
            q = unpack_plain(w)
            scale = q.scale.view(torch.uint8) if q.scale.dtype == torch.float8_e8m0fnu else q.scale
            destination.update(zip(_keys(prefix + name, w), (q.data, scale, q.global_scale), strict=False))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As PyTorch's, which would find wrong keys only after it had written the others."""
        keys = {key for name, w in self._packed().items() for key in _keys(name, w)}
        keys.update(name for name, _ in self.named_parameters(recurse=False))
        if strict and not (self._modules or self._buffers) and keys != set(state_dict):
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
        assign = local_metadata.get("assign_to_params_buffers", False)
        loaded, rest = {}, dict(state_dict)
        try:
            for name, w in self._packed().items():
                key = prefix + name
                parts = [rest.pop(key + suffix, None) for suffix in _SUFFIXES]
                if all(part is None for part in parts):
                    missing_keys.extend(_keys(key, w))
                else:
                    loaded[name] = _checked(key, w, parts, assign)
            for name, parameter in self.named_parameters(recurse=False):
                key = prefix + name
                if key in rest and getattr(rest[key], "shape", None) != parameter.shape:
                    raise ValueError(f"{key} must have shape {tuple(parameter.shape)}, but is {_describe(rest[key])}")
        except (TypeError, ValueError) as error:
            error_msgs.append(f"load_state_dict: {error}")
            return
        for name, q in loaded.items():
            if assign:
                setattr(self, name, pack(q))
            else:
                w = getattr(self, name)
                pack(q._map(operator.methodcaller("to", w._buffer.device)), out=w)
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)


def _moved(part: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """What `fn` makes of a tensor, short of a change of type."""
    probe = fn(part.new_empty(0))
    return fn(part) if probe.dtype == part.dtype else part.to(probe.device)


def _keys(key: str, w: PackedWeight) -> list[str]:
    return [key + suffix for suffix in _SUFFIXES[: 2 if w._global_scale is None else 3]]


def _describe(value: Any) -> str:
    return f"of shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__


def _checked(key: str, w: PackedWeight, parts: list[Any], assign: bool) -> QuantizedTensor:
    """The stored `parts`, if they can take the place of `w`."""
    given = [key + suffix for suffix, part in zip(_SUFFIXES, parts, strict=True) if part is not None]
    if given != _keys(key, w):
        raise ValueError(f"{w} is loaded from {', '.join(_keys(key, w))}, but the state dict has {', '.join(given)}")
    for name, part in zip(given, parts, strict=False):
        if not torch.is_tensor(part):
            raise TypeError(f"{name} must be a tensor, but is {type(part).__name__}")
    data, scale, global_scale = parts
    try:
        q = QuantizedTensor(data, scale, w.format, global_scale=global_scale)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{key} is not {w.format}: {error}") from None
    if q.shape != w.shape:
        raise ValueError(f"{key} must have logical shape {w.shape}, but has {q.shape}")
    if assign:
        return q
    if w._buffer.is_meta:
        raise ValueError(f"{key} is on the meta device, where it loads only with assign=True")
    held = w._global_scale
    if held is not None and global_scale.numel() != 1 and global_scale.shape != held.shape:
        raise ValueError(
            f"{given[2]} must be one number or have shape {tuple(held.shape)} to load in place, but has shape "
            f"{tuple(global_scale.shape)}; pass assign=True"
        )
    return q
