"""What users stored with 0.1.0 opens whole. These tests use public names alone, and do not change with the code."""

import json
import os
import pickle
import re
import shlex
import subprocess
import sys
import zipfile

import falchion as fc
import falchion.torch as ft
import numpy as np
import pytest
import stored_data as data
import torch
from machines import Machine, needs_cc
from safetensors.torch import load_file
from stored_data import STORED, seeded
from torch.export.passes import move_to_device_pass

FACTS = json.loads((STORED / "facts.json").read_bytes())
RESULTS = load_file(STORED / "results.safetensors")


def stored(pattern):
    files = sorted(file.relative_to(STORED).as_posix() for file in STORED.glob(pattern))
    assert files
    return files


def assert_as_recorded(result, name, tolerance):
    """A GPU adds in another order, and so may round the other way. A byte out of place gives errors near 1."""
    result, recorded = result.detach().cpu(), RESULTS[name]
    assert (result.dtype, result.shape) == (recorded.dtype, recorded.shape)
    assert (result.double() - recorded.double()).norm() <= tolerance * recorded.double().norm(), name


def moved(w, device):
    q = fc.unpack(w)
    global_scale = None if q.global_scale is None else q.global_scale.to(device)
    q = fc.QuantizedTensor(
        q.data.to(device), q.scale.to(device), q.format, global_scale=global_scale, swizzled=q.swizzled
    )
    return fc.pack(q)


@pytest.mark.parametrize("file", stored("weights/torch_*"))
def test_a_pickled_weight(file, device):
    w = pickle.loads((STORED / file).read_bytes())
    assert isinstance(w, fc.PackedWeight)
    w = w if device == "cpu" else moved(w, device)
    assert data.facts_of_weight(w) == FACTS[file]
    assert_as_recorded(data.product_with(w, device), file, 1e-3)


@pytest.mark.parametrize("file", stored("weights/numpy_*"))
def test_a_pickled_weight_of_numpy_arrays(file):
    w = pickle.loads((STORED / file).read_bytes())
    assert isinstance(fc.unpack(w).data, np.ndarray) and data.facts_of_weight(w) == FACTS[file]
    assert_as_recorded(data.product_with(w, numpy=True), file, 1e-3)


@pytest.mark.parametrize("file", stored("modules/*"))
def test_a_saved_module(file, device):
    key, kind = file.split(".")
    if kind == "pickle":
        module = pickle.loads((STORED / file).read_bytes()).to(device)
    else:
        module = torch.load(STORED / file, device, weights_only=False)
    for each in (module, pickle.loads(pickle.dumps(module))):
        assert repr(each) and data.facts_of_module(each) == FACTS[key]
        each.load_state_dict(each.state_dict())
        assert_as_recorded(data.result_of_module(key.removeprefix("modules/"), each, device), key, 1e-2)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("file", stored("states/*"))
def test_a_state_dict(file, assign, device):
    kind, format = file.removeprefix("states/").removesuffix(".pt").split("-")
    model = (data.plain_layers() if kind == "layers" else data.tiny_model(kind)).to(device)
    ft.quantize_(model, format)
    model.load_state_dict(state := torch.load(STORED / file, device), assign=assign)
    assert data.digests(model.state_dict()) == data.digests(state)
    if kind == "layers":
        assert_as_recorded(model(seeded(3, 64).to(device)), file, 1e-2)
    else:
        assert_as_recorded(data.logits(model, device), file, 1e-3)


@pytest.mark.parametrize("folder", stored("checkpoints/*"))
def test_a_checkpoint(folder, device):
    model = ft.from_pretrained(STORED / folder, device=device)
    assert data.digests(model.state_dict()) == FACTS[folder]
    assert_as_recorded(data.logits(model, device), folder, 1e-3)


@pytest.mark.parametrize("file", stored("programs/*"))
def test_an_exported_program(file, device):
    """Together they use every operator that 0.1.0 had in torch.ops.falchion."""
    program = torch.export.load(STORED / file)
    program = program if device == "cpu" else move_to_device_pass(program, device)
    if "no_gradient" in FACTS[file]:
        with pytest.raises(NotImplementedError, match="moe"):
            data.results_of_program(program, device)
        return
    results = data.results_of_program(program, device)
    assert len(results) == sum(name.startswith(file) for name in RESULTS)
    for index, result in enumerate(results):
        assert_as_recorded(result, f"{file}/{index}", 0 if "codecs" in file else 2e-2)


def test_the_files_name_no_folder_of_the_machine_that_wrote_them():
    for file in filter(os.path.isfile, STORED.rglob("*")):
        contents = [file.read_bytes()]
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                contents += map(archive.read, archive.namelist())
        assert not re.search(rb"/(tmp|home|work|usr|root)/|site-packages|\.py\b", b"".join(contents)), file


# The mock driver reads no memory, so NumPy's arrays can pass for a GPU's.
ON_THE_MOCK_GPU = """
import ctypes, sys
sys.modules["torch"] = None
import falchion as fc, falchion.operators as ops, numpy as np

pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
pointer_in.restype, pointer_in.argtypes = ctypes.c_void_p, (ctypes.py_object, ctypes.c_char_p)

class OnGpu:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **_):
        capsule = self.array.__dlpack__()
        ctypes.c_int.from_address(pointer_in(capsule, b"dltensor") + 8).value = 2
        return capsule

x, w, y = (np.empty(shape, np.float16) for shape in ((16, 4096), (4096, 4096), (16, 4096)))
args = ops.GemmArguments(OnGpu(x), OnGpu(w.T), OnGpu(y), fc.Float32)
ops.get_operators(args, lambda metadata: metadata.design.tile_shape == (128, 256))[0].run(args)
"""


@needs_cc
def test_a_tuning_file_on_a_mock_gpu(tmp_path):
    """Its plan for FP16 has one CTA for each of 16 tiles, where the cost model would split K."""
    machine = Machine(tmp_path)
    machine.add_driver(NAME=f'"{data.H100}"', PRINTS_LAUNCHES=1)
    variables = {"LD_PRELOAD": machine.preload, "FALCHION_CACHE_DIR": tmp_path, "FALCHION_NVRTC": machine.add_nvrtc()}

    def launch(file):
        environment = {**os.environ, **variables, "FALCHION_TUNING_FILE": file}
        return subprocess.check_output([sys.executable, "-c", ON_THE_MOCK_GPU], env=environment, text=True)

    assert launch(STORED / "tuning.txt") == "16 CTAs\n" != launch(tmp_path / "absent.txt")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", ["16", "1280"])
def test_a_tuning_file(tokens, tmp_path):
    text = (STORED / "tuning.txt").read_text().replace(data.H100, torch.cuda.get_device_name())
    (tmp_path / "tuning.txt").write_text(text)
    command = [sys.executable, "-m", "falchion", "demo", "--tokens", tokens, "--device", "cuda"]
    output = subprocess.check_output(
        command, env={**os.environ, "FALCHION_TUNING_FILE": tmp_path / "tuning.txt"}, text=True
    )
    choices = [shlex.split(line) for line in text.splitlines()[1:]]
    plans = [plan for _, shape, m, plan in choices if m == tokens and shape.startswith("bfloat16")]
    assert len(plans) == 4 and all(plan in output for plan in plans), output
    assert len(re.findall(r"^\w+ +[\d.]+% +0\.[01]\d%", output, re.M)) == 4, output
