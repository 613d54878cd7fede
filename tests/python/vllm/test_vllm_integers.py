"""GPTQ, AWQ and compressed-tensors' integers, in files that their producers wrote."""

import pytest
import torch
from engines import HAS_GPU, Engine, forked
from falchion.cli import main
from layouts import TOLERANCE, Checkpoint, Export
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16 as wNa16

two_ranks = pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs, or none")
TENSOR = {"tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("export", "layers", "arguments"),
    [
        ("gptqmodel_v1", 3, {}),
        pytest.param("compressed_act_order", 4, TENSOR, marks=two_ranks),
        pytest.param("autoawq", 3, TENSOR, marks=two_ranks),  # experts of 96 columns, in shards of 64
    ],
)
@forked
def test_an_export_runs_with_its_own_values(export, layers, arguments, tmp_path):
    checkpoint = Export(tmp_path, export)
    engine = Engine(checkpoint.folder, **arguments)
    try:
        assert len(engine.taken()) == layers
        assert checkpoint.error(engine.logprobs()) < TOLERANCE
    finally:
        engine.llm.llm_engine.engine_core.shutdown()


def reload(engine, folder):
    engine.llm.llm_engine.vllm_config.load_config.load_format = "auto"
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def gate_up(stored, **settings):
    config = get_quantization_config("falchion").from_config(stored | settings)
    return MergedColumnParallelLinear(128, [64, 64], params_dtype=torch.float16, quant_config=config, prefix="x")


@forked
def test_act_order_reloads_and_what_cannot_run_is_refused(tmp_path):
    checkpoint = Export(tmp_path, "autogptq_act_order")
    engine = Engine(checkpoint.folder, load_format="dummy")
    assert len(engine.taken()) == 3
    reload(engine, checkpoint.folder)
    assert checkpoint.error(engine.logprobs()) < TOLERANCE

    gptq = {"quant_method": "gptq", "bits": 8, "group_size": 32, "desc_act": False, "sym": True}
    with set_current_vllm_config(engine.llm.llm_engine.vllm_config):
        assert type(gate_up(gptq).quant_method).__name__ == "AutoGPTQLinearMethod"
        for settings, cause in (({"sym": False}, "zero points"), ({"desc_act": True}, "act-order")):
            with pytest.raises(ValueError, match=f"x has {cause}, .* stored as 8-bit GPTQ in groups of 32"):
                gate_up(gptq, **settings)
        for shards, cause in (([0], "differs between the projections"), ([0, 1], "is no permutation of whole groups")):
            layer = gate_up(gptq, bits=4, desc_act=True)
            for shard in shards:
                layer.g_idx.weight_loader(layer.g_idx, torch.zeros(128, dtype=torch.int32), shard)
            with pytest.raises(ValueError, match=f"the g_idx of x {cause}"):
                layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.parametrize("way", ["as it loads", "by the command", "for vLLM alone"])
@forked
def test_a_dense_checkpoint_is_quantized(way, tmp_path):
    checkpoint, stored = Checkpoint(tmp_path, "llama", "int4_1x128", num_hidden_layers=1), tmp_path / "stored"
    assert main(["quantize", str(checkpoint.folder), "--format", "int4_1x128", "-o", str(stored)]) == 0
    if way == "as it loads":
        engine = Engine(checkpoint.folder, {"format": "int4_1x128"})
    elif way == "by the command":
        engine = Engine(stored, load_format="dummy")
        reload(engine, stored)
    else:
        if not HAS_GPU:  # its scheme can also dequantize, where it has no kernel
            wNa16.CompressedTensorsWNA16.use_batch_invariant = property(lambda _: True, lambda *_: None)
            wNa16.choose_mp_linear_kernel, wNa16.matmul_batch_invariant = lambda _: None, torch.matmul
        engine = Engine(stored, quantization=None)
    assert len(engine.taken()) == (0 if way == "for vLLM alone" else 4)
    assert checkpoint.error(engine.logprobs()) < TOLERANCE
