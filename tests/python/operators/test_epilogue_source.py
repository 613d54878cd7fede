"""An epilogue given as a function computes what Python would, or is refused."""

import functools
import runpy

import falchion.operators as ops
import numpy as np
import pytest
import torch

A, B = np.full((2, 4), -1, np.float32), np.ones((4, 3), np.float32)
SOURCE = "def f(accum, x):\n    D = relu(accum) + x * 2\n    return D\n"


def result_of(fn, **operands):
    out = np.zeros((2, 3), np.float32)
    args = ops.GemmArguments(A, B, out, "float32", ops.EpilogueArguments(fn, D=out, **operands))
    ops.get_operators(args)[0].run(args)
    return out[0, 0]


def imported(path, source, **names):
    path.write_text(source)
    scope = dict(names)
    exec(compile(source, path, "exec"), scope)
    return scope["f"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("f(", "g("),
        ("relu", "tanh"),
        ("+", "-"),
        ("2", "3"),
        ("2", "2.0"),
        ("relu(accum) + x", "relu(x) + accum"),
        ("def", "def g(accum, x):\n    D = x\n    return D\ndef"),
        ("(accum)", "((accum"),
        (SOURCE, "\n"),
    ],
)
def test_a_file_that_changed_after_it_was_imported(tmp_path, old, new):
    f = imported(tmp_path / "layer.py", SOURCE)
    (tmp_path / "layer.py").write_text(SOURCE.replace(old, new))
    with pytest.raises(ValueError, match="EpilogueArguments: "):
        result_of(f, x=5)


def test_a_change_that_keeps_the_meaning(tmp_path):
    f = imported(tmp_path / "layer.py", SOURCE)
    (tmp_path / "layer.py").write_text(SOURCE.replace("2\n", "2  # twice\n") + "y = 1\n")
    assert result_of(f, x=5) == 10


def test_a_function_compiled_under_the_name_of_anothers_file(tmp_path):
    (tmp_path / "layer.py").write_text(SOURCE)
    real = runpy.run_path(str(tmp_path / "layer.py"))["f"]
    assert result_of(real, x=5) == 10
    real.__code__ = real.__code__.replace(co_names=("exp",))
    with pytest.raises(ValueError, match=r"line 1 .* not the source of f"):
        result_of(real, x=5)


def closure_over(relu):
    def f(accum, x):
        """Its own lines and layout do not matter."""
        D = (
            relu(accum)  # first
            + x * 2
        )
        return D

    return f


@pytest.mark.parametrize("relu", [lambda x: x, torch.tanh, torch.nn.LeakyReLU(), 3, None])
def test_a_name_that_the_user_has_bound(tmp_path, relu):
    for f in (closure_over(relu), imported(tmp_path / "layer.py", SOURCE, relu=relu)):
        with pytest.raises(ValueError, match="relu is your own"):
            result_of(f, x=5)


@pytest.mark.parametrize("relu", [torch.relu, torch.nn.functional.relu])
def test_a_librarys_function_of_the_same_name(tmp_path, relu):
    for f in (closure_over(relu), imported(tmp_path / "layer.py", SOURCE, relu=relu)):
        assert result_of(f, x=5) == 10


@pytest.mark.parametrize(
    "source",
    ["def f(accum, relu):\n D = relu(accum)\n return D", "def f(accum):\n exp = 1\n D = exp(accum)\n return D"],
)
def test_a_parameter_or_variable_is_no_function(source):
    with pytest.raises(ValueError, match="is a value here"):
        result_of(source)


def test_decorators():
    f = closure_over(torch.relu)

    def doubled(accum, x):
        D = f(accum, x) * 2
        return D

    with pytest.raises(ValueError, match="f is your own"):
        result_of(doubled, x=5)
    with pytest.raises(ValueError, match="has a decorator"):
        result_of(functools.wraps(f)(doubled), x=5)
    with pytest.raises(TypeError, match="must be a function"):
        result_of(functools.partial(f, x=5))
