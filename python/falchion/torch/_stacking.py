"""Joins the experts' matrices into one (E, N, K) weight, changing no value."""

from collections.abc import Iterable

import torch

from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor

# Rows that take turns cannot share a scale with their old neighbours, so each gets a copy of it.
_ROW_BY_ROW = {"fp8_128x128": "fp8_1x128", "fp8_tensor": "fp8_row"}


def stack_experts(matrices: Iterable[Tensor | QuantizedTensor], experts: int, turns: int = 1) -> Tensor:
    """Each expert has `turns` matrices in a row, whose rows are interleaved. Only one is held at a time."""
    stacks: list[Tensor] = []
    format = None
    for index, matrix in enumerate(matrices):
        parts: list[Tensor] = [matrix]
        if isinstance(matrix, QuantizedTensor):
            format, given = _row_by_row(matrix) if turns > 1 else (matrix.format, matrix._tensors())
            parts = [part.view(torch.uint8) if part.itemsize == 1 else part for part in given if part is not None]
        if not stacks:
            stacks = [part.new_empty(experts, *part.shape[:1], turns, *part.shape[1:]) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            stack[index // turns].select(min(part.ndim, 1), index % turns).copy_(part)
    data, *scales = (stack.flatten(1, 2) if stack.ndim > 2 else stack.squeeze(1) for stack in stacks)
    if format is None:
        return data
    return QuantizedTensor(data, scales[0], format, global_scale=scales[1] if len(scales) > 1 else None)


def _row_by_row(q: QuantizedTensor) -> tuple[str, list[Tensor]]:
    rows, scale = q.shape[0], q.scale
    if q.format == "fp8_128x128":
        scale = scale.repeat_interleave(128, 0)[:rows]
    elif q.format in ("fp8_tensor", "fp8_row"):
        scale = scale.reshape(-1).expand(rows)
    global_scale = None if q.global_scale is None else q.global_scale.reshape(-1).expand(rows)
    return _ROW_BY_ROW.get(q.format, q.format), [q.data, scale, global_scale]
