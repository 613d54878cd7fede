"""What an epilogue may not be. Each refusal gives the line, and nothing of the text is ever run."""

import falchion.operators as ops
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

A, B = torch.ones(4, 8), torch.ones(8, 6)
PLAIN = "def f(accum, x):\n    D = accum + x\n    return D\n"


def result_of(source, **operands):
    out = operands.setdefault("D", torch.zeros(4, 6))
    args = ops.GemmArguments(A, B, torch.zeros(4, 6), torch.float32, ops.EpilogueArguments(source, **operands))
    ops.get_operators(args)[0].run(args)
    return out


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        ("D = accum ** 2; return D", 2, "has Pow"),
        ("D = accum[0]; return D", 2, "has Subscript"),
        ("D = 'text'; return D", 2, "has Constant"),
        ("D = sqrt(accum); return D", 2, "no function 'sqrt'"),
        ("D = torch.relu(accum); return D", 2, "bare names"),
        ("D = relu(accum, accum); return D", 2, "relu takes 1 argument, but is given 2"),
        ("D = maximum(); return D", 2, "maximum takes 2 arguments, but is given 0"),
        ("D = relu(accum, dim=0); return D", 2, "relu takes no dim"),
        ("D = sum(accum, dim=accum); return D", 2, "dim must be an axis"),
        ("D = permute(accum, (1, 0)) + 1; return D", 2, "permute takes a parameter, or else its result can only be"),
        ("D = permute(accum); return D", 2, "permute takes a value and indices"),
        ("D = reshape(accum, indices=(1,)); return D", 2, "reshape takes a value and new_shape"),
        ("D = reshape(accum, (2.0, 12)); return D", 2, "up to 8 integers"),
        ("D = reshape(sum(accum), (1,)); return D", 2, "a reduction can be returned but not given to reshape"),
        ("D = multiply_add(accum, 2); return D", 2, "multiply_add takes 3 arguments"),
        ("D = accum + y; return D", 2, "y is neither a parameter nor assigned"),
        ("D = accum\n D = D + 1\n return D", 3, "assigned once"),
        ("D = accum\n D += 1\n return D", 3, "name = expression"),
        ("import os\n return D", 2, "name = expression"),
        ("D = accum", 2, "must return D"),
        ("return accum + 1", 2, "only names"),
        ("E = accum\n return E", 3, "D must be among"),
        ("D = accum\n return D, D", 3, "returned twice"),
        ("T = sum(accum)\n D = accum / T\n return D", 3, "can be returned but not computed with"),
        ("D = accum + 2147483648; return D", 2, "does not fit in 32 bits"),
        ("D = accum + " + "9" * 400 + "; return D", 2, "does not fit in 32 bits"),
        ("D = (accum\n return D", 2, "not valid Python"),
        ("D = accum; return D\nx = 1", 3, "one function"),
        ("D = accum" + " + 1" * 50 + "; return D", 2, "may have 96 operands"),
        ("D = " + "-" * 150 + "accum; return D", 2, "nest 100 deep"),
        ("D = accum\n" + "#\n" * 9000 + " return D", 8182, "16384 characters"),
    ],
)
def test_bad_source(body, line, cause):
    with pytest.raises(ValueError, match=f"line {line} of the epilogue: .*{cause}"):
        ops.EpilogueArguments(f"def f(accum):\n {body}", D=torch.zeros(4, 6))


@pytest.mark.parametrize(
    "source",
    ["", " ", "# nothing", "\0", "lambda accum: accum", "def f(x): return D", "def f(accum, *x): return D"]
    + [f"def f(accum): D = {opening * 7000}; return D" for opening in "(-"],
)
def test_text_that_is_no_epilogue(source):
    with pytest.raises(ValueError, match="line 1 of the epilogue"):
        ops.EpilogueArguments(source, D=torch.zeros(4, 6))


def test_a_functions_lines_are_those_of_its_file():
    def f(accum):
        D = accum % 2
        return D

    with pytest.raises(ValueError, match=f"line {f.__code__.co_firstlineno + 1} of the epilogue"):
        ops.EpilogueArguments(f, D=torch.zeros(4, 6))


@pytest.mark.parametrize(
    ("operands", "kind", "message"),
    [
        ({}, ValueError, "line 1 .* x needs a keyword"),
        ({"x": 1, "y": 1}, ValueError, "line 1 .* 'y' is neither a parameter nor a returned name"),
        ({"x": "1"}, TypeError, "line 2 .* x must be a tensor, but is str"),
        ({"x": 1, "D": 1.0}, ValueError, "line 3 .* D is returned, so it must be a tensor"),
        ({"x": torch.ones(4)}, ValueError, r"line 2 .* x has shape \(4,\), which does not broadcast to \(4, 6\)"),
        ({"x": 1, "D": torch.zeros(6)}, ValueError, r"line 3 .* D must have shape \(4, 6\)"),
        ({"x": ops.Store(torch.ones(6))}, ValueError, "line 1 .* its hint is a Load"),
        ({"x": torch.ones(6).double()}, TypeError, "x is float64"),
        ({"x": 1, "D": B[:4]}, ValueError, "D is written to, but overlaps B"),
    ],
)
def test_bad_operands(operands, kind, message):
    with pytest.raises(kind, match=message):
        result_of(PLAIN, **operands)
    assert (B == 1).all()


