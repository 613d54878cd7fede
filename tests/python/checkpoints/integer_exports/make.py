"""Writes the checkpoints beside this file with their producers' own code, on the CPU.

Each has a `digests.json`, with a hash of every weight as its producer dequantizes it. They are kept because the
producers need releases of transformers that exclude each other. To write some again, install one set of packages and
run `python tests/python/checkpoints/integer_exports/make.py PRODUCER`:

    autogptq, autoawq   auto-gptq 0.7.1, autoawq 0.2.9, transformers 4.51.3
    compressed          compressed-tensors 0.13.0, transformers 5.17.0
    gptqmodel           gptqmodel 7.7.0, transformers 5.27.1
"""

import hashlib
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

HERE = Path(__file__).parent
SIZES = {
    "num_hidden_layers": 1,
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "max_position_embeddings": 128,
}
# Every token takes both experts, since rounding may change which of them comes first.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
TOKENS = torch.randint(3, 128, (8, 64), generator=torch.Generator().manual_seed(0))


def dense_model(kind, dtype=torch.float16, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | (EXPERTS if kind == "qwen3_moe" else {}) | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.config.architectures = [type(model).__name__]
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * 0.1 + (parameter.ndim == 1)
    return model.to(dtype).eval()


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def finish(folder, weights):
    def digest(weight):
        return hashlib.sha256((weight.detach().float() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]

    for file in folder.iterdir():
        if file.suffix != ".safetensors" and file.name != "config.json":
            file.unlink()
    digests = {f"{name}.weight": digest(weight) for name, weight in weights.items()}
    (folder / "digests.json").write_text(json.dumps(digests, indent=0) + "\n")


def autogptq(name, kind, **options):
    """Its loop over the layers needs a GPU. The solver, the packer and the saver do not."""
    from auto_gptq import BaseQuantizeConfig
    from auto_gptq.modeling import BaseGPTQForCausalLM
    from auto_gptq.modeling._utils import pack_model
    from auto_gptq.quantization import GPTQ

    torch.cuda.synchronize = lambda: None
    model, config = dense_model(kind), BaseQuantizeConfig(**options)
    solvers = {name: GPTQ(module) for name, module in projections(model).items()}
    for solver in solvers.values():
        solver.quantizer.configure(config.bits, perchannel=True, sym=config.sym)
        solver.layer.register_forward_hook(lambda _, x, y, solver=solver: solver.add_batch(x[0].data, y.data))
    model(TOKENS)
    solved = {
        name: (solver.quantizer, *solver.fasterquant(group_size=config.group_size, actorder=config.desc_act))
        for name, solver in solvers.items()
    }
    pack_model(model, solved, config.bits, config.group_size, use_cuda_fp16=False, desc_act=config.desc_act)
    BaseGPTQForCausalLM(model, True, config).save_quantized(str(HERE / name))
    layers = projections(model).items()
    finish(HERE / name, {name: layer(torch.eye(layer.infeatures).half()).T for name, layer in layers})


def autoawq(name, kind, **options):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    with tempfile.TemporaryDirectory() as dense:
        dense_model(kind).save_pretrained(dense)
        model = AutoAWQForCausalLM.from_pretrained(dense, device_map="cpu")
        model.quantize(None, options, calib_data=TOKENS.tolist(), max_calib_seq_len=64, apply_clip=False)
    model.save_quantized(str(HERE / name))
    layers = projections(model.model).items()
    finish(HERE / name, {name: dequantize_gemm(m.qweight, m.qzeros, m.scales, 4, m.group_size).T for name, m in layers})


def compressed(name, kind, **weights):
    """With activation ordering by group, which later releases neither write nor read. Any order serves for one."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor, PackedQuantizationCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model, arguments = dense_model(kind, torch.bfloat16), ct.QuantizationArgs(**weights)
    groups = {"group_0": ct.QuantizationScheme(targets=["Linear"], weights=arguments)}
    config = ct.QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*mlp.gate$"])
    ct.apply_quantization_config(model, config)
    for layer, module in projections(model).items():
        reader = layer.replace("up_proj", "gate_proj").replace("k_proj", "q_proj").replace("v_proj", "q_proj")
        order = torch.randperm(module.in_features, generator=torch.Generator().manual_seed(sum(reader.encode())))
        blocks = module.weight.data[:, order].unflatten(1, (-1, arguments.group_size))
        module.weight_scale.data, module.weight_zero_point.data = calculate_qparams(*blocks.aminmax(dim=2), arguments)
        module.weight_g_idx.data = (order.argsort() // arguments.group_size).int()
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(HERE / name)
    compressor.update_config(HERE / name)
    decompress = partial(PackedQuantizationCompressor().decompress_weight, quantization_args=arguments)
    finish(HERE / name, {name: decompress(module.state_dict()) for name, module in projections(model).items()})


def gptqmodel(name, kind, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from tokenizers import Tokenizer, models

    with tempfile.TemporaryDirectory() as dense:
        model = dense_model(kind, hidden_size=128, intermediate_size=128)
        for module in projections(model).values():
            module.weight.data[1::5] = module.weight.data[1::5].abs() + 0.1  # whose zero points are 0
        model.save_pretrained(dense)
        words = Tokenizer(models.WordLevel({str(word): word for word in range(128)}, "0"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
        tokenizer.save_pretrained(dense)
        config = QuantizeConfig(device="cpu", offload_to_disk=False, **options)
        model = GPTQModel.load(dense, config, dtype=torch.float16)
        model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in TOKENS.tolist()])
        model.save(str(HERE / name))
    model = GPTQModel.load(str(HERE / name), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    layers = projections(model.model).items()
    finish(HERE / name, {name: layer.dequantize_weight().T for name, layer in layers if hasattr(layer, "qweight")})


EXPORTS = {
    "autogptq_symmetric": ("qwen3_moe", {"bits": 4, "group_size": 32, "desc_act": False}),
    "autogptq_act_order": ("qwen3_moe", {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}),
    "autogptq_8_bits": ("llama", {"bits": 8, "group_size": -1, "desc_act": True}),
    "autoawq": ("qwen3_moe", {"w_bit": 4, "q_group_size": 32, "modules_to_not_convert": ["mlp.gate"]}),
    "compressed_act_order": ("llama", {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}),
    "gptqmodel_v1": (
        "llama",
        {"sym": False, "group_size": 64, "dynamic": {r"+:.*o_proj": {"bits": 8, "group_size": 128}, r"-:.*down": {}}},
    ),
    "gptqmodel_v2": ("llama", {"sym": False, "group_size": 64, "format": "gptq_v2", "desc_act": True}),
}

if __name__ == "__main__":
    for export, (model_type, settings) in EXPORTS.items():
        if (producer := export.partition("_")[0]) in sys.argv[1:]:
            shutil.rmtree(HERE / export, ignore_errors=True)
            with torch.no_grad():
                globals()[producer](export, model_type, **settings)
