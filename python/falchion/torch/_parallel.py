"""Styles for PyTorch's `parallelize_module`. A rank keeps its share as an ordinary module of plain tensors."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from falchion._ops.formats import GATED
from falchion._ops.linear import linear
from falchion._ops.tensors import Tensor
from falchion.torch._modules import Experts, Linear
from falchion.torch._probes import arguments_of
from falchion.torch._shards import check_cut, cut
from falchion.torch._state import PackedModule
from falchion.torch._weight import PackedTensor


@dataclass(frozen=True)
class _Exchange:
    """How a module's input comes to its ranks, and how its result leaves them."""

    mesh: Any
    input_layout: Any
    output_layout: Any
    use_local_output: bool

    def local(self, x: Tensor, layout: Any) -> Tensor:
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, [self.input_layout], run_check=False)
        # Each rank uses a replicated input with its own weights, and so finds only a part of the gradient.
        gradient = Partial() if layout.is_replicate() else layout
        return x.redistribute(placements=[layout]).to_local(grad_placements=[gradient])

    def result(self, y: Tensor, layout: Any, bias: Tensor | None = None) -> Tensor:
        y = DTensor.from_local(y, self.mesh, [layout], run_check=False).redistribute(placements=[self.output_layout])
        if bias is not None:
            y = (y + DTensor.from_local(bias, self.mesh, [Replicate()], run_check=False)).to(y.dtype)
        return y.to_local() if self.use_local_output else y


class _Columns(_Exchange):
    def forward(self, module: Linear, x: Tensor) -> Tensor:
        x = self.local(x, Replicate())
        y = linear(x, module.weight, module.bias, activation=module.activation, precision=module.precision)
        return self.result(y, Shard(y.ndim - 1))


class _Rows(_Exchange):
    def forward(self, module: Linear, x: Tensor) -> Tensor:
        y = linear(self.local(x, Shard(x.ndim - 1)), module.weight, precision=module.precision)
        return self.result(y, Partial(), module.bias)


