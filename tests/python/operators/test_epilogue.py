"""Epilogues against PyTorch running the same function. The products are of small integers, so `accum` is exact."""

import falchion as fc
import falchion.operators as ops
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from operands import BF16, E4M3, FP16, FP32, INT8, INT32, UINT8, each_operator, type_name
from reference import same_bits, values_of, varied
from torch import exp, maximum, minimum, relu, sigmoid, tanh
from torch.nn.functional import gelu, hardswish, leaky_relu, silu

SHAPE = (2, 150, 141)
FUNCTIONS = {
    each.__name__: each for each in (exp, gelu, hardswish, leaky_relu, maximum, minimum, relu, sigmoid, silu, tanh)
}


class Product:
    def __init__(self, device, shape=SHAPE, accumulator=FP32):
        *count, m, n = shape
        dtype = INT8 if accumulator == INT32 else BF16
        a, b = torch.randint(-2, 3, (*count, m, 16)), torch.randint(-2, 3, (*count, n, 16)).mT
        self.a, self.b, self.accum = a.to(device, dtype), b.to(device, dtype), (a @ b).to(device, accumulator)

    def runs(self, fn, **operands):
        epilogue = ops.EpilogueArguments(fn, **operands)
        return each_operator(ops.GemmArguments(self.a, self.b, self.accum, self.accum.dtype, epilogue))

    def assert_like_pytorch(self, expression, tolerance=0.0, out_type=None, **operands):
        """D is FP32 or int32 unless told, so it shows each rounding that went before."""
        expected = eval(expression, FUNCTIONS | operands | {"accum": self.accum}).expand_as(self.accum)
        expected = expected.to(out_type or (FP32 if expected.is_floating_point() else INT32))
        source = f"def f({', '.join(['accum', *operands])}):\n D = {expression}\n return D"
        out = torch.zeros_like(expected, memory_format=torch.contiguous_format)
        for _ in self.runs(source, D=out, **operands):
            torch.testing.assert_close(out, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
            out.zero_()


def random(dtype, shape, device):
    values = torch.randn(shape) * 3 if dtype.is_floating_point else torch.randint(-100, 100, shape)
    return values.to(dtype).to(device)


def test_a_function_with_two_results(device):
    def layer(accum, alpha, C, bias):
        """A docstring and comments are fine."""
        Z = alpha * accum + 0.5 * C + bias  # before the activation
        D = relu(Z)
        return D, Z

    product = Product(device)
    C, bias = random(BF16, SHAPE, device), random(FP32, SHAPE[2:], device)
    D, Z = torch.empty_like(C), torch.empty(SHAPE, device=device)
    expected = layer(product.accum, 0.3, C, bias)
    for _ in product.runs(layer, alpha=0.3, C=ops.Load(C), bias=bias, D=ops.Store(D, "sync_gmem_store"), Z=Z):
        assert torch.equal(D, expected[0].to(BF16))
        assert torch.equal(Z, expected[1])
        D.zero_(), Z.zero_()


@pytest.mark.parametrize("name", ["exp", "gelu", "hardswish", "relu", "sigmoid", "silu", "tanh"])
def test_each_function(device, name):
    x = random(FP32, SHAPE, device)
    x[0, 0, :5] = torch.tensor([torch.nan, 200, -200, 0, 1e-30])
    Product(device).assert_like_pytorch(f"{name}(x)", 2e-6, x=x)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=type_name)
def test_leaky_relu_rounds_once(device, dtype):
    Product(device).assert_like_pytorch("leaky_relu(x, 0.1) + leaky_relu(-x, k)", x=random(dtype, SHAPE, device), k=2)


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_nan_wins_a_comparison(device, name):
    x = torch.tensor([1, torch.nan, -torch.inf], device=device).repeat(47)
    Product(device).assert_like_pytorch(f"{name}(x, accum) + {name}(accum, x)", x=x)


