"""Launches each family of kernels once or twice on small, ragged shapes, for compute-sanitizer to watch.

    compute-sanitizer --tool memcheck python tests/python/support/launch_every_family.py [FAMILY...]

Inputs are made on the CPU, so that every kernel that runs is one that is meant to be watched.
"""

import argparse
import os
from unittest import mock

import falchion as fc
import falchion.operators as ops
import torch
from falchion._ops.call import Call
from falchion._ops.native import native
from falchion._ops.norm_backward import gradients
from falchion._ops.plans import plans
from guards import map_tensors, moved
from layers import LOOPS, as_generation, offsets_of, operand, spread_one_row
from operands import BF16, FP16, FP32, INT8, INT32, matrix
from reference import ALL_FORMATS, HALF_TYPES, by_columns, normal, offset_copy, random_integers, varied

FAMILIES = {}

ROWS = [(37, 72), (5, 2883), (2, 20008), (1, 530_000)]
"""For part of a warp, a CTA with shifted rows, a cluster, and a row that is read twice."""


def family(calls):
    """Lists a generator of calls, each a function with its arguments and its options."""
    FAMILIES[calls.__name__] = calls
    return calls


def make(kind, *shape, **options):
    return operand(kind, *shape, device="cpu", **options)[0]


def each_kind_of_plan(x, w, bias, out, offsets=None, **options):
    """Runs the best plan of each store, which ends a kernel's name, and the best in which CTAs work in pairs."""
    kinds = {}
    for plan in plans(x, w, bias, out, offsets, **options):
        kernel, *settings = plan.name.split()
        kinds.setdefault("pair" if "pair=2" in settings else kernel.rpartition("_")[2], plan)
    for plan in kinds.values():
        plan.run()
    if not kinds:  # the CPU and the portable kernel have no plans
        if offsets is None:
            fc.linear(x, w, bias, out=out, **options)
        else:
            fc.grouped_linear(x, w, offsets, bias, out=out, **options)


def each_plan_with(word, x, w, bias, out, **options):
    """Runs the best plan of each kernel, of those whose names have the word."""
    found = [plan for plan in plans(x, w, bias, out, **options) if word in plan.name]
    assert found or not out.is_cuda
    for plan in {plan.name.split()[0]: plan for plan in reversed(found)}.values():
        plan.run()


def gemm(a, b, out, accumulator, source=None, **tensors):
    epilogue = source and ops.EpilogueArguments(source, D=out, **tensors)
    arguments = ops.GemmArguments(a, b, out, accumulator, epilogue)
    ops.get_operators(arguments)[0].run(arguments)


@family
def norm():
    for rows, width in ROWS:
        yield fc.rms_norm, (make(BF16, rows, width), make(BF16, width)), {}
    yield fc.rms_norm, (by_columns(make(FP32, 5, 77)),), {}
    x, residual = varied(2, 5, 2882, dtype=BF16)
    yield fc.add_rms_norm, (x, residual), {"quantize": fc.Recipe("nvfp4", global_scale=torch.tensor(0.01))}
    yield fc.add_rms_norm, (x, residual.float()), {"quantize": fc.Recipe("fp8_row", swizzled=True)}


@family
def backward():
    for rows, width in [*ROWS[:3], (2, 140_000)]:
        x, d_out = varied(2, rows, width, dtype=BF16)
        yield gradients, (x, make(BF16, width), 1e-6, 0.0, d_out), {}
    yield gradients, (make(FP32, 9, 523), make(FP32, 523), 1e-6, 1.0, make(BF16, 9, 523), make(FP32, 9, 523)), {}


@family
def quantize():
    for index, format in enumerate(ALL_FORMATS):
        x = make([BF16, FP16, FP32][index % 3], 131, [272, 202][index % 2])
        yield fc.quantize, (x, format), {"swizzled": format == "mxfp4"}
    for format in ("nvfp4", "mxfp8", "fp8_128x128"):
        yield fc.dequantize, (make(format, 131, 202), BF16), {}


