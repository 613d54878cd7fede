"""Wrote stored/, with Falchion 0.1.0, PyTorch 2.11 and transformers 5.17. It needs a C compiler, and no GPU.

Users hold files like these, so they are never written again. A later release adds a folder of its own.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import falchion as fc
import falchion.torch as ft
import stored_data as data
import torch
from falchion.cli import main
from safetensors.torch import save_file
from stored_data import STORED, seeded
from torch.fx.experimental.proxy_tensor import make_fx

sys.path.append(str(Path(__file__).parents[1] / "support"))
from machines import Machine

FORMATS = "nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_1x128", "fp8_128x128", "fp8_row", "fp8_tensor"
facts, results = {}, {}


def new_file(name):
    (STORED / name).parent.mkdir(parents=True, exist_ok=True)
    return STORED / name


def uneven(*shape):
    """Rows and blocks differ in size, so that a scale in the wrong place shows."""
    rows, columns = torch.arange(shape[-2])[:, None], torch.arange(shape[-1])
    return seeded(*shape, dtype=torch.float32) * 2.0 ** ((rows + columns // 32) % 4 - 5)


def quantized_weights(kind=lambda tensor: tensor, rows=10):
    for format in FORMATS:
        yield format, fc.quantize(kind(uneven(130 if format == "fp8_128x128" else rows, 160)), format)
    for format in ("nvfp4", "mxfp8"):
        yield f"{format}_swizzled", fc.quantize(kind(uneven(rows, 160)), format, swizzled=True)
    for name, shape, scales in ("row", (rows, 160), (rows,)), ("group", (2, 10, 160), (2,)):
        q = fc.quantize(kind(uneven(*shape)), "nvfp4")
        global_scale = kind(seeded(*scales, dtype=torch.float32).abs() / 4096)
        yield f"nvfp4_scale_per_{name}", fc.QuantizedTensor(q.data, q.scale, "nvfp4", global_scale=global_scale)


def write_weights():
    for framework, kind in ("torch", lambda tensor: tensor), ("numpy", torch.Tensor.numpy):
        for name, q in quantized_weights(kind):
            w, file = fc.pack(q), f"weights/{framework}_{name}.pickle"
            new_file(file).write_bytes(pickle.dumps(w))
            facts[file], results[file] = data.facts_of_weight(w), data.product_with(w, numpy=framework == "numpy")


def randomized(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if parameter.ndim == 1 and name.endswith("weight") else 0, 0.2)
    return model


def swapped(model, format):
    ft.quantize_(randomized(model), format)
    return model


def write_modules():
    gate_up, down = uneven(2, 64, 64), uneven(2, 64, 32)
    qwen3, gpt_oss = (
        swapped(data.tiny_model(kind, torch.bfloat16), format).model.layers[0]
        for kind, format in (("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4"))
    )
    modules = {
        "norm": randomized(ft.RMSNorm(64, 1e-2, 1.0, dtype=torch.bfloat16)),
        "linear": ft.Linear(fc.quantize(uneven(24, 64), "nvfp4"), seeded(24), activation="swiglu"),
        "linear_swizzled": ft.Linear(fc.quantize(uneven(24, 64), "mxfp8", swizzled=True)),
        "linear_fp8": ft.Linear(fc.quantize(uneven(24, 64), "fp8_row")),
        "experts": ft.Experts(fc.quantize(gate_up, "mxfp4"), fc.quantize(down, "mxfp8"), down_bias=seeded(2, 64)),
        "experts_dense": ft.Experts(gate_up.bfloat16(), down.bfloat16(), gate_up_bias=seeded(2, 64)),
        "layers": swapped(data.plain_layers(), "nvfp4"),
        "transformers_norm": qwen3.input_layernorm,
        "qwen3_moe_experts": qwen3.mlp.experts,
        "gpt_oss_experts": gpt_oss.mlp.experts,
    }
    for name, module in modules.items():
        key = f"modules/{name}"
        new_file(f"{key}.pickle").write_bytes(pickle.dumps(module))
        torch.save(module, new_file(f"{key}.pt"))
        facts[key], results[key] = data.facts_of_module(module), data.result_of_module(name, module)


def write_states():
    for kind, format in [
        *(("layers", format) for format in FORMATS),
        *(("llama", "fp8_row"), ("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4")),
    ]:
        model = swapped(data.plain_layers() if kind == "layers" else data.tiny_model(kind), format)
        file = f"states/{kind}-{format}.pt"
        torch.save(model.state_dict(), new_file(file))
        results[file] = model(seeded(3, 64)) if kind == "layers" else data.logits(model)


def write_checkpoints(scratch):
    for kind, format in ("llama", "nvfp4"), ("llama", "fp8_128x128"), ("qwen3_moe", "nvfp4"), ("qwen3_moe", "mxfp4"):
        folder = f"checkpoints/{kind}-{format}"
        randomized(data.tiny_model(kind)).save_pretrained(scratch / folder)
        assert main(["quantize", str(scratch / folder), "--format", format, "-o", str(STORED / folder)]) == 0
        model = ft.from_pretrained(STORED / folder, device="cpu")
        facts[folder], results[folder] = data.digests(model.state_dict()), data.logits(model)


class Program(torch.nn.Module):
    def __init__(self, function, **weights):
        super().__init__()
        self.function = function
        for name, weight in weights.items():
            setattr(self, name, weight)

    def forward(self, x):
        return tuple(self.function(self, x))


def norms(m, x):
    recipe = fc.Recipe("nvfp4", global_scale=2.0**-8, swizzled=True)
    codes, total = fc.add_rms_norm(x, x.flip(0), m.gain, quantize=recipe)
    yield from (fc.dequantize(codes), total, fc.dequantize(fc.rms_norm(x, m.gain, quantize="fp8_1x128")))
    yield from (m.norm(x), *fc.add_rms_norm(x, x.flip(0).float(), m.gain, 1e-2, weight_offset=1.0))


def codecs(m, x):
    """PyTorch cannot save a program with an E8M0 tensor, so MX formats occur only as packed weights."""
    for format in ("nvfp4", *FORMATS[4:]):
        q = fc.quantize(x, format, swizzled=format == "nvfp4")
        yield from (fc.dequantize(q, torch.bfloat16), fc.dequantize(fc.unpack(fc.pack(q))))


def packed(m, x):
    """The program holds these weights in packed layout 2, with more than one tile along N and K."""
    for layer in m.layers:
        yield layer(x)


def products(m, x):
    q = fc.quantize(m.dense, "nvfp4")
    yield fc.linear(x, m.dense, m.bias, activation="gelu", out_dtype=torch.float32)
    yield fc.linear(x, q, precision="fast", batch_invariant=True)
    yield fc.linear(fc.quantize(x, "fp8_1x128"), fc.pack(fc.quantize(m.dense, "fp8_128x128")))
    yield fc.dequantize(fc.linear(x, fc.pack(q), m.bias, activation="swiglu", quantize="fp8_row"))
    yield fc.grouped_linear(x, m.experts.gate_up, m.offsets, activation="gpt_oss_swiglu")
    yield m.experts(x, m.ids, x[:, :2])


def with_backward(loss, m, x):
    """torch.export takes a backward pass only as a graph that has been traced already."""

    def gradient(x):
        with torch.enable_grad():
            return torch.autograd.grad(loss(m, x.requires_grad_()).float().square().sum(), x)

    return make_fx(gradient, tracing_mode="fake", _allow_non_fake_inputs=True)(x)


def gradients(m, x):
    normed, total = fc.add_rms_norm(x, x.flip(0), x[0])
    return m.layer(normed)[:, :3] + fc.linear(fc.rms_norm(total, x[1]), x[2:] / 64)


def no_gradient(m, x):
    return m.experts(x, m.ids, x[:, :2].detach())


def write_programs():
    norm, dense = randomized(ft.RMSNorm(160, dtype=torch.bfloat16)), uneven(24, 160).bfloat16()
    gate_up, down = fc.quantize(uneven(2, 64, 160), "mxfp4"), fc.quantize(uneven(2, 160, 32), "nvfp4")
    routed = {
        "experts": ft.Experts(gate_up, down, gate_up_bias=seeded(2, 64)),
        "ids": torch.tensor([[0, 1], [1, -1], [1, 0], [0, 0], [1, 0]]),
    }
    layers = [ft.Linear(q) for _, q in quantized_weights(rows=66) if len(q.shape) == 2]
    gated = ft.Linear(fc.quantize(dense, "nvfp4"), seeded(24), activation="swiglu")
    for module in (
        Program(norms, norm=norm, gain=seeded(160)),
        Program(codecs),
        Program(packed, layers=torch.nn.ModuleList(layers)),
        Program(
            products,
            dense=torch.nn.Parameter(dense, False),
            bias=seeded(24),
            offsets=torch.tensor([2, 5], dtype=torch.int32),
            **routed,
        ),
        Program(gradients, layer=gated),
        Program(no_gradient, **routed),
    ):
        function, file = module.function, f"programs/{module.function.__name__}.pt2"
        if function in (gradients, no_gradient):
            module = with_backward(function, module, seeded(5, 160))
        program = torch.export.export(module, (seeded(5, 160),))
        used = set()
        for graph in program.graph_module.modules():
            for node in graph.graph.nodes:
                node.meta.pop("stack_trace", None)  # which holds the paths of the machine that wrote it
                used.add(str(node.target))
        torch.export.save(program, new_file(file))
        facts[file] = sorted(name.split(".")[1] for name in used if name.startswith("falchion."))
        if function is not no_gradient:
            results.update({f"{file}/{i}": y for i, y in enumerate(data.results_of_program(program))})
    defined = {name[10:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("falchion::")}
    assert {name for file, names in facts.items() if file.endswith(".pt2") for name in names} == defined


# What `falchion tune` does, less the timing. Of each kind of plan it keeps one that the cost model would not choose.
TUNE = """
from falchion._native import OperandKind as Kind, native

