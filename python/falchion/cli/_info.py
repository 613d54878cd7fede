import argparse
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import falchion
from falchion._ops.formats import FORMATS
from falchion._ops.native import native
from falchion.cli._common import OLDEST_SM, choose_device, print_facts


def run(arguments: argparse.Namespace) -> None:
    facts = {"falchion": falchion.__version__, "runs on": choose_device(None)[1]}
    try:
        gpus = native.gpus()
    except RuntimeError:  # the line above says why
        gpus = []
    else:
        facts["driver"] = f"CUDA {native.driver_version()}"
        facts["GPUs"] = "; ".join(
            f"cuda:{index} {gpu['name']}, sm_{gpu['sm']}, {gpu['memory'] / 2**30:.0f} GiB"
            + ("" if gpu["sm"] >= OLDEST_SM else " (too old)")
            for index, gpu in enumerate(gpus)
        )
    facts["compiler"] = _compiler(gpus)
    facts["cache"] = native.cache_folder() or "none: set FALCHION_CACHE_DIR to keep compiled kernels"
    facts["PyTorch"] = next((found.version for found in metadata.distributions(name="torch")), "not installed")
    print_facts({**facts, "formats": ", ".join(sorted(FORMATS))})


def _compiler(gpus: Sequence[Any]) -> str:
    """An NVRTC that loads may still not know a GPU, or lack its builtins, so it is tried on one kernel for each."""
    try:
        description = "NVRTC {version} at {path}".format(**native.compiler())
        for sm in {gpu["sm"] for gpu in gpus if gpu["sm"] >= OLDEST_SM}:
            native.compile_kernel(sm, native.kernel_names(sm)[0])
    except RuntimeError as error:
        return "none" if not gpus and "no NVRTC was found" in str(error) else f"none ({error})"
    return description
