"""--additional-config, and the layers that vLLM keeps."""

import sys

import pytest
from engines import Engine, forked
from layouts import TOLERANCE, Checkpoint


@forked
def test_layers_are_ignored_and_added(tmp_path):
    checkpoint = Checkpoint(tmp_path, "llama", "nvfp4", rounded=r"(layers\.1.*(gate|up|o)_proj|lm_head)\.weight")
    ignore = ["layers.0", "[qkv]_proj", "re:.*down_proj", "nowhere"]
    engine = Engine(checkpoint.folder, {"ignore": ignore, "add": ["lm_head"], "precision": "fp8"})
    assert engine.taken() == ["lm_head", "model.layers.1.mlp.gate_up_proj", "model.layers.1.self_attn.o_proj"]
    assert checkpoint.error(engine.logprobs()) < TOLERANCE
    assert engine.log[0].startswith("Falchion runs 3 layers (3 nvfp4 linear, precision fp8). vLLM runs 6 (6 ignored).")
    assert "'nowhere'" in engine.log[1]


@forked
def test_a_stored_checkpoints_head_is_added(tmp_path):
    checkpoint = Checkpoint(tmp_path, "llama", "compressed fp8 rows")
    engine = Engine(checkpoint.folder, {"add": ["lm_head"], "format": "mxfp8"})
    assert "1 mxfp8 linear, precision exact" in engine.log[0]
    assert checkpoint.error(engine.logprobs()) < TOLERANCE + 0.03  # of MXFP8


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"formt": "nvfp4"}, "no key 'formt'"),
        ({"format": "nvfp3"}, "format must be one of .*nvfp4.*'nvfp3'"),
        ({"format": ["nvfp4"]}, "format must be one of"),
        ({"precision": "low"}, "precision must be .*'low'"),
        ({"ignore": "lm_head"}, "ignore must be a list"),
        ({"add": [3]}, "add must be a list"),
        ({"add": ["re:("]}, "no regular expression"),
        ({"fuse_activation": "no"}, "true or false"),
        ("nvfp4", "must be an object"),
    ],
)
def test_wrong_settings(given, message):
    from falchion.vllm._settings import Settings

    with pytest.raises(ValueError, match=message):
        Settings.read({"falchion": given})


@pytest.mark.parametrize(
    ("layout", "settings", "message"),
    [
        ("nvfp4", {"formt": "nvfp4"}, "no key 'formt'"),
        ("nvfp4", {"ignore": ["q_proj"]}, "only part of .*qkv_proj"),
        ("compressed nvfp4", {"format": "mxfp4"}, "quantized already"),
    ],
)
@forked
def test_settings_are_refused_before_a_weight_is_read(layout, settings, message, tmp_path):
    folder = Checkpoint(tmp_path, "llama", layout).folder
    (folder / "model.safetensors").write_bytes(b"unreadable")
    with pytest.raises(ValueError, match=message):
        Engine(folder, settings)


@forked
def test_an_old_gpu_and_another_release_keep_vllms_kernels(tmp_path, monkeypatch):
    from falchion.vllm import _choice, _config

    monkeypatch.setattr(_choice, "_capability", lambda: 75)
    monkeypatch.setattr(_config, "TESTED_RELEASES", ("0.1",))
    checkpoint = Checkpoint(tmp_path, "llama", "nvfp4", rounded="none")
    engine = Engine(checkpoint.folder)
    warning, line = engine.log
    assert warning.startswith("Falchion is tested with vLLM 0.1, but")
    assert line == "Falchion runs 0 layers. vLLM runs 9 (9 no kernel for sm_75)."
    assert checkpoint.error(engine.logprobs()) < TOLERANCE


@forked
def test_a_stored_format_stays_where_the_gpu_has_tensor_cores_for_it(tmp_path, monkeypatch):
    from falchion.vllm import _choice

    def stop(startup, prefix, reason, method):
        """vLLM's own kernels would need a GPU."""
        raise LookupError(f"{prefix}: {reason}")

    monkeypatch.setattr(_choice, "_capability", lambda: 89)
    monkeypatch.setattr(_choice.Startup, "leave", stop)
    with pytest.raises(LookupError, match="qkv_proj: sm_89 has tensor cores for fp8_row"):
        Engine(Checkpoint(tmp_path, "llama", "compressed fp8 rows").folder)

    formats = "fp8_row", "fp8_128x128", "nvfp4", "mxfp8", "int4_1x128"
    for sm, left in {80: 0, 86: 0, 89: 2, 90: 0, 100: 4, 120: 4}.items():
        assert tuple(format for format in formats if _choice._has_unused_hardware(sm, format)) == formats[:left]


@forked
def test_without_the_flag_nothing_of_falchion_loads(tmp_path):
    checkpoint = Checkpoint(tmp_path, "llama", "nvfp4", rounded="none")
    for name in [name for name in sys.modules if name.startswith("falchion")]:
        del sys.modules[name]
    engine = Engine(checkpoint.folder, quantization=None)
    assert (engine.taken(), engine.log) == ([], [])
    loaded = {name for name in sys.modules if name.startswith("falchion")}
    assert loaded == {"falchion", "falchion.vllm", "falchion.vllm._config"}
