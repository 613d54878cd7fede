"""Ways in which PyTorch could get a wrong number from a call that it cannot see into."""

import copy
import io
import pickle
import subprocess
import sys

import falchion as fc
import falchion.operators as ops
import falchion.torch as ft
import pytest
import torch
import torch.distributed as dist
from falchion._backends.torch.tensors import TORCH, Torch
from reference import ALL_FORMATS, same_bits, same_quantized
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

K = 64


def normal(device, *shape):
    return torch.randn(shape, device=device)


def packed(device, *shape):
    return fc.pack(fc.quantize(normal(device, *shape), "nvfp4"))


def calls(device):
    """Each function with each of its dense arguments in turn left open: (the argument's name, a value, the call)."""
    x, v, w, stack = normal(device, 4, K), normal(device, K), packed(device, K, K), packed(device, 2, K, K)
    offsets, ids = torch.tensor([1, 4], dtype=torch.int32, device=device), torch.ones(4, 2, device=device).long()
    shares = normal(device, 4, 2)
    return {
        "norm's x": ("x", x, lambda t: fc.rms_norm(t)),
        "norm's weight": ("weight", v, lambda t: fc.rms_norm(x, t)),
        "residual": ("residual", x, lambda t: fc.add_rms_norm(x, t)[0]),
        "sum's weight": ("weight", v, lambda t: fc.add_rms_norm(x, x, t)[0]),
        "tokens": ("x", x, lambda t: fc.linear(t, w)),
        "dense weight": ("w", x, lambda t: fc.linear(x, t)),
        "bias": ("bias", v, lambda t: fc.linear(x, w, t)),
        "groups' bias": ("bias", v, lambda t: fc.grouped_linear(x, stack, offsets, t)),
        "routing": ("expert_weights", shares, lambda t: fc.moe(x, stack, stack, ids, t, activation=None)),
        "down_bias": ("down_bias", v, lambda t: fc.moe(x, stack, stack, ids, shares, activation=None, down_bias=t)),
        "quantized": ("x", x, lambda t: fc.dequantize(fc.quantize(t, "mxfp8"))),
    }


@pytest.fixture(params=list(calls("cpu")))
def call(request, device):
    name, value, function = calls(device)[request.param]
    return name, value.clone(), function


def writers(device):
    x, w, stack = normal(device, 4, K), packed(device, K, K), packed(device, 1, K, K)
    offsets = torch.tensor([4], dtype=torch.int32, device=device)

    def operator(out):
        arguments = ops.RmsNormArguments(x, out)
        ops.get_operators(arguments)[0].run(arguments)

    return {
        "rms_norm": lambda out: fc.rms_norm(x, out=out),
        "linear": lambda out: fc.linear(x, w, out=out),
        "grouped_linear": lambda out: fc.grouped_linear(x, stack, offsets, out=out),
        "operator": operator,
    }


@pytest.mark.parametrize("writer", writers("cpu"))
def test_autograd_notices_a_write(device, writer):
    a, b = normal(device, 4, K).requires_grad_(), normal(device, 4, K)
    y = (a * b).sum()
    writers(device)[writer](b)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize("writer", ["rms_norm", "linear", "grouped_linear"])
def test_an_overwritten_tensor_loses_its_past(device, writer):
    a = normal(device, 4, K).requires_grad_()
    b = a * 2
    writers(device)[writer](b)
    (a + b).sum().backward()
    assert (a.grad == 1).all()


def test_autograd_notices_a_write_to_scales(device):
    a, q = normal(device, 4, 1).requires_grad_(), fc.quantize(normal(device, 4, K), "fp8_row")
    y = (a * q.scale).sum()
    fc.rms_norm(normal(device, 4, K), quantize="fp8_row", out=q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_gradient_passes_through_out(device):
    x, d = normal(device, 4, K).requires_grad_(), normal(device, 4, K)
    (expected,) = torch.autograd.grad(fc.rms_norm(x), x, d)
    in_place = x * 1
    for y in fc.rms_norm(x, out=torch.empty_like(d)), fc.rms_norm(in_place, out=in_place):
        assert same_bits(torch.autograd.grad(y, x, d)[0], expected)


def test_an_operator_has_no_gradient_and_says_so(device):
    x, out = normal(device, 4, K).requires_grad_(), normal(device, 4, K)
    arguments = ops.RmsNormArguments(x, out)
    ops.get_operators(arguments)[0].run(arguments)
    assert same_bits(out.detach(), fc.rms_norm(x.detach()))
    with pytest.raises(NotImplementedError, match="rms_norm: there is no backward pass"):
        (x + out).sum().backward()


@pytest.mark.parametrize("inference", [False, True])
def test_loading_between_the_passes_is_noticed(device, inference):
    with torch.inference_mode(inference):
        layer, other = (ft.Linear(fc.quantize(normal(device, K, K), "nvfp4")) for _ in range(2))
    y = layer(normal(device, 4, K).requires_grad_()).sum()
    layer.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_layers_loaded_in_turn_under_checkpointing(device):
    layers = [ft.Linear(fc.quantize(normal(device, K, K), "nvfp4")) for _ in range(3)]
    with torch.inference_mode():
        slot = ft.Linear(fc.quantize(normal(device, K, K), "nvfp4"))

    def through_slot(x, layer):
        slot.load_state_dict(layer.state_dict())
        return slot(x)

    ours = expected = x = normal(device, 4, K).requires_grad_()
    for layer in layers:
        ours, expected = checkpoint(through_slot, ours, layer, use_reentrant=False), layer(expected)
    assert same_bits(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, expected)))