def tensor(slot, dtype, *shape):
    return slot << 32, dtype, shape, (*shape[1:], 1), 0

for format, m in [(None, 16), *((format, m) for format in native.packed_formats() for m in (16, 1280))]:
    dtype = "bfloat16" if format else "float16"
    w = Kind.DENSE, tensor(2, dtype, 4096, 4096)
    if format:
        buffer = tensor(2, "uint8", native.packed_bytes((4096, 4096), format))
        global_scale = tensor(4, "float32", 1) if native.has_global_scale(format) else None
        w = Kind.PACKED, buffer, (4096, 4096), format, global_scale, 2
    call = None, Kind.DENSE, tensor(1, dtype, m, 4096), *w, tensor(3, dtype, m, 4096), None, None, "exact", False, None
    plans = [name for name, *_ in native.linear_plans(*call)]
    kind = {"nvfp4": "streamed", "mxfp4": "reduce"}.get(format, "staged split=1")
    native.keep_plan(*call, max(range(len(plans)), key=lambda index: (kind in plans[index], index)))
"""


def write_tuning(scratch):
    machine = Machine(scratch)
    machine.add_driver(NAME=f'"{data.H100}"')
    machine.add_nvrtc()
    variables = {"FALCHION_TUNING_FILE": STORED / "tuning.txt", "FALCHION_CACHE_DIR": scratch}
    program = f"import sys; sys.modules['torch'] = None\n{TUNE}"
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | variables | {"LD_PRELOAD": machine.preload}, check=True
    )


if __name__ == "__main__":
    assert metadata.version("falchion") == "0.1.0"
    STORED.mkdir()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        write_tuning(Path(scratch))
        write_programs()
        write_weights()
        write_modules()
        write_states()
        write_checkpoints(Path(scratch))
    (STORED / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")
    save_file({name: y.detach().contiguous().clone() for name, y in results.items()}, STORED / "results.safetensors")
