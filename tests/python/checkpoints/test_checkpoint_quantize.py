"""`falchion quantize`, and the checkpoints that it writes."""

import json
import re

import falchion as fc
import pytest
import torch
import transformers
from checkpoint_files import error_between, has_usual_error, same_bytes, save, seeded_weight, small_model
from falchion.checkpoints import _writer
from falchion.checkpoints._conversion import Conversion
from falchion.checkpoints._reader import Checkpoint
from falchion.cli import main
from falchion.torch import from_pretrained
from falchion.torch._planning import plan_for
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

GROUPS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "fp8_1x128": 128, "fp8_128x128": 1, "fp8_row": 1, "fp8_tensor": 1}
LAYER = "model.layers.0."
UP = f"{LAYER}mlp.up_proj.weight"
TEMPLATE = "additional_chat_templates/tools.jinja"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its head is tied, and down_proj's K of 208 suits only some formats."""
    folder = tmp_path_factory.mktemp("llama")
    model = small_model(intermediate_size=208, tie_word_embeddings=True, attention_bias=True)
    model.save_pretrained(folder, max_shard_size="100KB")
    for name in (
        "tokenizer.json",
        "LICENSE",
        "training_args.bin",
        "pytorch_model.bin.index.json",
        TEMPLATE,
        "old/a.json",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(capsys, out):
    def command(model, *arguments, status=0, device="cpu"):
        assert main(["quantize", str(model), "-o", str(out), "--device", device, *map(str, arguments)]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return command


def conversion(folder, format):
    checkpoint = Checkpoint(folder)
    return Conversion(checkpoint, plan_for(checkpoint, format), format)


def quantized_in(folder):
    checkpoint = Checkpoint(folder)
    return {name: q for name in checkpoint.names() if isinstance(q := checkpoint.load(name), fc.QuantizedTensor)}


def loaded_by_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert model(torch.arange(8)[None]).logits.isfinite().all()  # which decompresses it
    return model.state_dict()


@pytest.mark.parametrize("format", GROUPS)
def test_transformers_loads_what_is_written(run, llama, out, format, device):
    output = run(llama, "--format", format, device=device)
    source, theirs, ours = Checkpoint(llama), loaded_by_transformers(out), quantized_in(out)
    unsuited = 208 % GROUPS[format] != 0
    assert len(ours) == 7 - unsuited
    assert bool(re.search(rf"mlp.down_proj +K is not a multiple of {GROUPS[format]}", output)) == unsuited
    assert (Checkpoint(out).names(), Checkpoint(out).config) == (source.names(), source.config)
    for name in source.names():
        if name not in ours:
            assert torch.equal(theirs[name], source.load(name))
            continue
        assert ours[name].format == format and has_usual_error(ours[name], source.load(name))
        assert error_between(theirs[name], ours[name]) < 5e-3  # theirs has its scales and values in BF16
        printed = re.search(rf"^{name.removesuffix('.weight')} +\d+ x \d+ +([\d.]+)%", output, re.M)
        assert float(printed[1]) == pytest.approx(100 * error_between(ours[name], source.load(name)), abs=0.006)


def test_shards_and_small_files(run, llama, out, monkeypatch):
    monkeypatch.setattr(_writer, "SHARD_BYTES", 20_000)
    run(llama)
    index = json.loads((out / "model.safetensors.index.json").read_bytes())
    shards = sorted(set(index["weight_map"].values()))
    assert len(shards) > 2 and shards[1] == f"model-00002-of-{len(shards):05}.safetensors"
    sizes = [sum(tensor.nbytes for tensor in load_file(out / shard).values()) for shard in shards]
    assert max(sizes) <= 20_000 and sum(sizes) == index["metadata"]["total_size"]
    others = {"config.json", "generation_config.json", "model.safetensors.index.json", "tokenizer.json", "LICENSE"}
    files = [file for file in out.rglob("*") if file.is_file()]
    assert {str(file.relative_to(out)) for file in files} == {*shards, *others, TEMPLATE}
    assert len({file.stat().st_mode for file in files}) == 1
    assert (out / "tokenizer.json").read_text() == "tokenizer.json"
    assert error_between(loaded_by_transformers(out)[UP], quantized_in(out)[UP]) < 5e-3


def test_fused_projections_share_a_global_scale(run, llama, out):
    run(llama)
    source, stored = Checkpoint(llama), load_file(out / "model.safetensors")
    for parent, group in [("self_attn", "qkv"), ("self_attn", "o"), ("mlp", ["gate", "up"]), ("mlp", ["down"])]:
        names = [f"{LAYER}{parent}.{each}_proj.weight" for each in group]
        largest = max(source.load(name).abs().max().item() for name in names)
        assert all(torch.equal(stored[f"{name}_global_scale"], torch.tensor([2688 / largest])) for name in names)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_experts_are_quantized_and_routers_are_not(run, tmp_path, out, format):
    model = small_model("qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=64)
    model.save_pretrained(tmp_path / "moe")
    output = run(tmp_path / "moe", "--format", format)
    ours = quantized_in(out)
    assert len(ours) == 4 + 2 * 3 and re.search(r"mlp\.gate +routes tokens", output)
    if format == "nvfp4":
        assert len({q.global_scale.item() for name, q in ours.items() if re.search("gate_proj|up_proj", name)}) == 2
    else:
        theirs = loaded_by_transformers(out)[f"{LAYER}mlp.experts.down_proj"]
        assert error_between(theirs[1], ours[f"{LAYER}mlp.experts.1.down_proj.weight"]) == 0


def test_ignore_patterns(run, llama, out):
    assert "'proj' matches none of the layers" in run(llama, "--ignore", "proj", status=1)
    for pattern in ("re:(", "re:a{99999999999999999999}", "re:" + "(" * 5000):
        assert f"'{pattern}' is no regular expression" in run(llama, "--ignore", pattern, status=1)
    assert "has no layer to quantize" in run(llama, "--ignore", "layers.0.*", status=1)
    run(llama, "--ignore", "down_proj", "lm_head", "--ignore", "re:.*[qk]_proj", "*.v_pro?")
    assert [name.split(".")[-2] for name in quantized_in(out)] == ["gate_proj", "up_proj", "o_proj"]
    down = f"{LAYER}mlp.down_proj.weight"
    assert torch.equal(loaded_by_transformers(out)[down], Checkpoint(llama).load(down))


@pytest.mark.parametrize("known", [True, False])
def test_half_of_a_fused_group_takes_the_rest_with_it(run, llama, tmp_path, out, known):
    source = Checkpoint(llama)
    model = llama if known else save(tmp_path / "m", {name: source.load(name) for name in source.names()})
    output = run(model, "--ignore", "gate_proj", "k_proj")
    assert [name.split(".")[-2] for name in quantized_in(out)] == ["down_proj", "o_proj"]
    assert re.search(f"up_proj +servers fuse it with {LAYER}mlp.gate_proj", output)


def test_siblings_with_one_input_share_a_global_scale(run, tmp_path, out):
    small_model("qwen3_5_text", layer_types=["linear_attention"]).save_pretrained(tmp_path / "m")
    run(tmp_path / "m")
    scales = {name.split(".")[-2]: q.global_scale.item() for name, q in quantized_in(out).items()}
    assert len({scales[f"in_proj_{each}"] for each in ("qkv", "z", "b", "a")}) == 1
    assert len(set(scales.values())) == 4  # with out_proj's, gate and up's, and down_proj's


def test_siblings_share_a_global_scale_in_a_model_that_transformers_does_not_know(run, tmp_path, out):
    names = [f"{LAYER}attention.{each}.weight" for each in ("wq", "wk", "wv", "g_proj", "wo")]
    run(save(tmp_path / "m", {name: seeded_weight(name, (32, 32)) for name in names}))
    *fused, output = (quantized_in(out)[name].global_scale.item() for name in names)
    assert len(set(fused)) == 1 and output not in fused


def test_rounding(run, llama, out):
    assert "rounding" in run(llama, "--format", "mxfp4", "--rounding", "nearest", status=1)
    run(llama, "--format", "mxfp4", "--rounding", "even")
    dense = Checkpoint(llama).load(UP)
    even, up = (fc.quantize(dense, "mxfp4", rounding=each).scale for each in ("even", "up"))
    assert same_bytes(quantized_in(out)[UP].scale, even) and not same_bytes(even, up)


def test_an_fp8_model_is_a_source(run, llama, tmp_path, out):
    run(llama, "--format", "fp8_128x128")
    fp8 = quantized_in(source := out.rename(tmp_path / "fp8"))
    run(source, "--format", "mxfp4")
    assert same_bytes(quantized_in(out)[UP].data, fc.quantize(fc.dequantize(fp8[UP]), "mxfp4").data)
    down = f"{LAYER}mlp.down_proj.weight"  # whose K does not suit
    assert torch.equal(loaded_by_transformers(out)[down], fc.dequantize(fp8[down], torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_types_run_in_transformers_and_stay_ours(run, tmp_path, out, dtype):
    small_model().to(dtype).save_pretrained(tmp_path / "m")
    run(tmp_path / "m")
    assert error_between(loaded_by_transformers(out)[UP], quantized_in(out)[UP]) < 5e-3
    assert from_pretrained(out, device="cpu").dtype == dtype


@given(
    st.sampled_from(list(GROUPS)),
    st.integers(1, 200),
    st.integers(1, 5),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([0, 1e-37, 1e-4, 1, 1e4]),
)
def test_what_is_read_back_is_what_quantize_gives(tmp_path_factory, format, n, blocks, dtype, size):
    folder = tmp_path_factory.mktemp("round_trip")
    weight = (size * seeded_weight(UP, (n, blocks * (GROUPS[format] if GROUPS[format] > 1 else 47)))).to(dtype)
    (outcome,) = conversion(save(folder, {UP: weight}), format).write(folder / "out")
    q = Checkpoint(folder / "out").load(UP)
    expected = fc.quantize(weight, format, global_scale=q.global_scale)
    assert (q.format, q.shape) == (format, weight.shape)
    assert same_bytes(q.data, expected.data) and same_bytes(q.scale, expected.scale)
    assert fc.dequantize(q).isfinite().all() and 0 <= outcome.error <= (0.2 if size >= 1 else 1)


def test_models_that_are_refused(run, llama, tmp_path, out):
    broken = save(tmp_path / "nan", {UP: torch.tensor([[1.0] * 31 + [float("nan")]])})
    for format in ("nvfp4", "mxfp8"):
        assert re.search(f"{UP} in .*model.safetensors holds NaN or Inf", run(broken, "--format", format, status=1))
    assert "K is not a multiple of 128" in run(broken, "--format", "fp8_1x128", status=1)
    assert not out.exists()
    run(llama)
    assert "is already nvfp4" in run(out.rename(tmp_path / "done"), status=1)


def test_nothing_is_overwritten(run, llama, out):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in llama.rglob("*")}

    before = contents()
    assert "is not empty" in run(llama, "-o", llama, status=1)
    assert "is a file" in run(llama, "-o", llama / "config.json", status=1)
    assert "is not empty" in run(llama, "-o", llama / "new" / "..", status=1)
    out.symlink_to(llama)
    assert "is not empty" in run(llama, status=1)
    assert contents() == before


@pytest.mark.parametrize("exists", [False, True])
def test_an_interrupted_run_leaves_no_checkpoint(run, llama, out, monkeypatch, exists):
    def interrupt():
        if len(list(out.rglob("[0-9]"))) < 2:
            return
        # This is what a kill would leave.
        assert [file.name for file in out.iterdir()] == [".incomplete"] and not list(out.rglob("config.json"))
        assert "is being written, or a run was killed there" in run(llama, status=1)
        raise KeyboardInterrupt

    monkeypatch.setattr(_writer, "SHARD_BYTES", 1)
    if exists:
        out.mkdir()
    with pytest.raises(KeyboardInterrupt):
        conversion(llama, "nvfp4").write(out, interrupt)
    assert list(out.parent.rglob("*")) == [out] * exists
    run(llama)
    assert len(quantized_in(out)) == 7


@pytest.mark.parametrize("moved", ["model.safetensors", TEMPLATE])
def test_a_failure_among_the_last_moves_is_undone(run, llama, out, monkeypatch, moved):
    def sync(descriptor):
        assert not (out / "config.json").exists()
        if (out / moved).exists():
            raise OSError("No space left on device")

    monkeypatch.setattr(_writer.os, "fsync", sync)
    assert "No space left" in run(llama, status=1)
    assert not out.exists()


def test_a_failure_removes_every_folder_that_the_run_made(run, tmp_path, out):
    broken = save(tmp_path / "inf", {UP: torch.full((1, 32), torch.inf)})
    assert "holds NaN or Inf" in run(broken, "-o", out / "a" / "b", status=1)
    assert list(tmp_path.iterdir()) == [broken]


def test_an_error_does_not_pass_control_characters_to_the_terminal(run, tmp_path):
    broken = save(tmp_path / "m", {"a\x1b[2J\r[red].weight_scale": torch.ones(1)})
    assert run(broken, status=1).startswith(r"falchion: a\x1b[2J\r[red].weight_scale in ")


def test_links_as_in_the_hubs_cache_become_files(run, llama, tmp_path):
    folder = tmp_path / "my [model] *"
    folder.mkdir()
    for file in llama.iterdir():
        (folder / file.name).symlink_to(file)
    run(folder, "-o", folder / "inside")
    assert len(quantized_in(folder / "inside")) == 7 and (folder / "inside" / "LICENSE").read_text() == "LICENSE"
    assert not any(file.is_symlink() for file in (folder / "inside").rglob("*"))
