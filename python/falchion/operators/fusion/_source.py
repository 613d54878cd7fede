"""An epilogue is read from its source and never run. These checks make sure that the source means the function."""

import ast
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FunctionType

# Their functions compute what an epilogue's functions of the same names do.
_LIBRARIES = "builtins", "math", "numpy", "torch", "torch.nn.functional", "jax.numpy", "jax.nn"
_OURS = "falchion.operators.fusion.activation", "falchion.operators.fusion.evt_ops"
# But these are the tanh form, and a matrix.
_OTHER_MEANINGS = ("jax.nn", "gelu"), ("numpy", "identity"), ("jax.numpy", "identity")


def source_of(fn: Callable[..., object]) -> tuple[str, int]:
    """What the function's file now has in its place, and on which line."""
    if not isinstance(fn, FunctionType):
        raise TypeError(f"EpilogueArguments: fn must be a function or its source, but is {type(fn).__name__}")
    if hasattr(fn, "__wrapped__"):
        raise ValueError(f"EpilogueArguments: {fn.__name__} has a decorator, which would never run")
    try:
        lines, first_line = inspect.getsourcelines(fn)
    except Exception:  # a file that has changed can fail in the tokenizer, or end before the line
        raise ValueError(f"EpilogueArguments: Python has kept no source for {fn.__name__}; pass it as a str") from None
    return "".join(lines), first_line


def compiles_to(definition: ast.FunctionDef, code: CodeType) -> bool:
    # An outer function supplies the closure's names, which load differently from globals.
    outer = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
    outer.body[0].body = [definition]  # type: ignore[attr-defined]
    found = _defined_in(_defined_in(compile(outer, code.co_filename, "exec", dont_inherit=True)))
    fields = "co_name", "co_code", "co_consts", "co_names", "co_varnames", "co_freevars"
    return all(repr(getattr(found, field)) == repr(getattr(code, field)) for field in fields)  # since 0.0 == -0.0


def _defined_in(code: CodeType) -> CodeType:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]


def is_shadowed(fn: FunctionType, name: str) -> bool:
    """Whether Python, running `fn`, would find something other than a library's function of that name."""
    if name in fn.__code__.co_freevars:
        try:
            value = (fn.__closure__ or ())[fn.__code__.co_freevars.index(name)].cell_contents
        except ValueError:  # it is assigned later
            return True
    elif name in fn.__globals__:
        value = fn.__globals__[name]
    else:
        return False
    libraries = [each for each in (*_LIBRARIES, *_OURS) if (each, name) not in _OTHER_MEANINGS]
    return not any(value is getattr(sys.modules.get(library), name, ...) for library in libraries)
