"""Compiles kernels into a cache folder, on all cores."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import TypeAlias

from falchion._ops.native import native

Kernel: TypeAlias = tuple[str | int, ...]
"""The fields of C++'s KernelSource, the name first."""


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"precompile: {folder} cannot be written: {error.strerror}") from error


def build(
    folder: Path, target: int, kernels: Sequence[Kernel], jobs: int | None = None, start_method: str = "forkserver"
) -> Generator[str, None, None]:
    """Yields each file as it is written."""
    workers = min(jobs or len(os.sched_getaffinity(0)), len(kernels))
    # Processes, since NVRTC can be neither interrupted nor run wholly in parallel within one.
    context = multiprocessing.get_context(start_method)
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(workers, context, _start_worker, (str(native.compiler()["path"]),)) as pool:
        try:
            for future in as_completed([pool.submit(_compile, str(folder), target, kernel) for kernel in kernels]):
                yield future.result()
        except BaseException:
            for worker in multiprocessing.active_children():
                worker.kill()
            raise


def build_apart(folder: Path, target: int, kernels: Sequence[Kernel]) -> None:
    """`build` for a server's worker, which as a daemon may start no pool. A new interpreter does, without PyTorch."""
    program = f"import sys; sys.modules['torch'] = None; from {__name__} import _build_for_parent as run; run()"
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "FALCHION_NVRTC": str(native.compiler()["path"])}
    request = json.dumps([str(folder), target, list(kernels)])
    done = subprocess.run(
        [sys.executable, "-c", program], input=request, env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode != 0:
        raise RuntimeError(f"precompile: the compilers failed with status {done.returncode}:\n{done.stderr}")


def _build_for_parent() -> None:
    folder, target, kernels = json.load(sys.stdin)
    list(build(Path(folder), target, kernels, start_method="fork"))


def _start_worker(nvrtc: str) -> None:
    """Ctrl-C is the parent's to handle, and a worker ends with its parent however that ends."""
    os.environ["FALCHION_NVRTC"] = nvrtc
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, daemon=True).start()


def _follow_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _compile(folder: str, target: int, kernel: Kernel) -> str:
    return str(native.compile_into(folder, target, *kernel))
