"""vLLM's features: its compiler, LoRA, reloading, sleep and batch invariance."""

import json
import os

import pytest
import torch
from engines import HAS_GPU, PROMPT, Engine, forked, start_fork
from layouts import TOLERANCE, Checkpoint
from safetensors.torch import save_file

# On a GPU these tests run as vLLM does by default, compiled and in CUDA graphs.
GRAPHS = {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [1, 16]}} if HAS_GPU else {}
COMPILED = GRAPHS or {"enforce_eager": False, "compilation_config": {"cudagraph_mode": "NONE"}}


def run_compiled(checkpoint, settings=None):
    """The error, the widths of the products' results, and whether vLLM's cache had the graph."""
    from falchion._backends.torch import operators

    widths, allocate = set(), operators.plain_result
    operators.plain_result = lambda x, bias, width: widths.add(width) or allocate(x, bias, width)
    engine = Engine(checkpoint.folder, settings, **COMPILED)
    logprobs = engine.logprobs()
    return checkpoint.error(logprobs), widths, engine.modules()["model"].was_aot_compile_fn_loaded_from_disk


def test_the_compiler_fuses_the_activation_and_keeps_settings_apart(tmp_path):
    checkpoint = start_fork(
        Checkpoint, tmp_path, "llama", "compressed nvfp4", num_hidden_layers=1, intermediate_size=192
    )()
    for settings, width, is_cached in (
        (None, 192, False),
        (None, 192, True),
        ({"fuse_activation": False}, 384, False),
    ):
        error, *rest = start_fork(run_compiled, checkpoint, settings)()
        assert error < TOLERANCE
        assert rest == [{1024, 256, width}, is_cached]  # of qkv, of o and down, and of gate and up


@pytest.mark.parametrize(("model", "layout"), [("qwen3_moe", "modelopt nvfp4"), ("llama", "nvfp4")])
@forked
def test_weights_reload_in_place(model, layout, tmp_path):
    first, second = (Checkpoint(tmp_path / str(seed), model, layout, seed) for seed in (0, 1))
    engine = Engine(first.folder, **GRAPHS)

    def addresses():
        return {name: each.data_ptr() for name, each in engine.modules()[""].named_parameters()}

    before, logprobs = addresses(), engine.logprobs()
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second.folder)})
    assert second.error(engine.logprobs()) < TOLERANCE
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(first.folder)})
    assert torch.equal(engine.logprobs(), logprobs)
    assert addresses() == before


@forked
def test_lora(tmp_path):
    from vllm.lora.request import LoRARequest

    checkpoint = Checkpoint(tmp_path, "llama", "compressed nvfp4", num_hidden_layers=1)
    merged, adapter, random = checkpoint.reference(), {}, torch.Generator().manual_seed(0)
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    for name, layer in merged.named_modules():
        if name.endswith(tuple(targets)):
            b, a = (torch.randn(size, 8, generator=random) * 0.1 for size in layer.weight.shape)
            layer.weight.data += b @ a.T
            adapter |= {f"base_model.model.{name}.lora_{x}.weight": w.contiguous() for x, w in (("A", a.T), ("B", b))}
    save_file(adapter, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": targets}))

    dtype = "bfloat16" if HAS_GPU else "float16"  # Triton's interpreter cannot multiply BF16
    engine = Engine(checkpoint.folder, dtype=dtype, enable_lora=True, max_lora_rank=8, **GRAPHS)
    assert "swiglu" not in engine.log[0]
    adapted = engine.logprobs(lora_request=LoRARequest("adapter", 1, str(tmp_path)))
    assert checkpoint.error(adapted, merged) < TOLERANCE < checkpoint.error(adapted)
    assert checkpoint.error(engine.logprobs()) < TOLERANCE


@pytest.mark.gpu
@forked
def test_sleep_and_wake(tmp_path):
    engine = Engine(Checkpoint(tmp_path, "qwen3_moe", "compressed nvfp4").folder, enable_sleep_mode=True, **GRAPHS)
    logprobs = engine.logprobs()
    engine.llm.sleep(level=1)
    engine.llm.wake_up()
    assert torch.equal(engine.logprobs(), logprobs)
    engine.llm.sleep(level=2)  # which discards the weights
    engine.llm.wake_up()
    engine.llm.collective_rpc("reload_weights")
    assert torch.equal(engine.logprobs(), logprobs)


@pytest.mark.gpu
@forked
def test_batch_invariance(tmp_path):
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    checkpoint = Checkpoint(tmp_path, "qwen3_moe", "compressed nvfp4 a4", intermediate_size=4096)
    engine = Engine(checkpoint.folder, max_num_batched_tokens=256, **GRAPHS)
    alone = engine.logprobs()
    assert checkpoint.error(alone) < TOLERANCE
    assert torch.equal(engine.logprobs([PROMPT * 5, PROMPT, PROMPT[::-1] * 4])[1], alone[0])
