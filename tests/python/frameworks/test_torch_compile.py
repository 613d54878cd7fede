"""The plain functions under torch.compile, torch.export and CUDA graphs, and the operators behind them."""

import subprocess
import sys

import falchion as fc
import falchion.torch
import pytest
import torch
from falchion._ops.operand import parts_of
from hypothesis import given
from hypothesis import strategies as st
from reference import ALL_FORMATS, same_bits, same_quantized
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def normal(device, *shape):
    return torch.randn(shape, device=device).to(BF16)


def assert_same(ours, expected):
    assert type(ours) is type(expected)
    if isinstance(ours, tuple):
        for pair in zip(ours, expected, strict=True):
            assert_same(*pair)
    elif isinstance(ours, fc.PackedWeight):
        assert_same(fc.unpack(ours), fc.unpack(expected))
    else:
        assert (same_quantized if isinstance(ours, fc.QuantizedTensor) else same_bits)(ours, expected)


class Layer:
    def __init__(self, device):
        self.x, self.gain, self.bias = normal(device, 6, 128), normal(device, 128), normal(device, 128)
        self.q = fc.quantize(normal(device, 128, 128), "nvfp4")
        self.w = fc.pack(self.q)
        self.gate_up = fc.pack(fc.quantize(normal(device, 2, 256, 128), "nvfp4"))
        self.down = fc.pack(fc.quantize(normal(device, 2, 128, 128), "nvfp4"))
        self.offsets = torch.tensor([2, 6], dtype=torch.int32, device=device)
        self.ids = torch.randint(-1, 2, (6, 2), device=device)

    def everything(self, x, ids, w):
        y, total = fc.add_rms_norm(x, x, self.gain, 1e-5, weight_offset=1.0)
        y = fc.linear(fc.rms_norm(y, self.gain), w, self.bias, activation="silu")
        mixed = fc.moe(y, self.gate_up, self.down, ids, x[:, :2])
        q = fc.quantize(mixed, "nvfp4")
        codes = fc.rms_norm(total, quantize=fc.Recipe("mxfp8", swizzled=True))
        return mixed, q, codes, fc.dequantize(q, BF16), fc.linear(codes, self.q)


def flat(operand):
    """As an operator's arguments, where zero points take the global scale's place."""
    data, scale, global_scale, *layout, zero_point = parts_of(operand)
    return data, scale, global_scale if zero_point is None else zero_point, *layout


def as_bytes(operand):
    """opcheck compares arguments with arithmetic that FP8 types lack."""
    return [part.view(torch.uint8) if getattr(part, "itemsize", 0) == 1 else part for part in flat(operand)]