def test_a_weight_with_no_version_is_kept_as_it_was(device):
    x = normal(device, 4, K).requires_grad_()
    with torch.inference_mode():
        w = torch.ones(8, K, device=device)
    y = fc.linear(x, w).sum()
    with torch.inference_mode():
        w.zero_()
    assert (torch.autograd.grad(y, x)[0] == 8).all()


BRANCHES = {
    "norm": lambda x, w: fc.linear(fc.rms_norm(x, quantize="mxfp8"), w),
    "sum": lambda x, w: fc.linear(fc.add_rms_norm(x, x, quantize="mxfp8")[0], w),
    "quantize": lambda x, w: fc.linear(fc.quantize(x, "nvfp4"), w),
    "dequantize": lambda x, w: fc.dequantize(fc.quantize(x, "fp8_row")),
    "linear": lambda x, w: fc.linear(fc.linear(x, w, quantize="mxfp8"), w),
    "twice": lambda x, w: fc.dequantize(fc.linear(fc.quantize(x, "mxfp8"), w, quantize="mxfp8")),
    "out": lambda x, w: fc.linear(fc.rms_norm(x, quantize="mxfp8", out=fc.quantize(x.detach(), "mxfp8")), w),
}


@pytest.mark.parametrize(("branch", "compile"), [*((name, False) for name in BRANCHES), ("norm", True)])
def test_a_quantized_branch_is_an_error_of_the_backward_pass(device, branch, compile):
    x, w = normal(device, 4, K).requires_grad_(), packed(device, K, K)
    function = BRANCHES[branch]
    y = (torch.compile(function, fullgraph=True, backend="aot_eager") if compile else function)(x, w)
    assert same_bits(y.detach(), function(x.detach(), w))
    with pytest.raises(NotImplementedError, match="there is no backward pass"):
        (x + y).sum().backward()


def test_to_quantize_a_parameter_freezes_it(device):
    x, parameter = normal(device, 4, K).requires_grad_(), torch.nn.Parameter(normal(device, K, K))
    q = fc.quantize(parameter, "nvfp4", global_scale=parameter.abs().max() / 2688)
    assert not fc.dequantize(q).requires_grad
    for w in q, fc.pack(q), fc.quantize(parameter.T, "mxfp4"):
        fc.linear(x, w).sum().backward()
    assert parameter.grad is None


@pytest.mark.parametrize("function", ["rms_norm", "add_rms_norm", "linear", "activation"])
def test_a_second_derivative_is_an_error(device, function):
    x, w = normal(device, 4, K).requires_grad_(), normal(device, K, K).requires_grad_()
    y = {
        "rms_norm": lambda: fc.rms_norm(x),
        "add_rms_norm": lambda: fc.add_rms_norm(x, w[:4])[0],
        "linear": lambda: fc.linear(x, w),
        "activation": lambda: fc.linear(x, packed(device, K, K), activation="silu"),
    }[function]()
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="the second derivative"):
        (first.square().sum() + x.sum()).backward()


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_call(call, pre_dispatch):
    _, value, function = call
    other = torch.randn_like(value)
    assert same_bits(make_fx(function, pre_dispatch=pre_dispatch)(value)(other), function(other))


@pytest.mark.filterwarnings("ignore")
def test_a_tracer_that_would_lose_the_call_is_named(call):
    name, value, function = call
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace"):
        torch.jit.trace(function, value)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=f"{name} has a tangent.*forward-mode"):
        function(forward_ad.make_dual(value, value))
    with pytest.raises(NotImplementedError, match=f": {name} .*(forward-mode|torch.func)"):
        torch.func.jvp(function, (value,), (value,))
    with pytest.raises(NotImplementedError, match=f"{name} is batched by torch.vmap"):
        torch.vmap(function)(value[None])


