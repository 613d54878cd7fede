"""CUTLASS's Operator API: describe a call with arguments, find the operators that support it, and run one."""

from falchion.operators import fusion, metadata, mma, providers, utils, workspace
from falchion.operators.arch import ArchPortability, TargetSm
from falchion.operators.arguments import (
    DenseTensor,
    EpilogueArguments,
    GemmArguments,
    GemmProblemSize,
    GroupedGemmArguments,
    IndexPtrGroupedGemmArguments,
    Load,
    Operand,
    PerformanceControls,
    QuantizeArguments,
    RmsNormArguments,
    RuntimeArguments,
    ScaledOperand,
    ScaleMode,
    ScaleSwizzleMode,
    Store,
    Transport,
)
from falchion.operators.artifact import CompiledArtifact
from falchion.operators.base import Operator
from falchion.operators.config import GlobalOptions
from falchion.operators.heuristics import Heuristic, available_heuristics, get_heuristic, register_heuristic
from falchion.operators.manifest import Manifest, explain, get_operators
from falchion.operators.metadata import OperatorMetadata
from falchion.operators.providers import (
    CuTeDSLProvider,
    FalchionProvider,
    Provider,
    available_providers,
    register_provider,
)
from falchion.operators.status import Status
from falchion.operators.typing import NumericLike, TensorLike

__all__ = [
    "ArchPortability",
    "CompiledArtifact",
    "CuTeDSLProvider",
    "DenseTensor",
    "EpilogueArguments",
    "FalchionProvider",
    "GemmArguments",
    "GemmProblemSize",
    "GlobalOptions",
    "GroupedGemmArguments",
    "Heuristic",
    "IndexPtrGroupedGemmArguments",
    "Load",
    "Manifest",
    "NumericLike",
    "Operand",
    "Operator",
    "OperatorMetadata",
    "PerformanceControls",
    "Provider",
    "QuantizeArguments",
    "RmsNormArguments",
    "RuntimeArguments",
    "ScaleMode",
    "ScaleSwizzleMode",
    "ScaledOperand",
    "Status",
    "Store",
    "TargetSm",
    "TensorLike",
    "Transport",
    "available_heuristics",
    "available_providers",
    "explain",
    "fusion",
    "get_heuristic",
    "get_operators",
    "metadata",
    "mma",
    "providers",
    "register_heuristic",
    "register_provider",
    "utils",
    "workspace",
]
