import json
import os
import re
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import falchion as fc
import pytest
import torch
from falchion._ops import formats
from falchion.bench._humming import Humming, with_best_humming
from falchion.checkpoints import _layer
from falchion.cli import main
from reference import ROW_FORMATS
from safetensors.torch import save_file

UP = "model.layers.0.mlp.up_proj.weight"
NORM = "model.layers.0.post_attention_layernorm.weight"
EXTRAS = {
    "torch": ["torch"],
    "jax": ["jax", "jax_tvm_ffi"],
    "models": ["accelerate", "huggingface_hub", "safetensors", "transformers"],
    "plots": ["matplotlib"],
}
FEW_TOKEN_CASES = [
    *["bf16 x bf16", "fp8_1x128 x fp8_128x128", "fp8_1x128 x mxfp4", "bf16 x nvfp4", "bf16 x nvfp4 batch_invariant"],
    *["bf16 x fp8_128x128", "bf16 x mxfp8"],
]


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return command


@pytest.fixture
def model(tmp_path):
    """A folder of two shards."""
    first = {"model.embed_tokens.weight": torch.randn(999, 64), "odd.weight": torch.randn(900, 50)}
    second = {
        "model.layers.0.input_layernorm.weight": torch.rand(64),
        NORM: torch.rand(64),
        UP: torch.randn(128, 64),
        "model.layers.0.mlp.down_proj.weight": torch.randn(64, 128),
        "model.layers.1.post_attention_layernorm.weight": torch.rand(64),
    }
    shards = {"1.safetensors": first, "2.safetensors": second}
    for name, tensors in shards.items():
        save_file({key: tensor.bfloat16() for key, tensor in tensors.items()}, tmp_path / name)
    index = {"weight_map": {key: name for name, tensors in reversed(shards.items()) for key in tensors}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    return tmp_path


def errors_in(output):
    return {name: (float(a), float(b)) for name, a, b in re.findall(r"^(\w+) +([\d.]+)% +([\d.]+)%", output, re.M)}


def test_info(run):
    output = run("info")
    assert re.search(r"^compiler +NVRTC 1\d\.\d+ at /", output, re.M)
    assert ("sm_" in output) == torch.cuda.is_available()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("command", ["info", "demo"])
def test_having_no_gpu_takes_one_short_line(run, model, command):
    output = run(command, *(["--weights", model] if command == "demo" else []))
    [line] = [line for line in output.splitlines() if re.search(r"GPU|driver|libcuda", line)]
    assert "CPU" in line and len(line) <= 80


def test_help_and_version_import_no_pytorch():
    program = """
import contextlib, sys
from falchion.cli import main

for words in ["--version"], ["--help"], *([command, "--help"] for command in sys.argv[1:]):
    with contextlib.suppress(SystemExit):
        main(words)
print([name for name in ("torch", "tvm_ffi") if name in sys.modules])
"""
    commands = "info", "demo", "bench", "plot", "generate", "tune", "precompile", "quantize"
    output = subprocess.check_output([sys.executable, "-c", program, *commands], text=True)
    assert output.startswith(f"falchion {fc.__version__}\n") and output.endswith("\n[]\n")
    assert output.count("usage: falchion") == 1 + len(commands)


def without(packages, *arguments):
    """Runs a command in a process that can import none of `packages`, and finds no compiler."""
    program = f"import sys; sys.modules |= dict.fromkeys({packages}); from falchion.cli import main; sys.exit(main())"
    environment = {**os.environ, "FALCHION_NVRTC": os.devnull}
    return subprocess.run([sys.executable, "-c", program, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("command", ["info", "demo"])
def test_info_and_demo_need_no_extra(command):
    done = without([name for names in EXTRAS.values() for name in names], command)
    assert done.returncode == 0 and "nvfp4" in done.stdout, done.stderr


def test_plot_needs_no_other_extra(tmp_path):
    line = {"suite": "linear", "device": "", "shape": [1, 8, 8], "microseconds": {"falchion": 1, "BF16": 2}, "case": ""}
    (file := tmp_path / "bench.jsonl").write_text(json.dumps(line))
    done = without(EXTRAS["torch"] + EXTRAS["jax"] + EXTRAS["models"], "plot", file, "-o", tmp_path)
    assert (tmp_path / "linear.png").exists(), done.stderr


@pytest.mark.parametrize(
    ("extra", "command"), [("torch", "bench"), ("models", "demo --weights a/b"), ("plots", "plot a -o b")]
)
def test_a_missing_extra_is_named(extra, command):
    done = without(EXTRAS[extra], *command.split())
    assert done.returncode == 1 and f"pip install 'falchion[{extra}]'" in done.stderr


def test_demo_on_seeded_data(run, device):
    output = run("demo", "--device", device)
    errors = errors_in(output)
    assert 8 < errors["nvfp4"][0] < errors["mxfp4"][0] < 13
    assert 2 < errors["mxfp8"][0] < 3
    assert all(arithmetic < 0.2 for _, arithmetic in errors.values())
    assert "(72%)" in output
    assert ("falchion_gemm_bfloat16_nvfp4" in output) == (device == "cuda")


@pytest.mark.parametrize("part", ["", "2.safetensors"])
def test_demo_finds_a_layer_and_its_norm(run, model, device, part):
    output = run("demo", "--weights", model / part, "--format", "mxfp8", "--device", device)
    assert f"{UP}, 128 x 64" in output
    assert NORM in output
    assert 2 < errors_in(output)["mxfp8"][0] < 4


@pytest.mark.parametrize(("codes", "scale"), [("weight_packed", "weight_scale"), ("weight", "weight_scale_inv")])
def test_demo_measures_neither_a_router_nor_scales(run, tmp_path, codes, scale):
    tensors = {
        f"layers.0.mlp.experts.0.up_proj.{codes}": torch.zeros(256, 64, dtype=torch.uint8),
        f"layers.0.mlp.experts.0.up_proj.{scale}": torch.ones(256, 64),
        "layers.0.mlp.gate.weight": torch.randn(4, 64),
        "layers.0.norm.weight": torch.ones(64),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert "is part of a quantized weight" in run("demo", "--weights", tmp_path, status=1)
    save_file(tensors | {"layers.0.attn.o_proj.weight": torch.randn(64, 128)}, tmp_path / "model.safetensors")
    assert "o_proj.weight, 64 x 128" in run("demo", "--weights", tmp_path, "--format", "nvfp4")


def test_demo_looks_for_the_norm_of_one_layer_alone(run, tmp_path, monkeypatch):
    """A search for each layer takes quadratic time."""
    shapes = {"mlp.up_proj": (1, 32), "norm": (32,)}
    tensors = {f"layers.{i}.{name}.weight": torch.ones(shape) for i in range(1000) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    monkeypatch.setattr(_layer, "_norm_of", search := Mock(wraps=_layer._norm_of))
    assert "layers.0.norm.weight" in run("demo", "--weights", tmp_path, "--format", "nvfp4")
    assert search.call_count == 1


def test_names_in_a_file_stay_text(run, tmp_path):
    save_file({"[red]:smile:\x1b[2J": torch.randn(8, 32)}, tmp_path / "odd.safetensors")
    assert r"[red]:smile:\x1b[2J, 8 x 32" in run("demo", "--weights", tmp_path)


def test_demo_says_what_is_wrong_with_the_weights(run, model):
    def refusal(*arguments):
        return run("demo", "--weights", *arguments, status=1)

    assert "has no tensor named missing" in refusal(model, "--layer", "missing")
    assert "K is a multiple of 32, but has shape (900, 50)" in refusal(model, "--layer", "odd")
    assert "has no unquantized matrix" in refusal(model / "1.safetensors")
    assert "3.safetensors does not exist" in refusal(model / "3.safetensors")
    (model / "empty").mkdir()
    assert "holds no .safetensors file" in refusal(model / "empty")
    save_file({"w": torch.full((8, 32), float("nan"))}, model / "empty" / "nan.safetensors")
    assert "holds NaN or Inf" in refusal(model / "empty")
    (model / "2.safetensors").write_bytes((model / "2.safetensors").read_bytes()[:-10])
    assert "2.safetensors is not a whole safetensors file" in refusal(model)


@pytest.mark.parametrize(
    "arguments", [["demo", "--tokens", "0"], ["demo", "--format", "x"], ["bench", "--shapes", "5"], []]
)
def test_wrong_flags(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_bench(run, device):
    small = ["--shapes", "128x256", "--tokens", "2", "--device", device]
    records = [json.loads(line) for line in run("bench", *small, "--json").splitlines()]
    found = {(record["suite"], record["case"]): record for record in records}
    assert list(found) == [
        ("rms_norm", ""),
        ("backward", ""),
        *(("fused", format) for format in ROW_FORMATS),
        *(("quantize", format) for format in formats.FORMATS),
        ("host", "rms_norm"),
        ("host", "linear"),
        ("host", "Linear module"),
        ("linear", "nvfp4"),
        *(("gemm", case) for case in FEW_TOKEN_CASES),
        ("grouped", "bf16 x mxfp4"),
        ("grouped", "fp8_1x128 x mxfp4"),
        ("moe", ""),
    ]
    assert {"falchion", "PyTorch", "copy"} <= set(found["rms_norm", ""]["microseconds"])
    assert list(found["quantize", "nvfp4"]["microseconds"]) == ["falchion", "copy"]
    assert list(found["linear", "nvfp4"]["microseconds"])[:2] == ["falchion", "BF16"]
    assert list(found["gemm", "bf16 x nvfp4 batch_invariant"]["microseconds"]) == ["falchion", "BF16", "plain"]
    assert list(found["moe", ""]["microseconds"]) == ["falchion", "two GEMMs"]
    assert (found["fused", "mxfp8"]["shape"], found["linear", "nvfp4"]["shape"]) == ([128, 256], [2, 128, 256])
    assert "Geometric mean" in run("bench", "linear", *small)
    experts = json.loads(run("bench", "experts", *small, "--precision", "fp8", "--json"))
    assert (experts["shape"], experts["case"]) == ([2, 128, 256], "mxfp4 fp8")
    assert json.loads(run("bench", "portable", *small, "--json"))["shape"] == [2, 128, 256]


def test_bench_refuses_a_format_that_would_leave_nothing_to_time(run):
    assert "local to a row, unlike fp8_tensor" in run("bench", "fused", "--format", "fp8_tensor", status=1)


def test_bench_gemm_gives_a_mean_for_each_case(run, device):
    output = run("bench", "gemm", "--shapes", "64x128", "128x128", "--tokens", "256", "--device", device)
    means = output.partition("Geometric mean")[2]
    assert re.search(r"^256 mxfp8 x mxfp8 fast +[\d.]+ *$", means, re.M)
    assert re.search(r"^256 bf16 x nvfp4 bias\+gelu +[\d.]+ +[\d.]+ *$", means, re.M)


@pytest.mark.parametrize(
    ("suite", "function"),
    [("gemm", "linear"), ("grouped", "grouped_linear"), ("experts", "grouped_linear"), ("moe", "moe")],
)
def test_bench_times_no_wrong_result(run, monkeypatch, suite, function):
    right = getattr(fc, function)
    monkeypatch.setattr(fc, function, lambda *args, **kwargs: 1.1 * right(*args, **kwargs))
    assert "has a relative error of 0." in run("bench", suite, "--tokens", "2", "--device", "cpu", status=1)


def test_bench_keeps_the_json_that_it_printed_before_a_failure(capsys, monkeypatch):
    monkeypatch.setattr(fc, "linear", lambda x, w: torch.zeros_like(x))
    assert main(["bench", "host", "--json", "--device", "cpu"]) == 1
    assert json.loads(capsys.readouterr().out)["case"] == "rms_norm"


FAKE_HUMMING = """
import torch

class HummingLayer(torch.nn.Module):
    humming_config = None

    def __init__(self, shape_k, **others):
        super().__init__()
        assert shape_k % 64 == 0, "no such kernel"

    def load_from_unquantized(self, tensor):
        self.loaded = tensor

    def transform(self):
        self.weight = self.loaded.T

    def forward(self, inputs, **others):
        return inputs @ self.weight
"""


def test_humming_races_until_it_fails(tmp_path, monkeypatch, capsys, request):
    def entrants(rival, k):
        x, w = torch.randn(2, k), torch.randn(8, k)
        return rival.entrants(w, 3, x, x @ w.T)

    (tmp_path / "humming").mkdir()
    (tmp_path / "humming" / "__init__.py").touch()
    (tmp_path / "humming" / "layer.py").write_text(FAKE_HUMMING)
    (tmp_path / "humming" / "tune.py").write_text("def get_heuristics_config(*given, **named): return {}")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("humming", "humming.layer", "humming.tune"):
        monkeypatch.delitem(sys.modules, name, raising=False)
        request.addfinalizer(lambda name=name: sys.modules.pop(name, None))

    assert entrants(Humming("mxfp8", "exact"), 64) == {}
    assert list(entrants(Humming("mxfp4", "fp8"), 64)) == ["Humming, 16-bit tokens", "Humming, FP8 tokens"]
    rival = Humming("nvfp4", "exact")
    assert [len(calls) for calls in entrants(rival, 64).values()] == [3]
    assert entrants(rival, 32) == entrants(rival, 64) == {}
    assert capsys.readouterr().err.count("on 16-bit tokens, which raised AssertionError('no such kernel')") == 1
    times = {"falchion": 1, "Humming, 16-bit tokens": 3, "Humming, FP8 tokens": 2}
    assert with_best_humming(times) == {"falchion": 1, "Humming": 2}


@pytest.mark.gpu
def test_tune_keeps_a_plan_that_later_processes_take(tmp_path):
    file = tmp_path / "tuning.txt"
    python = partial(subprocess.check_output, env={**os.environ, "FALCHION_TUNING_FILE": str(file)}, text=True)
    assert "16x512x1024" in python([sys.executable, "-m", "falchion", "tune", "512x1024", "--tokens", "16"])
    title, choice = file.read_text().splitlines()
    assert title == "falchion tuning 1"

    unusual = "falchion_gemm_bfloat16_nvfp4_256x128_staged split=1 pair=1 resident=1 stages=4"
    file.write_text(f'{title}\n{choice.partition(" 16 ")[0]} 16 "{unusual}"\n')
    program = (
        "import torch, falchion as fc; from falchion._ops.plans import kernel_name;"
        "x = torch.ones(15, 1024, device='cuda').bfloat16(); w = fc.pack(fc.quantize(x.new_ones(512, 1024), 'nvfp4'));"
        "y = fc.linear(x, w); print(kernel_name(x, w, y), y.unique().tolist())"
    )
    assert python([sys.executable, "-c", program]) == f"{unusual} [1024.0]\n"
