"""Where the cache is, and that a stale entry never runs."""

import os
import pwd
import shutil
import subprocess

import pytest
from falchion._ops.native import native

KERNEL = "falchion_moe_count"  # no operator compiles it, which would keep it in memory

# As 0.1.0 wrote it, with the mock compiler's empty image.
OLD_NAME = f"{KERNEL}.sm_90.82c7a4957802c12aae268a6e826c6d2b"
OLD_ENTRY = b"0 5ad8274faf67bb33a22b804b638a988c\n"


@pytest.mark.parametrize(
    ("value", "meaning"),
    [("~/a b", "{home}/a b"), ("~root/a", "{root}/a"), ("a/~", "{here}/a/~"), ("/a", "/a"), ("", None)],
)
def test_every_path_setting_is_read_by_one_rule(value, meaning, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    path = meaning and meaning.format(home="/home/someone", root=pwd.getpwnam("root").pw_dir, here=os.getcwd())
    default = "/home/someone/.cache/falchion"
    cases = {
        "FALCHION_CACHE_DIR": (native.cache_folder, path or default),
        "XDG_CACHE_HOME": (native.cache_folder, f"{path}/falchion" if path else default),
        "FALCHION_TUNING_FILE": (native.tuning_file, path or f"{default}/tuning.txt"),
    }
    for variable, (read, expected) in cases.items():
        for other in cases:
            monkeypatch.delenv(other, raising=False)
        monkeypatch.setenv(variable, value)
        assert read() == expected


def test_stale_entries_are_refused_or_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    image = native.compile_kernel(90, KERNEL)[0]
    native.compile_kernel(80, KERNEL)
    other, entry = sorted(tmp_path.glob("*/*"))
    entry.with_name(OLD_NAME).write_bytes(OLD_ENTRY)
    for stale in (None, OLD_ENTRY, other.read_bytes()):
        entry.write_bytes(stale) if stale else entry.unlink()
        monkeypatch.setenv("FALCHION_NO_COMPILE", "1")
        with pytest.raises(RuntimeError, match="run `falchion precompile`"):
            native.compile_kernel(90, KERNEL)
        monkeypatch.setenv("FALCHION_NO_COMPILE", "0")
        assert native.compile_kernel(90, KERNEL)[0] == image


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_any_change_of_device_code_renames_the_entries(request, tmp_path, monkeypatch):
    root = request.config.rootpath
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path / "cache"))
    native.compile_kernel(90, KERNEL)
    [entry] = tmp_path.glob("cache/*/*")
    folders = "include/falchion/common", "common", "kernels"
    for folder in folders:
        shutil.copytree(root / folder, tmp_path / folder)

    def digest():
        output = tmp_path / "embedded.cpp"
        subprocess.run(
            ["cmake", f"-DROOT={tmp_path}", f"-DOUTPUT={output}", "-P", root / "cmake/embed.cmake"], check=True
        )
        return output.read_text("utf-8").split('"')[-2]

    digests = [digest()]
    assert digests[0] in entry.name
    for folder in folders:
        with max((tmp_path / folder).rglob("*.*")).open("a") as file:
            file.write(" ")
        digests.append(digest())
    assert len(set(digests)) == 4
