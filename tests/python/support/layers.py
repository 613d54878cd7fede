"""FP64 references for the layers that are built on products, with bounds on what a kernel may differ by."""

import itertools
from contextlib import contextmanager

import falchion as fc
import pytest
import torch
from falchion._ops.native import native
from operands import BF16, FP16
from reference import MX_FORMATS, ROW_FORMATS, values_of, varied
from torch.nn import functional

# An older generation reaches the mma.sync kernels, and one of them is enough: each costs a compile.
_GPUS = [pytest.param(sm, marks=pytest.mark.gpu) for sm in ("sm_90", "sm_80")]
on_both_gpu_kernels = pytest.mark.parametrize("any_generation", _GPUS, indirect=True)
on_every_kernel = pytest.mark.parametrize("any_generation", ["cpu", *_GPUS], indirect=True)


@contextmanager
def as_generation(sm):
    """A later GPU runs the kernels of this compute capability, within its shared memory."""
    native.pretend_sm(sm)
    try:
        yield
    finally:
        native.pretend_sm(0)


def gpt_oss_swiglu(z):
    gate, up = z[..., ::2].clamp(max=7), z[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


ACTIVATIONS = {
    None: lambda z: z,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": lambda z: functional.silu(z[..., ::2]) * z[..., 1::2],
    "gpt_oss_swiglu": gpt_oss_swiglu,
    "geglu": lambda z: functional.gelu(z[..., ::2]) * z[..., 1::2],
    "geglu_tanh": lambda z: functional.gelu(z[..., ::2], approximate="tanh") * z[..., 1::2],
}
GATED = ["swiglu", "gpt_oss_swiglu", "geglu", "geglu_tanh"]

# One pair for each main loop, source of the left operand and kind of stage scales.
LOOPS = [
    (BF16, BF16, "exact"),
    (BF16, "nvfp4", "exact"),
    (FP16, "mxfp4", "exact"),
    (BF16, "mxfp8", "exact"),
    (BF16, "fp8_128x128", "exact"),
    (BF16, "fp8_row", "exact"),
    ("fp8_1x128", "fp8_128x128", "exact"),
    ("fp8_128x128", "fp8_1x128", "exact"),
    ("fp8_row", "fp8_row", "exact"),
    ("fp8_1x128", "mxfp4", "exact"),
    ("fp8_1x128", "nvfp4", "exact"),
    ("mxfp8", "mxfp8", "fast"),
]


def operand(kind, *shape, device, packed=False, swizzled=False, size=1.0, draw=varied):
    """A tensor of a type, or of a format, and the FP64 values that it stands for."""
    dense = draw(*shape, device=device) * size
    if isinstance(kind, torch.dtype):
        return dense.to(kind), dense.to(kind).double()
    plain = fc.quantize(dense, kind)
    q = fc.quantize(dense, kind, swizzled=True) if swizzled and kind in ROW_FORMATS else plain
    return fc.pack(q) if packed else q, values_of(plain)


def spread_one_row(w):
    """Makes one row of MX weights span too many exponents for the usual loops."""
    if isinstance(w, fc.QuantizedTensor) and w.format in MX_FORMATS:
        w.scale.view(torch.uint8)[..., 70, 3] = 1
    return (fc.pack(w), values_of(w)) if isinstance(w, fc.QuantizedTensor) else (w, w.double())


def layer_reference(x, w, bias=None, activation=None, error=4e-6):
    """The result, and the slack that follows if each sum is off by `error` times the size of its terms."""
    bias = 0 if bias is None else bias.double()
    z = x.double() @ w.T + bias
    slack = error * (x.double().abs() @ w.abs().T + abs(bias))
    if activation in GATED:  # no activation's slope is over 1.2
        slack = 1.2 * slack[..., ::2] * (z[..., 1::2].abs() + 1) + slack[..., 1::2] * (z[..., ::2].abs() + 1)
    result = ACTIVATIONS[activation](z)
    return result, slack if activation is None else 1.2 * slack + 2e-6 * result.abs() + 1e-6


def offsets_of(sizes, device):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def grouped_reference(x, w, sizes, bias=None, activation=None, error=4e-6):
    """As layer_reference(), for the rows that belong to a group."""
    biases = [None] * len(w) if bias is None else bias.expand(w.shape[:2])
    groups = zip(x[: sum(sizes)].split(sizes), w, biases, strict=True)
    return tuple(map(torch.cat, zip(*(layer_reference(*group, activation, error) for group in groups), strict=True)))


def moe_reference(x, gate_up, down, ids, weights, activation, gate_up_bias=None, down_bias=None):
    expected = x.new_zeros(*x.shape[:-1], down.shape[1], dtype=torch.float64)
    for e in range(len(gate_up)):
        chose = (ids == e).any(-1)
        biases = [bias[e] if bias is not None and bias.ndim == 2 else bias for bias in (gate_up_bias, down_bias)]
        hidden, _ = layer_reference(x[chose], gate_up[e], biases[0], activation)
        result, _ = layer_reference(hidden, down[e], biases[1])
        expected[chose] += result * weights.double().where(ids == e, 0).sum(-1, keepdim=True)[chose]
    return expected


def assert_moe(result, expected):
    """The bound allows for three roundings."""
    assert result.shape == expected.shape
    assert (result - expected).norm() <= max(torch.finfo(result.dtype).eps, 2e-6) * expected.norm()


def capture(call):
    """A graph of the call, and its result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result
