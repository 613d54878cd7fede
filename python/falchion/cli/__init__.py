"""The `falchion` command. The native module brings PyTorch in, so --help and --version must not load it."""

import argparse
import contextlib
import importlib
import re
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import falchion

__all__ = ["main"]

USUAL_SUITES = ["rms_norm", "backward", "fused", "quantize", "host", "linear", "gemm", "grouped", "moe"]

_TARGETS = [f"sm_{sm}" for sm in (80, 86, 87, 89, 90, 100, 103, 110, 120, 121)]

_EXTRAS = {
    "torch": "torch",
    "safetensors": "models",
    "huggingface_hub": "models",
    "transformers": "models",
    "accelerate": "models",
    "matplotlib": "plots",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with _interruptible():
            importlib.import_module(f"falchion.cli._{arguments.command}").run(arguments)
    except KeyboardInterrupt as interruption:
        _fail("interrupted")
        return 128 + int(next(iter(interruption.args), signal.SIGINT))
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        return _fail(f"this needs {error.name}: run `pip install 'falchion[{_EXTRAS[error.name]}]'`")
    except (ValueError, TypeError, RuntimeError, OSError, MemoryError) as error:
        return _fail(str(error))
    return 0


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """A request to end is taken as Ctrl-C is, so that a command removes what it has half written."""

    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    in_main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in (signal.SIGTERM, signal.SIGHUP) if in_main and signal.getsignal(each) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _fail(message: str) -> int:
    from falchion.cli._common import print_error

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


def _shape_or_model(text: str) -> tuple[int, int] | str:
    return _shape(text) if re.fullmatch(r"\d*x\d*", text) else text


def _format(*dense: str, packed: bool = False, but: str | None = None) -> Callable[[str], str]:
    """In place of `choices`, which the help would need."""

    def checked(text: str) -> str:
        from falchion._ops.formats import FORMATS
        from falchion._ops.native import native

        formats = native.packed_formats() if packed else FORMATS
        if text not in (names := [*dense, *(name for name in formats if name != but)]):
            raise argparse.ArgumentTypeError(f"must be one of {', '.join(names)}, but is {text!r}")
        return text

    return checked


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="falchion", description="Block-scaled low-precision kernels for Hopper.")
    parser.add_argument("--version", action="version", version=f"falchion {falchion.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    commands.add_parser("info", help="say what hardware and compiler were found")

    demo = commands.add_parser("demo", help="run RMSNorm and a quantized linear layer")
    demo.add_argument("--weights", help="a safetensors file, a folder or a Hugging Face model (default: seeded data)")
    demo.add_argument("--layer", help="the name of a matrix in --weights (default: the largest that follows a norm)")
    demo.add_argument("--format", type=_format(packed=True), help="nvfp4 or an MX format (default: each in turn)")
    demo.add_argument("--tokens", type=partial(_count, most=16384), default=16, help="rows of the input (default: 16)")

    bench = commands.add_parser("bench", help="time operations beside PyTorch")
    bench.add_argument(
        "suite",
        nargs="?",
        choices=[
            *USUAL_SUITES,
            "experts",
            "compiled",
            "plans",
            "portable",
            "model",
            "lora",
            "perplexity",
            "first_call",
        ],
        help="linear and experts have BF16 tokens, and gemm each pair of formats; plans compares the chosen kernel "
        "with the alternatives, portable times the GEMM for sm_80 and later, model times a whole Llama, lora a "
        "step of fine-tuning it, perplexity scores --model in each format, and first_call times new processes "
        "(default: all but those six)",
    )
    bench.add_argument(
        "--format",
        type=_format(),
        help="for linear, plans, model, lora and first_call (default: nvfp4), and for fused, quantize and perplexity "
        "(default: several)",
    )
    bench.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for perplexity (default: %(default)s)"
    )
    bench.add_argument("--precision", default="exact", choices=["exact", "fast", "fp8"], help="for linear and experts")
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
    generate.add_argument(
        "--quantize", metavar="FORMAT", type=_format(), help="a format for the weights that have none"
    )
    generate.add_argument("--precision", default="exact", help="as in linear (default: exact)")
    generate.add_argument("--max-tokens", type=_count, default=128, metavar="N", help="(default: 128)")

    kind = _format("bfloat16", "float16")
    tune = commands.add_parser("tune", help="time linear's plans for some layers on this GPU, and keep the fastest")
    tune.add_argument("shapes", type=_shape, nargs="+", metavar="NxK", help="the weights")
    tune.add_argument("--format", type=kind, default="nvfp4", help="of the weights (default: nvfp4)")
    tune.add_argument("--input", type=kind, default="bfloat16", help="of the tokens (default: bfloat16)")
    tune.add_argument("--activation", help="as in linear (default: none)")
    tune.add_argument("--tokens", type=_count, nargs="+", metavar="M", help="(default: 15 sizes from 1 to 512)")

    precompile = commands.add_parser("precompile", help="build every kernel that a model or some layers need")
    precompile.add_argument(
        "subjects", type=_shape_or_model, nargs="+", metavar="MODEL|NxK", help="a folder or a hub name; or weights"
    )
    precompile.add_argument("-o", "--output", metavar="DIR", help="(default: the cache folder)")
    precompile.add_argument("--target", choices=_TARGETS, default="sm_90", help="the GPU (default: sm_90)")
    precompile.add_argument(
        "--jobs", type=partial(_count, most=1024), metavar="N", help="compilers at once (default: one for each CPU)"
    )
    precompile.add_argument("--precision", help="as in linear (default: exact)")
    of_model = precompile.add_argument_group("for a model")
    of_model.add_argument("--quantize", metavar="FORMAT", type=_format(), help="as in from_pretrained")
    of_layers = precompile.add_argument_group("for layers")
    of_layers.add_argument("--format", type=kind, help="of the weights (default: nvfp4)")
    of_layers.add_argument("--input", type=kind, help="of the tokens (default: bfloat16)")
    of_layers.add_argument("--activation", help="as in linear (default: none)")
    of_layers.add_argument(
        "--experts", type=partial(_count, most=4096), metavar="G", help="for grouped_linear and moe in place of linear"
    )

    quantize = commands.add_parser("quantize", help="write a model's quantized weights as compressed-tensors")
    quantize.add_argument("model", help="a folder or a Hugging Face model")
    quantize.add_argument("--format", type=_format(but="mxfp8_e5m2"), default="nvfp4", help="(default: nvfp4)")
    quantize.add_argument("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    quantize.add_argument(
        "--ignore",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="layers to leave as they are, such as down_proj, 'layers.0.*' or 're:.*self_attn'",
    )
    quantize.add_argument(
        "--calibrate",
        metavar="FILE",
        help="choose codes and scales by their effect on this text: plain, or JSON lines with text or messages",
    )
    quantize.add_argument(
        "--samples", type=partial(_count, most=4096), metavar="N", help="of the text, at most (default: 128)"
    )
    quantize.add_argument(
        "--sample-tokens", type=partial(_count, most=1 << 17), metavar="N", help="in each, at most (default: 2048)"
    )

    for command in (generate, quantize):
        command.add_argument(
            "--rounding", default="up", help="of an MX block's scale: up, even or floor, as in quantize (default: up)"
        )
    for command in (demo, bench, generate, quantize):
        command.add_argument("--device", choices=["cpu", "cuda"], help="(default: a GPU if there is one)")
    for command in (bench, generate, quantize):
        command.epilog = "A format is nvfp4, mxfp4, mxfp8, fp8_row or another that `falchion info` lists."
    for command in (tune, precompile):
        command.epilog = "--format and --input are bfloat16, float16, or a format that `falchion info` lists."
    return parser
