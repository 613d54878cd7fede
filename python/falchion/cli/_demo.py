"""RMSNorm into a quantized linear layer. On the CPU it needs only NumPy."""

import argparse
from functools import partial

import ml_dtypes
import numpy as np

import falchion as fc
from falchion._ops import norm as _norm
from falchion._ops import plans as _plans
from falchion._ops.native import native
from falchion._ops.tensors import Tensor
from falchion.bench._timing import input_sets, race
from falchion.cli._common import choose_device, print_facts, print_table

_EPS = 1e-6


def run(arguments: argparse.Namespace) -> None:
    formats = (
        [arguments.format] if arguments.format else sorted(native.packed_formats(), key=lambda name: name != "nvfp4")
    )
    device, description = choose_device(arguments.device)
    random = np.random.default_rng(0)
    weight, gain, facts = _layer(arguments, max(native.packed_formats()[name] for name in formats), random)
    n, k = weight.shape
    x = random.standard_normal((arguments.tokens, k), np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)
    unquantized = (x / np.sqrt(np.mean(x * x, -1, keepdims=True) + _EPS) * gain) @ weight.T

    tokens, dense, norm_weight = _upload(x, device, "bfloat16"), _upload(weight, device), _upload(gain, device)
    normed = fc.rms_norm(tokens, norm_weight, _EPS)
    kernels = {"rms_norm": _norm.kernel_name(tokens, norm_weight, normed)}
    rows = []
    for format in formats:
        q = fc.quantize(dense, format)
        copies = [fc.pack(q) for _ in range(input_sets(q.nbytes) if device == "cuda" else 1)]
        y = fc.linear(normed, copies[0])
        kernels[format] = _plans.kernel_name(normed, copies[0], y)
        exact = _download(normed) @ _download(fc.dequantize(q)).T
        errors = _error(y, unquantized), _error(y, exact)
        times = race(
            {
                "rms_norm": [partial(fc.rms_norm, tokens, norm_weight, _EPS, out=normed)],
                "linear": [partial(fc.linear, normed, w, out=y) for w in copies],
            },
            device == "cuda",
        )
        size, saved = copies[0].nbytes, 2 * n * k - copies[0].nbytes
        rows.append(
            [
                format,
                *errors,
                f"{size:,}",
                f"{saved:,} ({saved / (2 * n * k):.0%})",
                f"{times['rms_norm']:,.1f}",
                f"{times['linear']:,.1f}",
            ]
        )

    print_facts({"device": description, **facts, "input": f"{arguments.tokens} x {k} seeded normal values in BF16"})
    print_table("Kernels", ["for", "kernel"], [[name, kernel or "cpu, OpenMP"] for name, kernel in kernels.items()])
    print_table(
        "Relative error against the unquantized layer, and against FP64 on the quantized one. Savings are on BF16.",
        ["format", "error", "vs FP64", "bytes", "bytes saved", "norm us", "linear us"],
        rows,
    )


def _layer(
    arguments: argparse.Namespace, block: int, random: np.random.Generator
) -> tuple[Tensor, Tensor, dict[str, str]]:
    """The FP32 weights of the linear layer and of the norm, and where they came from."""
    if arguments.weights is None:
        if arguments.layer is not None:
            raise ValueError("--layer names a matrix in --weights, which was not given")
        weight = random.standard_normal((4096, 4096), np.float32) / 64
        return weight, 1 + random.standard_normal(4096, np.float32) / 8, {"layer": "4096 x 4096 seeded normal values"}

    from falchion.checkpoints._layer import load_layer

    layer = load_layer(arguments.weights, arguments.layer, block)
    n, k = layer.weight.shape
    gain = np.ones(k, np.float32) if layer.norm_weight is None else layer.norm_weight
    if not (np.isfinite(layer.weight).all() and np.isfinite(gain).all()):
        raise ValueError(f"{layer.name} or its norm, in {arguments.weights}, holds NaN or Inf")
    facts = {"layer": f"{layer.name}, {n} x {k}, of {arguments.weights}", "norm": layer.norm_name or "no weight found"}
    return layer.weight, gain, facts


def _upload(array: Tensor, device: str, dtype: str = "float32") -> Tensor:
    if device == "cpu":
        return array.astype(dtype)
    import torch

    return torch.from_numpy(array).to(device, getattr(torch, dtype))


def _download(tensor: Tensor) -> Tensor:
    return tensor.astype(np.float64) if isinstance(tensor, np.ndarray) else tensor.double().cpu().numpy()


def _error(result: Tensor, expected: Tensor) -> str:
    return f"{np.linalg.norm(_download(result) - expected) / (np.linalg.norm(expected) or 1):.2%}"
