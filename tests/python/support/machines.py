"""A machine whose driver and compiler are the mocks in tests/mocks."""

import shutil
import subprocess
from pathlib import Path

import pytest

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

MOCKS = Path(__file__).parents[2] / "mocks"


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.preload = self.build("dlopen.c", "dlopen.so", FOLDER=f'"{folder}"')

    def build(self, source, name, **macros):
        defines = [f"-D{macro}={value}" for macro, value in macros.items()]
        subprocess.run(
            ["cc", "-shared", "-fPIC", *defines, MOCKS / source, "-ldl", "-o", self.folder / name], check=True
        )
        return self.folder / name

    def add_driver(self, **macros):
        return self.build("libcuda.c", "libcuda.so.1", **macros)

    def add_nvrtc(self, major=13, minor=0):
        return self.build("libnvrtc.c", f"libnvrtc.so.{major}", MAJOR=major, MINOR=minor)
