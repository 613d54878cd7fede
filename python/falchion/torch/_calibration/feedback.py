"""Rounds a weight so that its product with typical inputs changes least: GPTQ, with scales chosen as the columns come.

A row's error e costs e H e^T, where the Hessian H is the sum of x^T x over the inputs. With H = L^T D L and L unit
lower triangular, that is the sum over columns j of D[j] (L[j] . e)^2. So columns are rounded in turn, each to where it
cancels the errors of those before it. Here a matrix is (G, K, N): G experts are rounded at once, and a column is
contiguous.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from falchion._ops.formats import FORMATS
from falchion._ops.quantized import QuantizedTensor, dequantize
from falchion._ops.tensors import DType, Tensor
from falchion.torch._calibration.grid import Grid, Scales
from falchion.torch._calibration.replay import replayed

UNSEEN, FEW_TOKENS, SINGULAR, NOT_FINITE = (
    "no token reached it",
    "it saw few tokens",
    "its Hessian is singular",
    "its inputs overflow",
)

_COLUMNS_A_TOKEN = 4  # with fewer tokens than this asks, the correlations are mostly noise
_LEAST_RANK = 0.1  # the share of the pivots that must come from the inputs, and not from damping
_WIDEST_STEP = 128


class Moments(NamedTuple):
    """The Hessians (G, K, K) of G matrices, and how many tokens each has seen."""

    hessians: Tensor
    tokens: Sequence[int]


class Stack(NamedTuple):
    """Matrices (G, N, K), and what rounding to nearest makes of them, whose global scales and types are kept."""

    dense: Tensor
    nearest: QuantizedTensor


class _Factors(NamedTuple):
    """Of the damped Hessians, with their columns in `order`."""

    order: Tensor
    hessians: Tensor
    lower: Tensor
    pivots: Tensor


def rounded(
    stacks: Sequence[Stack], moments: Moments, format: str, scale_dtype: DType | None = None
) -> tuple[list[QuantizedTensor], list[str | None]]:
    """Of stacks that have the same inputs. Also why each of the G had only its scales searched, if so.

    A scale that spans rows in `format` stays as it is. The others are numbers of `scale_dtype`, if that is given.
    """
    stacks = [Stack(dense, _typed(q)) for dense, q in stacks]
    info, like, k = FORMATS[format], stacks[0].nearest, stacks[0].dense.shape[-1]
    block, has_zero_points = min(info.block or k, k), like.zero_point is not None
    scale_dtype = scale_dtype if scale_dtype and like.scale.dtype == torch.float32 else like.scale.dtype
    grid = Grid(format, scale_dtype, has_zero_points, like.data.device)
    factors, reasons = _factored(moments, block)

    columns, blocks, fixed = factors.order, factors.order[:, ::block] // block, None
    weights = _rows(functional.pad(torch.cat(list(map(_without_global_scale, stacks)), 1), (0, -k % block)).mT, columns)
    if info.block_rows != 1:
        fixed = _rows(torch.cat([_scales_by_row(each.nearest, block) for each in stacks], 1).mT, blocks)
    elements, scales = _round(weights, factors, grid, block, fixed)
    del weights, factors

    def restored(pieces: Iterable[Tensor], order: Tensor) -> Tensor:
        return _rows(torch.cat(list(pieces), 1), order.argsort(1)).mT

    parts, zero_points = {}, None
    if fixed is None:
        parts["scale"] = restored((each.value for each in scales), blocks)
    if scales[0].zero_point is not None:
        zero_points = restored((each.zero_point for each in scales), blocks)
        parts |= {"zero_point": zero_points} if has_zero_points else {}
        zero_points = zero_points.repeat_interleave(block, 2)[..., :k]
    parts["data"] = grid.encoded(restored([elements], columns)[..., :k].contiguous(), zero_points).view(like.data.dtype)

    results, first = [], 0
    for dense, q in stacks:
        own = {name: part[:, first : first + dense.shape[1]] for name, part in parts.items()}
        results.append(q._with(**{name: _like(part, getattr(q, name)) for name, part in own.items()}))
        first += dense.shape[1]
    return results, reasons


def _factored(moments: Moments, block: int) -> tuple[_Factors, list[str | None]]:
    """A Hessian that cannot be trusted keeps only its diagonal, under which nothing is fed back."""
    hessians, k = moments.hessians, moments.hessians.shape[-1]
    reasons = [
        UNSEEN if not tokens else NOT_FINITE if not finite else FEW_TOKENS if tokens * _COLUMNS_A_TOKEN < k else None
        for tokens, finite in zip(moments.tokens, hessians.diagonal(0, 1, 2).isfinite().all(1).tolist(), strict=True)
    ]
    energy = hessians.diagonal(0, 1, 2).clone()
    energy[[reason == NOT_FINITE for reason in reasons]] = 0
    # A few outliers, as at a text's first token, can make the mean a thousand times the median.
    median = energy.where(energy > 0, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num(1)
    typical = torch.maximum(median, 1e-4 * energy.mean(1, keepdim=True))
    energy = functional.pad(energy / typical, (0, -k % block))
    # Correlations are noisier with fewer tokens for each column, and are then trusted less.
    noise = energy.new_tensor([min(k / 2 / max(tokens, 1), 2) for tokens in moments.tokens])[:, None]
    order = _by_energy(energy, block)
    energy = energy.gather(1, order)
    damping = 0.01 + noise + 1e-3 * energy  # the last term outweighs FP32's rounding of the largest

    hessians = _rows(_rows(functional.pad(hessians, (0, -k % block) * 2), order).mT, order).div_(typical[..., None])
    while True:
        hessians[[reason is not None for reason in reasons]] = 0
        hessians.diagonal(0, 1, 2).copy_(energy + damping)
        root, failures = torch.linalg.cholesky_ex(hessians.flip(1, 2))
        root = root.flip(1, 2).mT
        pivots = root.diagonal(0, 1, 2).square()
        sound = ((failures == 0) & ((1 - damping / pivots).sum(1) >= _LEAST_RANK * k)).tolist()
        if all(reason or is_sound for reason, is_sound in zip(reasons, sound, strict=True)):
            return _Factors(order, hessians, root.div_(pivots.sqrt()[..., None]).contiguous(), pivots), reasons
        reasons = [reason or (None if is_sound else SINGULAR) for reason, is_sound in zip(reasons, sound, strict=True)]


def _by_energy(energy: Tensor, block: int) -> Tensor:
    """The columns that matter most go first, while many others can make up for them. Blocks stay together."""
    energy, within = energy.unflatten(1, (-1, block)).sort(dim=2, descending=True, stable=True)
    blocks = energy.sum(2, keepdim=True).argsort(dim=1, descending=True, stable=True)
    return (within.take_along_dim(blocks, 1) + blocks * block).flatten(1)


def _round(
    weights: Tensor, factors: _Factors, grid: Grid, block: int, fixed: Tensor | None
) -> tuple[Tensor, list[Scales]]:
    """The elements, and each block's scales."""
    _, hessians, lower, pivots = factors
    elements, errors, scales = torch.empty_like(weights), torch.empty_like(weights), []
    in_turn = replayed(partial(_in_turn, grid))

    def sweep(start: int, own: Scales, couplings: Tensor, is_first: bool) -> None:
        """Each column goes where the errors of the others pull it. Those outside a step come in one product."""
        for first in range(start, start + block, _WIDEST_STEP):
            step = slice(first, min(first + _WIDEST_STEP, start + block))
            others = slice(first if is_first else None)
            origin = weights[:, step] / own.value if is_first else elements[:, step]
            targets = (couplings[:, step, others] @ errors[:, others]).div_(own.value).add_(origin)
            zero_point = () if own.zero_point is None else (own.zero_point,)
            elements[:, step] = in_turn(origin, targets, couplings[:, step, step], *zero_point)
            torch.addcmul(weights[:, step], elements[:, step], own.value, value=-1, out=errors[:, step])

    starts = range(0, weights.shape[1], block)
    for index, start in enumerate(starts):
        if fixed is None:
            columns = slice(start, start + block)
            now = weights[:, columns]
            if start:  # where the block's columns would best lie, after the errors so far
                pull = lower[:, columns, :start] @ errors[:, :start]
                now = now + torch.linalg.solve_triangular(lower[:, columns, columns], pull, upper=False)
            scales.append(grid.search(now, pivots[:, None, columns]))
        else:
            scales.append(Scales(fixed[:, index, None]))
        sweep(start, scales[-1], lower, True)

    # Then each column once more, now that those after it are known too. This can only lower the cost.
    couplings = hessians.div_(hessians.diagonal(0, 1, 2).clone()[..., None])
    for start, own in zip(starts, scales, strict=True):
        sweep(start, own, couplings, False)
    return elements, scales


