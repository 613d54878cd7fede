"""The C++ registry's operators, each bound to the types of some arguments."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from falchion._ops.backends import is_torch, on_torch
from falchion._ops.formats import FORMATS
from falchion._ops.native import native
from falchion._ops.quantized import QuantizedTensor, quantize
from falchion._ops.tensors import Tensor
from falchion.operators._arch import TargetSm
from falchion.operators._arguments import (
    GemmArguments,
    GroupedGemmArguments,
    NativeArguments,
    QuantizeArguments,
    RmsNormArguments,
    RuntimeArguments,
)
from falchion.operators._discovery import Provider, register_provider
from falchion.operators._epilogue import EpilogueArguments
from falchion.operators._operands import Exporter
from falchion.operators._operator import CompiledArtifact, MetadataFilter, Operator
from falchion.operators._status import Status
from falchion.operators.metadata import (
    DesignMetadata,
    EpilogueMetadata,
    GemmOperandsMetadata,
    GroupedGemmOperandsMetadata,
    OperatorMetadata,
    QuantizeOperandsMetadata,
    RmsNormOperandsMetadata,
    _TypedOperands,
)
from falchion.operators.utils.tensor import TensorWrapper
from falchion.operators.workspace import AllocationRequirement, Workspace

_FLOATS = ("bfloat16", "float16", "float32")


@register_provider("falchion")
class FalchionProvider(Provider):
    """Falchion's own operators: those that the plain functions choose among."""


class _NativeOperator(Operator):
    supported_args_type: ClassVar[type[NativeArguments]]
    _OPERANDS: ClassVar[type[_TypedOperands]]

    def __init__(
        self,
        index: int,
        entry: Any,
        operands: _TypedOperands,
        epilogue: EpilogueMetadata | None,
        found_for: TargetSm | None,
    ) -> None:
        name, sm, later_too, instruction, tile = entry
        super().__init__(
            OperatorMetadata(
                operator_name=f"{name}__{operands}",
                operator_class=type(self),
                supported_targets=[] if sm is None else [TargetSm(str(sm)) if later_too else TargetSm(cc=sm)],
                operands=operands,
                design=DesignMetadata(tuple(tile), instruction or None),
                epilogue=epilogue,
            )
        )
        self._index = index
        self._found_for = found_for

    @classmethod
    def _samples(cls) -> Iterator[NativeArguments]:
        """Arguments of the usual types, for a search that has none."""
        raise NotImplementedError

    @classmethod
    def _generate_operators(
        cls,
        metadata_filter: MetadataFilter,
        epilogue_args: EpilogueArguments | None = None,
        target_sm: TargetSm | None = None,
        args: RuntimeArguments | None = None,
    ) -> list[Operator]:
        entries = list(native.operators(cls.supported_args_type._OPERATION))

        def bound_to(call: NativeArguments, indices: Iterable[int]) -> list[Operator]:
            operands = cls._OPERANDS.from_args(call)
            epilogue = EpilogueMetadata.from_args(call.epilogue) if call.epilogue else None
            return [cls(index, entries[index], operands, epilogue, target_sm) for index in indices]

        if isinstance(args, NativeArguments):
            ranked: list[int] = []
            with contextlib.suppress(TypeError):  # each of them will say why
                ranked = list(native.rank_operators(target_sm and target_sm.cc, *args._flat()))
            operators = bound_to(args, dict.fromkeys([*ranked, *range(len(entries))]))
        else:
            operators = []
            for sample in cls._samples():
                flat = sample._flat()
                able = (i for i, entry in enumerate(entries) if native.operator_obstacle(i, entry[1], *flat) is None)
                operators += bound_to(sample, able)
        return [operator for operator in operators if metadata_filter(operator.metadata)]

    def _supports(self, args: NativeArguments, target_sm: TargetSm | None = None) -> Status:
        try:
            obstacle = native.operator_obstacle(self._index, target_sm and target_sm.cc, *args._flat())
        except (TypeError, ValueError) as error:
            return Status.fail(error)
        return Status.fail(obstacle) if obstacle else Status.success()

    def _compile(self, args: NativeArguments, target_sm: TargetSm | None = None) -> CompiledArtifact:
        targets = self.metadata.supported_targets
        target = target_sm or (self._found_for or _target_of(args._anchor) or targets[0] if targets else None)
        self._require_support(args, target)
        kernels = native.compile_operator(self._index, target.cc, *args._flat()) if target else []
        return CompiledArtifact(tuple(kernels), self, target)

    def _artifact_for(self, args: RuntimeArguments) -> CompiledArtifact:
        return CompiledArtifact((), self, None)  # running compiles just what it launches

    def _get_workspace_size(self, args: NativeArguments) -> AllocationRequirement:
        targets = self.metadata.supported_targets
        self._require_support(args, targets[0] if targets else None)
        return AllocationRequirement(native.operator_workspace_bytes(self._index, *args._flat()))

    def _run(
        self, args: NativeArguments, compiled_artifact: CompiledArtifact, stream: Any, workspace: Workspace | None
    ) -> None:
        exporter = Exporter(args._OPERATION)
        flat = args._OPERATION, *args._export(exporter)
        results = list(exporter.written)
        given = exporter.tensor("workspace", workspace and workspace.data, True)
        if exporter.saw_fake:
            raise ValueError(f"{args._OPERATION}: fake tensors have no memory, so they can be compiled for but not run")
        built = compiled_artifact.compiled_for
        present = built and _target_of(args._anchor)
        if built and present and built.cc != present.cc and not built.is_portable_to(present):
            raise ValueError(f"{args._OPERATION}: the artifact is for {built}, but the GPU is {present}")

        handle = _handle_of(stream)
        if any(map(is_torch, results)):
            on_torch().overwrite(args._OPERATION, results, exporter.read)
        if needed := native.run_operator(self._index, handle, given, *flat):
            # Only PyTorch lends memory. An empty workspace asks for an operator that needs none.
            empty = 0, "uint8", (0,), (1,), args._anchor._gpu
            lent = _allocate(args, needed, handle) if args._anchor._is_torch else empty
            native.run_operator(self._index, handle, lent, *flat)