OPTIONS = "exact", False
OPERATORS = {
    "rms_norm": lambda a: (a.x, a.gain, 1e-6, 0.0),
    "rms_norm_quantized": lambda a: (a.x, None, 1e-6, 0.0, "fp8_row", "up", None, False),
    "add_rms_norm": lambda a: (a.x, a.x.detach().float().requires_grad_(), a.gain, 1e-6, 1.0),
    "add_rms_norm_quantized": lambda a: (a.x.detach(), a.x.detach() + 1, None, 1e-6, 0.0, "fp8_row", "up", None, False),
    "quantize": lambda a: (a.x, "nvfp4", "up", None, True),
    "dequantize": lambda a: (*as_bytes(a.q), BF16),
    "pack": lambda a: as_bytes(a.q),
    "unpack": lambda a: (*flat(a.w), [128, 8], False),
    "unpack_integers": lambda a: (*flat(fc.pack(fc.quantize(a.x.detach(), "int4_1x64", symmetric=False))), [6, 2]),
    "linear": lambda a: (*flat(a.x), *flat(a.w), a.bias, "silu", *OPTIONS, None),
    "linear_quantized": lambda a: (*flat(a.x), *flat(a.w), None, None, *OPTIONS, "fp8_row", "up", None, False),
    "grouped_linear": lambda a: (*flat(a.x.detach()), *flat(a.down), None, None, *OPTIONS, None, a.offsets),
    "moe": lambda a: (
        *(a.x.detach(), *flat(a.gate_up), *flat(a.down)),
        *(a.ids, a.x.detach()[:, :2].clone(), "swiglu", None, None),
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(device, name):
    layer = Layer(device)
    for leaf in layer.x, layer.gain, layer.bias:
        leaf.requires_grad_()
    results = torch.library.opcheck(getattr(torch.ops.falchion, name).default, tuple(OPERATORS[name](layer)))
    assert set(results.values()) == {"SUCCESS"}


@given(st.sampled_from(ALL_FORMATS), st.lists(st.integers(0, 140), max_size=2), st.integers(0, 150), st.booleans())
def test_fake_results_have_the_real_shapes_and_types(format, leading, half_k, swizzled):
    def described():
        swizzle = swizzled and format not in ("fp8_128x128", "fp8_tensor")
        q = fc.quantize(torch.ones(*leading, 2 * half_k), format, swizzled=swizzle)
        parts = *q._tensors(), fc.dequantize(q), *(fc.unpack(fc.pack(q))._tensors() if leading else ())
        return q.shape, [(part.shape, part.dtype) for part in parts if part is not None]

    with FakeTensorMode():
        fake = described()
    assert fake == described()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_every_m(device, backend):
    layer, counter = Layer(device), CompileCounterWithBackend(backend)
    function = compiled(layer.everything, counter)
    for m in (6, 3, 130):
        x, ids = normal(device, m, 128), torch.randint(-1, 2, (m, 2), device=device)
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_dynamic(ids, 0)
        assert_same(function(x, ids, layer.w), layer.everything(x, ids, layer.w))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [None, True])
def test_weights_as_inputs_closures_and_results(device, dynamic):
    layer = Layer(device)
    closed = layer.w

    def function(x, w, q):
        stored = fc.QuantizedTensor(q.data, q.scale, q.format, global_scale=0.5)
        y = fc.linear(fc.linear(x, closed), w, out_dtype=fc.Float32)
        return y, w, fc.pack(stored), fc.unpack(w), x.new_zeros(q.shape), fc.linear(x, q, quantize="mxfp8")

    ours = compiled(function, dynamic=dynamic)
    for n in (128, 64):
        q = fc.quantize(normal(device, n, 128), "nvfp4")
        assert_same(ours(layer.x, fc.pack(q), q), function(layer.x, fc.pack(q), q))


def test_a_function_compiled_by_itself(device):
    layer = Layer(device)
    assert_same(compiled(fc.linear)(layer.x, layer.w), fc.linear(layer.x, layer.w))


def test_results_written_to_out(device):
    layer = Layer(device)
    offsets = torch.tensor([1, 4], dtype=torch.int32, device=device)

    def function(x, wide, grouped, q):
        fc.linear(x, layer.w, out=wide)
        fc.grouped_linear(x, layer.down, offsets, out=grouped)
        fc.rms_norm(x, quantize=fc.Recipe("nvfp4", global_scale=0.25), out=q)
        fc.rms_norm(x, out=x)

    def written(run):
        outs = layer.x.clone(), layer.x.float(), torch.full_like(layer.x, 7), fc.quantize(layer.x, "nvfp4")
        run(*outs)
        return outs

    assert_same(written(compiled(function)), written(function))


def test_a_wrong_argument_is_named_in_a_compiled_call(device):
    layer = Layer(device)
    with pytest.raises(ValueError, match="linear: x has K = 64 but w has K = 128"):
        compiled(lambda x: fc.linear(x, layer.w))(layer.x[:, :64])


def small_model(device):
    model = torch.nn.Sequential(torch.nn.RMSNorm(128), torch.nn.Linear(128, 128)).to(device, BF16)
    falchion.torch.quantize_(model, "nvfp4")
    return model


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    model, x = small_model(device), normal(device, 5, 128)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("m")},), strict=strict)
    assert_same(program.module()(x[:3]), model(x[:3]))


