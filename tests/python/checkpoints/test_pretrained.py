"""from_pretrained gives the logits that transformers does with the same values in dense weights."""

import re
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor

import falchion as fc
import pytest
import torch
import transformers
from checkpoint_files import same_bytes
from falchion._ops.kernel_set import KernelSet
from falchion.checkpoints._reader import Checkpoint
from falchion.cli import main
from falchion.torch import Experts, Linear, RMSNorm, from_pretrained
from falchion.torch._model_kernels import add_model
from safetensors.torch import save_model
from tiny_models import KINDS, build, edited, error, logits, plain_logits, round_trip, write

EXPERT = "model.layers.1.mlp.experts.2"
CLOSE = 1e-3  # quantizing these models moves their logits by 0.05 or more


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: write(kind, tmp_path_factory.mktemp(kind)) for kind in KINDS}


@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize("kind", KINDS)
def test_architectures(kind, format, folders, device, tmp_path):
    model = from_pretrained(folders[kind], format, device=device)
    plain = edited(folders[kind], tmp_path / "plain", round_trip(format)) if format else folders[kind]
    assert error(logits(model), plain_logits(plain)) < CLOSE
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert isinstance(model.model.layers[0].self_attn.q_proj, Linear if format else torch.nn.Linear)
    assert isinstance(model.model.norm, RMSNorm)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (kind == "llama")
    assert model.generation_config.top_k == 7 and not model.training


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8_128x128", "fp8_row", "fp8_tensor"])
def test_experts_keep_the_values_that_were_stored(format, folders, device, tmp_path):
    assert main(["quantize", str(folders["qwen3_moe"]), "--format", format, "-o", str(tmp_path / "q")]) == 0
    checkpoint = Checkpoint(tmp_path / "q")
    stored = {name: checkpoint.load(name) for name in checkpoint.names()}
    values = {name: fc.dequantize(q) for name, q in stored.items() if isinstance(q, fc.QuantizedTensor)}
    model = from_pretrained(tmp_path / "q", device=device)
    experts = model.model.layers[1].mlp.experts
    gate_up, down = (fc.dequantize(fc.unpack(w))[2].cpu() for w in (experts.gate_up, experts.down))
    for got, name in ((gate_up[::2], "gate"), (gate_up[1::2], "up"), (down, "down")):
        assert torch.equal(got, values[f"{EXPERT}.{name}_proj.weight"])
    plain = edited(folders["qwen3_moe"], tmp_path / "plain", lambda tensors: tensors.update(values))
    assert error(logits(model), plain_logits(plain)) < CLOSE