def _target_of(tensor: TensorWrapper) -> TargetSm | None:
    """None on the CPU, and for a fake tensor on a GPU that is not there."""
    sm = None if tensor._gpu is None else native.sm_of(tensor._gpu)
    return TargetSm(cc=sm) if sm else None


def _handle_of(stream: Any) -> int | None:
    if stream is None:
        return None
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))  # PyTorch's, and CuPy's
    if not (isinstance(handle, int) or type(handle).__name__ in ("CUstream", "cudaStream_t")):
        raise TypeError(f"run: stream must be a CUDA stream or its handle, but is {type(stream).__name__}")
    return int(handle)


def _allocate(args: NativeArguments, size: int, stream: int | None) -> Tensor:
    """PyTorch reuses freed memory in the order of the stream that it was allocated on, so that must be the call's."""
    torch, device = sys.modules["torch"], args._anchor.runtime_tensor.device
    with torch.cuda.stream(torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)):
        return torch.empty(size, dtype=torch.uint8, device=device)


def _dense(dtype: str, *groups: int) -> Tensor:
    return np.zeros((*groups, 128, 128), dtype)


def _quantized(*groups: int) -> list[QuantizedTensor]:
    return [quantize(_dense("float32", *groups), format) for format in sorted(FORMATS)]


@FalchionProvider.register
class _Gemm(_NativeOperator):
    supported_args_type = GemmArguments
    _OPERANDS = GemmOperandsMetadata

    @classmethod
    def _samples(cls) -> Iterator[NativeArguments]:
        pairs = [(_dense(dtype), _dense(dtype)) for dtype in (*_FLOATS, "float8_e4m3fn", "float8_e5m2")]
        pairs += [(a, q) for q in _quantized() for a in (_dense("bfloat16"), _dense("float16"), q)]
        for (a, b), out in itertools.product(pairs, _FLOATS):
            yield GemmArguments(a, b, _dense(out), "float32")
        for dtype in ("int8", "uint8"):
            yield GemmArguments(_dense(dtype), _dense(dtype), _dense("int32"), "int32")


@FalchionProvider.register
class _GroupedGemm(_NativeOperator):
    supported_args_type = GroupedGemmArguments
    _OPERANDS = GroupedGemmOperandsMetadata

    @classmethod
    def _samples(cls) -> Iterator[NativeArguments]:
        pairs = [(_dense(dtype), _dense(dtype, 2)) for dtype in (*_FLOATS, "float8_e4m3fn", "float8_e5m2")]
        pairs += [(_dense(dtype), q) for q in _quantized(2) for dtype in ("bfloat16", "float16")]
        for (a, b), out in itertools.product(pairs, _FLOATS):
            yield GroupedGemmArguments(a, b, _dense(out), "float32", np.zeros(2, np.int32))


@FalchionProvider.register
class _RmsNorm(_NativeOperator):
    supported_args_type = RmsNormArguments
    _OPERANDS = RmsNormOperandsMetadata

    @classmethod
    def _samples(cls) -> Iterator[NativeArguments]:
        return (RmsNormArguments(_dense(dtype), _dense(dtype)) for dtype in _FLOATS)


@FalchionProvider.register
class _Quantize(_NativeOperator):
    supported_args_type = QuantizeArguments
    _OPERANDS = QuantizeOperandsMetadata

    @classmethod
    def _samples(cls) -> Iterator[NativeArguments]:
        return (QuantizeArguments(_dense(dtype), q) for dtype in _FLOATS for q in _quantized())
