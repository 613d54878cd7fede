"""A call fits what its stream's context can schedule: on the mock driver, and in a real green context."""

import contextlib
import os
import subprocess
import sys

import falchion as fc
import pytest
import torch
from layers import operand
from machines import Machine, needs_cc

# The mock driver reads no memory, and refuses a cluster of more than half the context's SMs.
PROGRAM = """
import ctypes, sys
sys.modules["torch"] = None
import falchion as fc, numpy as np, serving, tvm_ffi

serving.pass_host_memory_off_as_a_gpus()
driver = ctypes.CDLL(sys.argv[1])
driver.take_launches.restype = ctypes.c_char_p
wide, w = np.empty((2, 262144), "bfloat16"), fc.pack(fc.quantize(np.empty((1024, 4096), "bfloat16"), "nvfp4"))

def launches():
    driver.take_launches()
    fc.rms_norm(wide)
    fc.quantize(wide, "fp8_row")
    for m in (1, 300, 4096):
        fc.linear(np.empty((m, 4096), "bfloat16"), w)
    return [line.split() for line in driver.take_launches().decode().splitlines()]

whole = launches()
assert len(whole) == 5 and [cluster for _, _, cluster, _, _ in whole[:2]] == ["16", "16"]
for sms, largest in ((16, 8), (4, 2), (3, 1)):
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), sms):
        on_stream = launches()
    assert [int(line[2]) for line in on_stream[:2]] == [largest] * 2, on_stream
    assert all(int(ctas) <= 4 * sms for _, ctas, *_ in on_stream[2:]), on_stream
    assert {int(line[-1]) for line in on_stream} == {sms}

    driver.cuCtxPushCurrent_v2(ctypes.c_void_p(sms))  # the default stream is now this context's
    assert launches() == on_stream
    popped = ctypes.c_void_p()
    driver.cuCtxPopCurrent_v2(ctypes.byref(popped))
    assert popped.value == sms
assert launches() == whole
"""


@needs_cc
def test_launches_fit_the_context(request, tmp_path):
    machine = Machine(tmp_path)
    machine.add_nvrtc()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FALCHION_")}
    paths = [*sys.path, request.config.rootpath / "tests/python/support"]
    environment |= {
        "LD_PRELOAD": machine.preload,
        "FALCHION_CACHE_DIR": tmp_path / "cache",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
    subprocess.run([sys.executable, "-c", PROGRAM, machine.add_driver()], env=environment, check=True)


@contextlib.contextmanager
def within(green, way):
    torch.cuda.synchronize()
    if way == "stream":
        with torch.cuda.stream(green.Stream()):
            yield
            torch.cuda.current_stream().synchronize()
        return
    green.set_context()
    try:
        yield
        torch.cuda.current_stream().synchronize()
    finally:
        green.pop_context()


@pytest.fixture(scope="module", params=[8, 16])
def green(request):
    return torch.cuda.green_contexts.GreenContext.create(request.param, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["stream", "current"])
def test_results_are_those_of_the_whole_gpu(green, way):
    wide = torch.randn(3, 262144, device="cuda", requires_grad=True)
    gain = torch.randn(262144, device="cuda", requires_grad=True)
    w, _ = operand("nvfp4", 1536, 4096, device="cuda", packed=True)
    tokens = [torch.randn(m, 4096, device="cuda").bfloat16() for m in (1, 40, 300, 1100)]

    def results():
        y = fc.rms_norm(wide, gain)
        with torch.autograd.set_multithreading_enabled(False):  # another thread would have another context
            gradients = torch.autograd.grad(y, (wide, gain), y.detach().flip(0))
        rows = fc.dequantize(fc.quantize(wide.detach(), "fp8_row"))
        return y.detach(), *gradients, rows, *(fc.linear(x, w, out_dtype=torch.float32) for x in tokens)

    expected = results()
    with within(green, way):
        found = results()
    for result, wanted in zip(found, expected, strict=True):
        assert (result - wanted).norm() <= 1e-4 * wanted.norm()


@pytest.mark.gpu
def test_a_graph_is_captured_on_a_green_stream(green):
    x, w = (torch.ones(rows, 262144, device="cuda", dtype=torch.bfloat16) for rows in (2, 64))
    graph = torch.cuda.CUDAGraph()
    with within(green, "stream"):
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            y = fc.linear(fc.rms_norm(x), w)
        x.fill_(-2)
        graph.replay()
    assert (y == -262144).all()
