"""Two ranks."""

from types import SimpleNamespace

import pytest
import torch
from engines import HAS_GPU, Engine, forked
from falchion.vllm._shards import check_shards
from layouts import TOLERANCE, Checkpoint

pytestmark = pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs, or none")

TENSOR = {"tensor_parallel_size": 2}
CASES = {
    "shards of 80 and 360, quantized as they load": (
        "qwen3_moe",
        "nvfp4",
        {"intermediate_size": 720, "moe_intermediate_size": 160, "ranks": 2},
        TENSOR,
    ),
    "experts' shards that cut NVFP4's blocks": (
        "qwen3_moe",
        "modelopt nvfp4",
        {"intermediate_size": 160, "moe_intermediate_size": 720},
        TENSOR,
    ),
    "experts' shards that cut FP8's blocks": ("qwen3_moe", "fp8 blocks", {"moe_intermediate_size": 384}, TENSOR),
    "gpt-oss in shards of 80": ("gpt_oss", "gpt-oss", {"intermediate_size": 160}, TENSOR),
    "expert parallelism": ("glm4_moe", "compressed nvfp4", {}, TENSOR | {"enable_expert_parallel": True}),
    "a pipeline": ("qwen3_moe", "compressed mxfp4", {"mlp_only_layers": []}, {"pipeline_parallel_size": 2}),
}


@pytest.mark.parametrize("case", CASES)
@forked
def test_two_ranks(case, tmp_path):
    model, layout, sizes, arguments = CASES[case]
    checkpoint = Checkpoint(tmp_path, model, layout, **sizes)
    engine = Engine(checkpoint.folder, **arguments)
    try:
        assert any("experts" in name for name in engine.taken())
        assert checkpoint.error(engine.logprobs()) < TOLERANCE
    finally:
        engine.llm.llm_engine.engine_core.shutdown()


@pytest.mark.parametrize(
    ("format", "k", "widths", "message"),
    [
        ("nvfp4", 360, [2880], "2880 columns into shards of 360, .* blocks of 16.* are 1, 2, 3, 4, 5, 6, 9, 10, 12,"),
        ("mxfp4", 360, [2880], "blocks of 32.* are 1, 2, 3, 5, 6, 9, 10, 15,"),
        ("fp8_128x128", 2880, [80, 80], "640 rows into shards of 80, .* are 1, 5$"),
    ],
)
def test_a_dense_shard_that_cuts_a_stored_block_names_the_sizes_that_work(format, k, widths, message):
    layer = SimpleNamespace(tp_size=8, input_size=2880, input_size_per_partition=k, output_partition_sizes=widths)
    layer.output_size = sum(widths) * (8 if k == 2880 else 1)
    assert check_shards(layer, "layer", "fp8_row") is None
    with pytest.raises(ValueError, match=message):
        check_shards(layer, "layer", format)
