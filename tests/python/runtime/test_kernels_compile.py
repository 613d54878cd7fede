"""Every kernel family through NVRTC, which needs no GPU, and the disk cache behind it."""

import os
import re
import subprocess
import sys

import pytest
from falchion._ops.native import native

SMALL_KERNEL = "falchion_moe_count"  # no operator compiles it, which would keep it in memory
STREAMING = "norm|quantize|peak"  # the families that every architecture has its own variants of
WANTED = {90: "", 80: f"{STREAMING}|bfloat16|pack|copy"} | dict.fromkeys(
    (89, 100, 120), f"({STREAMING}).*bfloat16|128x128"
)
KERNELS = [
    (target, name)
    for target, pattern in WANTED.items()
    for name in dict.fromkeys(native.kernel_names(target))
    if re.search(pattern, name) and "ampere_gemm" not in name
]
# Those take turns among the targets. EVERY_KERNEL=1 compiles them all for each.
STRIDE = 1 if os.environ.get("EVERY_KERNEL") else 23
KERNELS += [
    (target, name)
    for turn, target in enumerate((80, 89, 100, 120))
    for name in [name for name in native.kernel_names(target) if "ampere_gemm" in name][3 * turn % STRIDE :: STRIDE]
]


@pytest.mark.parametrize(("target", "name"), KERNELS)
def test_compiles_with_no_spill_and_no_lost_performance(target, name):
    image, log = native.compile_kernel(target, name)
    assert image.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
    assert "Potential Performance Loss" not in log
    assert "warning" not in log


def race(folder, processes, **environment):
    """What each of several processes gets for one kernel."""
    program = (
        "import sys, hashlib; sys.modules['torch'] = None; from falchion._ops.native import native;"
        f"print(hashlib.sha256(native.compile_kernel(90, '{SMALL_KERNEL}')[0]).hexdigest())"
    )
    environment = {**os.environ, "FALCHION_CACHE_DIR": str(folder), **environment}
    children = [
        subprocess.Popen(
            [sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        for _ in range(processes)
    ]
    return {(child.communicate()[0], child.returncode) for child in children}


def test_processes_race_on_a_cold_a_damaged_and_an_unwritable_cache(tmp_path):
    [(digest, status)] = race(tmp_path / "cache", 8)
    assert status == 0
    [entry] = tmp_path.glob("cache/*/*")
    size = entry.stat().st_size

    entry.write_bytes(entry.read_bytes()[: size // 2])
    assert race(tmp_path / "cache", 8) == {(digest, 0)}
    assert list(entry.parent.iterdir()) == [entry]
    assert entry.stat().st_size > 0.9 * size

    # Permissions do not stop root, but nobody can make a folder inside a file.
    assert race(entry / "cache", 8) == {(digest, 0)}


def test_a_hit_compiles_nothing_and_each_target_has_its_own_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    first = tuple(native.compile_kernel(90, SMALL_KERNEL))
    [entry] = tmp_path.glob("*/*")
    inode = entry.stat().st_ino
    assert tuple(native.compile_kernel(90, SMALL_KERNEL)) == first
    assert entry.stat().st_ino == inode
    assert native.compile_kernel(80, SMALL_KERNEL)[0] != first[0]
    assert len(list(entry.parent.iterdir())) == 2


def test_a_missing_compiler_is_named(tmp_path):
    [(output, status)] = race(tmp_path, 1, FALCHION_NVRTC=str(tmp_path / "libnvrtc.so"))
    assert status != 0
    assert f"RuntimeError: FALCHION_NVRTC is '{tmp_path}/libnvrtc.so', which does not load".encode() in output