def test_only_compiled_inference_takes_the_operators_that_have_no_gradient():
    layer, found = Layer("cpu"), []

    class Block(torch.nn.Module):
        def forward(self, x):
            return fc.linear(fc.rms_norm(x), layer.w, activation="silu")

    def operators(graph):
        return [str(node.target) for node in graph.nodes if str(node.target).startswith("falchion.")]

    ours = compiled(Block(), lambda module, inputs: found.append(operators(module.graph)) or module)
    assert_same(ours(layer.x), Block()(layer.x))
    ours(layer.x.clone().requires_grad_()).sum().backward()
    found.append(operators(torch.export.export(Block(), (layer.x,), strict=True).graph))
    usual = ["falchion.rms_norm.default", "falchion.linear.default"]
    assert found == [["falchion.rms_norm.frozen", "falchion.packed_linear.default"], usual, usual]


@torch.no_grad()
def test_a_compiled_module_sees_loaded_weights(device):
    model, other, x = small_model(device), small_model(device), normal(device, 5, 128)
    counter = CompileCounterWithBackend("aot_eager")
    ours = compiled(model, counter)
    assert_same(ours(x), model(x))
    model.load_state_dict(other.state_dict())
    assert_same(ours(x), other(x))
    assert counter.frame_count == 1


def test_the_compilers_cuda_graphs_need_not_copy_a_packed_weight():
    def backend(graph, inputs):
        described = [node.meta.get("tensor_dict", {}) for node in graph.graph.find_nodes(op="placeholder")]
        copied.extend(t.shape for t, d in zip(inputs, described, strict=True) if "_dynamo_static_input_type" not in d)
        return graph

    copied, closed, model = [], Layer("cpu").w, small_model("cpu").to("meta").to_empty(device="cpu")
    compiled(lambda x: fc.linear(model(x), closed), backend)(normal("cpu", 5, 128))
    assert copied == [(5, 128)]


def test_the_first_call_of_all_may_be_compiled():
    program = """
import falchion as fc, torch
def layer(x):
    return fc.linear(fc.rms_norm(x), fc.pack(fc.quantize(x, "nvfp4")))
x, ours = torch.randn(4, 64), torch.compile(layer, fullgraph=True, backend="aot_eager")
first = ours(x)
assert torch.equal(first, layer(x))
with torch.compiler.set_stance("fail_on_recompile"):
    assert torch.equal(first, ours(x))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_module_sees_loaded_weights():
    model, other, x = small_model("cuda"), small_model("cuda"), normal("cuda", 5, 128)
    state = other.state_dict()
    state["1.weight_scale_2"] *= 3
    other.load_state_dict(state)
    model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    model.load_state_dict({key: value.cpu() for key, value in state.items()})
    graph.replay()
    assert_same(y, other(x))


@pytest.mark.gpu
@torch.no_grad()
def test_the_compilers_own_cuda_graphs():
    model = small_model("cuda")
    ours = compiled(model, "inductor", mode="reduce-overhead")
    for _ in range(4):  # warm-up, capture and replays
        x = normal("cuda", 5, 128)
        assert_same(ours(x).clone(), model(x))


def test_a_trace_never_reads_the_table_of_modules():
    """The compiler would copy it, and fail if any thread imported a module meanwhile."""
    a = Layer("cpu")

    def calls(x):
        stored = fc.QuantizedTensor(a.q.data, a.q.scale, "nvfp4", global_scale=a.q.global_scale)
        grouped = fc.grouped_linear(x, a.gate_up, a.offsets, out_dtype=torch.float32)
        return a.everything(x, a.ids, fc.pack(stored)), grouped, fc.unpack(a.w), fc.linear(x, a.w, quantize="mxfp8")

    trace = torch._dynamo.explain(calls)(a.x)
    assert (trace.graph_count, trace.graph_break_count) == (1, 0)
    assert [guard.name for guard in trace.out_guards if ".modules" in guard.name] == []
