"""quantize_ with calibration, and `falchion quantize --calibrate`."""

import copy
import logging
import re
import threading

import falchion as fc
import falchion.torch as ft
import pytest
import torch
import transformers
import words
from falchion.checkpoints._reader import Checkpoint
from falchion.cli import main
from falchion.torch._calibration import feedback, progress, run
from falchion.torch._calibration.batches import from_text
from falchion.torch._calibration.moments import Recorder
from falchion.torch._calibration.text import Text
from falchion.torch._recognition import recognise
from tiny_models import build, error, inputs, output
from torch import nn

pytestmark = pytest.mark.slow

# One of each way to hold blocks, pass values between them, and lay out weights.
KINDS = "llama", "gpt2", "gpt_oss", "llama4_text", "nemotron_h", "mamba", "t5", "whisper", "llava", "flux"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "a.txt").write_text("\n".join(words.lines(120)))
    return path


def saved(name, folder, **settings):
    build(name, torch.bfloat16, **settings).save_pretrained(folder)
    words.tokenizer().save_pretrained(folder)
    return folder


def command(model, out, *arguments, device="cpu"):
    return main(["quantize", str(model), "-o", str(out), "--device", device, *map(str, arguments)])


def divergence(model, dense, batches):
    with torch.no_grad():
        got, expected = (
            torch.cat([each(**batch.kwargs).logits for batch in batches]).float().log_softmax(-1)
            for each in (model, dense)
        )
    return float((expected.exp() * (expected - got)).sum(-1).mean())


def held_out(model, text, count=128):
    return from_text(model, Text(text), words.tokenizer(), model.device, count, 2048).held_out


@pytest.mark.parametrize("name", KINDS)
def test_an_architecture(name):
    """On the inputs that it was calibrated on, each tiled so as to count as enough tokens."""
    model = build(name)
    dense, nearest, given = output(model, name), copy.deepcopy(model), inputs(name)
    given = {
        key: value if key.endswith("_ids") and value.is_floating_point() else torch.cat([value] * 8)
        for key, value in given.items()
    }
    summary, _ = ft.quantize_(model, "mxfp4", calibration=[given] * 2), ft.quantize_(nearest, "mxfp4")
    assert error(output(model, name), dense) < 0.9 * error(output(nearest, name), dense)
    unseen = [key for key, reason in summary.calibration.fallbacks.items() if reason == feedback.UNSEEN]
    assert all(re.search(r"experts|dt_proj", key) for key in unseen)  # Mamba reads that weight itself
    assert [type(each) for each in model.modules()] == [type(each) for each in nearest.modules()]
    assert not any("forward" in vars(each) for each in model.modules())


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "llama4_text", "nemotron_h"])
def test_the_hessians_of_experts_predict_what_an_error_in_down_costs(name):
    layer = next(each for each in recognise(build(name), None) if each.kind == "experts")
    module, source = layer.module, layer.sources["down_proj"]
    ids, shares = torch.randint(4, (64, 1)), torch.rand(64, 1)
    call = (torch.randn(64, 64) * (shares > 0.5),) if name == "llama4_text" else (torch.randn(64, 64), ids, shares)
    (recorder := Recorder([layer])).observe(module, call, {})
    with torch.no_grad():
        hessians, before, change = (
            recorder.experts(layer, "down", range(4)).hessians,
            module(*call),
            torch.randn_like(module.down_proj),
        )
        module.down_proj += change
        cost, change = (module(*call) - before).square().sum(), source.arranged(change)
    torch.testing.assert_close((change @ hessians * change).sum(), cost, rtol=1e-3, atol=0)


