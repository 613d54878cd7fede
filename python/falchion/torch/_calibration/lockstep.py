"""Runs many calls of a model side by side, a module at a time, knowing nothing of its architecture.

Each call is a `Pass`: the model's own `forward` in a thread that is used as a coroutine. It pauses where it would enter
a module, and the caller runs that module for it. So a block is needed just once, while all passes wait in front of it,
and whatever the model carries from block to block stays in its own variables.
"""

import contextlib
import contextvars
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, wraps
from typing import Any, TypeAlias

import torch
from torch import nn

from falchion._ops.tensors import DType, Tensor
from falchion.torch._recognition import Module

Observer: TypeAlias = Callable[[Module, Sequence[Any], Mapping[str, Any]], None]
Unread: TypeAlias = Mapping[tuple[Module, str], Callable[[], Tensor]]
"""Reads the parameters that a model has only placeholders for, by their module and their name in it."""

_CONTAINERS = nn.ModuleList, nn.Sequential, nn.ModuleDict


class _Abandoned(BaseException):
    """Unwinds a pass whose result is not wanted."""


class Pass(threading.Thread):
    """`module` is the one that it waits for, and None once it has ended and `finish` has had its result."""

    def __init__(self, call: Callable[[], Any], finish: Callable[[Any], None] = lambda _: None) -> None:
        super().__init__(daemon=True)
        self.module: Module | None = None
        self._call, self._finish = call, finish
        self._request: Callable[[], Any] | None = None
        self._requests, self._replies = queue.SimpleQueue[Any](), queue.SimpleQueue[Any]()
        self._inference = torch.is_inference_mode_enabled()
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def begin(self) -> None:
        self.start()
        self._wait()

    def advance(self) -> None:
        """Runs the module, and then the model's own code up to the next."""
        assert self._request
        self._replies.put(self._request())
        self._wait()

    def abandon(self) -> None:
        self.module = self._request = None
        if self.is_alive():
            self._replies.put(_Abandoned)
            self.join()

    def ask(self, module: Module, call: Callable[[], Any]) -> Any:
        self._requests.put((module, partial(contextvars.copy_context().run, call)))
        if (reply := self._replies.get()) is _Abandoned:
            raise _Abandoned
        return reply

    def run(self) -> None:
        stream = torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
        try:
            with torch.inference_mode(self._inference), torch.no_grad(), stream:
                self._requests.put((None, self._call()))
        except _Abandoned:
            pass
        except BaseException as error:
            self._requests.put((None, error))

    def _wait(self) -> None:
        self._request = None
        self.module, value = self._requests.get()
        if self.module is not None:
            self._request = value
        elif isinstance(value, BaseException):
            raise ValueError(f"the model fails on its calibration input: {type(value).__name__}: {value}") from value
        else:
            self._finish(value)


class Lockstep:
    """`blocks` are the members of the model's lists of modules. `observe` sees every call of a module inside them."""

    def __init__(self, model: Module) -> None:
        self.blocks: list[Module] = []
        self.observe: Observer | None = None
        self._size = _size(model)
        self._stops = {module: at for at, module in enumerate(dict.fromkeys(self._inner(model)))}

    def _inner(self, outer: Module) -> Iterator[Module]:
        """All modules but those that hold blocks, in the model's order."""
        for child in outer.children():
            has_lists = any(isinstance(each, _CONTAINERS) for each in child.modules())
            is_block = isinstance(outer, _CONTAINERS) and not (has_lists and 2 * _size(child) > self._size)
            self.blocks += [child] * is_block
            yield from self._inner(child) if has_lists and not is_block else child.modules()

    @contextlib.contextmanager
    def running(self, passes: Sequence[Pass]) -> Iterator[Iterator[Module]]:
        """Gives each module that passes wait for. The caller advances those before it takes the next."""

        def awaited() -> Iterator[Module]:
            while modules := [each.module for each in passes if each.module is not None]:
                yield min(modules, key=self._stops.__getitem__)

        with contextlib.ExitStack() as stack:
            for module in self._stops:
                stack.enter_context(replaced(vars(module), {"forward": self._pausing(module, module.forward)}))
            for each in passes:
                stack.callback(each.abandon)
                each.begin()
            yield awaited()

    def _pausing(self, module: Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def pausing(*args: Any, **kwargs: Any) -> Any:
            if isinstance(thread := threading.current_thread(), Pass):
                return thread.ask(module, partial(pausing, *args, **kwargs))
            if self.observe:
                self.observe(module, args, kwargs)
            return forward(*args, **kwargs)

        return pausing


@contextlib.contextmanager
def replaced(held: dict[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    before = {key: held[key] for key in values if key in held}
    try:
        held.update(values)
        yield
    finally:
        for key in values.keys() - before.keys():
            held.pop(key, None)
        held.update(before)


@contextlib.contextmanager
def resident(modules: Iterable[Module], device: Any, dtype: DType | None, unread: Unread) -> Iterator[None]:
    """Lends the modules copies of their own tensors: read, on `device` if they were on the CPU, and in `dtype`."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        moved = tensor.to(device) if device and tensor.is_cpu else tensor
        return moved.to(dtype) if dtype and tensor.dtype in (torch.float16, torch.bfloat16) else moved

    with contextlib.ExitStack() as stack:
        for module, kind in itertools.product(modules, ("_parameters", "_buffers")):
            held, lent = getattr(module, kind), {}
            for key, tensor in held.items():
                if tensor is not None and id(tensor) not in copies:
                    read = unread.get((module, key))
                    copies[id(tensor)] = copy(read().to(tensor.dtype) if read else tensor)
                lent[key] = copies.get(id(tensor))
            stack.enter_context(replaced(held, lent))
        yield


def _size(module: Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