def test_any_argument_may_be_a_collectives_result_or_a_lazy_zero(call):
    _, value, function = call
    assert same_bits(function(AsyncCollectiveTensor(value)), function(value))
    zero = torch._efficientzerotensor(value.shape, device=value.device)
    assert same_bits(function(zero), function(torch.zeros_like(value)))


def test_a_tensor_with_no_strided_memory_is_named(call):
    name, value, function = call
    with pytest.raises(TypeError, match=f"{name} must be a dense, strided tensor, but is sparse_coo"):
        function(value.to_sparse())
    freed = torch.stack([value, value])[1]
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name} has no memory"):
        function(freed)


def test_a_dtensor_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        for name, value, function in calls("cpu").values():
            with pytest.raises(TypeError, match=f"{name} is a DTensor"):
                function(distribute_tensor(torch.stack([value, value]), mesh, [Replicate()])[1])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("case", ["norm's x", "norm's weight", "residual", "tokens", "dense weight", "bias"])
def test_the_zero_gradient_of_sgn(device, case):
    _, value, function = calls(device)[case]
    assert not torch.autograd.grad(function(value.requires_grad_()).sgn().sum(), value)[0].any()


def test_rows_after_the_last_group_are_zeros_unless_out_is_given(device):
    x, w = normal(device, 16, K), packed(device, 2, K, K)
    offsets = torch.tensor([2, 4], dtype=torch.int32, device=device)
    torch.full((16, K), 7.0, device=device)  # leaves its values in freed memory
    y, kept = fc.grouped_linear(x, w, offsets), fc.grouped_linear(x, w, offsets, out=torch.full_like(x, 7))
    assert same_bits(y[:4], kept[:4]) and not y[4:].any() and (kept[4:] == 7).all()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_an_old_global_scale_is_not_reused(device, needs_gradient):
    x, q = normal(device, 4, K).requires_grad_(needs_gradient), fc.quantize(normal(device, 4, K) / 1e3, "nvfp4")
    before, w = copy.deepcopy(q), packed(device, K, K)
    for function in fc.rms_norm, lambda x, **options: fc.linear(x, w, **options):
        with pytest.raises(ValueError, match=r"global.scale"):
            function(x, quantize="nvfp4", out=q)
    assert same_quantized(q, before)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_quantized_tensor_pickles(device, format):
    q, file = fc.quantize(normal(device, 4, K).requires_grad_(), format), io.BytesIO()
    torch.save(q, file)
    with torch.serialization.safe_globals([fc.QuantizedTensor]):
        saved = torch.load(io.BytesIO(file.getvalue()))
    for other in pickle.loads(pickle.dumps(q)), saved, copy.deepcopy(q):
        assert same_quantized(other, q) and (other.data.dtype, other.scale.dtype) == (q.data.dtype, q.scale.dtype)


@pytest.mark.parametrize(
    ("value", "kind"), [("1e-6", "str"), ("a much longer text", "str"), ([1], "a sequence"), (None, "None")]
)
def test_a_wrong_type_is_named_as_python_would(value, kind):
    with pytest.raises(TypeError, match=f"^rms_norm: eps must be a number, but is {kind}$"):
        fc.rms_norm(torch.ones(4), eps=value)


def test_pytorchs_private_allocator_may_be_missing(device, monkeypatch):
    x = normal(device, 4, K)
    expected = fc.rms_norm(x)
    monkeypatch.delattr(torch._C._dynamo.guards, "_empty_strided_cuda")
    for name, value in vars(Torch()).items():
        monkeypatch.setattr(TORCH, name, value)
    assert same_bits(fc.rms_norm(x), expected)


def test_neither_importing_nor_the_cpu_starts_cuda(device):
    program = f"""
import os, sys, falchion as fc
assert "torch" not in sys.modules
import torch
asked, available = [], torch.cuda.is_available
torch.cuda.is_available = lambda: asked.append(1) or available()
import falchion.operators, falchion.torch
fc.rms_norm(torch.ones(4))
assert not asked and "TVM_FFI_DISABLE_TORCH_C_DLPACK" not in os.environ
if os.fork() == 0:
    os._exit(int(fc.rms_norm(torch.full((4,), 2.0, device="{device}"), eps=0.0).sum()))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 4
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
