"""The C++ registry's operators, each bound to the types of some arguments."""

import contextlib
import itertools
import sys
from abc import ABC
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from falchion._ops.backends import is_torch, on_torch
from falchion._ops.formats import FORMATS
from falchion._ops.native import native
from falchion._ops.quantized import QuantizedTensor, quantize
from falchion._ops.tensors import Tensor
from falchion.operators.arch import TargetSm
from falchion.operators.arguments import (
    EpilogueArguments,
    GemmArguments,
    GroupedGemmArguments,
    IndexPtrGroupedGemmArguments,
    QuantizeArguments,
    RmsNormArguments,
    RuntimeArguments,
)
from falchion.operators.arguments._native import Binder, Exporter, NativeArguments
from falchion.operators.artifact import CompiledArtifact
from falchion.operators.base import MetadataFilter, Operator
from falchion.operators.metadata import (
    EpilogueMetadata,
    FalchionDesignMetadata,
    GemmOperandsMetadata,
    GroupedGemmOperandsMetadata,
    IndexPtrGroupedGemmOperandsMetadata,
    OperatorMetadata,
    QuantizeOperandsMetadata,
    RmsNormOperandsMetadata,
)
from falchion.operators.metadata.operands import MirroredOperands
from falchion.operators.mma import AmpereMma, HopperWgmma
from falchion.operators.providers.provider import Provider, register_provider
from falchion.operators.status import Status
from falchion.operators.utils.device import handle_of
from falchion.operators.utils.tensor import TensorWrapper
from falchion.operators.workspace import AllocationRequirement, Workspace

_FLOATS = ("bfloat16", "float16", "float32")
_INSTRUCTIONS = {each.ptx_name: each for each in (AmpereMma, HopperWgmma)}


@register_provider("falchion")
class FalchionProvider(Provider):
    """Falchion's own operators: those that the plain functions choose among."""


class _CompiledFunction(Sequence[str]):
    """An artifact's `compiled_obj`: it runs the operator on bare tensors, and lists the names of its kernels."""

    def __init__(self, operator: Operator, target: TargetSm | None, kernels: Iterable[str], binder: Binder) -> None:
        self._artifact = CompiledArtifact((), operator, target)
        self._kernels = tuple(kernels)
        self._names, self._bind = binder

    def __call__(self, *values: Any) -> None:
        if self._names[len(values) :] == ["stream"]:
            values = *values, None
        if len(values) != len(self._names):
            raise TypeError(f"compiled_obj takes {', '.join(self._names)}, but is given {len(values)} arguments")
        named = dict(zip(self._names, values, strict=True))
        stream = named.pop("stream")
        self._artifact.operator_obj.run(self._bind(named), self._artifact, stream, assume_supported_args=True)

    def __getitem__(self, index: Any) -> Any:
        return self._kernels[index]

    def __len__(self) -> int:
        return len(self._kernels)


class _NativeOperator(Operator, ABC):
    supported_args_type: ClassVar[type[NativeArguments]]
    _OPERANDS: ClassVar[type[MirroredOperands]]

    def __init__(
        self,
        index: int,
        entry: Any,
        operands: MirroredOperands,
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
                design=FalchionDesignMetadata(
                    tile_shape=tuple(tile), mma_instruction_type=_INSTRUCTIONS.get(instruction)
                ),
                epilogue=epilogue,
            )
        )
        self._index = index
        self._found_for = found_for

    @classmethod
    def _operands_of(cls, args: NativeArguments) -> MirroredOperands:
        return cls._OPERANDS.from_args(args)

    @classmethod
    def _samples(cls) -> Iterator[NativeArguments]:
        """Arguments of the usual types, for a search that has none."""
        raise NotImplementedError

    @classmethod
    def _generate_operators(
        cls,
        metadata_filter: MetadataFilter | None,
        epilogue_args: EpilogueArguments | None = None,
        target_sm: TargetSm | None = None,
        args: RuntimeArguments | None = None,
    ) -> list[Operator]:
        entries = list(native.operators(cls.supported_args_type._OPERATION))

        def bound_to(call: NativeArguments, indices: Iterable[int]) -> list[Operator]:
            operands, fused = cls._operands_of(call), getattr(call, "epilogue", None)
            epilogue = fused and EpilogueMetadata(fused)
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
        return [operator for operator in operators if not metadata_filter or metadata_filter(operator.metadata)]

    def _supports(self, args: NativeArguments, target_sm: TargetSm | None = None) -> Status:
        try:
            obstacle = native.operator_obstacle(self._index, target_sm and target_sm.cc, *args._flat())
        except (TypeError, ValueError) as error:
            return Status.fail(error)
        return Status.fail(obstacle) if obstacle else Status.success()

    def _compile(self, args: NativeArguments, target_sm: TargetSm | None = None) -> CompiledArtifact:
        targets = self.metadata.supported_targets
        target = target_sm or (self._found_for or _target_of(args._anchor) or targets[0] if targets else None)
        # The kernels follow the arguments, so these need not have the types that the operator was found for.
        status = self.metadata.supports(None if isinstance(args, self.supported_args_type) else args, target_sm=target)
        self._require(status and self._supports(args, target))
        kernels = native.compile_operator(self._index, target.cc, *args._flat()) if target else []
        return CompiledArtifact(_CompiledFunction(self, target, kernels, args._binder()), self, target)

    def _artifact_for(self, args: RuntimeArguments) -> CompiledArtifact:
        return CompiledArtifact((), self, None)  # running compiles just what it launches

    def _get_workspace_size(self, args: NativeArguments) -> AllocationRequirement:
        targets = self.metadata.supported_targets
        self._require(self.supports(args, targets[0] if targets else None))
        return AllocationRequirement(native.operator_workspace_bytes(self._index, *args._flat()))

    def _run(
        self, args: NativeArguments, compiled_artifact: CompiledArtifact, stream: Any, workspace: Workspace | None
    ) -> None:
        exporter = Exporter(args._OPERATION)
        flat = args._OPERATION, *args._export(exporter)
        results = list(exporter.written)
        given: object
        if workspace and isinstance(workspace.data, int):
            size = native.operator_workspace_bytes(self._index, *flat)
            given = workspace.data, "uint8", (size,), (1,), args._anchor._gpu
        else:
            given = exporter.tensor("workspace", workspace and workspace.data, True)
        if exporter.saw_fake:
            raise ValueError(f"{args._OPERATION}: fake tensors have no memory, so they can be compiled for but not run")
        built = compiled_artifact.compiled_for
        present = built and _target_of(args._anchor)
        if built and present and built.cc != present.cc and not built.is_portable_to(present):
            raise ValueError(f"{args._OPERATION}: the artifact is for {built}, but the GPU is {present}")

        handle = handle_of("run", stream)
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
        pairs += [(a, q) for q in _quantized() for a in (_dense("bfloat16"), _dense("float16"))]
        pairs += [(q, q) for q in _quantized() if not FORMATS[q.format].is_integer]
        for (a, b), out in itertools.product(pairs, _FLOATS):
            yield GemmArguments(a, b, _dense(out), "float32")
        for dtype in ("int8", "uint8"):
            yield GemmArguments(_dense(dtype), _dense(dtype), _dense("int32"), "int32")


@FalchionProvider.register
class _GroupedGemm(_NativeOperator):
    supported_args_type = IndexPtrGroupedGemmArguments

    @classmethod
    def _operands_of(cls, args: Any) -> MirroredOperands:
        kind = GroupedGemmOperandsMetadata if args.offsets_along == "m" else IndexPtrGroupedGemmOperandsMetadata
        return kind.from_args(args)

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
