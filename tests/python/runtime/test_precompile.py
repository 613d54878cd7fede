"""`falchion precompile`, and then serving from its folder with no compiler."""

import json
import os
import re
import signal
import subprocess
import sys
from functools import partial
from subprocess import PIPE

import falchion as fc
import pytest
import serving
import torch
from falchion._ops.native import native
from falchion.cli import main
from machines import Machine, needs_cc
from tiny_models import KINDS, edited, write

NO_COMPILER = {"FALCHION_NO_COMPILE": "1", "FALCHION_NVRTC": "/nowhere/libnvrtc.so"}
SMALL_KERNEL = "falchion_moe_count"  # no operator compiles it, which would keep it in memory


def serve(function, *arguments, **variables):
    command = [sys.executable, serving.__file__, function, *map(json.dumps, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def output_of(process):
    assert process.returncode == 0, process.stderr
    return process.stdout


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def moved(folder):
    """And made read-only."""
    folder = folder.rename(folder.with_name(f"{folder.name} elsewhere"))
    for path in (*folder.rglob("*"), folder):
        path.chmod(path.stat().st_mode & ~0o222)
    return folder


@pytest.fixture
def machine(tmp_path):
    """With a compiler that takes no time, and no driver yet."""
    machine = Machine(tmp_path)
    machine.add_nvrtc()
    return machine


@pytest.fixture
def mocked(machine):
    variables = {"LD_PRELOAD": str(machine.preload), "FALCHION_CACHE_DIR": str(machine.folder / "cache")}
    return variables | {"FALCHION_NVRTC": "", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def without_torch(mocked, tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    return mocked | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: write(kind, tmp_path_factory.mktemp(kind)) for kind in KINDS}


@needs_cc
@pytest.mark.parametrize(
    ("sm", "n", "k", "options"),
    [
        (90, 4096, 2048, {}),
        (90, 50, 102, {"format": "mxfp8", "input": "float16", "activation": "swiglu"}),
        (90, 2048, 1024, {"format": "mxfp4", "input": "mxfp8", "precision": "fast"}),
        (90, 1024, 1024, {"format": "fp8_128x128", "input": "fp8_1x128", "activation": "gelu"}),
        (90, 1024, 512, {"format": "fp8_row", "input": "fp8_tensor"}),
        (90, 1024, 512, {"format": "bfloat16", "input": "nvfp4"}),
        (90, 1024, 512, {"format": "float16", "input": "bfloat16"}),
        (90, 512, 256, {"format": "mxfp4", "activation": "gpt_oss_swiglu", "experts": 4}),
        (90, 64, 64, {"format": "mxfp4", "input": "float16", "experts": 2}),
        (90, 128, 256, {"format": "int4_1x128"}),
        (80, 1024, 512, {"input": "mxfp8"}),
        (80, 96, 100, {"format": "fp8_1x128", "activation": "swiglu", "experts": 3}),
    ],
)
def test_a_layer_runs_at_every_size_from_a_moved_folder(sm, n, k, options, machine, without_torch, tmp_path):
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [f"{n}x{k}", *flags, f"--target=sm_{sm}", "--jobs=2", f"--output={tmp_path}/kernels"]
    counts = re.findall(
        r"(\d+) built, (\d+) already", output_of(serve("precompile", command, command, **without_torch))
    )
    total = str(len(list(tmp_path.glob("kernels/*/*"))))
    assert counts == [(total, "0"), ("0", total)]
    assert not (tmp_path / "cache").exists()

    machine.add_driver(SM=sm)
    folder = moved(tmp_path / "kernels")
    before = files_in(folder)
    output_of(serve("layer", n, k, options, **without_torch | NO_COMPILER | {"FALCHION_CACHE_DIR": str(folder)}))
    assert files_in(folder) == before


def published_gpt_oss(tensors):
    for name in [name for name in tensors if name.endswith("_proj")]:
        q = fc.quantize(tensors.pop(name).mT, "mxfp4")
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = q.data.unflatten(2, (-1, 16)), q.scale.view(torch.uint8)


def with_quantized_ends(tensors):
    for name in ("model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"):
        q = fc.quantize(tensors[name], "fp8_128x128")
        tensors[name], tensors[f"{name}_scale_inv"] = q.data, q.scale


def with_head(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()


@needs_cc
def test_models_load_and_run_from_moved_folders(models, machine, mocked, tmp_path):
    def variant(name, kind, change=lambda tensors: None, **settings):
        return edited(models[kind], tmp_path / name, change, dtype="bfloat16", **settings)

    for format in ("nvfp4", "fp8_128x128"):
        command = [str(variant(f"for {format}", "qwen3_moe")), "--format", format, "-o", str(tmp_path / format)]
        assert main(["quantize", *command, "--device", "cpu"]) == 0
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    cases = [
        (variant("tied", "llama", with_head), "nvfp4"),
        (models["qwen3"], "mxfp8"),  # in FP32, which is the portable kernel's
        (variant("ends", "qwen3", with_quantized_ends, quantization_config=blocks), None),
        (variant("dense experts", "qwen3_moe"), None),
        (tmp_path / "nvfp4", None),
        (tmp_path / "fp8_128x128", None),
        (variant("transposed", "gpt_oss"), "mxfp4"),
        (variant("published", "gpt_oss", published_gpt_oss, quantization_config={"quant_method": "mxfp4"}), "fp8_row"),
    ]
    cases = [(str(model), format, tmp_path / f"kernels {index}") for index, (model, format) in enumerate(cases)]
    commands = [
        [model, "--jobs=2", f"--output={kernels}", *([f"--quantize={format}"] if format else [])]
        for model, format, kernels in cases
    ]
    output_of(serve("precompile", *commands, **mocked))
    machine.add_driver()
    cases = [(model, format, str(moved(kernels))) for model, format, kernels in cases]
    output_of(serve("mock_models", *cases, **mocked | NO_COMPILER))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "format"), [("qwen3", "nvfp4"), ("gpt_oss", "mxfp4")])
def test_a_precompiled_model_generates_with_no_compiler(kind, format, models, tmp_path):
    model = str(edited(models[kind], tmp_path / "model", dtype="bfloat16"))
    command = [model, f"--quantize={format}"]
    # The first fills the suite's cache, for the next run too, and the second copies from there.
    output_of(serve("precompile", command, [*command, f"--output={tmp_path}/kernels"]))
    folder = moved(tmp_path / "kernels")
    served = output_of(serve("generate", model, format, **NO_COMPILER, FALCHION_CACHE_DIR=str(folder)))
    assert json.loads(served) == serving.run_model(model, format, "cuda")


@needs_cc
@pytest.mark.parametrize(("format", "precision"), [("nvfp4", "exact"), ("mxfp4", "fp8")])
def test_the_planned_kernels_serve_every_number_of_tokens(format, precision, machine, without_torch):
    machine.add_driver()
    output_of(serve("mock_planned_linear", format, precision, 1500, **without_torch))


@needs_cc
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_compiler_outlives_the_command(stop, machine, without_torch, tmp_path):
    machine.build("libnvrtc.c", "libnvrtc.so.13", MAJOR=13, MINOR=0, NEVER_ENDS=1)
    command = [sys.executable, "-m", "falchion", "precompile", "64x64", "--jobs=2"]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    process = subprocess.Popen(
        command, env=os.environ | without_torch, stdout=PIPE, stderr=PIPE, preexec_fn=heed_ctrl_c
    )
    assert process.stdout.readline().startswith(b"compiling")
    process.send_signal(stop)
    errors = process.communicate(timeout=300)[1]  # the pipes close when every worker has ended
    assert stop == signal.SIGKILL or (process.returncode, errors) == (130, b"")
    assert not list(tmp_path.glob("cache/*/*"))


@needs_cc
def test_a_folder_that_takes_no_entry_is_an_error(without_torch, tmp_path):
    command = ["64x64", "--target=sm_80", "--jobs=2"]
    output_of(serve("precompile", command, **without_torch))
    entry = next(tmp_path.glob("cache/*/*"))
    entry.unlink()
    (entry / "in the way").mkdir(parents=True)
    assert f"{entry} cannot be written: Is a directory\n" in serve("precompile", command, **without_torch).stderr


@needs_cc
def test_another_compiler_builds_its_own_entries(machine, without_torch):
    command = ["64x64", "--target=sm_80", "--jobs=2"]
    output_of(serve("precompile", command, **without_torch))
    machine.add_nvrtc(13, 1)
    assert " 0 already there" in output_of(serve("precompile", command, **without_torch))


def test_the_setting_takes_what_is_cached_and_names_what_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    image = native.compile_kernel(90, SMALL_KERNEL)[0]
    [entry] = tmp_path.glob("*/*")
    monkeypatch.setenv("FALCHION_NO_COMPILE", "1")
    assert native.compile_kernel(90, SMALL_KERNEL)[0] == image
    with pytest.raises(RuntimeError, match=rf"{SMALL_KERNEL}\.sm_80.* is not in .*{tmp_path}.*`falchion precompile`"):
        native.compile_kernel(80, SMALL_KERNEL)
    entry.write_bytes(entry.read_bytes()[:-1])
    with pytest.raises(RuntimeError, match=f"{entry} is damaged"):
        native.compile_kernel(90, SMALL_KERNEL)
    with pytest.raises(RuntimeError, match="FALCHION_NO_COMPILE is 1, so NVRTC may not be used"):
        native.compiler()
    monkeypatch.setenv("FALCHION_NO_COMPILE", "yes")
    with pytest.raises(RuntimeError, match="FALCHION_NO_COMPILE must be 0 or 1, but is 'yes'"):
        native.compile_kernel(90, SMALL_KERNEL)
    monkeypatch.setenv("FALCHION_NO_COMPILE", "0")
    assert native.compile_kernel(90, SMALL_KERNEL)[0] == image


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["64x64", "-o", f"{__file__}/kernels"], "kernels cannot be written: Not a directory"),
        (["64x64", "--quantize", "nvfp4"], "--quantize is for a model"),
        (["./model", "--format", "nvfp4"], "--format is for layers"),
        (["64x64", "./model"], "./model is among several"),
        (["./no such model"], "./no such model does not exist"),
        (["64x63"], "nvfp4 holds two codes in a byte"),
        (["63x64", "--activation", "swiglu"], "needs an even N"),
        (["64x64", "--activation", "tanh"], "activation must be one of"),
        (["64x64", "--precision", "low"], "precision must be"),
    ],
)
def test_wrong_arguments(arguments, message, tmp_path, capsys):
    assert main(["precompile", "-o", str(tmp_path / "kernels"), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_first_call_needs_a_gpu(capsys):
    assert main(["bench", "first_call", "--device", "cpu"]) == 1
    assert "first_call needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_first_call(capsys):
    assert main(["bench", "first_call", "--shapes", "256x256", "--tokens", "3", "--json"]) == 0
    figures = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [figure["case"] for figure in figures] == ["3x256 rms_norm", "3x256x256 linear nvfp4"]
    assert all(list(figure["values"]) == ["cold", "warm", "warm, no compiler"] for figure in figures)