class Odd(nn.Module):
    """Changes an input between two layers, skips around its blocks, calls one twice and one never."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.unused = (nn.Linear(32, 32) for _ in range(3))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Dropout(), nn.Linear(32, 32)) for _ in range(3))

    def forward(self, x, attention_mask=None):
        assert attention_mask is None or attention_mask.any(), "all is padding"
        skip = self.blocks[1](self.a(x))
        return self.blocks[2][1](self.blocks[0](self.blocks[0](self.b(input=x.flip(-1))))) + skip


def values(model):
    return torch.cat([each.weight.dequantize().cpu() for each in model.modules() if isinstance(each, ft.Linear)])


def test_any_module_and_any_form_of_input(caplog):
    model, x = Odd(), torch.randn(3, 2, 40, 32) * torch.randn(32).exp()
    padded = [
        {"x": torch.cat((each, each + 9), 1), "attention_mask": torch.arange(80).expand(2, -1) < 40} for each in x
    ]
    results = []
    for calibration in list(x), ((each,) for each in x), padded:
        with caplog.at_level(logging.WARNING, "falchion"), torch.inference_mode(calibration is padded):
            summary = ft.quantize_(other := copy.deepcopy(model), "nvfp4", calibration=calibration)
        assert summary.calibration.fallbacks == {"unused": feedback.UNSEEN} and other.blocks[0][0].training
        results.append(values(other))
    assert torch.equal(results[0], results[1]) and error(results[2], results[0]) < 0.02
    assert "Scale search only, as no token reached it: unused" in caplog.text


def test_layers_share_a_hessian_only_while_they_read_the_same_values():
    layers = recognise(nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), None)
    recorder, x, y = Recorder(layers), torch.randn(5, 8), torch.randn(7, 8)
    for at in 0, 1:
        recorder.observe(layers[at].module, (x,), {})
    first = x.T @ x
    recorder.observe(layers[2].module, (x.mul_(2),), {})
    assert [len(group) for group, _ in recorder.linear_layers()] == [2, 1]
    recorder.observe(layers[1].module, (y,), {})
    found = [moments for _, moments in recorder.linear_layers()]
    assert [each.tokens for each in found] == [[5], [12], [5]]
    torch.testing.assert_close(
        torch.cat([each.hessians for each in found]), torch.stack((first, first + y.T @ y, 4 * first))
    )


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("calibration", "kind", "message"),
    [
        ([], ValueError, "calibration is empty"),
        (torch.zeros(4, 32), TypeError, "calibration must be a file's path, or a list"),
        (iter(lambda: (torch.zeros(1, 32),), None), ValueError, "over 1024 batches"),
        (["some text"], ValueError, "inputs, and not text, as it did not come from"),
        ([torch.zeros(4, 32), (torch.zeros(4, 32), torch.zeros(1))], ValueError, "fails on its .* all is padding"),
        ([torch.zeros(4, 32), torch.zeros(4, 31)], RuntimeError, "shapes cannot be multiplied"),
        ([torch.zeros(4, 32)] * 2, KeyboardInterrupt, None),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(calibration, kind, message):
    model, threads = Odd(), threading.active_count()
    if kind is KeyboardInterrupt:
        model.blocks[0][1].register_forward_hook(interrupt)

    def state():
        return [(type(each), set(vars(each)), each.training, *map(id, each.parameters())) for each in model.modules()]

    before = state()
    with pytest.raises(kind, match=message):
        ft.quantize_(model, "nvfp4", calibration=calibration)
    assert state() == before and threading.active_count() <= threads


def test_text_gives_the_models_true_scores_and_fused_layers_share_a_global_scale(text, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved("llama", tmp_path), dtype=torch.float32)
    dense, nearest = copy.deepcopy(model), copy.deepcopy(model)
    report = ft.quantize_(model, "nvfp4", calibration=text).calibration
    ft.quantize_(nearest, "nvfp4")
    batches = held_out(dense, text)
    assert (report.tokens, report.held_out_tokens, report.fallbacks) == (16 * 64, 2 * 64, {})
    expected = {
        "dense": 0,
        "nearest": divergence(nearest, dense, batches),
        "calibrated": divergence(model, dense, batches),
    }
    assert report.divergence == pytest.approx(expected, rel=0.01) and expected["calibrated"] < 0.6 * expected["nearest"]
    tokens = torch.cat([batch.predicted for batch in batches])
    assert report.perplexity["dense"] == pytest.approx(dense(tokens, labels=tokens).loss.exp().item(), rel=1e-3)
    for name, module in model.named_modules():
        if isinstance(module, ft.Linear):
            assert module.weight.packed._global_scale == nearest.get_submodule(name).weight.packed._global_scale


def test_a_16_bit_model_keeps_its_type_and_so_do_its_integer_scales(text, tmp_path, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved("llama", tmp_path)).to(device)
    nearest = copy.deepcopy(model)
    scores = ft.quantize_(model, "int4_1x64", calibration=text.read_text().splitlines()).calibration.divergence
    ft.quantize_(nearest, "int4_1x64")
    ours, usual = ({key: (t.shape, t.dtype) for key, t in each.state_dict().items()} for each in (model, nearest))
    assert ours == usual and scores["calibrated"] < 0.6 * scores["nearest"]


@pytest.mark.parametrize(
    ("name", "format", "device"),
    [
        ("qwen3_moe", "nvfp4", "cpu"),
        ("olmoe", "int4_1x32", "cpu"),
        ("gpt_oss", "mxfp4", "cpu"),
        ("mixtral", "fp8_128x128", "cpu"),
        ("gpt2", "mxfp4", "cpu"),
        ("t5", "fp8_row", "cpu"),
        ("llava", "mxfp8", "cpu"),
        pytest.param("qwen3_moe", "nvfp4", "cuda", marks=pytest.mark.gpu),
        pytest.param("llava", "int4_1x32", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_the_command(name, format, text, tmp_path, capsys, monkeypatch, device):
    monkeypatch.setattr(progress, "_SECONDS_A_LINE", 0)
    monkeypatch.setattr(run, "_EXPERTS_BYTES", 100_000)
    source = saved(name, tmp_path / "dense")
    assert command(source, tmp_path / "plain", "--format", format) == 0
    assert command(source, tmp_path / "out", "--format", format, "--calibrate", text, device=device) == 0
    out, err = capsys.readouterr()
    assert "calibrating: 100%, 0:00:00 left" in err and ("no token reached it" in out) == (name == "llava")

    plain, written = Checkpoint(tmp_path / "plain"), Checkpoint(tmp_path / "out")
    assert sorted(each.name for each in plain.folder.iterdir()) == sorted(
        each.name for each in written.folder.iterdir()
    )
    assert (plain.folder / "config.json").read_text() == (written.folder / "config.json").read_text()
    assert {key: (each.shape, each.dtype) for key, each in plain.entries.items()} == {
        key: (each.shape, each.dtype) for key, each in written.entries.items()
    }
    for key in plain.names():
        a, b = plain.load(key), written.load(key)
        assert a.global_scale == b.global_scale if isinstance(a, fc.QuantizedTensor) else torch.equal(a, b)

    dense, *models = (
        ft.from_pretrained(tmp_path / each, device="cpu", dtype="float32") for each in ("dense", "plain", "out")
    )
    before, after = (divergence(each, dense, held_out(dense, text)) for each in models)
    assert after < 0.85 * before
    if device == "cpu":  # a GPU runs the model in BF16, whose own noise is larger than some of these
        printed = re.search(r"divergence +0\S* +(\S+) +(\S+)", out).groups()
        assert list(map(float, printed)) == pytest.approx([before, after], rel=0.02, abs=1e-4)


@pytest.mark.gpu
def test_a_model_on_the_cpu_visits_the_gpu_a_block_at_a_time():
    model = build("llama", torch.bfloat16, num_hidden_layers=24, hidden_size=256, intermediate_size=256)
    layers, seen = model.model.layers, set()
    for layer in layers:
        layer.mlp.register_forward_hook(lambda *_: seen.add(sum(each.mlp.up_proj.weight.is_cuda for each in layers)))
    summary = ft.quantize_(
        model, "mxfp4", lambda _, key: key.endswith("up_proj"), calibration=[torch.randint(96, (8, 64), device="cuda")]
    )
    assert seen == {1} and not summary.calibration.fallbacks
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {"cpu"}


def test_an_fp8_checkpoint_is_calibrated_as_its_values_are(text, tmp_path):
    assert command(saved("mixtral", tmp_path / "dense"), tmp_path / "fp8", "--format", "fp8_row") == 0
    assert command(tmp_path / "fp8", tmp_path / "out", "--calibrate", text) == 0
    assert command(tmp_path / "fp8", tmp_path / "plain") == 0
    fp8, plain, out = (ft.from_pretrained(tmp_path / each, device="cpu") for each in ("fp8", "plain", "out"))
    assert divergence(out, fp8, held_out(fp8, text)) < 0.85 * divergence(plain, fp8, held_out(fp8, text))


def test_the_command_holds_one_block_in_memory(text, tmp_path, monkeypatch):
    held, score = set(), run._Run._score

    def counting(self, block, layers):
        weights = (layer.module.weight for layer in self._job.layers)
        held.add(sum(each.untyped_storage().nbytes() >= each.nbytes for each in weights))
        score(self, block, layers)

    monkeypatch.setattr(run._Run, "_score", counting)
    assert command(saved("llama", tmp_path / "dense"), tmp_path / "out", "--calibrate", text) == 0
    assert held == {0, 7}


def test_the_commands_errors_come_before_any_work(text, tmp_path, capsys):
    llama, whisper = saved("llama", tmp_path / "llama"), saved("whisper", tmp_path / "whisper")
    (llama / "model.safetensors").unlink()
    (tmp_path / "short").write_text("w3\nw4\n")
    for model, arguments, message in [
        (llama, ["--calibrate", tmp_path / "short"], "short, line 2: the text ends after 2 tokens"),
        (llama, ["--calibrate", tmp_path / "absent"], "No such file"),
        (llama, ["--samples", 4], "need --calibrate"),
        (whisper, ["--calibrate", text], "reads input_features, not text"),
    ]:
        assert command(model, tmp_path / "out", *arguments) == 1
        assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
