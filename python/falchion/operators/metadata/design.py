"""How an operator works, which changes its speed and not its result."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from falchion.operators.arch import TargetSm
from falchion.operators.arguments import PerformanceControls, RuntimeArguments
from falchion.operators.mma import MmaInstruction
from falchion.operators.status import Status

__all__ = [
    "BLASDesignMetadata",
    "CLCDynamicPersistentTileSchedulerMetadata",
    "DesignMetadata",
    "FalchionDesignMetadata",
    "Sm100DesignMetadata",
    "StaticPersistentTileSchedulerMetadata",
    "TileSchedulerMetadata",
]


@dataclass
class DesignMetadata:
    def supports(self, args: RuntimeArguments) -> Status:
        """Whether the operator honours `args.performance`. Override it for one that has controls."""
        if args.performance is None or type(args.performance) is PerformanceControls:
            return Status.success()
        return Status.fail(f"it has no performance controls, but is given {type(args.performance).__name__}")


@dataclass(kw_only=True)
class BLASDesignMetadata(DesignMetadata):
    mma_instruction_type: type[MmaInstruction] | None
    tile_shape: tuple[int, ...]
    """One CTA's share of (M, N, K)."""

    cluster_shape: tuple[int, ...]
    num_smem_stages: int | None = None
    """None if the operator chooses."""

    def __post_init__(self) -> None:
        _shape_status("tile_shape", self.tile_shape).raise_on_error()
        _shape_status("cluster_shape", self.cluster_shape).raise_on_error()


@dataclass(kw_only=True)
class FalchionDesignMetadata(BLASDesignMetadata):
    """That of Falchion's own operators, which plan the step along K, the stages and any cluster for each call.

    So `tile_shape` is (M, N) alone. It is zeros, and the instruction is None, where no tensor core is used.
    """

    cluster_shape: tuple[int, ...] = (1, 1, 1)

    def __post_init__(self) -> None:
        pass


@dataclass(frozen=True)
class TileSchedulerMetadata(ABC):
    @classmethod
    @abstractmethod
    def supported_targets(cls, design: object = None, operands: object = None) -> list[TargetSm]: ...


class StaticPersistentTileSchedulerMetadata(TileSchedulerMetadata):
    @classmethod
    def supported_targets(cls, design: object = None, operands: object = None) -> list[TargetSm]:
        return [TargetSm("80")]


class CLCDynamicPersistentTileSchedulerMetadata(TileSchedulerMetadata):
    """Blackwell's cluster launch control."""

    @classmethod
    def supported_targets(cls, design: object = None, operands: object = None) -> list[TargetSm]:
        return [TargetSm(f"{cc}f") for cc in (100, 110, 120)]


@dataclass
class Sm100DesignMetadata(BLASDesignMetadata):
    """For Blackwell operators of your own. A filter that asks for it finds none of Falchion's."""

    use_2cta_mma: bool
    use_tma_store: bool
    tile_scheduler: TileSchedulerMetadata | None = None
    fallback_cluster_shape: tuple[int, ...] | None = None
    """A smaller cluster, for where `cluster_shape` does not fit."""

    max_cluster_size: ClassVar[int] = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if math.prod(self.cluster_shape) > self.max_cluster_size:
            raise ValueError(f"cluster_shape may have {self.max_cluster_size} CTAs, but is {self.cluster_shape}")
        if self.fallback_cluster_shape is not None:
            self.is_valid_fallback_cluster(self.cluster_shape, self.fallback_cluster_shape).raise_on_error()

    def use_fallback_cluster(self) -> bool:
        return self.fallback_cluster_shape is not None

    @classmethod
    def is_valid_fallback_cluster(
        cls, cluster_shape: tuple[int, ...], fallback_cluster_shape: tuple[int, ...]
    ) -> Status:
        if not (status := _shape_status("fallback_cluster_shape", fallback_cluster_shape)):
            return status
        (x, y, z), (small_x, small_y, small_z) = cluster_shape, fallback_cluster_shape
        if x % small_x or y % small_y or z != small_z or (x, y) == (small_x, small_y):
            return Status.fail(
                f"fallback_cluster_shape must be smaller than {cluster_shape}, divide it and be as deep, "
                f"but is {fallback_cluster_shape}"
            )
        return Status.success()


def _shape_status(name: str, shape: tuple[int, ...]) -> Status:
    if len(shape) == 3 and min(shape) > 0:
        return Status.success()
    return Status.fail(f"{name} must have rank 3 and be positive, but is {shape}")
