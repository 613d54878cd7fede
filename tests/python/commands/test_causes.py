"""When the system refuses a read or a write, a command gives the system's reason, and old files stay."""

import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from checkpoint_files import save
from falchion.checkpoints._layer import load_layer
from falchion.checkpoints._reader import Checkpoint
from falchion.cli import main
from machines import Machine, needs_cc

UP = "model.layers.0.mlp.up_proj.weight"


@contextmanager
def full_disk(most_bytes):
    """Here and in child processes, a file stops growing as it would on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@contextmanager
def as_a_user():
    """Root may read anything."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("read", [Checkpoint, lambda folder: load_layer(folder, None, 32)], ids=["quantize", "demo"])
def test_a_shard_that_may_not_be_read(read, shards, tmp_path, monkeypatch):
    folder = save(tmp_path / "model", {UP: torch.ones(32, 32), "bias": torch.ones(32)}, shards=shards)
    min(folder.glob("*.safetensors")).chmod(0)
    monkeypatch.chdir(folder)  # the folders above it are private
    with pytest.raises(ValueError, match=r"safetensors cannot be read: Permission denied"), as_a_user():
        read(".")


def test_a_full_disk_under_plot(tmp_path, capsys):
    line = {"suite": "linear", "device": "", "shape": [1, 8, 8], "microseconds": {"falchion": 1, "BF16": 2}, "case": ""}
    (file := tmp_path / "bench.jsonl").write_text(json.dumps(line))
    command = ["plot", str(file), "-o", str(plots := tmp_path / "plots")]
    assert main(command) == 0
    before = {path: path.read_bytes() for path in plots.iterdir()}
    with full_disk(1000):
        assert main(command) == 1
    assert "linear.png cannot be written: File too large" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in plots.iterdir()} == before


def test_a_full_disk_under_quantize(tmp_path, capsys):
    folder = save(tmp_path / "model", {UP: torch.ones(256, 256)})
    with full_disk(10_000):
        assert main(["quantize", str(folder), "-o", str(tmp_path / "out"), "--device", "cpu"]) == 1
    assert "File too large" in capsys.readouterr().err and not (tmp_path / "out").exists()


@needs_cc
def test_a_full_disk_under_precompile(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")  # which saves seconds
    variables = {
        "FALCHION_NVRTC": Machine(tmp_path).add_nvrtc(),
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
    }
    command = [sys.executable, "-B", "-m", "falchion", "precompile", "64x64", "--jobs=1", "-o", tmp_path / "kernels"]
    with full_disk(32):
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 1 and "cannot be written: File too large" in done.stderr
    assert not list(tmp_path.glob("kernels/*/*"))
