"""The public headers in a user's CUDA program."""

import shutil
import subprocess

import pytest


@pytest.fixture(scope="module")
def program(request, tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    path = tmp_path_factory.mktemp("nvcc") / "layouts"
    command = ["nvcc", "-std=c++20", "-arch=sm_90", "-Werror=all-warnings", "-Iinclude", "tests/cuda/layouts.cu"]
    subprocess.run([*command, "-o", path], cwd=request.config.rootpath, check=True)
    return path


def test_layouts_and_views_compile_into_a_kernel(program):
    assert b"ScaleSwizzle" in program.read_bytes()


@pytest.mark.gpu
def test_layouts_and_views_mean_on_the_device_what_they_do_on_the_host(program):
    assert subprocess.run([program], check=True, stdout=subprocess.PIPE).stdout == b"0 differences\n"