@pytest.mark.parametrize("shape", [(), (1,), (141,), (150, 1), (150, 141), (2, 1, 1), (2, 1, 141), (2, 150, 1), SHAPE])
def test_operands_broadcast(device, shape):
    x = random(FP32, shape[::-1], device).permute(*reversed(range(len(shape)))) if shape else random(FP32, (), device)
    Product(device).assert_like_pytorch("accum * x", x=x)


TYPES = [BF16, FP16, FP32, INT8, INT32]


@pytest.mark.parametrize("x_type", TYPES, ids=type_name)
@pytest.mark.parametrize("y_type", TYPES, ids=type_name)
def test_types_promote_and_round_as_in_pytorch(device, x_type, y_type):
    x, y = random(x_type, SHAPE, device), random(y_type, SHAPE[2:], device)
    Product(device).assert_like_pytorch("(x * y - x) * 3 + -y / x * 0.3", x=x, y=y)


@pytest.mark.parametrize("dtype", [BF16, INT8, UINT8], ids=type_name)
def test_a_tensor_of_no_dimensions_yields_to_others_of_its_kind(device, dtype):
    x, real, whole = random(dtype, SHAPE, device), torch.tensor(1.5).to(device), torch.tensor(3).to(device, INT32)
    Product(device).assert_like_pytorch("x * whole + x * real", x=x, real=real, whole=whole)


@pytest.mark.parametrize("accumulator", [BF16, FP16, INT32], ids=type_name)
def test_accum_is_of_the_accumulator_type(device, accumulator):
    Product(device, accumulator=accumulator).assert_like_pytorch("relu(accum * 777 + 1) * k", k=3)


def test_fp8_operands_are_read_as_fp32(device):
    product, x, out = Product(device), random(E4M3, SHAPE, device), torch.empty(SHAPE, device=device)
    for _ in product.runs("def f(accum, x):\n D = x * x + accum\n return D", x=x, D=out):
        assert torch.equal(out, x.float() * x.float() + product.accum)


def test_a_float_goes_into_an_integer_towards_zero(device):
    Product(device).assert_like_pytorch("accum * 0.7", out_type=INT8)


def expressions():
    """Each has a tensor on one side of every operation, as PyTorch's functions need."""
    return st.recursive(
        st.sampled_from(["accum", "x", "y", "z"]),
        lambda inner: st.one_of(
            st.builds("({} {} {})".format, inner, st.sampled_from("+-*/"), inner),
            st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), st.sampled_from(["2", "-0.75", "k"])),
            st.builds("{}({}, {})".format, st.sampled_from(["maximum", "minimum"]), inner, inner),
            st.builds("{}({})".format, st.sampled_from(["-", "relu"]), inner),
        ),
        max_leaves=6,
    )


@given(expressions(), st.lists(st.sampled_from(TYPES), min_size=3, max_size=3))
def test_any_program(device, expression, types):
    x, y, z = (random(dtype, shape, device) for dtype, shape in zip(types, [(20, 37), (37,), (20, 1)], strict=True))
    Product(device, (20, 37)).assert_like_pytorch(expression, x=x, y=y, z=z, k=1.25)


@pytest.mark.parametrize("name", ["sum", "max", "min"])
@pytest.mark.parametrize("accumulator", [FP32, INT32], ids=type_name)
@pytest.mark.parametrize("shape", [(), (141,), (150, 1), (2, 1, 141), (2, 150, 1), (2, 1, 1)])
def test_reductions_start_from_the_callers_values(device, name, accumulator, shape):
    product = Product(device, accumulator=accumulator)
    start, out = (
        torch.randint(-130, -90, shape).sub(50 * (name == "min")).to(device, accumulator),
        torch.empty_like(product.accum),
    )
    axes = [axis for axis, size in enumerate((1, 1, 1, *shape)[-3:]) if size == 1]
    folded = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[name](product.accum - 130, axes).reshape(shape)
    total = start.clone()
    for _ in product.runs(f"def f(accum):\n D = accum - 130\n T = {name}(D)\n return D, T", D=out, T=total):
        assert torch.equal(out, product.accum - 130)
        assert torch.equal(total, {"sum": torch.add, "max": maximum, "min": minimum}[name](start, folded))
        total.copy_(start)


