import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

from falchion._ops.tensors import Tensor
from falchion.operators.arch import TargetSm
from falchion.operators.arguments import EpilogueArguments, RuntimeArguments
from falchion.operators.artifact import CompiledArtifact
from falchion.operators.metadata import OperatorMetadata
from falchion.operators.status import Status
from falchion.operators.workspace import AllocationRequirement, Workspace

__all__ = ["Operator"]

MetadataFilter: TypeAlias = Callable[[OperatorMetadata], bool]


class Operator(ABC):
    """One way to run an operation.

    To add your own, set `supported_args_type`, write `_generate_operators`, `_compile` and `_run`, and register the
    class with a Provider. `_supports`, `_get_workspace_size` and `_initialize_workspace` are optional. A class that
    is only a base for others either leaves `supported_args_type` to them, or lists ABC among its bases.
    """

    supported_args_type: ClassVar[type[RuntimeArguments]]
    designed_for_min_cc: ClassVar[int] = 0
    _provider: ClassVar[type | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if ABC in cls.__bases__ or "generate_operators" in vars(cls):  # no instance of this very class is made
            return
        missing = [name for name in dir(cls) if getattr(getattr(cls, name, None), "__isabstractmethod__", False)]
        if not missing and not hasattr(cls, "supported_args_type"):
            raise TypeError(f"{cls.__name__} is an Operator, so it must set supported_args_type")
        if missing and "supported_args_type" in vars(cls):
            raise TypeError(
                f"{cls.__name__} is an Operator, so it must define {' and '.join(missing)}. "
                "If it is only a base for others, list abc.ABC among its bases"
            )

    def __init__(self, metadata: OperatorMetadata) -> None:
        self._metadata = metadata

    @property
    def metadata(self) -> OperatorMetadata:
        return self._metadata

    def __repr__(self) -> str:
        return f"<Operator {self.metadata.operator_name}>"

    def supports(self, args: RuntimeArguments, target_sm: TargetSm | str | None = None) -> Status:
        """With a `target_sm` the tensors' device does not count."""
        target = TargetSm.ensure(target_sm)
        return self.metadata.supports(args, target_sm=target) and self._supports(args, target)

    def compile(self, args: RuntimeArguments, target_sm: TargetSm | str | None = None) -> CompiledArtifact:
        """The tensors may be fake, and the result serves other sizes."""
        return self._compile(args, TargetSm.ensure(target_sm))

    def run(
        self,
        args: RuntimeArguments,
        compiled_artifact: CompiledArtifact | None = None,
        stream: Any = None,
        workspace: Workspace | Tensor | None = None,
        assume_supported_args: bool = False,
    ) -> None:
        """Queues the work on `stream`, which for PyTorch's tensors is the current one unless told."""
        if not assume_supported_args:
            self._require(self.supports(args))
        if compiled_artifact is None:
            compiled_artifact = self._artifact_for(args)
        elif not isinstance(compiled_artifact, CompiledArtifact):
            raise TypeError(f"run: compiled_artifact must come from compile, but is {type(compiled_artifact).__name__}")
        elif (maker := compiled_artifact.operator_obj.metadata.operator_name) != self.metadata.operator_name:
            raise ValueError(f"run: this is {self.metadata.operator_name}, but the artifact is of {maker}")
        anchor = args._anchor
        if stream is None and anchor and anchor._is_torch and anchor._gpu is not None and not anchor._is_fake:
            stream = sys.modules["torch"].cuda.current_stream(anchor._gpu)
        if not (workspace is None or isinstance(workspace, Workspace)):
            workspace = Workspace(workspace)
        self._run(args, compiled_artifact, stream, workspace)

    def get_workspace_size(self, args: RuntimeArguments) -> AllocationRequirement:
        return self._get_workspace_size(args)

    def initialize_workspace(self, args: RuntimeArguments, workspace: Workspace | Tensor) -> None:
        self._initialize_workspace(args, workspace if isinstance(workspace, Workspace) else Workspace(workspace))

    @classmethod
    def generate_operators(
        cls,
        metadata_filter: MetadataFilter,
        epilogue_args: EpilogueArguments | None = None,
        target_sm: TargetSm | str | None = None,
        args: RuntimeArguments | None = None,
    ) -> Sequence["Operator"]:
        return cls._generate_operators(metadata_filter, epilogue_args, TargetSm.ensure(target_sm), args)

    def _require(self, status: Status) -> None:
        if not status:
            raise ValueError(f"{self.metadata.operator_name} does not support these arguments: {status.error}")

    def _artifact_for(self, args: RuntimeArguments) -> CompiledArtifact:
        return self.compile(args)

    @classmethod
    @abstractmethod
    def _generate_operators(
        cls,
        metadata_filter: MetadataFilter,
        epilogue_args: EpilogueArguments | None = None,
        target_sm: TargetSm | None = None,
        args: RuntimeArguments | None = None,
    ) -> Sequence["Operator"]:
        """The class's operators, the fastest first. Those that fail the filter or the arguments may be left in."""

    @abstractmethod
    def _compile(self, args: Any, target_sm: TargetSm | None = None) -> CompiledArtifact: ...

    @abstractmethod
    def _run(
        self, args: Any, compiled_artifact: CompiledArtifact, stream: Any, workspace: Workspace | None
    ) -> None: ...

    def _supports(self, args: Any, target_sm: TargetSm | None = None) -> Status:
        return Status.success()

    def _get_workspace_size(self, args: Any) -> AllocationRequirement:
        return AllocationRequirement.empty()

    def _initialize_workspace(self, args: Any, workspace: Workspace) -> None:  # noqa: B027
        """Nothing, unless the operator needs its workspace to start in some state."""