def test_gpt_oss_in_mxfp4_with_the_rest_quantized_on_loading(folders, device, tmp_path):
    def publish(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            q = fc.quantize(tensors.pop(name).mT, "mxfp4")
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = (
                q.data.unflatten(2, (-1, 16)),
                q.scale.view(torch.uint8),
            )

    def values(tensors):
        for ending, format in (("_proj", "mxfp4"), ("_proj.weight", "mxfp8")):
            round_trip(format)(some := {name: tensors[name] for name in tensors if name.endswith(ending)})
            tensors.update(some)

    folder = edited(folders["gpt_oss"], tmp_path / "q", publish, quantization_config={"quant_method": "mxfp4"})
    model = from_pretrained(folder, "mxfp8", device=device)
    layer = model.model.layers[0]
    assert isinstance(layer.mlp.experts, Experts)
    assert (layer.mlp.experts.down.format, layer.self_attn.o_proj.weight.format) == ("mxfp4", "mxfp8")
    assert error(logits(model), plain_logits(edited(folders["gpt_oss"], tmp_path / "plain", values))) < CLOSE


def test_shards_with_stacked_experts(folders, tmp_path):
    write("qwen3_moe", tmp_path, max_shard_size="1MB", save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in Checkpoint(tmp_path).names()
    got, expected = (logits(from_pretrained(each, "nvfp4", device="cpu")) for each in (tmp_path, folders["qwen3_moe"]))
    assert torch.equal(got, expected)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_is_the_embedding(factor, folders, tmp_path):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * factor

    model = from_pretrained(edited(folders["llama"], tmp_path / "m", add_head), device="cpu")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (factor == 1)
    assert error(logits(model), factor * plain_logits(folders["llama"])) < CLOSE


def test_dense_matrices_are_dropped_as_they_are_quantized(folders, monkeypatch):
    load, read, alive = Checkpoint.load, [], []

    def watched(self, name, device):
        tensor = load(self, name, device)
        if name.endswith("_proj.weight"):
            read.append(weakref.ref(tensor))
            alive.append(sum(each() is not None for each in read))
        return tensor

    monkeypatch.setattr(Checkpoint, "load", watched)
    from_pretrained(folders["qwen3_moe"], "nvfp4", device="cpu")
    assert alive == [1] * 2 * 20  # once for the global scale that it shares, and once for its codes


def test_no_code_of_the_checkpoint_is_run(folders, tmp_path):
    code = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    attention = dict.fromkeys(("attn_implementation", "_attn_implementation_internal"), "mine")
    folder = edited(folders["llama"], tmp_path / "m", auto_map=code, **attention)
    (folder / "mine.py").write_text("raise SystemExit")
    model = from_pretrained(folder, device="cpu", trust_remote_code=True)
    assert type(model) is transformers.LlamaForCausalLM and model.config._attn_implementation == "sdpa"


UP = f"{EXPERT}.up_proj.weight"
FAULTS = {
    rf"{UP} is in no file of .*m, but config.json needs it": (lambda tensors: tensors.pop(UP), {}),
    "lm_head.weight is in no file of": (lambda tensors: tensors.pop("lm_head.weight"), {}),
    r"extra in .*model.safetensors has no place in the qwen3_moe": (lambda t: t.update(extra=torch.ones(1)), {}),
    rf"{UP} in .*model.safetensors has shape \(192, 160\), but config.json needs \(160, 192\)": (
        lambda tensors: tensors.update({UP: tensors[UP].T}),
        {},
    ),
    r"model.norm.weight in .* must be F32, F16 or BF16, but is": (
        lambda tensors: tensors.update({"model.norm.weight": torch.ones(192, dtype=torch.float64)}),
        {},
    ),
    "config.json: model_type is 'mine', which transformers .* does not know": (len, {"model_type": "mine"}),
    f"{UP} in .* is fp8_tensor, but runs in one product with .* which is not quantized": (
        lambda tensors: tensors.update({UP: tensors[UP].to(torch.float8_e4m3fn), f"{UP}_scale": torch.ones(())}),
        {"quantization_config": {"quant_method": "fp8"}},
    ),
    "config.json describes no qwen3_moe model": (len, {"hidden_size": "wide"}),
    "config.json has 1000000000 layers": (len, {"num_hidden_layers": 10**9}),
    "config.json: num_experts_per_tok is 4, but there are 3 experts": (len, {"num_experts_per_tok": 4}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named_before_a_tensor_is_read(message, folders, tmp_path, monkeypatch):
    change, settings = FAULTS[message]
    monkeypatch.delattr(Checkpoint, "load")
    with pytest.raises(ValueError, match=message):
        from_pretrained(edited(folders["qwen3_moe"], tmp_path / "m", change, **settings), device="cpu")


@pytest.mark.parametrize("saver", ["save_model", "base model"])
def test_other_savers(saver, folders, tmp_path):
    plain = transformers.AutoModelForCausalLM.from_pretrained(folders["llama"])
    if saver == "save_model":
        plain.config.save_pretrained(tmp_path)
        save_model(plain, tmp_path / "model.safetensors")  # which keeps the head, and drops the embedding
    else:
        plain.model.save_pretrained(tmp_path)
    assert error(logits(from_pretrained(tmp_path, device="cpu")), logits(plain)) < 1e-5
    assert main(["quantize", str(tmp_path), "--format", "fp8_row", "-o", str(tmp_path / "q"), "--device", "cpu"]) == 0
    assert error(logits(from_pretrained(tmp_path / "q", device="cpu")), plain_logits(tmp_path / "q")) < CLOSE


def test_the_type_is_the_weights_whatever_else_goes_on(folders, tmp_path):
    def cast(dtype):
        def change(tensors):
            tensors.update({name: tensor.to(dtype) for name, tensor in tensors.items()})

        return edited(folders["qwen3"], tmp_path / str(dtype), change, dtype=None)

    def load(folder):
        with torch.device("meta"):
            return from_pretrained(folder, "mxfp4", device="cpu")

    dtypes = [torch.float16, torch.bfloat16]
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(load, [*map(cast, dtypes)] * 2))
    assert [{each.dtype for each in model.parameters()} for model in models] == [{dtype} for dtype in dtypes * 2]
    assert torch.get_default_dtype() == torch.float32 and logits(models[0]).isfinite().all()


def test_arguments(folders):
    options = {"dtype": torch.float16, "attn_implementation": "eager", "max_position_embeddings": 77}
    ours = {"precision": "fp8", "ignore": ["k_proj"], "rounding": "even"}
    model = from_pretrained(folders["qwen3_moe"], "mxfp4", device_map={"": "cpu"}, **ours, **options)
    assert (model.dtype, model.config._attn_implementation, model.config.max_position_embeddings) == (
        *options.values(),
    )
    attention, experts = model.model.layers[1].self_attn, model.model.layers[1].mlp.experts
    assert type(attention.k_proj) is torch.nn.Linear and attention.q_proj.precision == experts.precision == "fp8"
    dense = Checkpoint(folders["qwen3_moe"]).load("model.layers.1.self_attn.q_proj.weight")
    assert same_bytes(fc.unpack(attention.q_proj.weight).data, fc.quantize(dense, "mxfp4", rounding="even").data)
    for wrong in ({"precision": "low"}, {"ignore": ["nothing"]}, {"requantize": True}, {"device_map": "cpu"}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            from_pretrained(folders["qwen3_moe"], "mxfp8", device="cpu", **wrong)


def test_fp8_becomes_4_bits_only_when_asked(folders, tmp_path, device, caplog):
    def publish(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            q = fc.quantize(tensors[name], "fp8_128x128")
            tensors[name], tensors[f"{name}_scale_inv"] = q.data, q.scale

    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = edited(folders["qwen3_moe"], tmp_path / "q", publish, quantization_config=config)
    assert from_pretrained(folder, "mxfp4", device=device).model.layers[1].mlp.experts.down.format == "fp8_128x128"
    assert 'precision="fp8" is faster' in caplog.text
    model = from_pretrained(folder, "mxfp4", device=device, requantize=True)
    twice = edited(folders["qwen3_moe"], tmp_path / "fp8", round_trip("fp8_128x128"))
    assert error(logits(model), plain_logits(edited(twice, tmp_path / "plain", round_trip("mxfp4")))) < CLOSE


@pytest.mark.parametrize("name", ["gpt2", "t5", "llama4_text", "nemotron_h"])
def test_precompile_lists_the_products_that_a_loaded_model_has(name, tmp_path):
    build(name, torch.float16).save_pretrained(tmp_path)
    add_model(listed := KernelSet(90), str(tmp_path), "mxfp4")
    launched = KernelSet(90)
    for module in from_pretrained(tmp_path, "mxfp4", device="cpu").modules():
        if isinstance(module, Linear):
            launched.linear(str(module.weight.dtype).removeprefix("torch."), module.weight.packed, module.bias, None)
        elif isinstance(module, Experts):  # these two run grouped products
            launched.linear("float16", module.gate_up.packed, None, module.activation)
    assert launched.kernels and launched.kernels <= listed.kernels


def test_a_missing_device_is_not_blamed_on_the_checkpoint(folders):
    with pytest.raises((RuntimeError, AssertionError), match=r"CUDA|NVIDIA"):
        from_pretrained(folders["llama"], device="cuda:99")


def test_an_unknown_format_is_refused_first():
    with pytest.raises(ValueError, match=r"^from_pretrained: .*int4"):
        from_pretrained("/no/such/folder", "int4")


@pytest.mark.skipif(torch.cuda.is_available(), reason="it downloads a model, to run on the CPU")
def test_the_manual_on_a_real_model(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", (request.config.rootpath / "docs/models.md").read_text(), re.M | re.S)
    (program := tmp_path / "examples.py").write_text("\n".join(blocks))
    made = runpy.run_path(str(program))
    assert "Paris" in made["text"]

    plain = transformers.AutoModelForCausalLM.from_pretrained(made["name"], dtype=torch.float32)
    for name, module in made["model"].named_modules():
        if isinstance(module, Linear):
            plain.get_submodule(name).weight.data = fc.dequantize(fc.unpack(module.weight))
    tokens = made["prompt"]["input_ids"]
    assert error(logits(made["model"].float(), tokens), logits(plain, tokens)) < 1e-4