@dataclass(frozen=True)
class _SomeExperts(_Exchange):
    start: int
    stop: int

    def forward(self, module: Experts, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        held = (expert_ids >= self.start) & (expert_ids < self.stop)
        ids = torch.where(held, expert_ids - self.start, -1)
        biases = (self._shared(b) if getattr(b, "ndim", 0) == 1 else b for b in (module.gate_up_bias, module.down_bias))
        return self.result(module._run(self._shared(x), ids, self._shared(expert_weights), *biases), Partial())

    def _shared(self, tensor: Tensor) -> Tensor:
        """Every rank has it, so its gradient is the sum of theirs."""
        return self.local(tensor, Replicate()) if tensor.requires_grad else tensor


class ColwiseParallel(ParallelStyle):  # type: ignore[misc]
    """Splits a `Linear`'s N and its bias. The input is replicated and the result sharded along its last axis."""

    def __init__(self, *, input_layouts: Any = None, output_layouts: Any = None, use_local_output: bool = True) -> None:
        super().__init__()
        self._layouts = input_layouts or Replicate(), output_layouts or Shard(-1), use_local_output

    def _apply(self, module: Linear, device_mesh: Any) -> Linear:
        _check("ColwiseParallel", module, Linear, device_mesh)
        check_cut("ColwiseParallel", module.weight.packed, 0, device_mesh.size(), module.activation in GATED)
        _bring(module, device_mesh, self.src_data_rank)
        _keep(module, ("weight", "bias"), 0, *_share(module.out_features, device_mesh))
        module.out_features = module.weight.shape[0]
        module._split = _Columns(device_mesh, *self._layouts)
        return module


class RowwiseParallel(ParallelStyle):  # type: ignore[misc]
    """Splits a `Linear`'s K. The input is sharded along its last axis, and the bias is added to the ranks' sum."""

    def __init__(self, *, input_layouts: Any = None, output_layouts: Any = None, use_local_output: bool = True) -> None:
        super().__init__()
        self._layouts = input_layouts or Shard(-1), output_layouts or Replicate(), use_local_output

    def _apply(self, module: Linear, device_mesh: Any) -> Linear:
        _check("RowwiseParallel", module, Linear, device_mesh)
        if module.activation is not None:
            raise ValueError(
                f"RowwiseParallel: a rank has only a part of each sum, so the layer can have no activation, but has "
                f"'{module.activation}'"
            )
        check_cut("RowwiseParallel", module.weight.packed, 1, device_mesh.size())
        _bring(module, device_mesh, self.src_data_rank)
        _keep(module, ("weight",), 1, *_share(module.in_features, device_mesh))
        module.in_features = module.weight.shape[1]
        module._split = _Rows(device_mesh, *self._layouts)
        return module


class ExpertParallel(ParallelStyle):  # type: ignore[misc]
    """Gives each rank a run of an `Experts`' experts. Every rank takes all tokens, and returns the whole result."""

    def _apply(self, module: Experts, device_mesh: Any) -> Experts:
        _check("ExpertParallel", module, Experts, device_mesh)
        if module.num_experts < device_mesh.size():
            raise ValueError(
                f"ExpertParallel: {device_mesh.size()} ranks need an expert each, but there are {module.num_experts}"
            )
        _bring(module, device_mesh, self.src_data_rank)
        start, stop = _share(module.num_experts, device_mesh)
        biases = [name for name in ("gate_up_bias", "down_bias") if getattr(getattr(module, name), "ndim", 0) == 2]
        _keep(module, ("gate_up", "down", *biases), 0, start, stop)
        module.num_experts = stop - start
        module._split = _SomeExperts(device_mesh, Replicate(), Replicate(), True, start, stop)
        return module


def _check(style: str, module: Any, kind: type[PackedModule], mesh: Any) -> None:
    if not isinstance(module, kind):
        found = f"{type(module).__module__}.{type(module).__name__}"
        raise TypeError(f"{style}: the module must be a falchion.torch.{kind.__name__}, but is a {found}")
    if kind is Linear and not module._packed():
        raise TypeError(f"{style}: the module's weight must be quantized, but is dense; call quantize_ on its model")
    if len(arguments_of(module)) == 1 and kind is Experts:
        raise TypeError(f"{style}: the experts must be routed by ids, but a {type(module).__name__} takes none")
    if vars(module).get("_split") is not None:
        raise ValueError(f"{style}: a module can be split only once, but this one already is")
    if mesh.ndim != 1:
        raise ValueError(f"{style}: the mesh must have 1 dimension, but has {mesh.ndim}")


def _share(size: int, mesh: Any) -> tuple[int, int]:
    rank, ranks = mesh.get_local_rank(), mesh.size()
    return size * rank // ranks, size * (rank + 1) // ranks


def _bring(module: Any, mesh: Any, source: int | None) -> None:
    """Moves the module to this rank's device and, as PyTorch's styles do, gives it the weights of rank `source`."""
    module.to(mesh.device_type)
    if source is None:
        return
    held = (w.packed._tensors() if isinstance(w, PackedTensor) else [w] for w in module.parameters(recurse=False))
    for tensor in itertools.chain(*held):
        received = tensor.data.contiguous()
        torch.distributed.broadcast(received, group=mesh.get_group(), group_src=source)
        tensor.data.copy_(received)


def _keep(module: Any, names: tuple[str, ...], axis: int, start: int, stop: int) -> None:
    for name in names:
        whole = getattr(module, name)
        if isinstance(whole, PackedTensor):
            setattr(module, name, PackedTensor(cut(whole.packed, axis, start, stop), whole.dtype))
        elif whole is not None:
            share = whole.detach().narrow(axis, start, stop - start).clone()
            setattr(module, name, torch.nn.Parameter(share, whole.requires_grad))
