"""Flattens an epilogue's syntax tree. The text is parsed and never run; C++ checks and types what comes out."""

import ast
from collections.abc import Callable
from types import FunctionType
from typing import NamedTuple, NoReturn

from falchion.operators.fusion._source import compiles_to, is_shadowed, source_of

_MOST_CHARACTERS = 16384
_MOST_NESTING = 100
_MOST_AXES = 8

_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_VIEW_KEYWORDS = {"permute": "indices", "reshape": "new_shape"}


class Node(NamedTuple):
    """C++'s EpilogueSource::Node."""

    op: str
    line: int
    inputs: tuple[int, ...] = ()
    operand: int = 0
    axes: tuple[int, ...] | None = None


class View(NamedTuple):
    """A call of permute or reshape. It costs nothing, since it only changes how a tensor is addressed."""

    function: str
    axes: tuple[int, ...]
    line: int


class Access(NamedTuple):
    """What a node reads or writes: a keyword's name, or a number from the text."""

    key: str | float
    views: tuple[View, ...] = ()
    """In the order in which the function applies them: after a read, or before a write."""


class _Value(NamedTuple):
    source: int | str
    """A node, or a parameter that has yet to be read."""

    views: tuple[View, ...] = ()


def refuse(line: int, cause: str) -> NoReturn:
    raise ValueError(f"EpilogueArguments: line {line} of the epilogue: {cause}") from None


class ParsedEpilogue:
    """Lines are counted in the text, or for a function in its file."""

    def __init__(self, fn: Callable[..., object] | str) -> None:
        self.nodes: list[Node] = []
        self.operands: list[Access] = []
        self.inputs: dict[str, int] = {}
        self.outputs: dict[str, int] = {}
        """The keywords that are needed, each with the line that asks for it."""
        self._assigned: dict[str, _Value] = {}
        self._read: dict[_Value, int] = {}
        self._views: list[View] = []

        function = _function_of(fn)
        self.line = function.lineno
        self._signature(function)
        *assignments, last = function.body[bool(ast.get_docstring(function) is not None and function.body[1:]) :]
        for statement in assignments:
            self._assignment(statement)
        self._return(last)
        self._check_meaning(fn, function)

    def _check_meaning(self, fn: Callable[..., object] | str, function: ast.FunctionDef) -> None:
        if isinstance(fn, FunctionType) and not compiles_to(function, fn.__code__):
            refuse(
                self.line, f"this is not the source of {fn.__name__}; reload its module, or pass the source as a str"
            )
        for name, line in [*(node[:2] for node in self.nodes), *((view.function, view.line) for view in self._views)]:
            if name in self.inputs or name in self._assigned:
                refuse(line, f"{name} is a value here, so it cannot be called")
            if isinstance(fn, FunctionType) and is_shadowed(fn, name):
                refuse(line, f"{name} is your own here, but an epilogue can call only its built-in functions")

    def _signature(self, function: ast.FunctionDef) -> None:
        given = function.args
        if function.decorator_list:
            refuse(function.decorator_list[0].lineno, "a decorator would never run")
        if given.vararg or given.kwarg or given.defaults or any(given.kw_defaults):
            refuse(self.line, "parameters are plain names, with no defaults and no * or **")
        parameters = [*given.posonlyargs, *given.args, *given.kwonlyargs]
        if not parameters or parameters[0].arg != "accum":
            refuse(self.line, "the first parameter must be accum")
        self._assigned["accum"] = _Value(self._add(Node("<accum>", self.line)))
        for parameter in parameters[1:]:
            if parameter.arg in (*self.inputs, "accum"):
                refuse(parameter.lineno, f"there are two parameters named {parameter.arg}")
            self.inputs[parameter.arg] = parameter.lineno

    def _assignment(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                if name in self._assigned:
                    refuse(statement.lineno, f"{name} already has a value, and each name is assigned once")
                self._assigned[name] = self._value(value, 0)
            case _:
                refuse(statement.lineno, "every statement but the last must be `name = expression`")

    def _return(self, statement: ast.stmt) -> None:
        if not isinstance(statement, ast.Return) or statement.value is None:
            refuse(statement.lineno, "the last statement must return D, and perhaps other names")
        for result in statement.value.elts if isinstance(statement.value, ast.Tuple) else [statement.value]:
            if not isinstance(result, ast.Name):
                refuse(result.lineno, "only names can be returned, since each names the tensor that it goes into")
            if result.id in self.outputs:
                refuse(result.lineno, f"{result.id} is returned twice")
            self.outputs[result.id] = result.lineno
            value = self._value(result, 0)
            if isinstance(value.source, str):
                value = _Value(self._node(value, result.lineno))
            elif value.views and self.nodes[value.source].op in ("sum", "max", "min"):
                refuse(value.views[0].line, f"a reduction can be returned but not given to {value.views[0].function}")
            self._add(Node("<write>", result.lineno, (int(value.source),), self._operand(result.id, value.views)))
        if "D" not in self.outputs:
            refuse(statement.lineno, "D must be among the names returned")

    def _value(self, expression: ast.expr, depth: int) -> _Value:
        line = expression.lineno
        if depth > _MOST_NESTING:
            refuse(line, f"expressions may nest {_MOST_NESTING} deep, and this one goes deeper")

        def operation(op: str, inputs: list[ast.expr], axes: tuple[int, ...] | None = None) -> _Value:
            nodes = tuple(self._node(self._value(each, depth + 1), each.lineno) for each in inputs)
            return _Value(self._add(Node(op, line, nodes, 0, axes)))

        if (number := _number(expression)) is not None:
            return _Value(self._add(Node("<read>", line, (), self._operand(number))))
        match expression:
            case ast.Name(id=name):
                return self._named(name, line)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return operation("unary -", [operand])
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _SYMBOLS:
                return operation(_SYMBOLS[type(op)], [left, right])
            case ast.Call(func=ast.Name(id=name)) if name in _VIEW_KEYWORDS:
                self._views.append(view := _view(name, expression))
                source, views = self._value(expression.args[0], depth + 1)
                return _Value(source, (*views, view))
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return operation(name, arguments)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[ast.keyword(arg="dim", value=dim)]):
                return operation(name, arguments, _axes(dim))
            case ast.Call():
                refuse(line, "functions are called by their bare names, as in relu(x), and the only keyword is dim")
        kind = type(expression.op if isinstance(expression, (ast.BinOp, ast.UnaryOp)) else expression).__name__
        refuse(line, f"an expression is made of names, numbers, + - * / and calls, but this one has {kind}")

    def _named(self, name: str, line: int) -> _Value:
        if name not in self._assigned and name not in self.inputs:
            refuse(line, f"{name} is neither a parameter nor assigned above")
        return self._assigned.get(name, _Value(name))

    def _node(self, value: _Value, line: int) -> int:
        """To compute with. Every such value lies as `accum` does."""
        if isinstance(value.source, int):
            for view in value.views:
                refuse(view.line, f"{view.function} takes a parameter, or else its result can only be returned")
            return value.source
        if value not in self._read:
            self._read[value] = self._add(Node("<read>", line, (), self._operand(value.source, value.views)))
        return self._read[value]

    def _operand(self, key: str | float, views: tuple[View, ...] = ()) -> int:
        self.operands.append(Access(key, views))
        return len(self.operands) - 1

    def _add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1