def test_dim_names_the_axes_of_a_square_result(device):
    product = Product(device, (70, 70))
    source = "def f(accum):\n D = accum\n R = sum(D, dim=-1)\n C = max(D, dim=[0])\n return D, R, C"
    rows, columns = torch.zeros(70, device=device), torch.zeros(70, dtype=BF16, device=device)
    for _ in product.runs(source, D=torch.empty_like(product.accum), R=rows, C=columns):
        assert torch.equal(rows, product.accum.sum(1))
        assert torch.equal(columns.float(), product.accum.amax(0))
        rows.zero_(), columns.zero_()


def test_a_sum_gives_the_same_bits_every_time(device):
    a, b = torch.randn(900, 64, device=device).to(BF16), torch.randn(64, 700, device=device).to(BF16)
    out, total = torch.empty(900, 700, device=device), torch.zeros(1, device=device)
    epilogue = ops.EpilogueArguments("def f(accum):\n D = accum\n T = sum(D * D)\n return D, T", D=out, T=total)
    args = ops.GemmArguments(a, b, out, FP32, epilogue)
    for operator in each_operator(args):
        first = total.clone()
        torch.testing.assert_close(first[0].double(), out.double().square().sum(), rtol=1e-6, atol=0)
        for _ in range(5):
            total.zero_()
            operator.run(args)
            assert same_bits(total, first)
        total.zero_()


def test_a_result_may_replace_an_input(device):
    product, start = Product(device), random(FP32, SHAPE, device)
    C = start.clone()
    for _ in product.runs("def f(accum, C):\n D = accum + C\n return D", C=C, D=C):
        assert torch.equal(C, start + product.accum)
        C.copy_(start)


def test_only_d_is_written_and_global_scales_come_first(device):
    x, q = torch.randn(30, 64, device=device).to(BF16), fc.quantize(varied(50, 64, device=device), "nvfp4")
    out, D = torch.zeros(30, 50, device=device), torch.empty(30, 50, device=device)
    epilogue = ops.EpilogueArguments("def f(accum):\n D = tanh(accum)\n return D", D=D)
    for _ in each_operator(ops.GemmArguments(x, fc.pack(q), out, FP32, epilogue)):
        torch.testing.assert_close(D, tanh(x.double() @ values_of(q).T).float(), rtol=0, atol=2e-5)
        assert not out.any()


def test_the_largest_program(device):
    """Of 24 tensors. Each lies in its own way, and the batches of the results are apart."""
    shapes = [SHAPE, SHAPE[1:], (141,), (150, 1), (2, 1, 141), (2, 150, 1)]
    inputs = {f"x{i}": random([BF16, FP32][i % 2], shapes[i % 6], device) for i in range(12)}
    results = {f"y{i}": torch.zeros(2, 150 + i, 141, device=device)[:, :150] for i in range(11)}
    results["D"] = torch.zeros(2, 141, 150, device=device).mT
    steps = zip(results, ["(accum * 3 - relu(accum) * 2) * -accum", *results], inputs, strict=False)
    body = "".join(f" {y} = {before} + relu({x} * 2)\n" for y, before, x in steps)
    source = f"def f(accum, {', '.join(inputs)}):\n{body} return {', '.join(results)}"
    product, scope = Product(device), dict(FUNCTIONS)
    exec(source, scope)
    for _ in product.runs(source, **inputs, **results):
        for result, expected in zip(results.values(), scope["f"](product.accum, **inputs), strict=True):
            assert torch.equal(result, expected)
            result.zero_()
