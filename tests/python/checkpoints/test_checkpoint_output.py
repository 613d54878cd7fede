"""What `falchion quantize` puts beside the weights, and when it stops before writing."""

import json

import pytest
import torch
import transformers
from checkpoint_files import error_between, save, small_model
from falchion.checkpoints._conversion import Conversion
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
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    small_model("qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=256).save_pretrained(
        folder / "qwen3_moe"
    )
    small_model("mixtral", num_local_experts=2).save_pretrained(folder / "mixtral")
    return folder


@pytest.mark.parametrize(("kind", "options"), [("qwen3_moe", []), ("mixtral", []), ("mixtral", ["--ignore", "w?"])])
def test_experts_have_no_default_format(models, kind, options, tmp_path, capsys):
    command = ["quantize", str(models / kind), "-o", str(tmp_path / "out"), "--device", "cpu", *options]
    assert main(command) == 1 and not (tmp_path / "out").exists()
    message = capsys.readouterr().err
    assert "For transformers, give --format fp8_row" in message and "For vLLM, give --format nvfp4" in message
    assert main([*command, "--format", "nvfp4"]) == 0
    assert "wrong weights" in capsys.readouterr().err


@pytest.mark.parametrize("ignore", [[], ["experts.*"]], ids=["quantized", "left"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8_1x128", "fp8_128x128", "fp8_row", "fp8_tensor"])
def test_we_know_which_experts_transformers_misreads(models, format, ignore, tmp_path):
    conversion = Conversion(Checkpoint(models / "qwen3_moe"), format, ignore)
    conversion.write(tmp_path)
    try:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[0].mlp.experts.down_proj[1]
    except RuntimeError:
        assert format in ("mxfp8", "fp8_1x128", "fp8_128x128") and not ignore
        assert not conversion.misread_by_transformers
    else:
        ours = Checkpoint(tmp_path).load("model.layers.0.mlp.experts.1.down_proj.weight")
        assert conversion.misread_by_transformers != (error_between(theirs, ours) < 5e-3)
