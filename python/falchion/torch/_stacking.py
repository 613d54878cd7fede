"""Joins the experts' matrices into one (E, N, K) weight, changing no value."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import torch

from falchion._ops.formats import FORMATS
from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor


def stack_experts(matrices: Iterable[Tensor | QuantizedTensor], experts: int, turns: int = 1) -> Tensor:
    """Each expert has `turns` matrices in a row, whose rows are interleaved. Only one is held at a time."""
    stacks: list[Tensor] = []
    orders: dict[int, Tensor] = {}
    format = None
    for index, matrix in enumerate(matrices):
        parts: list[Tensor] = [matrix]
        if isinstance(matrix, QuantizedTensor):
            if matrix.columns is not None:
                orders[index] = matrix.columns
            format, given = _row_by_row(matrix) if turns > 1 else (matrix.format, matrix._as_stored()._tensors())
            parts = [part.view(torch.uint8) if part.itemsize == 1 else part for part in given if part is not None]
        if not stacks:
            stacks = [part.new_empty(experts, *part.shape[:1], turns, *part.shape[1:]) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            stack[index // turns].select(min(part.ndim, 1), index % turns).copy_(part)
    data, *scales = (stack.flatten(1, 2) if stack.ndim > 2 else stack.squeeze(1) for stack in stacks)
    if format is None:
        return data
    third = scales[1] if len(scales) > 1 else None
    if not FORMATS[format].is_integer:
        return QuantizedTensor(data, scales[0], format, global_scale=third)
    columns = _stacked_orders(orders, experts, turns) if orders else None
    return QuantizedTensor(data, scales[0], format, zero_point=third, columns=columns)


def _stacked_orders(orders: Mapping[int, Tensor], experts: int, turns: int) -> Tensor:
    some = next(iter(orders.values()))
    plain = torch.arange(len(some), dtype=some.dtype, device=some.device)
    stack = torch.stack([orders.get(index, plain) for index in range(experts * turns)]).unflatten(0, (experts, turns))
    if not bool((stack == stack[:, :1]).all()):
        raise ValueError("an expert's gate and up run in one product, but have different g_idx")
    return stack[:, 0].contiguous()


def _row_by_row(q: QuantizedTensor) -> tuple[str, list[Tensor]]:
    """Rows that take turns cannot share a scale with their old neighbours, so each gets a copy of it."""
    rows, scale, info = q.shape[0], q.scale, FORMATS[q.format]
    if info.is_integer:
        return q.format, [q.data, scale, q.zero_point]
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
    if FORMATS[q.format].is_integer:
        for expert, turn in itertools.product(range(experts), range(turns)):
            data, scale, *zero_point = (part[expert, turn::turns].contiguous() for part in q._as_stored()._tensors())
            columns = None if q.columns is None else q.columns.expand(experts, -1)[expert]
            yield QuantizedTensor(data, scale, q.format, zero_point=next(iter(zero_point), None), columns=columns)
        return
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
