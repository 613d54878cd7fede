"""How a function becomes an operator of `torch.ops.falchion`.

An operator takes only tensors and plain values, so an operand or a recipe is several of its arguments. They are taken
apart and put together here, and everything else sees whole values. Exported programs store the schemas' names and
order: a new argument goes last, with a default.
"""

import ast
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from falchion._backends.torch.tensors import check, is_traced, is_watched, tensors_in
from falchion._ops.formats import FORMATS
from falchion._ops.operand import Encoded, Parts, parts_of
from falchion._ops.packed import operand_of
from falchion._ops.quantized import Recipe

_library = torch.library.Library("falchion", "DEF")

# What a compound type's parameter becomes. An operand's arguments are the fields of `Parts`, but zero points go in
# the place of the global scale, which integer formats lack.
_COMPOUNDS = {
    "Operand": "Tensor {0}, Tensor? {0}_scale, Tensor? {0}_global_scale, str? {0}_format, bool {0}_swizzled, "
    "SymInt[]? {0}_packed",
    "Recipe": "str format, str rounding, Tensor? global_scale, bool swizzled",
}


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator with no gradient of its own."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"falchion::{name}", fake, lib=_library)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.falchion, packet), overload or "default")


def needs_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(values))


def is_exporting() -> bool:
    """Dynamo takes PyTorch's function of this name for true under torch.compile too. This one it calls."""
    return bool(torch.compiler.is_exporting())


is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]  # assume_constant_result(), less its import


def compiles_for_inference(*values: object) -> bool:
    """Whether the graph that is being traced can never need a gradient here.

    torch.compile traces again when an input begins to require one. An exported program cannot.
    """
    return torch.compiler.is_dynamo_compiling() and not is_exporting() and not needs_gradient(*values)


class Operator:
    """`run` and `fake` take whole values, in the order of the schema, and so does a call of this."""

    def __init__(self, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
        self.name, self.parameters, returns = re.split(r"\(|\) -> ", schema, maxsplit=2)
        declared = [parameter.partition("=") for parameter in self.parameters.split(", ")]
        self._kinds, self.names = zip(*(head.split() for head, _, _ in declared), strict=True)
        self._defaults = [ast.literal_eval(default) for _, _, default in declared if default]
        spread = [
            _COMPOUNDS[kind].format(name) if kind in _COMPOUNDS else "".join(parameter)
            for kind, name, parameter in zip(self._kinds, self.names, declared, strict=True)
        ]
        self._widths = [each.count(",") + 1 for each in spread]
        self._arguments = [re.split("[ =]", argument)[1] for argument in ", ".join(spread).split(", ")]
        self._run = run
        implementations: Any = (run, fake)
        if len(self._arguments) > len(self.names):
            implementations = (lambda *flat: run(*self.join(flat)), lambda *flat: fake(*self.join(flat)))
        signature = f"({', '.join(spread)}) -> {returns}"
        self._traced = define(self.name + signature, *implementations)
        # PyTorch wraps an operator that has a gradient in 10 µs of Python, whether or not the call needs one.
        self._frozen = define(f"{self.name}.frozen{signature}", *implementations)
        self._recorded: Any = None

    def __call__(self, *values: Any) -> Any:
        if is_traced(*values) or is_watched():
            for name, value in zip(self.names, values, strict=True):
                for tensor in tensors_in([value]):
                    check(self.name.removesuffix("_quantized"), name, tensor)
            return (self._frozen if compiles_for_inference(*values) else self._traced)(*self._split(values))
        # An eager call goes round the dispatcher, which would double its cost on the host.
        return self._recorded(*self._split(values)) if torch.is_grad_enabled() else self._run(*values)

    def differentiate(self, setup: Callable[..., None], backward: Callable[..., dict[str, Any]]) -> None:
        """`setup(ctx, arguments, output)` finds the arguments by name. `backward(ctx, *d)` returns gradients by name.

        Both find in `ctx.needs` the names of the schema's tensors that need one.
        """

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            named = dict(zip(self._arguments, inputs, strict=True))
            ctx.needs = {name: value.shape for name, value in named.items() if getattr(value, "requires_grad", False)}
            setup(ctx, SimpleNamespace(**dict(zip(self.names, self.join(inputs), strict=True))), output)

        def gradients(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
            found = backward(ctx, *incoming)
            return tuple(found.get(name) for name in self._arguments)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self._run(*self.join(inputs))
            output = tuple(output) if isinstance(output, list) else output
            setup_context(ctx, inputs, output)
            return output

        torch.library.register_autograd(self._traced, gradients, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        function: Any = type(self.name.title().replace("_", ""), (torch.autograd.Function,), methods)
        self._recorded = function.apply

    def join(self, flat: Sequence[Any]) -> list[Any]:
        """The whole values in an operator's arguments."""
        if missing := len(self._arguments) - len(flat):  # the dispatcher drops last arguments that have their defaults
            flat = [*flat, *self._defaults[-missing:]]
        values, start = [], 0
        for kind, width in zip(self._kinds, self._widths, strict=True):
            if kind == "Operand":
                parts = Parts(*flat[start : start + width])
                if parts.format in FORMATS and FORMATS[parts.format].is_integer:
                    parts = parts._replace(global_scale=None, zero_point=parts.global_scale)
                values.append(operand_of(parts))
            elif kind == "Recipe":
                format, rounding, global_scale, swizzled = flat[start : start + width]
                values.append(Recipe(format, rounding=rounding, global_scale=global_scale, swizzled=swizzled))
            else:
                values.append(flat[start])
            start += width
        return values

    def _split(self, values: Sequence[Any]) -> list[Any]:
        flat: list[Any] = []
        for kind, value in zip(self._kinds, values, strict=True):
            if kind == "Operand":
                data, scale, global_scale, format, swizzled, packed, zero_point = parts_of(value)
                is_integer = format in FORMATS and FORMATS[format].is_integer
                if (global_scale if is_integer else zero_point) is not None:
                    raise ValueError(f"{self.name}: {format} has no {'global scale' if is_integer else 'zero points'}")
                third = zero_point if is_integer else global_scale
                flat += [data, scale, third, format, swizzled, None if packed is None else list(packed)]
            elif kind == "Recipe":
                flat += [value.format, value.rounding, value.global_scale, value.swizzled]
            else:
                flat.append(value)
        return flat


def save(ctx: Any, **values: Any) -> None:
    """Keeps tensors, operands and plain values for the backward pass, where a write to them since is an error."""
    tensors: list[Any] = []

    def set_aside(tensor: Any) -> int:
        # One from inference mode has no version, so nothing would notice a write, and PyTorch refuses to save it.
        tensors.append(tensor.clone() if tensor.is_inference() else tensor)
        return len(tensors) - 1

    ctx.operands = {name: value._map(set_aside) for name, value in values.items() if isinstance(value, Encoded)}
    ctx.places = {name: set_aside(value) for name, value in values.items() if torch.is_tensor(value)}
    ctx.others = {name: value for name, value in values.items() if name not in ctx.operands | ctx.places}
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> SimpleNamespace:
    tensors = ctx.saved_tensors
    operands = {name: value._map(tensors.__getitem__) for name, value in ctx.operands.items()}
    return SimpleNamespace(**operands, **{name: tensors[place] for name, place in ctx.places.items()}, **ctx.others)
