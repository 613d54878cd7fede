"""What share of a model was quantized, and why the rest was not."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from falchion.torch._calibration.scores import Report
from falchion.torch._recognition import (
    ADAPTER,
    EMBEDDING,
    FILTERED,
    HEAD,
    IGNORED,
    QUANTIZED,
    ROUTER,
    TIED,
    VECTORS,
    Layer,
)
from falchion.torch._weight import PackedTensor

_EXPECTED = ADAPTER, EMBEDDING, FILTERED, ROUTER, TIED, VECTORS, HEAD, IGNORED
_NOTABLE = 0.1  # of the bytes, in modules that are not supported
_SHOWN = 12


@dataclass(repr=False)
class Summary:
    """Bytes are those of the dense parameters."""

    quantized_bytes: int = 0
    total_bytes: int = 0
    left: dict[str, str] = field(default_factory=dict)
    """The reason, by the name of each module that keeps a dense matrix."""
    calibration: Report | None = None
    _bytes: dict[str, int] = field(default_factory=dict)
    _unsuited: bool = False

    @property
    def share(self) -> float:
        return self.quantized_bytes / max(self.total_bytes, 1)

    def __repr__(self) -> str:
        lines = [f"Quantized {self.share:.1%} of {self.total_bytes:,} bytes of parameters."]
        reasons = sorted(self._bytes, key=self._bytes.__getitem__, reverse=True)
        for reason in reasons[:_SHOWN]:
            names = [name for name, found in self.left.items() if found == reason]
            listed = names[0] + (f" and {len(names) - 1} more" if names[1:] else "") if names else "norms and biases"
            lines.append(f"{self._bytes[reason] / max(self.total_bytes, 1):7.1%} left, {reason}: {listed}")
        lines += [f"and {len(reasons) - _SHOWN} more reasons, in .left"] * (len(reasons) > _SHOWN)
        return "\n".join([*lines, *repr(self.calibration or Report()).splitlines()])

    def log(self) -> None:
        """As a warning if something is left that its user would expect to be quantized."""
        unsupported = sum(size for reason, size in self._bytes.items() if reason not in _EXPECTED)
        notable = self._unsuited or unsupported > _NOTABLE * self.total_bytes
        notable |= bool(self.calibration and self.calibration.fallbacks)
        logging.getLogger("falchion").log(logging.WARNING if notable else logging.INFO, "%s", self)


def summarise(layers: Sequence[Layer]) -> Summary:
    """Of layers that have not been converted yet."""
    summary, seen = Summary(), set()
    for layer in layers:
        taken = layer.matrices if layer.reason is None else {}
        summary._unsuited |= bool(layer.matrices) and layer.reason not in (None, QUANTIZED, *_EXPECTED)
        for key, parameter in layer.module.named_parameters(recurse=False):
            size = parameter.numel() * parameter.dtype.itemsize
            if key in taken or isinstance(parameter, PackedTensor):
                summary.quantized_bytes += size
                summary.total_bytes += size
                continue
            is_matrix = parameter.ndim > 1 and not key.endswith("bias") and layer.reason not in (None, QUANTIZED)
            reason = layer.reason if is_matrix and layer.reason else VECTORS
            if is_matrix:
                summary.left[layer.name] = reason
            if id(parameter) not in seen:
                seen.add(id(parameter))
                summary.total_bytes += size
                summary._bytes[reason] = summary._bytes.get(reason, 0) + size
    return summary
