"""Arguments, metadata, operators and heuristics of one's own."""

import abc
from dataclasses import dataclass

import falchion as fc
import falchion.operators as ops
import pytest
import torch
from falchion.operators import metadata, mma
from falchion.operators.metadata import DenseTensorConstraints as Dense
from operands import E4M3, E8M0, FP16, FP32

METHODS = {"_generate_operators": classmethod(lambda cls, *_: []), "_compile": print, "_run": print}
TILE = {"mma_instruction_type": mma.AmpereMma, "tile_shape": (32, 32, 1), "cluster_shape": (1, 1, 1)}


def gemm(**options):
    return ops.GemmArguments(*(torch.ones(8, 8, dtype=FP16) for _ in range(3)), FP32, **options)


@pytest.mark.parametrize("absent", [*METHODS, "supported_args_type"])
def test_an_incomplete_operator_is_refused_where_it_is_defined(absent):
    members = {**METHODS, "supported_args_type": ops.GemmArguments}
    member = members.pop(absent)
    with pytest.raises(TypeError, match=f"Partial is an Operator, so it must (define|set) {absent}"):
        type("Partial", (ops.Operator,), members)
    base = type("Base", (ops.Operator, abc.ABC), members)
    assert type("Whole", (base,), {absent: member}).generate_operators(None) == []


def test_the_fields_of_ones_own_arguments_are_converted():
    @dataclass
    class Fill(ops.RuntimeArguments):
        out: ops.TensorLike
        kind: ops.NumericLike
        value: float = 1.0

    args = Fill(out := torch.ones(3, 2), torch.bfloat16, performance=ops.PerformanceControls())
    assert args.out.runtime_tensor is out and args.out.dtype is fc.Float32 and args.kind is fc.BFloat16
    assert ops.get_operators(args) == []
    with pytest.raises(TypeError, match="Fill: out must be a tensor, but is list"):
        Fill([1.0], FP32)


def test_controls_are_never_ignored():
    @dataclass
    class Clusters(ops.PerformanceControls):
        size: int

    assert ops.get_operators(gemm(performance=ops.PerformanceControls()))
    reasons = ops.explain(gemm(performance=Clusters(2))).values()
    assert set(map(str, reasons)) == {"it has no performance controls, but is given Clusters"}


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (lambda x: x, "supported"),
        (lambda x: x[0], "supported"),
        (lambda x: x.float(), "must be Float16, but is Float32"),
        (lambda x: x.mT, "must have the order (0, 0, 1), but has strides (128, 1, 16)"),
        (lambda x: x[0, 0], "must have the order (0, 0, 1), but has strides (1,)"),
        (lambda x: x[..., :12].contiguous(), "must have strides divisible by 8, but has (96, 12, 1)"),
        (lambda x: x[..., 4:], "must be aligned to 16 bytes"),
    ],
)
def test_constraints_on_a_tensor(view, reason):
    operand = ops.DenseTensor(view(torch.ones(2, 8, 16, dtype=FP16)))
    assert str(Dense(fc.Float16, (0, 0, 1), 8).supports(operand)) == reason


def test_constraints_on_scales_and_on_other_constraints():
    strict, loose = Dense(FP16, (0, 0, 1), 8), Dense(FP16, None, 2)
    assert loose.supports(strict) and not strict.supports(loose) and not strict.supports(Dense(FP16, (0, 1, 0), 8))
    swizzle = ops.ScaleSwizzleMode.Swizzle32x4x4
    wanted = metadata.ScaledOperandConstraints(Dense(E4M3), Dense(E8M0), ops.ScaleMode.Blockwise1x32, swizzle)
    data, scale = torch.ones(128, 128).to(E4M3), torch.ones(512).to(E8M0)
    assert wanted.supports(ops.ScaledOperand(data, scale, (1, 32), swizzle)) and wanted.dtype is fc.Float8E4M3FN
    assert "must have scales in" in str(wanted.supports(ops.ScaledOperand(data, scale, (1, 32))))
    assert "1x1x16" in str(wanted.supports(ops.ScaledOperand(data, scale, (1, 16), swizzle)))
    assert not wanted.supports(ops.DenseTensor(data))

    operands = metadata.GemmOperandsMetadata(A=strict, B=strict, out=loose, accumulator_type=FP32)
    assert operands.supports(gemm()) and operands.supports(operands)
    assert not metadata.GroupedGemmOperandsMetadata(strict, strict, strict, loose, FP32).supports(gemm())


def test_a_design_gives_its_targets():
    assert ops.TargetSm.get_supported_targets(metadata.BLASDesignMetadata(**TILE), None) == [ops.TargetSm("80")]
    blackwell = TILE | {"mma_instruction_type": mma.BlackwellTcgen05Mma, "cluster_shape": (4, 2, 1)}
    scheduler = metadata.CLCDynamicPersistentTileSchedulerMetadata()
    design = metadata.Sm100DesignMetadata(True, True, scheduler, (2, 1, 1), **blackwell)
    assert list(map(str, ops.TargetSm.get_supported_targets(design, None))) == ["100f", "110f"]
    assert design.use_fallback_cluster()
    for fallback in [(4, 2, 1), (3, 1, 1), (2, 1, 2), (2, 1), (0, 1, 1)]:
        with pytest.raises(ValueError, match="fallback_cluster_shape must"):
            metadata.Sm100DesignMetadata(True, True, fallback_cluster_shape=fallback, **blackwell)
    with pytest.raises(ValueError, match="tile_shape must have rank 3"):
        metadata.BLASDesignMetadata(**TILE | {"tile_shape": (32, 32)})


def test_falchions_designs_can_be_filtered_as_cutlasss_are():
    designs = [operator.metadata.design for operator in ops.get_operators(gemm(), target_sm="90a")]
    assert all(isinstance(design, metadata.BLASDesignMetadata) for design in designs)
    assert designs[0].mma_instruction_type is mma.HopperWgmma and designs[-1].mma_instruction_type is mma.AmpereMma
    assert not any(isinstance(design, metadata.Sm100DesignMetadata) for design in designs)


def test_a_heuristic_reorders_a_search(monkeypatch):
    monkeypatch.setitem(ops.available_heuristics, "mine", None)  # so that it is removed afterwards

    @ops.register_heuristic("mine")
    @dataclass
    class Mine(ops.Heuristic):
        reorder: object

        def rank(self, args, operators, *, target_sm=None, limit=None):
            return self.reorder(operators)

    def search(**options):
        return [operator.metadata.operator_name for operator in ops.get_operators(gemm(), target_sm="80", **options)]

    assert search(limit=1) == search()[:1]
    assert search(heuristic=ops.get_heuristic("mine")(reversed), limit=2) == search()[::-1][:2]
    with pytest.raises(RuntimeError, match="Mine repeated an operator, or added one"):
        search(heuristic=Mine(lambda found: found[:1] * 2))
    with pytest.raises(ValueError, match="limit must be a positive integer"):
        search(limit=0)
    with pytest.raises(KeyError, match="none is registered as 'other'"):
        ops.get_heuristic("other")
