"""The runtime declares the driver's API by hand, so that building needs no toolkit. This holds it to cuda.h."""

import re
import shutil
import subprocess

import pytest


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc, for its cuda.h")
def test_entries_structs_and_numbers_are_those_of_cuda_h(request, tmp_path):
    root = request.config.rootpath
    text = "".join(path.read_text("utf-8") for path in (root / "src/cuda/runtime").glob("*.[ch]pp"))
    entries = re.findall(r'(\w+)\{"(cu\w+?)(?:_v\d)?"\}', text)
    numbers = re.findall(r"(\d+)[;:] +// (CU\w+)$", text, re.M)
    assert len(entries) == text.count('{"cu') > 0
    assert len(numbers) == len(re.findall(r"// CU(?:DA)?_", text)) > 0

    lines = [f"SAME_ENTRY({member}, {function});" for member, function in entries]
    lines += [f"static_assert({name} == {number});" for number, name in numbers]
    (tmp_path / "found.inc").write_text("\n".join(lines))
    command = ["nvcc", "-x", "c++", "-std=c++20", "-c", "-I.", "-Iinclude", "-Isrc", f"-I{tmp_path}"]
    subprocess.run([*command, "tests/cuda/driver_abi.cu", "-o", tmp_path / "abi.o"], cwd=root, check=True)
