"""Joins the experts' matrices into one (E, N, K) weight, changing no value."""

from collections.abc import Iterable

import torch

from falchion._ops.formats import FORMATS
from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor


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
    """Rows that take turns cannot share a scale with their old neighbours, so each gets a copy of it."""
    rows, scale, info = q.shape[0], q.scale, FORMATS[q.format]
    format = next(name for name, other in FORMATS.items() if other == info._replace(block_rows=1))
    if info.block_rows > 1:
        scale = scale.repeat_interleave(info.block_rows, 0)[:rows]
    elif info.block == 0:
        scale = scale.reshape(-1).expand(rows)
    global_scale = None if q.global_scale is None else q.global_scale.reshape(-1).expand(rows)
    return format, [q.data, scale, global_scale]
