"""Calls, described. Making arguments checks them, and copies no tensor."""

from falchion.operators.arguments.base import Operand, PerformanceControls, RuntimeArguments
from falchion.operators.arguments.epilogue import EpilogueArguments, Load, Store, Transport
from falchion.operators.arguments.gemm import GemmArguments, GemmProblemSize
from falchion.operators.arguments.grouped_gemm import (
    GroupedGemmArguments,
    IndexPtrGroupedGemmArguments,
    IndexPtrGroupedGemmProblemSize,
)
from falchion.operators.arguments.operand import DenseTensor, ScaledOperand, ScaleMode, ScaleSwizzleMode
from falchion.operators.arguments.rowwise import QuantizeArguments, RmsNormArguments

__all__ = [
    "DenseTensor",
    "EpilogueArguments",
    "GemmArguments",
    "GemmProblemSize",
    "GroupedGemmArguments",
    "IndexPtrGroupedGemmArguments",
    "IndexPtrGroupedGemmProblemSize",
    "Load",
    "Operand",
    "PerformanceControls",
    "QuantizeArguments",
    "RmsNormArguments",
    "RuntimeArguments",
    "ScaleMode",
    "ScaleSwizzleMode",
    "ScaledOperand",
    "Store",
    "Transport",
]
