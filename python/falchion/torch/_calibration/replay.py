"""Rounding a column takes a few tiny kernels, which the host cannot launch as fast as a GPU runs them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from falchion._ops.tensors import Tensor


def replayed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """On a GPU, it runs as one CUDA graph for each shape of its tensors. A result lasts until the next call."""
    graphs: dict[object, tuple[Any, list[Tensor], Tensor]] = {}

    def call(*tensors: Tensor) -> Tensor:
        if not tensors[0].is_cuda:
            return function(*tensors)
        with torch.cuda.device(tensors[0].device):
            if (shapes := tuple(each.shape for each in tensors)) not in graphs:
                graphs[shapes] = _captured(function, tensors)
            graph, inputs, result = graphs[shapes]
            for held, given in zip(inputs, tensors, strict=True):
                held.copy_(given)
            graph.replay()
        return result

    return call


def _captured(function: Callable[..., Tensor], tensors: tuple[Tensor, ...]) -> tuple[Any, list[Tensor], Tensor]:
    graph, stream = torch.cuda.CUDAGraph(), _stream(tensors[0].device)
    with torch.inference_mode(False):  # under which a capture would spoil the generator's state for later ones
        inputs = [each.clone(memory_format=torch.contiguous_format) for each in tensors]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*inputs)  # so that cuBLAS takes its workspace outside the graph
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                result = function(*inputs)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
    return graph, inputs, result


@functools.cache
def _stream(device: torch.device) -> Any:
    """Always the same, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)
