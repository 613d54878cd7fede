"""FalchionConfig in transformers' from_pretrained, and what save_pretrained writes."""

import itertools
import json
import pickle

import falchion as fc
import falchion.torch as ft
import pytest
import torch
import transformers
from checkpoint_files import same_bytes
from falchion.checkpoints._reader import Checkpoint
from falchion.cli import main
from falchion.torch._hollow import fails_without_weights
from falchion.torch._stacking import stack_experts, unstack_experts
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import ARCHITECTURES, build, edited, error, output

Q = "model.layers.0.self_attn.q_proj"


def load(model_class, folder, format="nvfp4", *, ignore=(), **options):
    return model_class.from_pretrained(folder, quantization_config=ft.FalchionConfig(format, ignore=ignore), **options)


def assert_same_bits(a, b):
    a, b = a.state_dict(), b.state_dict()
    assert a.keys() == b.keys()
    assert [name for name in a if a[name].shape != b[name].shape or not same_bytes(a[name].cpu(), b[name].cpu())] == []


def assert_transformers_agrees(model_class, folder, ours, name):
    theirs, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    output(theirs, name)  # which dequantizes it, to BF16
    # In FP32, where the two make the same choices of experts. Quantizing these models moves them by 0.05 or more.
    assert error(*(output(torch.nn.Module.float(each), name) for each in (theirs, ours))) < 0.02


def stored_tensors(folder, ending):
    checkpoint = Checkpoint(folder)
    return {key: checkpoint._read(entry) for key, entry in checkpoint.entries.items() if key.endswith(ending)}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    build("llama").save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_loads_saves_and_loads_again(name, tmp_path):
    format = "mxfp4"
    (dense := build(name, torch.bfloat16)).save_pretrained(tmp_path / "dense")
    model = load(type(dense), tmp_path / "dense", format)
    assert any(isinstance(module, ft.Experts if name == "gpt_oss" else ft.Linear) for module in model.modules())
    assert not [
        key
        for key, each in model.named_parameters()
        if "experts" in key and type(each) is torch.nn.Parameter and each.ndim == 3
    ]
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(again := ft.from_pretrained(tmp_path / "saved", device="cpu"), model)
    assert type(again) is type(dense) and torch.equal(output(again, name), output(model, name))

    assert main(["quantize", str(tmp_path / "dense"), "--format", format, "-o", str(tmp_path / "cli")]) == 0
    assert_same_files(tmp_path / "cli", tmp_path / "saved")
    if name == "granitemoe":  # transformers has no layout for its experts when they are quantized
        with pytest.raises(ValueError, match=r"transformers misreads.*experts"):
            type(dense).from_pretrained(tmp_path / "saved")
    else:
        assert_transformers_agrees(type(dense), tmp_path / "saved", again, name)


def assert_same_files(first, second):
    first, second = Checkpoint(first), Checkpoint(second)
    assert first.entries.keys() == second.entries.keys()
    for key in first.entries:  # transformers widens some of a router's
        assert torch.equal(*(each._read(each.entries[key]).float() for each in (first, second))), key
    written = [each.source.config["quantization_config"] for each in (first, second)]
    for config, key in itertools.product(written, ("ignore", "modules_to_not_convert")):
        config[key] = set(config.get(key, ()))
    assert written[0] == written[1]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_1x128", "fp8_128x128", "fp8_row", "fp8_tensor"])
