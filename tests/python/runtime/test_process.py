"""Falchion neither depends on the state of its process nor changes it: forks, floating-point modes and the locale."""

import contextlib
import ctypes
import os
import platform
import subprocess
import sys

import falchion as fc
import falchion.operators as ops
import numpy as np
import pytest
import torch
from machines import Machine, needs_cc


def run(program, **variables):
    result = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr


IN_CHILD = """
import os, signal, sys, threading, traceback

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def test_forks():
    program = """
import numpy as np, torch

def compute():
    import falchion as fc

    w = fc.pack(fc.quantize(np.full((512, 512), 2, np.float32), "mxfp4"))
    assert (fc.linear(fc.rms_norm(np.full((200, 512), 3, np.float32), eps=0.0), w) == 1024).all()

def batch(_):
    torch.set_num_threads(3)
    compute()
    return 7

torch.set_num_threads(3)
torch.ones(1 << 20).exp()
in_child(compute)  # with PyTorch's threads, and before Falchion is imported
compute()
in_child(lambda: (compute(), in_child(compute)))
assert list(torch.utils.data.DataLoader([0], collate_fn=batch, num_workers=1, multiprocessing_context="fork")) == [7]
compute()
"""
    run(IN_CHILD + program)


@needs_cc
def test_a_compile_keeps_the_locale_and_may_be_forked_under(tmp_path):
    program = """
sys.modules["torch"] = None
import locale
from falchion._ops.native import native

compiling, announce = os.pipe()
os.dup2(announce, 1)
thread = threading.Thread(target=native.compile_kernel, args=(80, "falchion_moe_count"))
thread.start()
os.read(compiling, 1)
in_child(lambda: native.compile_kernel(90, "falchion_moe_count"))
thread.join()

os.environ["FALCHION_CACHE_DIR"] += "/empty"
native.compile_kernel(90, "falchion_moe_count")
assert locale.nl_langinfo(locale.CODESET) == "UTF-8"
"""
    Machine(tmp_path).build("libnvrtc.c", "libnvrtc.so.12", MAJOR=12, MINOR=4, LOCKS=1)
    settings = {"FALCHION_NVRTC": "~/libnvrtc.so.12", "FALCHION_CACHE_DIR": "~/cache", "HOME": str(tmp_path)}
    run(IN_CHILD + program, **settings, LC_ALL="C.UTF-8")
    assert len(list(tmp_path.glob("cache/nvrtc-12.4-*/*"))) == 2


@contextlib.contextmanager
def float_mode(flush, rounding):
    """On this thread, and on every OpenMP worker."""
    libm, openmp = ctypes.CDLL("libm.so.6"), ctypes.CDLL("libgomp.so.1")
    before, during = (ctypes.create_string_buffer(64) for _ in range(2))
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    libm.fegetenv(before)
    torch.set_flush_denormal(flush)
    libm.fesetround(rounding << (10 if platform.machine() == "x86_64" else 22))
    libm.fegetenv(during)
    openmp.GOMP_parallel(libm.fesetenv, during, 0, 0)
    probe = (2.0**-1022, 1.0, -1.0)
    arithmetic = [x / 10 for x in probe]
    try:
        yield
        assert repr([x / 10 for x in probe]) == repr(arithmetic)
    finally:
        openmp.GOMP_parallel(libm.fesetenv, before, 0, 0)
        torch.set_num_threads(threads)


def bytes_of_every_operation(x, w, ids, shares):
    results = [fc.rms_norm(x, x[1], 1e-5), *fc.add_rms_norm(x, x, eps=1e-40), fc.linear(x, w[0], activation="silu")]
    for format in ("mxfp8", "nvfp4", "fp8_row"):
        q = fc.quantize(x, format)
        results += [q.data, q.scale, fc.dequantize(q), fc.linear(x[:4], fc.pack(q))]
    for values in (x, x.cpu().numpy()):
        for scale in (0.1, 0.7):  # the nearest FP32 number is above one and below the other
            results.append(torch.as_tensor(fc.quantize(values, "nvfp4", global_scale=scale).global_scale))
    results.append(fc.moe(x, w, w, ids, shares, activation=None))
    out = torch.empty_like(x)
    epilogue = ops.EpilogueArguments("def f(accum, a):\n D = accum * a * 0.7\n return D", a=0.1, D=out)
    args = ops.GemmArguments(x, w[0], out, fc.Float32, epilogue)
    ops.get_operators(args)[0].run(args)
    return [each.reshape(-1).view(torch.uint8).cpu().numpy().tobytes() for each in (*results, out)]


@pytest.mark.parametrize(("flush", "rounding"), [(True, 0), (False, 1), (False, 2), (True, 3)])
def test_the_callers_floating_point_mode_changes_no_byte(flush, rounding, device):
    x = torch.randn(1024, 128)
    x[::2] *= 2.0**-128
    inputs = [each.to(device) for each in (x, torch.randn(2, 128, 128), torch.randint(2, (1024, 1)), x[:, :1].abs())]
    expected = bytes_of_every_operation(*inputs)
    with float_mode(flush, rounding):
        found = bytes_of_every_operation(*inputs)
    assert [index for index, each in enumerate(found) if each != expected[index]] == []


def test_the_least_scale_survives_flushing():
    x = np.zeros((1, 32), np.float32)
    x[0, 0] = 2.0**-120
    with float_mode(True, 0):
        found = fc.dequantize(fc.quantize(x, "mxfp8"))
    assert (found == x).all()
