import argparse
import itertools
import os
import signal
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.progress import track

from falchion._ops.building import Kernel, build, check_writable
from falchion._ops.formats import FORMATS
from falchion._ops.kernel_set import KernelSet, Sketch
from falchion._ops.linear import result_shape
from falchion._ops.native import native
from falchion._ops.operand import Operand
from falchion.cli._common import print_facts

_OF_LAYERS = "format", "input", "activation", "experts"


def run(arguments: argparse.Namespace) -> None:
    start = time.perf_counter()
    compiler = native.compiler()  # before a download
    if not (output := os.path.expanduser(arguments.output) if arguments.output else native.cache_folder()):
        raise ValueError("precompile: there is no cache folder: give -o DIR, or set FALCHION_CACHE_DIR")
    folder = Path(output).absolute()
    try:
        wanted = _kernels_of(arguments)
        found = {kernel: native.find_kernel(str(folder), wanted.target, *kernel) for kernel in sorted(wanted.kernels)}
        missing = [kernel for kernel, file in found.items() if file is None]
        built = _build(folder, wanted.target, missing, arguments.jobs) if missing else []
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    size = sum(os.path.getsize(file) for file in (*built, *found.values()) if file)
    print_facts(
        {
            "kernels": f"{len(built)} built, {len(found) - len(built)} already there, {size / 1e6:,.1f} MB in all",
            "time": f"{time.perf_counter() - start:,.1f} s",
            "target": f"{arguments.target}, with NVRTC {compiler['version']}",
            "folder": str(folder),
        }
    )


def _kernels_of(arguments: argparse.Namespace) -> KernelSet:
    wanted, subjects = KernelSet(int(arguments.target.removeprefix("sm_"))), arguments.subjects
    models = [each for each in subjects if isinstance(each, str)]
    if not models:
        if arguments.quantize:
            raise ValueError("precompile: --quantize is for a model; layers take --format")
        for n, k in subjects:
            _add_layer(wanted, n, k, arguments)
        return wanted
    if len(subjects) > 1:
        raise ValueError(f"precompile: give one model, or layers such as 4096x14336, but {models[0]} is among several")
    if given := [option for option in _OF_LAYERS if getattr(arguments, option)]:
        raise ValueError(f"precompile: --{given[0]} is for layers such as 4096x14336, but {models[0]} names a model")
    from falchion.torch._model_kernels import add_model  # which alone needs PyTorch

    add_model(wanted, models[0], arguments.quantize, arguments.precision or "exact")
    return wanted


def _add_layer(wanted: KernelSet, n: int, k: int, arguments: argparse.Namespace, symmetric: bool = True) -> None:
    format, kind, activation = arguments.format or "nvfp4", arguments.input or "bfloat16", arguments.activation
    if kind in FORMATS and FORMATS[kind].is_integer:
        raise ValueError(f"precompile: --input cannot be {kind}, which is only for weights")
    if symmetric and format in FORMATS and FORMATS[format].is_integer:
        _add_layer(wanted, n, k, arguments, symmetric=False)
    dtype = "bfloat16" if kind in FORMATS else kind
    groups = (arguments.experts,) if arguments.experts else ()
    x = Sketch((1, k), dtype)

    def weight(*shape: int) -> Operand:
        if format not in FORMATS:
            return Sketch((*groups, *shape), format)
        wanted.quantize(Sketch((*groups, *shape), "float32"), format, symmetric)
        return wanted.pack(wanted.quantize(Sketch((*groups, *shape), dtype), format, symmetric))

    if kind != dtype:
        wanted.quantize(x, kind)
    for gain in (None, Sketch((k,), dtype)):
        wanted.norms(k, dtype, gain)
        if kind != dtype and FORMATS[kind].block_rows == 1:  # its scales are local to a row
            wanted.norms(k, dtype, gain, kind)
    w = weight(n, k)
    for bias, batch_invariant in itertools.product((None, Sketch((n,), dtype)), (False, True)):
        wanted.linear(kind, w, bias, activation, arguments.precision or "exact", batch_invariant)
    if groups and kind == dtype:
        down = weight(k, result_shape(x, w, activation)[-1])
        for biases in ((None, None), (Sketch((n,), dtype), Sketch((k,), dtype))):
            wanted.moe(dtype, w, down, activation, *biases)


def _build(folder: Path, target: int, kernels: Sequence[Kernel], jobs: int | None) -> list[str]:
    """Returns the files."""
    check_writable(folder)
    console = Console(stderr=True)
    with closing(build(folder, target, kernels, jobs)) as files:
        return list(
            track(files, "compile", len(kernels), console=console, transient=True, disable=not console.is_terminal)
        )
