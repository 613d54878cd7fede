"""Joins the experts' matrices into one (E, N, K) weight, changing no value."""

from collections.abc import Iterable, Iterator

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


def unstack_experts(q: QuantizedTensor, turns: int, format: str) -> Iterator[QuantizedTensor]:
    """The matrices that `stack_experts` took. Each is in `format` if that changes no value, else has scales by row."""
    experts, rows, _ = q.shape
    per_row = None
    if q.global_scale is not None:
        per_row = q.global_scale.reshape(experts if q.global_scale.numel() > 1 else 1, -1).expand(experts, rows)
    for expert in range(experts):
        whole = QuantizedTensor(q.data[expert], q.scale[expert] if q.scale.ndim else q.scale, q.format)
        by_row, (data, scale, _) = _row_by_row(whole)
        for turn in range(turns):
            global_scale = None if per_row is None else per_row[expert, turn::turns].contiguous()
            codes, scales = (part[turn::turns].contiguous() for part in (data, scale))
            matrix = QuantizedTensor(codes, scales, by_row, global_scale=global_scale)
            if format != by_row:
                step = FORMATS[format].block_rows
                shared = QuantizedTensor(codes, scales[::step].contiguous() if step else scales[0], format)
                matrix = shared if _row_by_row(shared)[1][1].equal(scales) else matrix
            yield matrix