@pytest.mark.parametrize(
    ("call", "total", "cause"),
    [
        ("sum(accum)", torch.zeros(4, 6), "a scalar, a row or a column"),
        ("sum(accum, dim=1)", torch.zeros(6), r"folds \(4, 6\) to \(4, 1\)"),
        ("sum(accum, dim=2)", torch.zeros(6), "dim 2 does not exist"),
        ("max(accum)", torch.zeros(6, dtype=torch.int32), "cannot go into T"),
    ],
)
def test_bad_reductions(call, total, cause):
    with pytest.raises(ValueError, match=f"line 3 of the epilogue: .*{cause}"):
        result_of(f"def f(accum):\n D = accum\n T = {call}\n return D, T", T=total)


@pytest.mark.parametrize(
    ("expression", "x", "cause"),
    [
        ("accum + permute(x, (0, 0))", torch.ones(6, 4), r"permute must name each axis of \(6, 4\) once"),
        ("accum + reshape(x, (5, -1))", torch.ones(24), r"reshape cannot make \(5, -1\) of \(24,\)"),
        ("accum + reshape(x, (4, 6))", torch.ones(4, 6).T, r"x has strides \(1, 6\), so reshape would need a copy"),
        ("permute(accum + x, (1, 0))", 1, r"D must have shape \(6, 4\), but has \(4, 6\)"),
    ],
)
def test_bad_views(expression, x, cause):
    with pytest.raises(ValueError, match=f"line 2 of the epilogue: {cause}"):
        result_of(f"def f(accum, x):\n D = {expression}\n return D", x=x)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: ops.Load(A, "sync_gmem_store"), ValueError, "Load transport must be one of tma, sync_gmem_load"),
        (lambda: ops.Store(A, ops.Transport.ASYNC_GMEM_LOAD), ValueError, "Store transport must be one of"),
        (lambda: ops.Load(A, "dma"), ValueError, "but is 'dma'"),
        (lambda: ops.Load(A, "sync_gmem_load", True), TypeError, "num_bits_per_copy must be an int, but is bool"),
        (lambda: ops.Store(A, num_bits_per_copy=128), ValueError, "only valid for non-TMA transports"),
    ],
)
def test_bad_transports(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


def test_a_result_that_partly_overlaps_an_input():
    buffer = torch.zeros(5, 6)
    with pytest.raises(ValueError, match="D is written to, but overlaps x"):
        result_of(PLAIN, x=buffer[:4], D=buffer[1:])


@pytest.mark.parametrize("kind", [int, float, np.int64, np.float32, ml_dtypes.bfloat16])
def test_any_kind_of_number(kind):
    assert (result_of(PLAIN, x=kind(2)) == 10).all()


def test_a_change_of_operand_is_refused_rather_than_ignored():
    with pytest.raises(TypeError):
        ops.EpilogueArguments(PLAIN, x=1, D=torch.zeros(4, 6)).tensors["x"] = 2


def test_too_many_tensors():
    names = [f"t{i}" for i in range(24)]
    source = f"def f(accum, {', '.join(names)}):\n D = {' + '.join(names)}\n return D"
    with pytest.raises(ValueError, match="24 tensors in all"):
        result_of(source, **dict.fromkeys(names, torch.ones(6)))


@pytest.mark.parametrize(
    "source",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("    ", "\t"),
        "\ufeff" + PLAIN,
        "\n# a comment\n" + "".join(f"    {line}\n" for line in PLAIN.splitlines()),
        PLAIN.replace("(accum, x)", "(accum: 'Tensor', x: float) -> 'Tensor'"),
    ],
)
def test_source_as_editors_save_it(source):
    assert (result_of(source, x=2) == 10).all()


def test_the_text_is_never_run(tmp_path):
    touch = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert (result_of(PLAIN.replace("x)", f"x: {touch})"), x=2) == 10).all()
    for source in (f"{touch}\n{PLAIN}", f"@{touch}\n{PLAIN}", PLAIN.replace("x)", f"x={touch})")):
        with pytest.raises(ValueError, match="line 1"):
            result_of(source, x=2)
    assert not list(tmp_path.iterdir())


def test_names_and_numbers_do_not_reach_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    out = torch.zeros(4, 6)
    for name, value in [("x", 0.5), ("__syncthreads", 3.0), ("größe", -1e9)]:
        source = f"def {name}(accum, {name}):\n D = -tanh(-accum) / {name} - {abs(value)}\n return D"
        args = ops.GemmArguments(A, B, out, torch.float32, ops.EpilogueArguments(source, D=out, **{name: value}))
        ops.get_operators(args, target_sm="80")[0].compile(args)
    assert len(list(tmp_path.glob("*/*"))) == 1


@settings(max_examples=300)
@given(st.integers(0, len(PLAIN)), st.integers(0, 3), st.text("abxD019(),.=+-*/:#'\\ \n\té", max_size=4))
def test_a_damaged_source_runs_or_gives_a_line(start, removed, inserted):
    try:
        assert result_of(PLAIN[:start] + inserted + PLAIN[start + removed :], x=2).shape == (4, 6)
    except ValueError as error:
        assert "of the epilogue" in str(error)