def _in_turn(grid: Grid, origin: Tensor, targets: Tensor, couplings: Tensor, zero: Tensor | None = None) -> Tensor:
    """Rounds each target in turn, after moving it by how far the columns before it have ended from their origin."""
    moves = torch.empty_like(targets)
    columns = zip(*(each.split(1, 1) for each in (origin, targets, couplings, moves)), strict=True)
    elements = []
    for j, (start, target, coupling, move) in enumerate(columns):
        elements.append(grid.nearest(torch.baddbmm(target, coupling[..., :j], moves[:, :j]) if j else target, zero))
        torch.sub(start, elements[-1], out=move)
    return torch.cat(elements, 1)


def _rows(matrices: Tensor, order: Tensor) -> Tensor:
    """Each matrix's rows in its own order."""
    return matrices.gather(1, order[..., None].expand(-1, -1, matrices.shape[2]))


def _typed(q: QuantizedTensor) -> QuantizedTensor:
    """Codes and scales of one byte may have come as uint8."""
    info = FORMATS[q.format]
    scale = q.scale.view(getattr(torch, info.scale_type)) if q.scale.itemsize == 1 else q.scale
    return q._with(data=q.data.view(getattr(torch, info.data_type)), scale=scale)


def _without_global_scale(stack: Stack) -> Tensor:
    dense, scale = stack.dense.float(), stack.nearest.global_scale
    return dense if scale is None else dense / scale.reshape(len(dense), -1, 1)


def _scales_by_row(q: QuantizedTensor, block: int) -> Tensor:
    ones = torch.ones_like(q.data, dtype=torch.float16).to(q.data.dtype)
    return dequantize(q._with(data=ones))[..., ::block]


def _like(values: Tensor, part: Tensor) -> Tensor:
    return torch.empty_like(part, memory_format=torch.contiguous_format).copy_(values.reshape(part.shape))
