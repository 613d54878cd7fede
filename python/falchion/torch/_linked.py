"""A copy that passes writes on, for entries of a `state_dict` whose layout is not the module's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from falchion._ops.tensors import Tensor


class Linked(torch.Tensor):  # type: ignore[misc]
    """A plain tensor in every other way: its copies, casts and pickles are plain ones."""

    _pass_on: Callable[[], None]

    @staticmethod
    def of(tensor: Tensor, write: Callable[[Tensor], None]) -> Tensor:
        """Calls `write(tensor)` after each write to the result or to a view of it. It is no inference tensor."""
        return _linked(tensor, lambda: write(tensor))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            linked = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Linked)]
            versions = [each._version for each in linked]
            result = function(*args, **(kwargs or {}))
            for each, version in zip(linked, versions, strict=True):
                if each._version != version:
                    each._pass_on()

            def follow(tensor: Tensor) -> Tensor:
                viewed = (
                    each for each in linked if type(tensor) is torch.Tensor and torch._C._is_alias_of(tensor, each)
                )
                return next((_linked(tensor, each._pass_on) for each in viewed), tensor)

            return (
                tree_map_only(torch.Tensor, follow, result)
                if torch.is_tensor(result) or type(result) in (tuple, list)
                else result
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unlinked(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self, **_: Any) -> str:
        return repr(unlinked(self))


def unlinked(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if isinstance(value, Linked) else value


def _linked(tensor: Tensor, pass_on: Callable[[], None]) -> Tensor:
    linked = tensor.as_subclass(Linked)
    linked._pass_on = pass_on
    return linked
