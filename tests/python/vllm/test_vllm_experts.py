"""vLLM's layer of experts with options that the tiny models lack, against plain PyTorch."""

import falchion as fc
import torch
import torch.nn.functional as F
from engines import HAS_GPU, Engine, forked
from layouts import Checkpoint
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.torch_utils import set_default_torch_dtype

EXPERTS, HIDDEN, WIDTH, TOKENS = 3, 96, 80, 9


def clamped(gate, up):
    gate, up = gate.clamp(max=0.5), up.clamp(-0.5, 0.5)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


CASES = [
    ({"activation": "silu", "has_bias": True}, lambda gate, up: F.silu(gate) * up),
    ({"activation": "silu", "apply_router_weight_on_input": True}, lambda gate, up: F.silu(gate) * up),
    ({"activation": "gelu"}, lambda gate, up: F.gelu(gate) * up),
    ({"activation": "gelu_tanh"}, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
    ({"activation": "gelu_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}, lambda gate: F.gelu(gate)),
    ({"activation": "swigluoai_uninterleave", "swiglu_limit": 0.5, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}, clamped),
]


def experts_with(name, **options):
    config = get_quantization_config("falchion")()
    return FusedMoEFactory(EXPERTS, 2, HIDDEN, WIDTH, quant_config=config, prefix=name, **options).routed_experts


def loaded(layer, shard):
    """Gives each expert a random projection, and returns it as a function of the tokens and the expert."""
    stem, shape = ("w2_", (HIDDEN, WIDTH)) if shard == "w2" else ("w13_", (WIDTH, HIDDEN))
    weights = (torch.randn(EXPERTS, *shape) * 0.15).bfloat16()
    biases = torch.randn(EXPERTS, shape[0]).bfloat16() * layer.moe_config.has_bias
    for name, values in ((f"{stem}weight", weights), (f"{stem}bias", biases))[: 1 + layer.moe_config.has_bias]:
        for expert, value in enumerate(values):
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, value, name, shard, expert)
    return lambda x, expert: x @ fc.dequantize(fc.quantize(weights[expert], "nvfp4")).T + biases[expert]


def check(name, options, activate):
    layer = experts_with(name, **options)
    firsts = [loaded(layer, shard) for shard in ("w1", "w3")[: 1 + layer.moe_config.is_act_and_mul]]
    down = loaded(layer, "w2")
    x, weights = torch.randn(TOKENS, HIDDEN).bfloat16(), torch.rand(TOKENS, 2)
    ids = torch.randint(-1, EXPERTS, (TOKENS, 2), dtype=torch.int32)  # -1 is padding
    expected = torch.zeros(TOKENS, HIDDEN)
    for token, choice in (ids >= 0).nonzero().tolist():
        expert, weight = ids[token, choice], weights[token, choice]
        before, after = (weight, 1) if layer.apply_router_weight_on_input else (1, weight)
        expected[token] += after * down(activate(*(f(before * x[token].float(), expert) for f in firsts)), expert)
    assert (layer.forward_modular(x, weights, ids) - expected).norm() < 0.01 * expected.norm(), options


@forked
def test_activations_biases_and_weights_on_the_input(tmp_path):
    engine = Engine(Checkpoint(tmp_path, "qwen3_moe", "nvfp4").folder)
    with set_current_vllm_config(engine.llm.llm_engine.vllm_config), torch.device("cuda" if HAS_GPU else "cpu"):
        for index, (options, activate) in enumerate(CASES):
            check(f"case{index}.experts", options | {"params_dtype": torch.bfloat16}, activate)
        with set_default_torch_dtype(torch.bfloat16):
            limited = experts_with("limited.experts", swiglu_limit=10.0)
    assert type(limited.quant_method).__name__ == "UnquantizedFusedMoEMethod"
