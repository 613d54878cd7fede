"""The decoding loop, and the commands that run whole models."""

import json
import math
import re

import pytest
import tokenizers
import torch
import transformers
from falchion.bench import _model
from falchion.cli import main
from falchion.torch import from_pretrained
from falchion.torch._decoding import Decoder
from tiny_models import KINDS, TOKENS, build, edited, error, logits, write
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """With a tokenizer that reads "w7" as token 7, and any other word as 0."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made = {kind: write(kind, tmp_path_factory.mktemp(kind)) for kind in KINDS}
    for folder in made.values():
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return made


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe"])
def test_each_step_has_the_logits_of_the_whole_sequence(kind, folders, device):
    model, tokens = from_pretrained(folders[kind], "nvfp4", device=device), TOKENS.to(device)
    decoder = Decoder(model, tokens, 3)
    for _ in range(3):
        tokens = torch.cat((tokens, decoder.token), 1)
        decoder.step()
        assert error(decoder.logits.cpu(), logits(model, tokens)[:, -1:]) < 1e-3
    with pytest.raises(RuntimeError, match="the cache is full"):
        decoder.step()


def test_attention_past_the_range_of_fp16(folders, tmp_path, device):
    def sharpen(tensors):
        tensors.update({name: tensor * 400 for name, tensor in tensors.items() if re.search("[qk]_norm", name)})

    model = from_pretrained(edited(folders["qwen3"], tmp_path / "m", sharpen, dtype="float16"), device=device)
    decoder = Decoder(model, TOKENS.to(device), 1)
    tokens = torch.cat((TOKENS, decoder.token.cpu()), 1)
    decoder.step()
    assert error(decoder.logits.float().cpu(), logits(model, tokens)[:, -1:]) < 0.01


def test_a_step_reads_nothing_back_to_the_host(folders):
    """Which a CUDA graph could not capture."""
    decoder = Decoder(from_pretrained(folders["qwen3_moe"], "nvfp4", device="cpu"), TOKENS, 1)
    called = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            called.add(function.overloadpacket.__name__)
            return function(*arguments, **(options or {}))

    with Watch():
        decoder.step()
    assert "baddbmm" in called and not called & {"_local_scalar_dense", "nonzero", "lift_fresh"}


def greedy(folder, prompt, count, device):
    model = from_pretrained(folder, "mxfp4", device=device)
    tokens = model.generate(
        torch.tensor([prompt], device=device), max_new_tokens=count, do_sample=False, pad_token_id=0
    )
    return tokens[0, len(prompt) :].tolist()


def generate(capsys, folder, *options, device="cpu"):
    assert main(["generate", str(folder), "w5 w9", "--quantize", "mxfp4", "--device", device, *options]) == 0
    text, facts = capsys.readouterr().out.split("\n\n")
    return [int(word[1:]) for word in text.split()], facts


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss"])
def test_generate_prints_the_greedy_text(kind, folders, device, capsys):
    tokens, facts = generate(capsys, folders[kind], "--max-tokens", "5", device=device)
    assert tokens == greedy(folders[kind], [5, 9], 5, device)
    assert re.match(r"tokens +5, after a prompt of 2\nspeed +[\d,.]+ tokens per second", facts)


@pytest.mark.parametrize("name", ["mamba", "gpt2", "mixtral", "gemma3"])
def test_generate_takes_any_causal_model(name, folders, tmp_path, capsys):
    build(name).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folders["llama"]).save_pretrained(tmp_path)
    assert generate(capsys, tmp_path, "--max-tokens", "3")[0] == greedy(tmp_path, [5, 9], 3, "cpu")


def test_generate_follows_the_chat_template_and_stops_at_the_end(folders, tmp_path, capsys):
    folder = edited(folders["qwen3"], tmp_path / "m")
    (folder / "chat_template.jinja").write_text("w3 {{ messages[0].content }} w4")
    expected = greedy(folder, [3, 5, 9, 4], 3, "cpu")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, expected[-1]]}))
    assert generate(capsys, folder)[0] == expected[: expected.index(expected[-1]) + 1]


def test_generate_keeps_to_the_models_positions(folders, tmp_path, capsys):
    folder = edited(folders["qwen3"], tmp_path / "m", max_position_embeddings=3)
    assert len(generate(capsys, folder)[0]) == 1
    for prompt, message in (("w1 w1 w1", "has 3 positions, but the prompt takes 3"), ("", "the prompt has no tokens")):
        assert main(["generate", str(folder), prompt, "--device", "cpu"]) == 1
        assert message in capsys.readouterr().err
    (folder / "tokenizer.json").unlink()
    assert main(["generate", str(folder), "w1"]) == 1
    assert "has no tokenizer.json" in capsys.readouterr().err


def test_generate_takes_a_config_as_editors_save_it(folders, tmp_path, capsys):
    path = edited(folders["qwen3"], tmp_path / "my [model]", return_dict=False) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert generate(capsys, path.parent, "--max-tokens", "3")[0] == greedy(folders["qwen3"], [5, 9], 3, "cpu")


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("chat_template.jinja", "{% if", "chat template of .* failed: TemplateSyntaxError"),
        ("chat_template.jinja", "{{ raise_exception('no system turn') }}", "chat template of .* no system turn"),
        ("generation_config.json", '{"eos_token_id": "2"}', "generation_config.json: eos_token_id must be a whole"),
        ("generation_config.json", '{"watermarking_config": 3}', "generation_config.json is no generation config"),
        ("config.json", '{"model_type": "qwen3", "dtype": "auto"}', "config.json: dtype must be"),
        ("config.json", '{"model_type": "qwen3", "num_hidden_layers": 1000000000}', "has 1000000000 layers"),
    ],
)
def test_generate_names_the_file_at_fault(file, text, message, folders, tmp_path, capsys):
    folder = edited(folders["qwen3"], tmp_path / "m")
    (folder / file).write_text(text)
    assert main(["generate", str(folder), "w1", "--device", "cpu"]) == 1
    output, errors = capsys.readouterr()
    assert re.search(message, errors) and not output


def test_generate_refuses_a_prompt_in_another_encoding(folders, capsys):
    assert main(["generate", str(folders["qwen3"]), "caf\udce9", "--device", "cpu"]) == 1
    assert "the prompt has bytes that are not" in capsys.readouterr().err


def test_bench_model(device, capsys, monkeypatch):
    monkeypatch.setitem(_model._SHAPES, "cuda", _model._SHAPES["cpu"])
    assert main(["bench", "model", "--json", "--device", device]) == 0
    decode, prefill, projections, _ = (json.loads(line)["values"] for line in capsys.readouterr().out.splitlines())
    assert min(*decode.values(), *prefill.values()) > 0
    assert 4.5 / 16 <= projections["nvfp4"] / projections["BF16"] < 0.3


def test_bench_model_times_no_wrong_model(capsys, monkeypatch):
    monkeypatch.setattr(_model.fc, "dequantize", lambda q, dtype: torch.zeros(q.shape))
    assert main(["bench", "model", "--device", "cpu"]) == 1
    assert "relative error" in capsys.readouterr().err


def test_perplexity_is_that_of_the_models_own_loss(folders, capsys):
    folder = str(folders["qwen3"])
    assert main(["bench", "perplexity", "--model", folder, "--format", "mxfp8", "--device", "cpu"]) == 0
    stored, quantized = map(float, re.findall(r"([\d.]+) +perplexity", capsys.readouterr().out))
    unknown = torch.zeros(1, 512, dtype=torch.long)  # as the tokenizer reads the whole text
    loss = transformers.AutoModelForCausalLM.from_pretrained(folder)(unknown, labels=unknown).loss.item()
    assert stored == pytest.approx(math.exp(loss), rel=1e-3)
    assert quantized != stored and quantized == pytest.approx(stored, rel=0.3)
