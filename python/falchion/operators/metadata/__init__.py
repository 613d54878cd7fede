"""What an operator says of itself, for `metadata_filter` to read."""

from falchion.operators.metadata.base import OperatorMetadata
from falchion.operators.metadata.design import (
    BLASDesignMetadata,
    CLCDynamicPersistentTileSchedulerMetadata,
    DesignMetadata,
    FalchionDesignMetadata,
    Sm100DesignMetadata,
    StaticPersistentTileSchedulerMetadata,
    TileSchedulerMetadata,
)
from falchion.operators.metadata.epilogue import EpilogueMetadata
from falchion.operators.metadata.operand_constraints import (
    DenseTensorConstraints,
    OperandConstraints,
    ScaledOperandConstraints,
)
from falchion.operators.metadata.operands import (
    GemmOperandsMetadata,
    GroupedGemmOperandsMetadata,
    IndexPtrGroupedGemmOperandsMetadata,
    OperandsMetadata,
    QuantizeOperandsMetadata,
    RmsNormOperandsMetadata,
)

__all__ = [
    "BLASDesignMetadata",
    "CLCDynamicPersistentTileSchedulerMetadata",
    "DenseTensorConstraints",
    "DesignMetadata",
    "EpilogueMetadata",
    "FalchionDesignMetadata",
    "GemmOperandsMetadata",
    "GroupedGemmOperandsMetadata",
    "IndexPtrGroupedGemmOperandsMetadata",
    "OperandConstraints",
    "OperandsMetadata",
    "OperatorMetadata",
    "QuantizeOperandsMetadata",
    "RmsNormOperandsMetadata",
    "ScaledOperandConstraints",
    "Sm100DesignMetadata",
    "StaticPersistentTileSchedulerMetadata",
    "TileSchedulerMetadata",
]
