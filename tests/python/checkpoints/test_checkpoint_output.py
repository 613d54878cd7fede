"""What `falchion quantize` puts beside the weights, and when it stops before writing."""

import json
import os
import signal

import pytest
import torch
import transformers
from checkpoint_files import error_between, save, small_model
from falchion.checkpoints._reader import Checkpoint
from falchion.cli import main

OWN = """
    tokenizer.json tokenizer_config.json tokenizer.model tokenizer.model.v3 tekken.json source.spm target.spm vocab.txt
    merges.txt sentencepiece.bpe.model qwen.tiktoken bpe.codes vocab-src.json chat_template.jinja generation_config.json
    video_preprocessor_config.json processor_config.json LICENSE LICENCE License.txt LICENSE-MODEL MODEL_LICENSE COPYING
    Notice USE_POLICY.md README.md modules.json sentence_bert_config.json 1_Pooling/config.json
    2_Dense/model.safetensors 3_Router/query_0_Dense/config.json modeling_mine.py layers.py tokenization_mine.py
"""
OTHERS = """
    credentials.json token.txt .env id_rsa wandb_config.json trainer_state.json license_key.txt train.py secrets.py
    consolidated.safetensors 1_Pooling/notes.txt
"""


def test_only_the_models_own_files_are_copied(tmp_path, capsys):
    code = {"AutoModel": "modeling_mine.Model"}
    model = save(tmp_path / "model", {"layers.0.up_proj.weight": torch.ones(32, 32)}, auto_map=code)
    texts = {
        "modeling_mine.py": "from .layers import Layer\nfrom .absent import Other",
        "layers.py": "from .modeling_mine import Model",
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["me/mine--tokenization_mine.Slow", None]}}),
    }
    for name in (*OWN.split(), *OTHERS.split(), "checkpoint-500/tokenizer.json", ".git/config"):
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text(texts.get(name, "{}"))
    out = tmp_path / "out"
    assert main(["quantize", str(model), "-o", str(out), "--device", "cpu"]) == 0
    written = {file.relative_to(out).as_posix() for file in out.rglob("*") if file.is_file()}
    assert written == {*OWN.split(), "config.json", "model.safetensors"}
    assert all((out / name).read_bytes() == (model / name).read_bytes() for name in OWN.split())
    listed = capsys.readouterr().out.partition("left out  ")[2].strip().split(", ")
    assert listed == sorted([*OTHERS.split(), "checkpoint-500/", ".git/"])


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    options = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 256, "num_hidden_layers": 2}
    small_model("qwen3_moe", **options).save_pretrained(folder)
    return folder


def quantize(model, out, *options):
    return main(["quantize", str(model), "-o", str(out), "--device", "cpu", *options])


@pytest.mark.parametrize("left", ["", "experts.*", "layers.1.mlp.experts.0.*"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8_128x128", "fp8_row", "fp8_tensor"])
def test_transformers_reads_experts_rightly_or_refuses_them(moe, format, left, tmp_path, capsys):
    assert quantize(moe, tmp_path, "--format", format, *(["--ignore", left] if left else [])) == 0
    notes = capsys.readouterr().err
    assert ("will refuse these FP8 experts" in notes) == (format in ("fp8_row", "fp8_tensor") and left != "experts.*")
    if not (left == "experts.*" or format.startswith("fp8") or (format, left) == ("mxfp4", "")):
        assert "transformers will refuse" in notes
        with pytest.raises(ValueError, match="transformers misreads"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        return
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).model.layers
    for index, layer in enumerate(theirs):
        ours = Checkpoint(tmp_path).load(f"model.layers.{index}.mlp.experts.1.down_proj.weight")
        assert torch.is_tensor(ours) == (left == "experts.*" or bool(left and index))
        assert error_between(layer.mlp.experts.down_proj[1], ours) < 5e-3


def test_files_that_would_be_lost_or_were_half_fetched(tmp_path, capsys):
    model = save(tmp_path / "model", {"layers.0.up_proj.weight": torch.ones(32, 32), "bias": torch.ones(1)}, shards=2)

    def refusal():
        assert quantize(model, tmp_path / "out") == 1 and not (tmp_path / "out").exists()
        return capsys.readouterr().err

    (model / "tokenizer.json").symlink_to("blobs/0123")
    assert "tokenizer.json is a link to blobs/0123, which is missing" in refusal()
    for name in ("tokenizer.json", "1.safetensors"):
        (model / name).unlink()
        (model / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 5\n")
        assert f"{name} is only a Git LFS pointer" in refusal()
    (model / "adapter_config.json").write_text("{}")
    assert "adapter_config.json describes an adapter" in refusal()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing_and_says_one_line(number, tmp_path, capsys, monkeypatch):
    model = save(tmp_path / "model", {"layers.0.up_proj.weight": torch.ones(32, 32)})
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(number))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert quantize(model, tmp_path / "out") == 128 + number
    finally:
        signal.signal(signal.SIGINT, before)
    assert capsys.readouterr().err == "falchion: interrupted\n" and not (tmp_path / "out").exists()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