def _number(expression: ast.expr) -> float | None:
    match expression:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant() as constant):
            magnitude = _number(constant)
            return None if magnitude is None else -magnitude
    return None


def _axes(dim: ast.expr) -> tuple[int, ...]:
    axes = [_number(each) for each in (dim.elts if isinstance(dim, (ast.List, ast.Tuple)) else [dim])]
    if not (1 <= len(axes) <= 3 and all(isinstance(axis, int) and -3 <= axis < 3 for axis in axes)):
        refuse(dim.lineno, "dim must be an axis or a list of axes, written as numbers from -3 to 2")
    return tuple(int(axis or 0) for axis in axes)


def _view(function: str, call: ast.Call) -> View:
    keyword = _VIEW_KEYWORDS[function]
    match call.args, call.keywords:
        case ([_, ast.Tuple(elts=given) | ast.List(elts=given)], []) | (
            [_],
            [ast.keyword(value=ast.Tuple(elts=given) | ast.List(elts=given))],
        ) if all(each.arg == keyword for each in call.keywords):
            sizes = [_number(each) for each in given]
            if len(sizes) <= _MOST_AXES and all(isinstance(size, int) for size in sizes):
                return View(function, tuple(int(size or 0) for size in sizes), call.lineno)
    refuse(call.lineno, f"{function} takes a value and {keyword}, which is up to {_MOST_AXES} integers in brackets")


def _function_of(fn: Callable[..., object] | str) -> ast.FunctionDef:
    if isinstance(fn, FunctionType) and fn.__code__.co_name == "<lambda>":
        refuse(fn.__code__.co_firstlineno, "a lambda cannot name its results; use def")
    text, first_line = (fn.removeprefix("\ufeff"), 1) if isinstance(fn, str) else source_of(fn)
    if len(text) > _MOST_CHARACTERS:
        line = first_line + text.count("\n", 0, _MOST_CHARACTERS)
        refuse(line, f"the source may have {_MOST_CHARACTERS} characters, and this one has {len(text)}")

    # Under a header of its own an indented function parses as it stands, whatever its comments and docstring do.
    code = (line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#"))
    header = "if 1:\n" if next(code, "")[:1].isspace() else ""
    shift = first_line - 1 - header.count("\n")
    try:
        module = ast.increment_lineno(ast.parse(header + text), shift)
    except SyntaxError as error:
        refuse(error.lineno + shift if error.lineno else first_line, f"this is not valid Python: {error.msg}")
    except (RecursionError, MemoryError):
        refuse(first_line, f"expressions may nest {_MOST_NESTING} deep, and one goes far deeper")
    except ValueError as error:
        refuse(first_line, f"this is not valid Python: {error}")

    statements = module.body
    if header and isinstance(statements[0], ast.If):
        statements = [*statements[0].body, *statements[0].orelse, *statements[1:]]
    match statements:
        case [ast.FunctionDef() as function]:
            return function
        case [ast.FunctionDef(), other, *_] | [other, *_]:
            first_line = other.lineno
    refuse(first_line, "the source must be one function, made with def, and nothing else")
