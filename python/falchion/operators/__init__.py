"""CUTLASS's Operator API: describe a call with arguments, find the operators that support it, and run one."""

from falchion.operators import metadata, utils, workspace
from falchion.operators._arch import ArchPortability, TargetSm
from falchion.operators._arguments import (
    GemmArguments,
    GemmProblemSize,
    GroupedGemmArguments,
    QuantizeArguments,
    RmsNormArguments,
    RuntimeArguments,
)
from falchion.operators._builtin import FalchionProvider
from falchion.operators._discovery import (
    Manifest,
    Provider,
    available_providers,
    explain,
    get_operators,
    register_provider,
)
from falchion.operators._epilogue import EpilogueArguments, Load, Store, Transport
from falchion.operators._operands import DenseTensor, Operand, ScaledOperand, ScaleMode, ScaleSwizzleMode
from falchion.operators._operator import CompiledArtifact, Operator
from falchion.operators._options import GlobalOptions
from falchion.operators._status import Status
from falchion.operators.metadata import OperatorMetadata

__all__ = [
    "ArchPortability",
    "CompiledArtifact",
    "DenseTensor",
    "EpilogueArguments",
    "FalchionProvider",
    "GemmArguments",
    "GemmProblemSize",
    "GlobalOptions",
    "GroupedGemmArguments",
    "Load",
    "Manifest",
    "Operand",
    "Operator",
    "OperatorMetadata",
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
    "Transport",
    "available_providers",
    "explain",
    "get_operators",
    "metadata",
    "register_provider",
    "utils",
    "workspace",
]
