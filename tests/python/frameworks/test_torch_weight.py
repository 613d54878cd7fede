"""A module's weight as a tensor, and what the tools that handle parameters make of it."""

import copy
import io
import pickle
import pickletools

import accelerate
import falchion as fc
import falchion.torch as ft
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torchao.quantization as ao
from accelerate.hooks import ModelHook, add_hook_to_module
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ALL_FORMATS, same_bits
from tiny_models import build, error, inputs, output
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.nn import functional

pytestmark = pytest.mark.slow

BF16 = torch.bfloat16


def layers(device="cpu", format="nvfp4", dtype=torch.float32):
    model = nn.Sequential(nn.Linear(64, 96), nn.SiLU(), nn.Linear(96, 32)).to(device, dtype)
    if format:
        ft.quantize_(model, format)
    return model


def values(weight):
    return fc.dequantize(fc.unpack(weight), weight.dtype)


def test_it_is_a_frozen_parameter(device):
    model = layers(device, dtype=BF16).requires_grad_()
    w = model[0].weight
    assert isinstance(model[0], nn.Linear) and isinstance(w, nn.Parameter) and next(model.parameters()) is w
    assert (w.shape, w.dtype, w.device.type, w.requires_grad, w.format) == ((96, 64), BF16, device, False, "nvfp4")
    assert model.half()[0].weight is w and w.dtype == torch.float16


READS = [
    lambda w: w.T,
    lambda w: w[3:9, ::2].T[1],
    lambda w: w.data.view(-1, 2).chunk(2)[1],
    lambda w: w.t().reshape(-1),
    lambda w: torch.cat([w, w.detach()]),
    lambda w: w @ w.T,
    lambda w: w.to(torch.float64).clone() + 1,
    lambda w: w.view(torch.int32),
    lambda w: torch.zeros_like(w),
    lambda w: torch.tensor(w[0].tolist()),
    lambda w: torch.from_numpy(w.float().cpu().numpy()),
    lambda w: pickle.loads(pickle.dumps(w[2])),
    lambda w: copy.deepcopy(w[2]),
]


@settings(max_examples=8)
@given(st.sampled_from(ALL_FORMATS), st.sampled_from([torch.enable_grad, torch.inference_mode]))
def test_a_read_sees_the_values(format, mode):
    w = layers(format=format)[0].weight
    with mode():
        for index, read in enumerate(READS):
            assert torch.allclose(read(w) + 0, read(values(w)), atol=1e-6), index


def test_the_functions_take_it(device):
    model, x = layers(device, dtype=BF16), torch.randn(5, 64, device=device).to(BF16).requires_grad_()
    w, bias = model[0].weight, model[0].bias
    assert same_bits(fc.linear(x, w, bias), model[0](x))
    y = functional.linear(x, w, bias)
    assert same_bits(y, model[0](x))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, model[0](x))))
    experts = ft.Experts(*(fc.quantize(torch.randn(2, n, 64, device=device), "mxfp4") for n in (128, 64)))
    routing = torch.randint(2, (5, 1), device=device), torch.ones(5, 1, device=device)
    assert same_bits(fc.moe(x, experts.gate_up, experts.down, *routing), experts(x, *routing))
    fc.pack(q := fc.quantize(torch.randn_like(w), "nvfp4"), out=w)
    assert same_bits(values(w), fc.dequantize(q, BF16))