@pytest.mark.parametrize("way", ["quantize_", "FalchionConfig", "from_pretrained"])
def test_every_way_to_quantize_saves_the_same_values(way, format, tmp_path, device):
    model = build("mixtral", hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    model.save_pretrained(tmp_path / "dense")
    if way == "quantize_":
        ft.quantize_(model.to(device), format)
    elif way == "FalchionConfig":
        model = load(type(model), tmp_path / "dense", format, device_map=device)
    else:
        model = ft.from_pretrained(tmp_path / "dense", format, device=device)
    model.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    again = ft.from_pretrained(tmp_path / "saved", device=device)
    for (name, ours), theirs in zip(model.named_parameters(), again.parameters(), strict=True):
        assert type(ours) is type(theirs) and torch.equal(ours + 0, theirs + 0), name
    if way != "quantize_":  # whose gate and up share their scales
        assert_same_bits(again, model)
    stored = stored_tensors(tmp_path / "saved", "weight_global_scale")
    for first, second in ("q_proj", "k_proj"), ("q_proj", "v_proj"), ("w1", "w3"):
        pairs = [(scale, stored[key.replace(first, second)]) for key, scale in stored.items() if first in key]
        assert bool(pairs) == (format == "nvfp4") and all(a == b for a, b in pairs)


def test_after_quantize_transformers_reads_the_same_values(tmp_path, caplog):
    ft.quantize_(model := build("qwen3", torch.bfloat16), "nvfp4")
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    assert not caplog.text
    assert_same_bits(again := ft.from_pretrained(tmp_path, device="cpu"), model)
    assert_transformers_agrees(type(model), tmp_path, again, "qwen3")


@pytest.mark.parametrize(
    ("name", "format", "dtype"),
    [
        *(("gpt2", format, torch.bfloat16) for format in ("nvfp4", "mxfp8", "fp8_128x128", "fp8_row", "fp8_tensor")),
        ("gpt2", "nvfp4", torch.float32),
        ("t5", "nvfp4", torch.float16),
        ("qwen3_moe", "fp8_128x128", torch.bfloat16),
        ("mixtral", "fp8_1x128", torch.bfloat16),
    ],
)
def test_what_transformers_cannot_load_as_compressed_tensors(name, format, dtype, tmp_path, device):
    if name == "t5" and not fails_without_weights():
        pytest.skip("this release of transformers loads it as compressed-tensors")
    sizes = {} if name == "t5" else {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    build(name, dtype, **sizes).save_pretrained(tmp_path / "dense")
    command = ["quantize", str(tmp_path / "dense"), "--format", format, "--device", device, "-o", str(tmp_path / "cli")]
    assert main(command) == 0
    model = ft.from_pretrained(tmp_path / "dense", quantization_config=ft.FalchionConfig(format), device=device)
    model.save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "cli", tmp_path / "saved")
    assert_same_bits(again := ft.from_pretrained(tmp_path / "saved", device=device), model)
    assert_transformers_agrees(type(model), tmp_path / "saved", again.cpu(), name)


@pytest.mark.parametrize(("name", "dtype"), [("opt", torch.float16), ("qwen3_moe", torch.float32)])
def test_a_model_of_another_type_than_bf16_runs_in_transformers_and_stays_ours(name, dtype, tmp_path):
    ft.quantize_(model := build(name, dtype), "mxfp4")
    model.save_pretrained(tmp_path / "elsewhere", is_main_process=False)
    assert "save_pretrained" not in vars(model.config)
    model.save_pretrained(tmp_path / "saved")
    assert model.config.to_dict()["dtype"] == str(dtype).removeprefix("torch.")
    assert_same_bits(again := ft.from_pretrained(tmp_path / "saved", device="cpu"), model)
    assert_transformers_agrees(type(model), tmp_path / "saved", again, name)


def test_a_damaged_grid_is_named(tmp_path):
    ft.quantize_(model := build("gpt2", num_hidden_layers=1), "nvfp4")
    model.save_pretrained(saved := tmp_path / "saved")
    layer = "transformer.h.0.attn.c_attn"
    codes, grid = f"{layer}.weight", f"{layer}.weight_scale_inv"
    damages = {
        f"{grid} .* must hold E4M3 numbers times": lambda stored: stored[grid].mul_(1.01),
        f"{grid} .* holds NaN": lambda stored: stored[grid].fill_(torch.nan),
        rf"{grid} .* of shape \(4, 192\)": lambda stored: stored.update({grid: stored[grid].T}),
        f"{codes} .* must be I8": lambda stored: stored.update({codes: stored[codes].float()}),
        f"{codes} .* one of two matrices": lambda stored: stored.pop(grid),
    }
    for index, (message, damage) in enumerate(damages.items()):
        with pytest.raises(ValueError, match=message):
            ft.from_pretrained(edited(saved, tmp_path / str(index), damage), device="cpu")
    config = model.config.quantization_config
    config["falchion"]["layers"][layer]["global_scale"] = "1"
    with pytest.raises(ValueError, match=f"falchion.layers.{layer}.global_scale is"):
        ft.from_pretrained(edited(saved, tmp_path / "config", quantization_config=config), device="cpu")


@pytest.mark.parametrize(
    ("name", "cause"), [("gpt_oss", "gpt-oss's layout"), ("mamba", "partial blocks"), ("gemma3", "load them in 4 bits")]
)
def test_a_few_layers_that_transformers_cannot_load_are_saved_dense(name, cause, tmp_path, caplog):
    if name == "gemma3" and not fails_without_weights():
        pytest.skip("this release of transformers loads SigLIP in 4 bits")
    ft.quantize_(model := build(name, torch.bfloat16), "mxfp4")
    model.save_pretrained(tmp_path)
    assert cause in caplog.text and "refuse" not in caplog.text
    again = ft.from_pretrained(tmp_path, device="cpu")
    assert all(torch.equal(each + 0, again.get_parameter(key) + 0) for key, each in model.named_parameters())
    assert any(hasattr(each, "format") for each in again.parameters())
    assert_transformers_agrees(type(model), tmp_path, again, name)


def test_quantize_gives_fused_layers_the_global_scale_of_their_joined_matrix(tmp_path):
    model = build("llama", num_hidden_layers=1)
    layers = [getattr(model.model.layers[0].self_attn, f"{each}_proj") for each in "qkv"]
    joined = fc.dequantize(fc.quantize(torch.cat([each.weight.detach() for each in layers]), "nvfp4"))
    ft.quantize_(model.model.layers[0], "nvfp4", lambda _, name: "k_proj" in name)
    ft.quantize_(model, "nvfp4")
    assert torch.equal(torch.cat([each.weight.dequantize() for each in layers]), joined)
    for each in layers[0], layers[2]:  # as merging an adapter does
        each.weight.data *= 1.01
    ft.quantize_(model, "nvfp4")
    assert len({fc.unpack(each.weight).global_scale.item() for each in layers}) == 1


@pytest.mark.parametrize("differs", ["global scale", "format", "dense", "an expert's up"])
def test_layers_that_a_server_would_fuse_wrongly_are_saved_dense(differs, tmp_path, caplog):
    model = build("mixtral", num_hidden_layers=1)
    attention, experts = model.model.layers[0].self_attn, model.model.layers[0].mlp.experts
    if differs == "format":
        ft.quantize_(model, "mxfp8", lambda _, name: name == Q)
    ft.quantize_(model, "nvfp4", lambda _, name: not (name.endswith("head") or (differs, name) == ("dense", Q)))
    if differs == "global scale":
        attention.q_proj.state_dict()["weight_scale_2"].mul_(1.5)
    elif differs == "an expert's up":
        by_row = experts.state_dict()["gate_up_scale_2"].reshape(4, 1).repeat(1, 192)
        by_row[2, 1::2] *= 1.5
        experts.load_state_dict(experts.state_dict() | {"gate_up_scale_2": by_row}, assign=True)
    model.save_pretrained(tmp_path)
    quantized = {key.split(".")[-2] for key in stored_tensors(tmp_path, "weight_scale")}
    assert quantized == {"o_proj", *(("q_proj", "k_proj", "v_proj") if "expert" in differs else ("w1", "w2", "w3"))}
    assert "saved dense" in caplog.text
    assert error(output(ft.from_pretrained(tmp_path, device="cpu"), "mixtral"), output(model, "mixtral")) < 1e-5


@pytest.mark.parametrize("name", ["gemma3", "nemotron_h"])
def test_fp8_in_a_model_whose_tensors_transformers_renames(name, tmp_path):
    (dense := build(name, torch.bfloat16)).save_pretrained(tmp_path / "dense")
    load(type(dense), tmp_path / "dense", "fp8_row").save_pretrained(tmp_path / "saved")
    assert main(["quantize", str(tmp_path / "dense"), "--format", "fp8_row", "-o", str(tmp_path / "cli")]) == 0
    assert_same_files(tmp_path / "cli", tmp_path / "saved")
    assert_transformers_agrees(type(dense), tmp_path / "cli", ft.from_pretrained(tmp_path / "cli", device="cpu"), name)


@pytest.mark.parametrize("name", ["llama4_text", "mixtral", "gpt_oss"])
def test_dense_experts_are_saved_as_transformers_wants_them(name, tmp_path):
    (dense := build(name, torch.bfloat16)).save_pretrained(tmp_path / "dense")
    ft.from_pretrained(tmp_path / "dense", device="cpu").save_pretrained(tmp_path / "plain")
    assert_same_bits(type(dense).from_pretrained(tmp_path / "plain"), dense)
    assert "quantization_config" not in json.loads((tmp_path / "plain" / "config.json").read_bytes())
    (model := load(type(dense), tmp_path / "dense", ignore=["experts"])).save_pretrained(tmp_path / "saved")
    assert main(["quantize", str(tmp_path / "dense"), "--ignore", "experts", "-o", str(tmp_path / "cli")]) == 0
    for folder in (tmp_path / "saved", tmp_path / "cli"):
        assert_same_bits(again := ft.from_pretrained(folder, device="cpu"), model)
        assert_transformers_agrees(type(dense), folder, again, name)


def test_mixed_formats_and_a_merged_layer(tmp_path):
    ft.quantize_(model := build("llama", torch.bfloat16), "fp8_row", lambda _, name: "self_attn" in name)
    ft.quantize_(model, "mxfp4")
    model.model.layers[0].mlp.down_proj.weight.data += 0.01
    model.save_pretrained(tmp_path)
    assert_same_bits(again := ft.from_pretrained(tmp_path, device="cpu"), model)
    assert_transformers_agrees(type(model), tmp_path, again, "llama")


def test_fused_layers_share_a_global_scale_and_wait_for_no_other(llama, monkeypatch):
    from falchion.torch._quantizer import _Loading

    convert, held = _Loading.convert, []
    monkeypatch.setattr(
        _Loading, "convert", lambda self, *a, **k: (convert(self, *a, **k), held.append(len(self._arrived)))[0]
    )
    attention = load(transformers.AutoModelForCausalLM, llama).model.layers[0].self_attn
    q, k, v, o = (fc.unpack(getattr(attention, f"{each}_proj").weight).global_scale for each in "qkvo")
    assert q == k == v != o and max(held) == 2


def test_a_device_map_counts_packed_bytes(llama):
    from transformers.integrations.accelerate import compute_module_sizes

    with torch.device("meta"):
        hollow = build("llama")
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(ft.FalchionConfig("mxfp4"))
    quantizer.preprocess_model(hollow)
    model = load(transformers.AutoModelForCausalLM, llama, "mxfp4", device_map="auto")
    assert compute_module_sizes(hollow, quantizer)[0][Q] == model.get_submodule(Q).weight.nbytes


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("to", ["disk", "cpu"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "gpt2"])
def test_a_device_map_offloads_quantized_layers(name, to, device, tmp_path):
    (dense := build(name, torch.bfloat16)).save_pretrained(tmp_path / "dense")
    block = "transformer.h" if name == "gpt2" else "model.layers"
    parts = [key for key, _ in dense.named_modules() if key.count(".") == 1 and key != block]
    places = dict.fromkeys((*parts, "lm_head", f"{block}.0"), device) | {f"{block}.1": to}
    options = {"device_map": places, "offload_folder": tmp_path / "disk"}
    (whole := load(type(dense), tmp_path / "dense", device_map=device)).save_pretrained(tmp_path / "whole")
    for model in load(type(dense), tmp_path / "dense", **options), ft.from_pretrained(tmp_path / "whole", **options):
        offloaded = [each for each in model.get_submodule(f"{block}.1").parameters() if hasattr(each, "format")]
        assert offloaded and all(each.is_meta == (to != device) for each in offloaded)
        assert torch.equal(output(model, name), output(whole, name))
        model.save_pretrained(tmp_path / "saved")
        assert_same_files(tmp_path / "saved", tmp_path / "whole")


def test_a_new_head_stays_dense_and_trains(llama):
    model = load(transformers.AutoModelForSequenceClassification, llama, num_labels=3)
    model = pickle.loads(pickle.dumps(model))
    model(torch.tensor([[5, 6]])).logits.sum().backward()
    assert type(model.score) is torch.nn.Linear and model.score.weight.grad.abs().sum() > 0


def test_checkpoints_that_do_not_suit(llama, tmp_path, caplog):
    def changed(name, tensors, **settings):
        folder = edited(llama, tmp_path / name, lambda stored: stored.update(tensors), **settings)
        return load(transformers.AutoModelForCausalLM, folder)

    codes = {f"{Q}.weight": torch.ones(64, 64).to(torch.float8_e4m3fn), f"{Q}.weight_scale": torch.ones(())}
    with pytest.raises(ValueError, match=f"{Q}.weight in .* is quantized already"):
        changed("codes", codes)
    with pytest.raises((ValueError, RuntimeError), match=r"q_proj.weight is stored with shape|ignore_mismatched_sizes"):
        changed("shape", {f"{Q}.weight": torch.ones(32, 64)})
    assert type(changed("nan", {f"{Q}.weight": torch.full((64, 64), torch.nan)}).get_submodule(Q)) is torch.nn.Linear
    assert f"{Q}.weight holds NaN or Inf" in caplog.text
    with pytest.raises(ValueError, match=r"^FalchionConfig: .*int3"):
        ft.FalchionConfig("int3")


@given(
    st.sampled_from(["nvfp4", "mxfp4", "fp8_1x128", "fp8_128x128", "fp8_row", "fp8_tensor"]),
    st.integers(1, 3),
    st.integers(1, 2),
    st.sampled_from([1, 2, 3, 130]),
)
def test_unstacking_gives_back_what_was_stacked(format, experts, turns, rows):
    matrices = [fc.quantize(torch.randn(rows, 160) * (1 + each), format) for each in range(experts * turns)]
    for got, expected in zip(
        unstack_experts(stack_experts(matrices, experts, turns), turns, format), matrices, strict=True
    ):
        assert got.format == format and same_bytes(got.data, expected.data)
        assert torch.equal(fc.dequantize(got), fc.dequantize(expected))
