"""Latent attention, Llama 4 and speculative decoding, on dense models and on what `save_pretrained` writes."""

import copy
import json

import falchion as fc
import falchion.torch as ft
import pytest
import torch
import transformers
from engines import PROMPT, VOCABULARY, Engine, SamplingParams, forked
from falchion.checkpoints._reader import Checkpoint
from falchion.cli import main
from layouts import SIZES, TOLERANCE
from safetensors.torch import load_file, save_file

_SIZES = SIZES | {"num_key_value_heads": 4, "max_position_embeddings": 64}
_MODELS = {
    "llama": {},
    "deepseek_v3": {
        **{"q_lora_rank": 128, "kv_lora_rank": 512, "head_dim": 64, "moe_intermediate_size": 128},
        **{"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "llama4_text": {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size_mlp": 256},
}
_STEPS = 4


def written(folder, kind, format, *, stored):
    """A dense model with the values that are in the folder. If they are not `stored` quantized, MX keeps them."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **_SIZES | _MODELS[kind]), experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        gain = 8 if "embed" in name else 2.5 if "v_proj" in name or "up_proj" in name else 1
        parameter.data.normal_("norm" in name, 0.03 * gain)
    ft.quantize_(model, format)  # the head too
    if not stored:
        for parameter in model.parameters():
            parameter.data = parameter + 0
    model.save_pretrained(folder)
    return model.float().eval()


def engine_for(folder, kind, settings=None, **arguments):
    backend = "FLASH_ATTN_MLA" if kind == "deepseek_v3" else "FLASH_ATTN"
    return Engine(folder, settings, attention_backend=backend, **arguments)


def assert_decodes_as(model, engine):
    """Each step's logprobs: the first are from the prompt's pass, and the rest from the cache."""
    sampling = SamplingParams(temperature=0, max_tokens=_STEPS, logprobs=VOCABULARY, detokenize=False, ignore_eos=True)
    [output] = engine.llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)[0].outputs
    got = torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in output.logprobs])
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT + list(output.token_ids[:-1])])).logits[0, -_STEPS:].log_softmax(-1)
    errors = (got - expected).norm(dim=1) / (expected - expected.mean(1, True)).norm(dim=1)
    assert errors.max() < TOLERANCE


@pytest.mark.parametrize(("format", "stored"), [("nvfp4", True), ("mxfp4", False)])
@pytest.mark.parametrize("kind", ["deepseek_v3", "llama4_text"])
@forked
def test_a_model(kind, format, stored, tmp_path):
    model = written(tmp_path, kind, format, stored=stored)
    engine = engine_for(tmp_path, kind, None if stored else {"format": format})
    assert len(engine.taken()) == {"llama4_text": (10, 11), "deepseek_v3": (11, 14)}[kind][stored]
    assert_decodes_as(model, engine)


@forked
def test_experts_in_fp8_blocks_are_written_in_deepseeks_layout(tmp_path):
    written(tmp_path / "dense", "deepseek_v3", "mxfp8", stored=False)
    assert main(["quantize", str(tmp_path / "dense"), "--format=fp8_128x128", "--device=cpu", f"-o{tmp_path}/fp8"]) == 0
    stored = Checkpoint(tmp_path / "fp8")
    values = {name: stored.load(name) for name in stored.names()}
    values = {name: each if torch.is_tensor(each) else fc.dequantize(each) for name, each in values.items()}
    save_file(values, tmp_path / "dense" / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", dtype=torch.float32, experts_implementation="eager"
    )
    engine = engine_for(tmp_path / "fp8", "deepseek_v3")
    assert len(engine.taken()) == 13
    assert_decodes_as(model, engine)
    with pytest.raises(ValueError, match="transformers misreads matrices with a partial block"):
        type(model).from_pretrained(tmp_path / "fp8")


def add_a_layer_that_predicts(folder):
    """DeepSeek's, as a copy of the last layer between new projections."""
    tensors, last, new = load_file(folder / "model.safetensors"), "model.layers.1.", "model.layers.2."
    tensors |= {name.replace(last, new): each.clone() for name, each in tensors.items() if name.startswith(last)}
    for name in "enorm", "hnorm", "shared_head.norm":
        tensors[f"{new}{name}.weight"] = tensors["model.norm.weight"].clone()
    tensors[f"{new}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    tensors[f"{new}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{new}eh_proj.weight"] = torch.eye(256, 512, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))


def write_an_eagle_head(folder, model):
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = 1
    vars(config).pop("quantization_config", None)
    config.save_pretrained(folder)
    tensors = {name.removeprefix("model."): each + 0 for name, each in model.named_parameters() if "layers.0" in name}
    del tensors["layers.0.input_layernorm.weight"]
    tensors["fc.weight"] = torch.eye(256, 512)
    save_file({name: each.detach().bfloat16() for name, each in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("method", "format", "stored", "draft_layers"),
    [("mtp", "mxfp4", False, 6), ("eagle", "nvfp4", True, 5), ("draft_model", "nvfp4", True, 9)],
)
@forked
def test_speculative_decoding(method, format, stored, draft_layers, tmp_path):
    kind, folder = "deepseek_v3" if method == "mtp" else "llama", tmp_path / "model"
    model = written(folder, kind, format, stored=stored)
    speculation = {"method": method, "num_speculative_tokens": 2}
    if method == "mtp":
        add_a_layer_that_predicts(folder)
    elif method == "eagle":
        write_an_eagle_head(tmp_path / "draft", model)
        speculation |= {"model": str(tmp_path / "draft"), "quantization": "falchion"}
    else:
        speculation |= {"model": str(folder), "quantization": "falchion"}
    engine = engine_for(folder, kind, None if stored else {"format": format}, speculative_config=speculation)
    assert sum(int(line.split()[2]) for line in engine.log[1:]) == draft_layers
    assert_decodes_as(model, engine)
