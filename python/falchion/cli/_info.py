import argparse
from collections.abc import Callable
from importlib import metadata

from falchion._ops.native import native
from falchion.cli._common import OLDEST_SM, choose_device, print_facts


def run(arguments: argparse.Namespace) -> None:
    print_facts(
        {
            "falchion": metadata.version("falchion"),
            "runs on": choose_device(None)[1],
            "driver": _or_reason(lambda: f"CUDA {native.driver_version()}"),
            "GPUs": _or_reason(_gpus),
            "compiler": _or_reason(_compiler),
            "cache": native.cache_folder() or "none: set FALCHION_CACHE_DIR to keep compiled kernels",
            "PyTorch": _or_reason(lambda: metadata.version("torch")),
            "formats": ", ".join(sorted(native.formats())),
        }
    )


def _gpus() -> str:
    return "; ".join(
        f"cuda:{index} {gpu['name']}, sm_{gpu['sm']}, {gpu['memory'] / 2**30:.0f} GiB"
        + ("" if gpu["sm"] >= OLDEST_SM else " (too old)")
        for index, gpu in enumerate(native.gpus())
    )


def _compiler() -> str:
    """An NVRTC that loads may still not know a GPU, or lack its builtins, so it is tried on one kernel for each."""
    description = "NVRTC {version} at {path}".format(**native.compiler())
    for sm in _targets():
        native.compile_kernel(sm, native.kernel_names(sm)[0])
    return description


def _targets() -> set[int]:
    try:
        return {gpu["sm"] for gpu in native.gpus() if gpu["sm"] >= OLDEST_SM}
    except RuntimeError:
        return set()


def _or_reason(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except metadata.PackageNotFoundError:
        return "not installed"
    except RuntimeError as error:
        return f"none ({error})"
