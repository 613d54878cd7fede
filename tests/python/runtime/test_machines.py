"""What a call and `falchion info` say on machines that lack something, as the mocks in tests/mocks play them."""

import os
import subprocess
import sys

import pytest
from machines import Machine, needs_cc

pytestmark = needs_cc

# The mock driver reads no memory, so any addresses will do.
PROGRAM = """
import sys
sys.modules["torch"] = None
from falchion._ops.native import native
from falchion.cli import main

x, out = ((address, "bfloat16", (4, 64), (64, 1), 0) for address in (1 << 20, 2 << 20))
try:
    native.rms_norm(x, None, 1e-6, 0.0, None, None, out)
    print("call      launched")
except RuntimeError as error:
    print("call     ", error)
sys.exit(main(["info"]))
"""


class ReportingMachine(Machine):
    def report(self, **variables):
        """The call's outcome and the lines of `falchion info`, by their labels."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FALCHION_")}
        environment |= {"LD_PRELOAD": self.preload, "FALCHION_CACHE_DIR": self.folder / "cache", **variables}
        output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
        return {line[:10].strip(): line[10:] for line in output.splitlines()}


@pytest.fixture
def machine(tmp_path):
    return ReportingMachine(tmp_path)


def test_a_missing_driver(machine):
    machine.add_nvrtc()
    report = machine.report()
    assert report["call"].startswith("no NVIDIA driver was found (")
    assert "libcuda.so.1" in report["call"] and "install one" in report["call"]
    assert report["runs on"].endswith("threads), because no NVIDIA driver was found")
    assert "driver" not in report and "GPUs" not in report
    assert report["compiler"].startswith("NVRTC 13.0 at ")


@pytest.mark.parametrize(
    ("macros", "cause", "remedy"),
    [
        ({"VERSION": 11080}, "is for CUDA 11.8, but Falchion needs CUDA 12", "release 525"),
        ({"GPUS": 0}, "finds no GPU", "CUDA_VISIBLE_DEVICES"),
        ({"INIT_RESULT": 100}, "cuInit failed with CUDA error 100: the driver's words", "CUDA_VISIBLE_DEVICES"),
        ({"INIT_RESULT": 34}, "the toolkit's stub", "LD_LIBRARY_PATH"),
        ({"INIT_RESULT": 803}, "does not match the kernel's driver", "reboot"),
    ],
)
def test_a_driver_that_offers_no_gpu(machine, macros, cause, remedy):
    machine.add_driver(**macros)
    report = machine.report()
    assert cause in report["call"] and remedy in report["call"]
    reason = "the NVIDIA driver finds no GPU" if remedy == "CUDA_VISIBLE_DEVICES" else report["call"]
    assert report["runs on"].endswith(f"because {reason}") and "driver" not in report


def test_a_gpu_that_is_too_old(machine):
    machine.add_driver(SM=75)
    machine.add_nvrtc()
    report = machine.report()
    assert report["call"] == "Falchion needs sm_80 or later, but the Mock GPU is sm_75: use the CPU, or a later GPU"
    assert "because the Mock GPU is sm_75, and Falchion needs sm_80" in report["runs on"]
    assert report["GPUs"].endswith("(too old)")
    assert report["compiler"].startswith("NVRTC 13.0 at ")


@pytest.mark.parametrize(
    ("driver", "nvrtc", "cause", "package"),
    [
        ({}, None, "no NVRTC was found: ", "nvidia-cuda-nvrtc"),
        ({"VERSION": 12080}, None, "no NVRTC was found: ", "nvidia-cuda-nvrtc-cu12"),
        ({"VERSION": 12080}, (13, 0), "driver for CUDA 13, but this one is for CUDA 12", "nvidia-cuda-nvrtc-cu12"),
        ({}, (12, 3), "is NVRTC 12.3, but Falchion needs 12.4 or later", "nvidia-cuda-nvrtc"),
        ({"SM": 120}, (12, 6), "cannot compile for sm_120, only for sm_80, 90", "nvidia-cuda-nvrtc"),
    ],
)
def test_no_suitable_compiler(machine, driver, nvrtc, cause, package):
    machine.add_driver(**driver)
    if nvrtc:
        machine.add_nvrtc(*nvrtc)
    report = machine.report()
    assert cause in report["call"] and f"`pip install -U {package}`" in report["call"]
    assert report["compiler"] == f"none ({report['call']})"


@pytest.mark.parametrize(("driver", "chosen"), [(12000, "12.4"), (13000, "13.1")])
def test_the_newest_compiler_of_the_drivers_major_version_is_chosen(machine, driver, chosen):
    machine.add_driver(VERSION=driver)
    machine.add_nvrtc(13, 1)
    machine.add_nvrtc(12, 4)
    report = machine.report()
    assert report["call"] == "launched"
    assert report["compiler"].startswith(f"NVRTC {chosen} at ")
    assert report["runs on"].endswith(f"install a build for the driver's CUDA {driver // 1000}.0")


@pytest.mark.parametrize(
    ("nvrtc", "cause"), [((13, 0), "needs a driver for CUDA 13"), ((11, 8), "needs 12.4"), (None, "does not load")]
)
def test_a_named_compiler_that_will_not_do_is_not_replaced(machine, nvrtc, cause):
    machine.add_driver(VERSION=12080)
    machine.add_nvrtc(12, 8)
    path = machine.add_nvrtc(*nvrtc) if nvrtc else machine.folder / "libnvrtc.so"
    report = machine.report(FALCHION_NVRTC=path)
    assert report["call"].startswith(f"FALCHION_NVRTC is '{path}', which ")
    assert cause in report["call"] and "unset it" in report["call"]
    assert report["compiler"] == f"none ({report['call']})"


def test_with_the_gpus_hidden_the_driver_does_not_limit_the_compiler(machine):
    machine.add_driver(VERSION=12080, INIT_RESULT=100)
    assert machine.report(FALCHION_NVRTC=machine.add_nvrtc(13, 0))["compiler"].startswith("NVRTC 13.0 at ")


def test_a_cached_kernel_that_the_driver_cannot_load(machine):
    machine.add_driver()
    machine.add_nvrtc()
    assert machine.report()["call"] == "launched"
    machine.add_driver(LOAD_RESULT=200)
    message = machine.report()["call"]
    assert message.startswith("cuModuleLoadData failed with CUDA error 200")
    assert "an NVRTC too new for this driver: update the driver" in message


@pytest.mark.parametrize(
    ("result", "ending"),
    [
        (3, "start children with 'spawn'"),
        (709, "never reset a GPU that Falchion has used"),
        (700, "CUDA_LAUNCH_BLOCKING=1 to find it"),
        (1, "cuLaunchKernelEx failed with CUDA error 1: the driver's words"),
    ],
)
def test_a_launch_that_fails(machine, result, ending):
    machine.add_driver(LAUNCH_RESULT=result)
    machine.add_nvrtc()
    assert machine.report()["call"].endswith(ending)
