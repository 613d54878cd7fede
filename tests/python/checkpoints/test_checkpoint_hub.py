"""Every way of reading a model from the hub gets the files that transformers would, and names what goes wrong."""

import json
import re
import shutil
import time

import falchion.torch as ft
import huggingface_hub
import pytest
import torch
import transformers
from checkpoint_files import small_model
from falchion._ops.kernel_set import KernelSet
from falchion.checkpoints._layer import load_layer
from falchion.checkpoints._reader import Checkpoint
from falchion.cli import main
from falchion.torch._model_kernels import add_model
from hub import NAME, serving

UP = "model.layers.0.mlp.up_proj.weight"
TEMPLATE = "additional_chat_templates/tools.jinja"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    small_model().save_pretrained(folder := tmp_path_factory.mktemp("sharded"), max_shard_size="100KB")
    return folder


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    with serving(shutil.copytree(sharded, tmp_path / "remote"), tmp_path / "cache", monkeypatch) as server:
        yield server


def configure(folder, **settings):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_bytes()) | settings))


def weights_from(hub):
    return {name for name in hub.downloaded if name.endswith(".safetensors")}


def kernels_of(model):
    add_model(needs := KernelSet(90), str(model), "nvfp4")
    return needs.kernels


@pytest.mark.parametrize("file", ["model.safetensors", "newer.safetensors"])
def test_old_shards_beside_the_weights_are_not_read(hub, file, tmp_path):
    newer = small_model()
    newer.get_parameter(UP).data.fill_(3)
    newer.save_pretrained(tmp_path / "newer")
    (tmp_path / "newer" / "model.safetensors").rename(hub.folder / file)
    if file != "model.safetensors":
        configure(hub.folder, transformers_weights=file)
    for name in (NAME, str(hub.folder)):
        assert (ft.from_pretrained(name, device="cpu").get_parameter(UP) == 3).all()
        assert (load_layer(name, UP, 32).weight == 3).all()
    assert weights_from(hub) == {file}
    assert main(["quantize", NAME, "-o", str(tmp_path / "out"), "--device", "cpu"]) == 0
    assert (ft.from_pretrained(tmp_path / "out", device="cpu").get_parameter(UP) == 3).all()


def test_offline_what_transformers_cached_is_enough(hub, monkeypatch, tmp_path):
    expected = transformers.AutoModelForCausalLM.from_pretrained(NAME).get_parameter(UP)
    kernels = kernels_of(hub.folder)
    shutil.rmtree(hub.folder)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(ft.from_pretrained(NAME, device="cpu").get_parameter(UP), expected)
    assert kernels_of(NAME) == kernels
    assert main(["quantize", NAME, "-o", str(tmp_path / "out"), "--device", "cpu"]) == 0
    with pytest.raises(ValueError, match=r"someone/else is no file or folder, and the hub .* offline"):
        Checkpoint("someone/else")


def test_revision_token_and_subfolder(hub):
    hub.token, hub.revision = "secret", "v2"
    shutil.move(shutil.copytree(hub.folder, hub.folder.parent / "text"), hub.folder)
    (hub.folder / "config.json").unlink()
    with pytest.raises(ValueError, match=f"^{NAME} is gated"):
        ft.from_pretrained(NAME)
    with pytest.raises(ValueError, match=f"^{NAME} .* no such revision"):
        ft.from_pretrained(NAME, token="secret")
    model = ft.from_pretrained(NAME, "mxfp4", device="cpu", token="secret", revision="v2", subfolder="text")
    assert model.name_or_path == NAME and all(name.startswith("text/") for name in hub.downloaded)
    with pytest.raises(ValueError, match=r"^someone/else is no file or folder, and the hub has no such model"):
        Checkpoint("someone/else")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json", "model-00002"])
def test_a_dropped_connection(hub, file, monkeypatch):
    hub.drops = min(hub.folder.glob(f"{file}*")).name
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client tries again
    with pytest.raises(ValueError, match=f"^{NAME} .* the hub did not give it: .*disconnected"):
        Checkpoint(NAME)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method is 'hqq'"),
        ({"model_type": "mine"}, "model_type is 'mine', which transformers .* does not know"),
        ({"transformers_weights": "../model.safetensors"}, "transformers_weights is .* inside the folder"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_fetched(hub, settings, cause, capsys):
    configure(hub.folder, **settings)
    with pytest.raises(ValueError, match=cause):
        ft.from_pretrained(NAME, device="cpu")
    assert main(["precompile", NAME]) == 1 and re.search(cause, capsys.readouterr().err)
    assert not weights_from(hub)


def test_precompile_reads_only_headers_and_demo_one_shard(hub):
    assert kernels_of(NAME) == kernels_of(hub.folder) and not weights_from(hub)
    assert load_layer(NAME, UP, 32).name == UP and len(weights_from(hub)) == 1


def test_quantize_fetches_the_models_own_files(hub, tmp_path):
    for name in (TEMPLATE, "old/a.json", "pytorch_model.bin"):
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (hub.folder / name).write_text(name)
    assert main(["quantize", NAME, "-o", str(tmp_path / "out"), "--device", "cpu"]) == 0
    assert (tmp_path / "out" / TEMPLATE).read_text() == TEMPLATE
    assert not hub.downloaded & {"old/a.json", "pytorch_model.bin"}
