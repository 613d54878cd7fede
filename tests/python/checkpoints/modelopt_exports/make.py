"""Writes the checkpoints beside this file with nvidia-modelopt 0.49, which needs no GPU for it.

They are kept because ModelOpt is slow to import and patches transformers. To write them again, install it and run
`PYTHONPATH=tests/python python tests/python/checkpoints/modelopt_exports/make.py`.
"""

import copy
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from checkpoint_files import small_model
from modelopt.torch.export import export_hf_checkpoint

NARROW = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16}


def mixed(**recipes):
    """Each recipe's quantizers, on one projection alone."""
    rules = [{"quantizer_name": "*", "enable": False}]
    for layer, recipe in recipes.items():
        for rule in recipe["quant_cfg"]:
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                rules.append({**copy.deepcopy(rule), "quantizer_name": f"*{layer}.{rule['quantizer_name'][1:]}"})
    return {"quant_cfg": rules, "algorithm": "max"}


def export(name, recipe, **sizes):
    model = small_model(architectures=["LlamaForCausalLM"], **sizes)
    mtq.quantize(model, recipe, lambda model: model(torch.arange(16)[None]))
    folder = Path(__file__).parent / name
    export_hf_checkpoint(model, export_dir=folder)
    (folder / "generation_config.json").unlink()


export("nvfp4", mtq.NVFP4_DEFAULT_CFG, **NARROW)
export(
    "fp8_tensor",
    mtq.utils.update_quant_cfg_with_kv_cache_quant(copy.deepcopy(mtq.FP8_DEFAULT_CFG), mtq.FP8_KV_CFG["quant_cfg"]),
    **NARROW,
)
export("mxfp4", mtq.MXFP4_DEFAULT_CFG, **NARROW)
export(
    "mixed",
    mixed(
        q_proj=mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        k_proj=mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        v_proj=mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        o_proj=mtq.MXFP8_DEFAULT_CFG,
        gate_proj=mtq.NVFP4_DEFAULT_CFG,
        up_proj=mtq.NVFP4_DEFAULT_CFG,
        down_proj=mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    ),
    head_dim=16,
)