WRITES = [
    "w.data += d",
    "w.data = w.data + d",
    "w.data.copy_(w + d)",
    "w.detach().sub_(d)",
    "v = w; v += d; v *= 2",
    "w.data[:5].zero_()",
    "v = w.T; v[3] = 0.5; v[4] = 1",
    "torch.neg(w, out=w)",
    "torch._foreach_mul_([w], 1.001)",
    "nn.init.constant_(w, 0.3)",
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("code", WRITES)
def test_a_write_is_kept_exactly(code, mode, device):
    model, x = layers(device), torch.randn(5, 64, device=device)
    w, d = model[0].weight, torch.randn(96, 64, device=device) * 1e-4
    expected = values(w)
    with mode():
        for each in expected, w:
            exec(code, {"w": each, "d": d, "torch": torch, "nn": nn})
    assert type(w) is nn.Parameter and model[0].weight is w and torch.equal(w, expected)
    torch.testing.assert_close(model[0](x), functional.linear(x, expected, model[0].bias))
    ft.quantize_(model, "mxfp8")
    assert (model[0].weight.format, model[2].weight.format) == ("mxfp8", "nvfp4")


def test_a_write_that_needs_no_rounding_keeps_the_memory():
    w, other = (layers()[0].weight for _ in range(2))
    address = w.packed._buffer.data_ptr()
    w.data.copy_(other)
    w.copy_(values(other))
    w.clone().zero_()
    assert torch.equal(values(w), values(other)) and w.packed._buffer.data_ptr() == address


@pytest.mark.parametrize("format", ["nvfp4", "fp8_row"])
def test_codes_are_never_taken_for_values(format):
    model, x = layers(format=format), torch.randn(5, 64)
    state = model.state_dict()
    with pytest.raises(TypeError, match="takes values"):
        model[0].weight.data = state["0.weight"]
    with pytest.raises((TypeError, ValueError)), torch.autocast("cpu"):
        torch.func.functional_call(model, state, (x,))


def test_tools_count_and_move_it(device):
    model, dense = build("mixtral"), build("mixtral")
    ft.quantize_(model, "nvfp4")
    held = sum(tensor.nbytes for tensor in model.parameters())
    assert model.get_memory_footprint(return_buffers=False) == pytest.approx(held)
    assert 0.14 < held / dense.get_memory_footprint() < 0.4
    expected = output(model.to(device), "mixtral")
    moved = accelerate.dispatch_model(copy.deepcopy(model).cpu(), {"": device}, force_hooks=True)
    assert torch.equal(output(moved, "mixtral"), expected)
    model, x = layers(), torch.randn(5, 64, device=device)
    expected = copy.deepcopy(model).to(device)(x)
    accelerate.cpu_offload(model, device, state_dict=dict(model.named_parameters()))
    assert torch.equal(model(x), expected) and model[0].weight.is_meta


@pytest.mark.parametrize("to", ["cpu", "disk"])
@pytest.mark.parametrize(("name", "format"), [("gpt_oss", "nvfp4"), ("gpt2", "fp8_row"), ("mixtral", "mxfp8")])
def test_accelerate_offloads_it(name, format, to, device, tmp_path):
    ft.quantize_(model := build(name), format)
    if name == "mixtral":  # as after an adapter was merged
        for each in (experts := model.model.layers[0].mlp.experts).gate_up, experts.down:
            each.data *= 1.01
    expected, given = output(copy.deepcopy(model).to(device), name), inputs(name, device=device)
    if to == "cpu":
        accelerate.cpu_offload(model, device)
    else:
        accelerate.disk_offload(model, tmp_path, device)
    with torch.no_grad():
        assert all(torch.equal(model(**given).logits.cpu(), expected) for _ in range(2))
    assert all(parameter.is_meta for parameter in model.parameters())
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert torch.equal(output(model.to(device), name), expected)


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_diffusers_offloads_it(device, level):
    ft.quantize_(model := build("flux"), "nvfp4")
    expected = output(copy.deepcopy(model).to(device), "flux")
    model.enable_group_offload(
        torch.device(device), offload_type=level, num_blocks_per_group=1, use_stream=device == "cuda"
    )
    assert torch.equal(output(model, "flux"), expected)
    assert model.x_embedder.weight.format == "nvfp4"


def test_diffusers_fuses_it_and_refuses_to_save_it(tmp_path):
    ft.quantize_(model := build("flux"), "fp8_row")
    expected = output(model, "flux")
    with pytest.raises(NotImplementedError, match="diffusers cannot load"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    model.fuse_qkv_projections()
    assert error(output(model, "flux"), expected) < 1e-5


@pytest.mark.parametrize("name", ["gpt_oss", "gpt2"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads(name, tmp_path):
    saved, model = build(name, num_hidden_layers=1), build(name, num_hidden_layers=1)
    for parameter in model.parameters():
        parameter.data.normal_()
    for each in saved, model:
        ft.quantize_(each, "nvfp4")
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(output(model, name), output(saved, name))
    assert get_model_state_dict(model).keys() == model.state_dict().keys()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_into_the_state_reaches_the_weights(device, mode):
    model, other = layers(device), layers(device)
    with mode():
        state = model.state_dict()
        model.load_state_dict(other.state_dict())
        state["0.weight_scale_2"].data.copy_(other.state_dict()["0.weight_scale_2"] * 2)
        assert torch.equal(values(model[0].weight), 2 * values(other[0].weight))
        model.state_dict()["2.weight"].detach()[:4].zero_()
        model.state_dict()["2.weight"].clone().zero_()
    assert values(model[2].weight).any(1).tolist() == [False] * 4 + [True] * 28


def test_the_state_is_saved_as_plain_tensors():
    state = layers().state_dict()
    torch.save(state, file := io.BytesIO())
    for loaded in torch.load(io.BytesIO(file.getvalue())), safetensors.torch.load(safetensors.torch.save(state)):
        assert all(type(loaded[key]) is torch.Tensor and same_bits(loaded[key], state[key]) for key in state)


@pytest.mark.parametrize("name", ["gpt2", "llama4_text", "nemotron_h", "gpt_oss"])
def test_a_pickle_names_stable_places(name):
    ft.quantize_(model := build(name), "nvfp4")
    torch.save(model, file := io.BytesIO())
    assert torch.equal(output(torch.load(io.BytesIO(file.getvalue()), weights_only=False), name), output(model, name))
    named = {text for _, text, _ in pickletools.genops(pickle.dumps(model)) if str(text).startswith("falchion")}
    assert named <= {"falchion", "falchion.torch", "falchion.torch._swap", "falchion.torch._saving"}


def test_hooks_stay():
    model, x, seen = layers(format=None), torch.randn(5, 64), []
    handle = model[2].register_forward_hook(lambda module, arguments, y: y + 100)
    model[0].register_forward_pre_hook(lambda module, arguments: seen.append(module))
    add_hook_to_module(model[0], ModelHook())
    ft.quantize_(model, "nvfp4")
    hooked = model(x)
    handle.remove()
    assert torch.equal(hooked, model(x) + 100) and seen == [model[0]] * 2
    assert model[0](x.to(BF16)).dtype == BF16  # which nn.Linear's forward would refuse


@pytest.mark.parametrize("compile", [False, True])
def test_autocast(device, compile):
    model, x = layers(device), torch.randn(5, 64, device=device)
    experts = ft.Experts(*(fc.quantize(torch.randn(2, n, 64, device=device), "mxfp4") for n in (128, 64)))
    routing = torch.randint(2, (5, 1), device=device), torch.ones(5, 1, device=device)

    def both(x):
        return model[0](x), experts(x, *routing)

    run = torch.compile(both, fullgraph=True, backend="aot_eager") if compile else both
    with torch.autocast(device, BF16):
        found = run(x)
    assert all(map(same_bits, found, both(x.to(BF16)))) and run(x)[0].dtype == torch.float32


def test_a_compiled_module_takes_the_narrow_operator_and_can_still_move():
    def backend(graph, inputs):
        called.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        assert {type(each) for each in inputs} <= {torch.Tensor, nn.Parameter}
        return graph

    torch.compiler.reset()
    model, x, called = layers(), torch.randn(5, 64), []
    with torch.no_grad():
        assert torch.equal(torch.compile(model, fullgraph=True, backend=backend)(x), model(x))
    assert called.count("falchion.packed_linear.default") == 2
    model.half()[0].weight.data += 1
    assert model(x.half()).dtype == torch.float16


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_module_is_saved(strict):
    model, x = layers(format="mxfp4"), torch.randn(5, 64)
    torch.export.save(torch.export.export(model, (x,), strict=strict), file := io.BytesIO())
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), model(x))


def test_a_quantized_head_stays_so_and_can_be_resized():
    ft.quantize_(model := build("llama"), "nvfp4", lambda *_: True)
    expected = output(model, "llama")
    model.tie_weights()
    assert model.lm_head.weight.format == "nvfp4"
    model.resize_token_embeddings(100)
    assert error(output(model, "llama")[..., :96], expected) < 1e-5


def test_layers_that_do_not_suit():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(5)))
    ao.quantize_(model, ao.Int8WeightOnlyConfig(), lambda _, name: name == "0")
    model[1].weight.data[3, 3] = torch.inf
    stored = model[2].to(torch.float8_e4m3fn).weight.float()
    model[3].to(torch.float8_e4m3fn).register_buffer("scale", torch.ones(()))
    model[4].weight_packed = model[4]._parameters.pop("weight")
    summary = ft.quantize_(model, "mxfp8")
    theirs = "quantized by another library"
    assert summary.left == {"0": theirs, "1": "holds an infinity or a NaN", "3": theirs, "4": theirs}
    assert [type(layer) for layer in model] == [nn.Linear, nn.Linear, ft.Linear, nn.Linear, nn.Linear]
    x = torch.randn(5, 64)
    torch.testing.assert_close(model[2](x), functional.linear(x, stored, model[2].bias.float()))


def test_precision_and_rounding(device):
    model, x = layers(device, None, BF16), torch.randn(256, 64, device=device).to(BF16)
    q = fc.quantize(model[0].weight, "mxfp4", rounding="floor")
    for wrong, message in ({"precision": "int8"}, "precision must be"), ({"rounding": "down"}, "rounding must be"):
        with pytest.raises(ValueError, match=f"^quantize_: {message}"):
            ft.quantize_(model, "mxfp4", **wrong)
    ft.quantize_(model, "mxfp4", precision="fp8", rounding="floor")
    assert same_bits(model[0](x), fc.linear(x, fc.pack(q), model[0].bias, precision="fp8"))
    assert repr(model[0]) == repr(ft.Linear(q, model[0].bias, precision="fp8")) and "precision=fp8" in repr(model)
