"""Turns an epilogue's permute and reshape into other strides for the tensor that is read or written."""

import math
from collections.abc import Sequence

from falchion.operators.fusion._parser import View, refuse
from falchion.operators.utils.tensor import TensorWrapper


def as_read(name: str, tensor: TensorWrapper, views: Sequence[View]) -> TensorWrapper:
    for view in views:
        if view.function == "permute":
            tensor = tensor._permuted(_order(view, tensor.shape))
        else:
            tensor = _reshaped(name, tensor, _shape_after(view, tensor.shape), view)
    return tensor


def as_written(name: str, tensor: TensorWrapper, views: Sequence[View], shape: tuple[int, ...]) -> TensorWrapper:
    """The destination with the views undone, so that it has `shape`, which is that of `accum`."""
    shapes = [shape]
    for view in views:
        shapes.append(_shape_after(view, shapes[-1]))
    if tensor.shape != shapes[-1]:
        refuse(views[-1].line, f"{name} must have shape {shapes[-1]}, but has {tensor.shape}")
    for view, before in zip(reversed(views), shapes[-2::-1], strict=True):
        if view.function == "permute":
            order = _order(view, before)
            tensor = tensor._permuted([order.index(axis) for axis in range(len(order))])
        else:
            tensor = _reshaped(name, tensor, before, view)
    return tensor


def _order(view: View, shape: tuple[int, ...]) -> list[int]:
    order = [axis + len(shape) if axis < 0 else axis for axis in view.axes]
    if sorted(order) != list(range(len(shape))):
        refuse(view.line, f"permute must name each axis of {shape} once, but is given {view.axes}")
    return order


def _shape_after(view: View, shape: tuple[int, ...]) -> tuple[int, ...]:
    if view.function == "permute":
        return tuple(shape[axis] for axis in _order(view, shape))
    known = math.prod(size for size in view.axes if size != -1)
    sizes = tuple(math.prod(shape) // (known or 1) if size == -1 else size for size in view.axes)
    if view.axes.count(-1) > 1 or min(sizes, default=0) < 0 or math.prod(sizes) != math.prod(shape):
        refuse(view.line, f"reshape cannot make {view.axes} of {shape}")
    return sizes


def _reshaped(name: str, tensor: TensorWrapper, shape: tuple[int, ...], view: View) -> TensorWrapper:
    """Works outwards. A new axis takes its elements from a run of old axes that step as one."""
    if 0 in shape:
        return tensor._viewed(shape, [1] * len(shape))
    old = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride, strict=True) if size != 1]
    strides, left, step = [], 1, 1
    for size in reversed(shape):
        while left % size:
            more, stride = old.pop()
            if left == 1:
                step = stride
            elif stride != left * step:
                refuse(view.line, f"{name} has strides {tensor.stride}, so reshape would need a copy of it")
            left *= more
        strides.append(step)
        left, step = left // size, step * size
    return tensor._viewed(shape, strides[::-1])
