"""The `falchion` command."""

import argparse
import importlib
from collections.abc import Sequence
from functools import partial

from falchion._native import native
from falchion.cli._common import print_error

__all__ = ["main"]

USUAL_SUITES = ["rms_norm", "backward", "fused", "quantize", "host", "linear", "gemm", "grouped", "moe"]

_EXTRAS = {
    "torch": "torch",
    "safetensors": "models",
    "huggingface_hub": "models",
    "transformers": "models",
    "matplotlib": "plots",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        importlib.import_module(f"falchion.cli._{arguments.command}").run(arguments)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        return _fail(f"this needs {error.name}: run `pip install 'falchion[{_EXTRAS[error.name]}]'`")
    except (ValueError, TypeError, RuntimeError, OSError, MemoryError) as error:
        return _fail(str(error))
    return 0


def _fail(message: str) -> int:
    print_error(message)
    return 1


def _count(text: str, most: int = 1 << 24) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {most}, but is {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, int]:
    rows, separator, columns = text.partition("x")
    if not separator:
        raise argparse.ArgumentTypeError(f"must look like 4096x14336, but is {text!r}")
    return _count(rows), _count(columns)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="falchion", description="Block-scaled low-precision kernels for Hopper.")
    commands = parser.add_subparsers(dest="command", required=True)

    commands.add_parser("info", help="say what hardware and compiler were found")

    demo = commands.add_parser("demo", help="run RMSNorm and a quantized linear layer")
    demo.add_argument("--weights", help="a safetensors file, a folder or a Hugging Face model (default: seeded data)")
    demo.add_argument("--layer", help="the name of a matrix in --weights (default: the largest that follows a norm)")
    demo.add_argument("--format", choices=sorted(native.packed_formats(), reverse=True), help="(default: each in turn)")
    demo.add_argument("--tokens", type=partial(_count, most=16384), default=16, help="rows of the input (default: 16)")

    bench = commands.add_parser("bench", help="time operations beside PyTorch")
    bench.add_argument(
        "suite",
        nargs="?",
        choices=[*USUAL_SUITES, "plans", "portable", "model", "perplexity"],
        help="linear has BF16 activations, and gemm each pair of formats; plans compares linear's choice of kernel "
        "with the alternatives, portable times the GEMM for sm_80 and later, model times a whole Llama, and perplexity "
        "scores --model in each format (default: all but those four)",
    )
    bench.add_argument(
        "--format",
        choices=list(native.formats()),
        help="for linear, plans and model (default: nvfp4), and for fused, quantize and perplexity (default: several)",
    )
    bench.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for perplexity (default: %(default)s)"
    )
    bench.add_argument("--tokens", type=_count, nargs="+", metavar="M", help="batch sizes for the matrix products")
    bench.add_argument(
        "--shapes", type=_shape, nargs="+", metavar="NxK", help="weights, or tensors to norm or quantize"
    )
    bench.add_argument("--json", action="store_true", help="print one JSON object for each measurement")

    plot = commands.add_parser("plot", help="draw the measurements of `bench --json`")
    plot.add_argument("results", nargs="+", metavar="FILE")
    plot.add_argument("-o", "--output", required=True, metavar="DIR")

    generate = commands.add_parser("generate", help="answer a prompt with a model, greedily")
    generate.add_argument("model", help="a folder or a Hugging Face model")
    generate.add_argument("prompt")
    generate.add_argument("--quantize", choices=list(native.formats()), help="a format for the weights that have none")
    generate.add_argument("--max-tokens", type=_count, default=128, metavar="N", help="(default: 128)")

    kinds = ["bfloat16", "float16", *native.formats()]
    tune = commands.add_parser("tune", help="time linear's plans for some layers on this GPU, and keep the fastest")
    tune.add_argument("shapes", type=_shape, nargs="+", metavar="NxK", help="the weights")
    tune.add_argument("--format", choices=kinds, default="nvfp4", help="of the weights (default: nvfp4)")
    tune.add_argument("--input", choices=kinds, default="bfloat16", help="of the tokens (default: bfloat16)")
    tune.add_argument("--activation", help="as in linear (default: none)")
    tune.add_argument("--tokens", type=_count, nargs="+", metavar="M", help="(default: 15 sizes from 1 to 512)")

    quantize = commands.add_parser("quantize", help="write a model's quantized weights as compressed-tensors")
    quantize.add_argument("model", help="a folder or a Hugging Face model")
    storable = [format for format in native.formats() if format != "mxfp8_e5m2"]
    quantize.add_argument("--format", choices=storable, default="nvfp4", help="(default: nvfp4)")
    quantize.add_argument("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    quantize.add_argument(
        "--ignore",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="layers to leave as they are, such as down_proj, 'layers.0.*' or 're:.*self_attn'",
    )

    for command in (demo, bench, generate, quantize):
        command.add_argument("--device", choices=["cpu", "cuda"], help="(default: a GPU if there is one)")
    return parser