@family
def pack():
    for format in ("nvfp4", "mxfp4", "mxfp8", "fp8_1x128"):
        q = make(format, 2, 70, 202, swizzled=format == "mxfp4")
        yield fc.pack, (q,), {}
        yield fc.unpack, (fc.pack(q),), {}


@family
def detours():
    """Copies of both operands, widened tokens, aligned tokens, and weights that are folded beforehand."""
    yield fc.linear, (offset_copy(make(BF16, 5, 203)), by_columns(make(BF16, 71, 203))), {}
    yield fc.linear, (make("nvfp4", 5, 202), make("nvfp4", 70, 202)), {}
    yield fc.linear, (make("fp8_1x128", 5, 202, swizzled=True), make(BF16, 70, 202)), {}
    yield fc.linear, (make("mxfp8", 5, 202), make("mxfp8", 70, 202, packed=True)), {"precision": "fast"}
    yield fc.linear, (make("fp8_1x128", 1283, 160), make("mxfp4", 72, 160, packed=True, draw=normal)), {}


def main_loops(pairs):
    """K is long enough for the ring of stages to come round."""
    for x_kind, w_kind, precision in pairs:
        x, w = make(x_kind, 150, 1440), spread_one_row(make(w_kind, 200, 1440))[0]
        yield each_kind_of_plan, (x, w, make(FP16, 200), torch.zeros(150, 200, dtype=BF16)), {"precision": precision}


@family
def gemm_16bit():
    yield from main_loops(pair for pair in LOOPS if pair[0] in HALF_TYPES)


@family
def gemm_fp8():
    yield from main_loops(pair for pair in LOOPS if pair[0] in ALL_FORMATS)


@family
def stream_k():
    """Few tiles, which several CTAs share, and then enough for whole ones to come first."""
    for m, n, k in [(150, 2200, 1440), (130, 17500, 288)]:
        yield (
            each_kind_of_plan,
            (make(BF16, m, k), make("nvfp4", n, k, packed=True), None, torch.zeros(m, n, dtype=BF16)),
            {},
        )


@family
def long_sums():
    """Whole runs of k-blocks and a short one."""
    x, w = make("fp8_row", 150, 1280), make("mxfp4", 200, 1280, packed=True, draw=normal)
    yield each_plan_with, ("_long", x, w, None, torch.zeros(150, 200, dtype=BF16)), {"precision": "fp8"}


@family
def split_k():
    """Each CTA's part of K is longer than the ring, so its producer waits for its consumers."""
    x, w = make(BF16, 64, 8192), make("nvfp4", 128, 8192, packed=True)
    yield each_plan_with, ("split=2", x, w, None, torch.zeros(64, 128, dtype=BF16)), {}


@family
def gemm_other():
    """TF32, operands that run down their columns, and integers."""
    yield fc.linear, (make(FP32, 21, 300), make(FP32, 70, 300)), {"precision": "fast"}
    yield fc.linear, (by_columns(make(FP16, 72, 300)), by_columns(make(FP16, 136, 300))), {}
    a, b = matrix(INT8, (21, 304), "cpu")[0], matrix(INT8, (304, 70), "cpu", by_columns=True)[0]
    yield gemm, (a, b, torch.zeros(21, 70, dtype=INT32), INT32), {}


@family
def grouped():
    offsets = offsets_of([3, 0, 130, *[1, 0] * 16, 20], "cpu")
    for x_kind, w_kind in [(BF16, "nvfp4"), ("fp8_1x128", "mxfp4")]:
        x, w = make(x_kind, 170, 288), make(w_kind, 36, 80, 288, packed=True)
        out = torch.zeros(170, 40, dtype=BF16)
        yield each_kind_of_plan, (x, w, make(FP32, 36, 80), out, offsets), {"activation": "swiglu"}


