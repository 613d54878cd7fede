"""`make test-wheel` runs this on the installed wheel: `check.py alone` with no PyTorch, and `check.py torch`."""

import importlib.util
import os
import signal
import sys
from importlib import metadata
from pathlib import Path

import falchion as fc
import numpy as np
from falchion.cli import main

site = Path(os.environ["PYTHONPATH"]).resolve()
with_torch = {"alone": False, "torch": True}[sys.argv[1]]
assert Path(fc.__file__).resolve().is_relative_to(site)
assert fc.__version__ == metadata.version("falchion")
assert bool(importlib.util.find_spec("torch")) == with_torch

x = np.ones((8, 512), np.float32)
w = fc.pack(fc.quantize(np.full((512, 512), 2, np.float32), "mxfp4"))
assert (fc.linear(x, w) == 1024).all()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if (fc.linear(x, w) == 1024).all() else 1)
assert os.wait()[1] == 0

try:
    fc.linear(x[:, :64], w)
except ValueError as error:
    assert "K = 64" in str(error)
else:
    raise AssertionError("a wrong shape was accepted")

if with_torch:
    import torch

    assert (fc.rms_norm(torch.full((512, 512), 3.0), eps=0.0) == 1).all()

mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
[openmp] = [Path(file) for file in mapped if "libgomp" in file]
assert with_torch or openmp.is_relative_to(site)
assert main(["info"]) == 0
print(f"The wheel works on tvm-ffi {metadata.version('apache-tvm-ffi')}, with {openmp}")
