from falchion._native import native
from falchion._tensors import Tensor, export, framework_of


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0, out: Tensor | None = None
) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * (weight + weight_offset)` along the last axis, in FP32 with one rounding.

    `x` and `weight` are each FP32, FP16 or BF16, and the result is of `x`'s type. `out` may be `x` itself.
    """
    if out is None:
        out = framework_of("rms_norm", "x", x).empty(x, x.shape)
    native.rms_norm(*_arguments(x, weight, out), eps, weight_offset)
    return out


def kernel_name(x: Tensor, weight: Tensor | None, out: Tensor) -> str | None:
    """The GPU kernel that `rms_norm` runs on these tensors, or None on the CPU."""
    name: str | None = native.rms_norm_kernel(*_arguments(x, weight, out), 0.0, 0.0)
    return name


def _arguments(x: Tensor, weight: Tensor | None, out: Tensor) -> tuple[object, ...]:
    return export("rms_norm", "x", x), export("rms_norm", "out", out, True), export("rms_norm", "weight", weight)