@family
def moe():
    """Above 1024 choices they are counted first."""
    gate_up, down = (make("mxfp4", 5, *shape, packed=True) for shape in [(80, 72), (72, 40)])
    for tokens, dtype in ((3, BF16), (260, BF16), (5, FP16)):
        ids, weights = torch.randint(-1, 5, (tokens, 4)), torch.rand(tokens, 4)
        yield fc.moe, (make(dtype, tokens, 72), gate_up, down, ids, weights), {}
    ids, weights = torch.randint(5, (260, 4)), torch.rand(260, 4)
    rounding = {"precision": "fp8", "batch_invariant": True}
    yield fc.moe, (make(BF16, 260, 80), make("fp8_row", 5, 80, 80), down, ids, weights), rounding


@family
def integers():
    for format, k in (("int4_1x32", 256), ("int8_row", 202)):
        q = random_integers(format, 2, 70, k, device="cpu")
        w, x = fc.pack(q, columns=torch.randperm(k)), make(BF16, 21, k)
        yield fc.quantize, (x, format), {"symmetric": False}
        yield fc.dequantize, (q, BF16), {}
        yield fc.pack, (fc.unpack(w),), {}
        yield fc.unpack, (w,), {}
        yield fc.grouped_linear, (x, w, offsets_of([4, 15], "cpu")), {}
        yield fc.grouped_linear, (x.float(), q, offsets_of([4, 15], "cpu")), {}


SUMS = "def f(accum):\n D = accum\n T = sum(accum)\n R = max(accum)\n return D, T, R"


def reducing(dtype):
    tensors = {"T": torch.zeros(()), "R": torch.zeros(150, 1)}
    return gemm, (make(dtype, 150, 72), make(dtype, 141, 72).T, torch.zeros(150, 141), FP32, SUMS), tensors


@family
def program():
    yield reducing(BF16)


def each_plan_on_ampere(x, w, bias, out, offsets=None, **options):
    """A CTA may poll a flag before its sender has started. Any value will do there, but initcheck wants one written."""
    zeros = mock.patch.object(Call, "workspace", lambda _, size: out.new_zeros(size, dtype=torch.uint8))
    with as_generation(80), zeros:
        for plan in plans(x, w, bias, out, offsets, **options):
            plan.run()


@family
def ampere():
    """Every tile and schedule, on each way in which weights are copied and read."""
    for kind in (BF16, "mxfp4", "fp8_1x128", "int4_1x32"):
        x, w = make(BF16, 70, 1440), spread_one_row(make(kind, 200, 1440))[0]
        yield each_plan_on_ampere, (x, w, make(FP16, 200), torch.zeros(70, 200, dtype=BF16)), {}
    x, w, offsets = make(FP16, 23, 288), make("nvfp4", 4, 82, 288, packed=True), offsets_of([3, 0, 17, 1], "cpu")
    yield each_plan_on_ampere, (x, w, make(FP32, 4, 82), torch.zeros(23, 41), offsets), {"activation": "swiglu"}


@family
def portable():
    yield fc.linear, (make(FP32, 21, 202), make("nvfp4", 70, 202, packed=True)), {}
    yield fc.linear, (make(FP16, 70, 200), by_columns(make(BF16, 70, 200))), {"activation": "swiglu"}
    yield fc.grouped_linear, (make(FP32, 21, 72), make(FP32, 3, 70, 72), offsets_of([4, 0, 17], "cpu")), {}
    yield reducing(FP32)


def launch(name, device):
    """Returns the number of calls."""
    calls = list(FAMILIES[name]())
    for call, *arguments in calls:
        args, options = map_tensors(lambda tensor: moved(tensor, device), tuple(arguments))
        call(*args, **options)
    if device == "cuda":
        torch.cuda.synchronize()
    return len(calls)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"all, unless some of: {' '.join(FAMILIES)}")
    parser.add_argument("--tool", help="the sanitizer's. racecheck needs kernels in which every lane releases a stage")
    arguments = parser.parse_args()
    names = arguments.families or FAMILIES
    if arguments.tool == "racecheck":
        native.compile_for_racecheck()
    if unknown := set(names) - set(FAMILIES):
        parser.error(f"there is no family {min(unknown)}")
    # In PyTorch's pool, a read past one tensor would be a valid read of the next.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    torch.manual_seed(0)
    for name in names:
        print(f"{name}: {launch(name, 'cuda')} calls", flush=True)
