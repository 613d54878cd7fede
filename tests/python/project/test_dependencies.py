"""Dependencies point one way, as docs/architecture.md states them."""

import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
COMMON = "common"
PUBLIC_COMMON = "include/falchion/common"
PUBLIC = "include/falchion"
TOPS = "common", "examples", "include", "kernels", "src"

# Each part may include itself, the parts given here, and whatever those may include.
BELOW = {
    "src/ffi": ["src/api"],
    "src/api": ["src/cpu", "src/cuda/ops"],
    "src/cpu": ["src/core"],
    "src/cuda/ops": ["src/cuda/runtime"],
    "src/cuda/runtime": ["src/core"],
    "src/core": [PUBLIC, COMMON],
    PUBLIC: [PUBLIC_COMMON],
    "kernels": [COMMON],
    "examples": [PUBLIC],
    COMMON: [PUBLIC_COMMON],
    PUBLIC_COMMON: [],
}


def part_of(file):
    parts = [part for part in BELOW if file.startswith(f"{part}/")]
    assert parts, f"{file} is in no part of the architecture"
    return max(parts, key=len)


def within_reach(part):
    return {part}.union(*map(within_reach, BELOW[part]))


@pytest.fixture(scope="module")
def code():
    """The text of each C++ and device file, without its comments."""
    paths = [path for top in TOPS for path in (ROOT / top).rglob("*")]
    return {
        path.relative_to(ROOT).as_posix(): re.sub(r"//[^\n]*|/\*.*?\*/", "", path.read_text("utf-8"), flags=re.S)
        for path in paths
        if path.suffix in (".cpp", ".hpp", ".cu", ".cuh", ".h") and "CMakeFiles" not in path.parts
    }


@pytest.fixture(scope="module")
def includes(code):
    """The files of this project that each file includes."""
    graph = {file: set() for file in code}
    for file, text in code.items():
        folders = (f"{Path(file).parent.as_posix()}/", "include/", "src/", "kernels/", "")
        for bracket, name in re.findall(r'^\s*#\s*include\s*([<"])([^>"]+)', text, re.M):
            found = next((path for folder in folders if (path := folder + name) in code), None)
            assert found or bracket == "<", f"{file} includes {name}, which is not a plain path to one of our files"
            if found:
                graph[file].add(found)
    return graph


def test_includes_point_down(includes):
    assert {part_of(file) for file in includes} == set(BELOW)
    upward = [
        f"{file} includes {header}"
        for file, headers in includes.items()
        for header in headers
        if part_of(header) not in within_reach(part_of(file))
    ]
    assert upward == []


def test_includes_have_no_cycle(includes):
    assert set(graphlib.TopologicalSorter(includes).static_order()) == set(includes)


def test_nothing_above_the_families_names_a_gpu_generation(code):
    pattern = r"hopper|ampere|blackwell|portable|wgmma|[ah]100|sm_?\d\d|\b(80|89|90|100|120)\b"
    above = {file: text for file, text in code.items() if part_of(file) in ("src/api", "src/ffi")}
    assert above
    assert [(file, found[0]) for file, text in above.items() if (found := re.search(pattern, text, re.I))] == []


def test_only_the_bindings_see_tvm_ffi(code):
    pattern = r'#\s*include\s*[<"](tvm|dlpack)/|\btvm::|\bTVM_?FFI'
    assert {part_of(file) for file, text in code.items() if re.search(pattern, text)} == {"src/ffi"}


def test_inline_assembly_is_only_in_ptx(code):
    folders = {Path(file).parent.as_posix() for file, text in code.items() if re.search(r"\b(__)?asm(__)?\b", text)}
    assert folders == {"kernels/ptx"}


def test_device_code_includes_no_outside_header(code):
    """NVRTC has none to offer. Shared headers may include the standard library where NVRTC does not look."""
    host_only = r"#\s*ifndef __CUDACC(_RTC)?__\n(#\s*include <\w+>\n)+#\s*endif"
    outside = [
        file
        for file, text in code.items()
        if part_of(file) in ("kernels", COMMON, PUBLIC_COMMON)
        and re.search(r"#\s*include\s*<", re.sub(host_only, "", text))
    ]
    assert outside == []
