"""Reading checkpoints: values, files, the hub, and what is refused."""

import copy
import json
import shutil

import falchion as fc
import pytest
import torch
from checkpoint_files import places_in, same_bytes, save
from compressed_tensors.quantization import preset_name_to_scheme
from falchion.checkpoints._reader import Checkpoint
from falchion.checkpoints._schemes import _PRESETS
from hypothesis import given, settings
from hypothesis import strategies as st

INDEX = "model.safetensors.index.json"
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
DEEPSEEK = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
GPT_OSS = {"quant_method": "mxfp4"}


def compressed(weights=None, **others):
    groups = {"group_0": {"targets": ["Linear"], "weights": {**NVFP4, **(weights or {})}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **others}


def filled(byte, *shape, dtype=torch.uint8):
    return torch.full(shape, byte, dtype=torch.uint8).view(dtype)


def e4m3(*shape):
    return filled(0x7E, *shape, dtype=torch.float8_e4m3fn)


def nvfp4(layer="up", divisor=2688.0):
    """Codes of 6 under scales of 448."""
    parts = {"packed": filled(0x77, 4, 64), "scale": e4m3(4, 8), "global_scale": torch.tensor([divisor])}
    return {f"{layer}.weight_{part}": tensor for part, tensor in parts.items()}


def test_the_global_scale_multiplies_whoever_wrote_it(tmp_path, device):
    modelopt = {"up.weight": filled(0x77, 4, 64), "up.weight_scale": e4m3(4, 8)}
    modelopt |= {"up.weight_scale_2": torch.tensor(1 / 2688), "up.input_scale": torch.tensor(3.0)}
    for folder in (save(tmp_path / "a", nvfp4(), compressed()), save(tmp_path / "b", modelopt, MODELOPT)):
        checkpoint = Checkpoint(folder)
        assert checkpoint.names() == ["up.weight"]
        values = fc.dequantize(checkpoint.load("up.weight", device))
        assert torch.equal(values, torch.ones(4, 128, device=device))


def test_fused_projections_keep_their_own_global_scales(tmp_path):
    checkpoint = Checkpoint(save(tmp_path, nvfp4("gate") | nvfp4("up", 4 * 2688.0), compressed(), shards=2))
    sums = [fc.linear(torch.ones(1, 128), checkpoint.load(name))[0, 0].item() for name in checkpoint.names()]
    assert sums == pytest.approx([128, 32])


@settings(max_examples=20)
@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(["float32", "bfloat16", "float8_e8m0fnu"]))
def test_fp8_blocks_of_any_size(tmp_path_factory, n, k, scale_type):
    codes = torch.randn(n, k).to(torch.float8_e4m3fn)
    scale = (torch.rand(-(-n // 128), -(-k // 128)) + 0.1).to(getattr(torch, scale_type))
    folder = save(tmp_path_factory.mktemp("fp8"), {"a.weight": codes, "a.weight_scale_inv": scale}, DEEPSEEK, shards=2)
    q = Checkpoint(folder).load("a.weight")
    assert same_bytes(q.data, codes)
    assert torch.equal(fc.dequantize(q), codes.float() * scale.float().kron(torch.ones(128, 128))[:n, :k])


def test_a_mix_tells_a_rows_scales_from_blocks(tmp_path):
    layers = {"a": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "b": {"quant_algo": "FP8_PB_WO"}}
    tensors = {"a.weight_scale": torch.rand(3, 1), "b.weight_scale": torch.rand(1, 3)}
    tensors |= {"a.weight": e4m3(3, 384), "b.weight": e4m3(3, 384)}
    checkpoint = Checkpoint(save(tmp_path, tensors, {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}))
    assert [checkpoint.load(name).format for name in checkpoint.names()] == ["fp8_row", "fp8_128x128"]


def test_plain_tensors_come_in_layer_order_and_own_their_memory(tmp_path):
    tensors = {f"layers.{index}.weight": torch.randn(3).half() for index in (2, 10)}
    tensors |= {"norm.q_scale": torch.arange(3), "scalar": torch.tensor(2.0), "void": torch.zeros(0, 3)}
    checkpoint = Checkpoint(str(save(tmp_path, tensors, model_type="toy")))
    assert (checkpoint.names(), checkpoint.config) == (list(tensors), {"model_type": "toy"})
    for name, tensor in tensors.items():
        checkpoint.load(name).zero_()
        torch.testing.assert_close(checkpoint.load(name), tensor, rtol=0, atol=0)
    with pytest.raises(ValueError, match="has no tensor named other"):
        checkpoint.load("other")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (compressed(transform_config={"config_groups": {"R1": {"type": "hadamard"}}}), "rotations are not"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse storage"),
        (compressed({"type": "codebook"}), "group_0.weights.type is 'codebook'; only float and int"),
        (compressed({"type": "int", "strategy": "tensor"}), "a scale for each group or channel"),
        (compressed({"type": "int", "strategy": "channel", "num_bits": 2}), "num_bits is 2; integers must have 4 or 8"),
        (compressed({"symmetric": False}), "zero points"),
        (compressed({"actorder": "group"}), "reordered groups"),
        (compressed({"num_bits": 6}), "num_bits is 6; only 4 or 8"),
        (compressed({"group_size": 32}), "group_size is 32; only 16"),
        (compressed({"num_bits": 8, "strategy": "block", "block_structure": [64, 64]}), r"only \[128, 128\]"),
        (compressed(config_groups=[]), r"config_groups is \[\]; it must be an object"),
        ({**MODELOPT, "quant_algo": "NVFP4_AWQ"}, "AWQ pre-scales"),
        ({**MODELOPT, "quant_algo": "W8A16"}, "quant_algo is 'W8A16'; only NVFP4"),
        ({**MODELOPT, "group_size": 32}, "NVFP4 is supported with 16"),
        (
            {**MODELOPT, "swap_weight_nibbles": True},
            "swap_weight_nibbles is True; only codes and scales in their plain",
        ),
        ({**MODELOPT, "checkpoint_weight_scale_layout": "swizzled"}, "scale_layout is 'swizzled'"),
        (compressed(config_groups={"W3A16": ["Linear"]}), "W3A16 is .*; of the presets only"),
        ({**DEEPSEEK, "fmt": "e5m2"}, "only e4m3"),
        ({**DEEPSEEK, "weight_block_size": [64, 64]}, r"weight_block_size is \[64, 64\]"),
        ({"quant_method": "hqq"}, "quant_method is 'hqq'; only compressed-tensors"),
        ({"load_in_4bit": True}, "quant_method is missing"),
    ],
)
def test_unsupported_schemes(tmp_path, config, cause):
    with pytest.raises(ValueError, match=f"config.json: quantization_config.*{cause}"):
        Checkpoint(save(tmp_path, nvfp4(), config))


@pytest.mark.parametrize(
    ("changes", "culprit", "cause"),
    [
        ({"weight_scale": e4m3(4, 7)}, "weight_scale", r"has shape \(4, 7\), but nvfp4 .* \(4, 128\) needs \(4, 8\)"),
        ({"weight_scale": e4m3(8, 4)}, "weight_scale", r"has shape \(8, 4\)"),
        ({"weight_scale": torch.ones(4, 8)}, "weight_scale", "must be F8_E4M3 for nvfp4, but is F32"),
        ({"weight_scale": None}, "weight_packed", "has no up.weight_scale,"),
        ({"weight_global_scale": None}, "weight_packed", "has no up.weight_global_scale"),
        ({"weight_global_scale": torch.ones(2)}, "weight_global_scale", "must be one float"),
        ({"weight_packed": None}, "weight_global_scale", "has no up.weight_packed"),
        ({"weight_packed": torch.zeros(4, 16, dtype=torch.int32)}, "weight_packed", "must be U8 for nvfp4, but is I32"),
        ({"weight_packed": filled(0, 256)}, "weight_packed", "must be a matrix"),
        ({"weight_packed": filled(0, 0, 64)}, "weight_packed", "is empty"),
        ({"weight": torch.ones(4, 128)}, "weight", "has no place beside up.weight_packed"),
        ({"weight_zero_point": filled(0, 4, 8)}, "weight_zero_point", "has no place beside up.weight_packed"),
        ({"pre_quant_scale": torch.ones(128)}, "pre_quant_scale", "is an AWQ pre-scale"),
        ({"weight_g_idx": torch.arange(128)}, "weight_g_idx", "has no place beside up.weight_packed"),
        ({"down_proj_scale_inv": torch.ones(2, 1, 1)}, "down_proj_scale_inv", "scales a stack of experts"),
        ({"other": e4m3(2, 2)}, "other", "is F8_E4M3, but has no scales"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, changes, culprit, cause):
    tensors = nvfp4() | {f"up.{part}": tensor for part, tensor in changes.items()}
    save(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None}, compressed())
    with pytest.raises(ValueError, match=f"^up.{culprit} in .*model.safetensors {cause}"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        (None, {"a.weight": e4m3(2, 2)}, "a.weight in .* the config declares no format"),
        (DEEPSEEK, {"a.weight": e4m3(2, 2)}, "a.weight in .* has no a.weight_scale_inv"),
        (DEEPSEEK, {"a.weight": torch.ones(2, 2), "a.weight_scale_inv": torch.ones(1, 1)}, "must be F8_E4M3"),
        (GPT_OSS, {"down_proj_blocks": filled(0, 2, 4, 32)}, r"must have shape \(E, N, K/32, 16\)"),
        (GPT_OSS, {"down_proj_blocks": filled(0, 2, 4, 2, 16)}, "down_proj_blocks in .* has no down_proj_scales"),
        (GPT_OSS, {"down_proj_blocks": filled(0, 2, 4, 2, 16), "down_proj": torch.ones(1)}, "also stored quantized"),
    ],
)
def test_tensors_that_contradict_the_config(tmp_path, config, tensors, message):
    with pytest.raises(ValueError, match=message):
        Checkpoint(save(tmp_path, tensors, config))


def fp8(scale, suffix="_scale"):
    """Ones, if the scale has the value 1/256."""
    return {"up.weight": torch.full((4, 128), 256.0).to(torch.float8_e4m3fn), f"up.weight{suffix}": scale}


def by(*shape):
    return torch.full(shape, 1 / 256)


MODELOPT_ONES = {
    "up.weight": filled(0x77, 4, 64),
    "up.weight_scale": e4m3(4, 8),
    "up.weight_scale_2": by() * 256 / 2688,
}
NANS = [filled(byte, 4, 8, dtype=torch.float8_e4m3fn) for byte in (0x7F, 0xFF)]
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"up": {"quant_algo": "NVFP4"}}}


@pytest.mark.parametrize(
    ("config", "tensors"),
    [
        ({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "swap_weight_nibbles": False}, MODELOPT_ONES),
        ({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}, MODELOPT_ONES),
        (DEEPSEEK | MIXED, MODELOPT_ONES),
        (DEEPSEEK | MIXED, fp8(by(1, 1), "_scale_inv")),
        ({**MODELOPT, "quant_algo": "W8A16_FP8"}, fp8(by()) | {"attn.prob_output_scale": by()}),
        ({**MODELOPT, "quant_algo": "FP8_BLOCK_SCALES"}, fp8(by(1, 1), "_scale_inv")),
        ({"quant_method": "fbgemm_fp8"}, fp8(by(4, 1)) | {"up.input_scale_ub": by(1)}),
        ({"quant_method": "mxfp8"}, fp8(filled(119, 4, 4), "_scale_inv")),
        ({"quant_method": "fp8"}, fp8(by(4, 1))),
        ({"quant_method": "fp8"}, {"up.weight": e4m3(130, 2), "up.weight_scale_inv": by(2, 1) * 256 / 448}),
        ({**DEEPSEEK, "weight_block_size": [1, 32]}, fp8(by(4, 4), "_scale_inv")),
        ({**DEEPSEEK, "fmt": "float8_e4m3fn"}, fp8(by(1, 1), "_scale_inv")),
        (compressed(config_groups={"nvfp4A16": ["Linear"]}), nvfp4()),
        (compressed(config_groups={"a": {"weights": {"type": "FLOAT"}}}), fp8(by(1))),
        (compressed(config_groups={"a": {"weights": {"type": "float", "group_size": -1}}}), fp8(by(4, 1))),
    ],
)
@pytest.mark.parametrize("inside", [False, True])
def test_other_spellings(tmp_path, config, tensors, inside):
    settings = {"text_config": {"quantization_config": config}} if inside else {"quantization_config": config}
    checkpoint = Checkpoint(save(tmp_path, tensors, **settings))
    assert checkpoint.names() == ["up.weight"] and "quantization_config" not in json.dumps(checkpoint.config)
    assert fc.dequantize(checkpoint.load("up.weight")).unique().tolist() == pytest.approx([1])


def test_presets_are_those_of_compressed_tensors(tmp_path):
    for name in _PRESETS:
        whole = {"a": json.loads(preset_name_to_scheme(name, ["Linear"]).model_dump_json())}
        groups = whole, {name: ["Linear"]}
        expected, found = (Checkpoint(save(tmp_path, {"a": by()}, compressed(config_groups=each))) for each in groups)
        assert found.declared == expected.declared


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        (DEEPSEEK, fp8(by(1, 1) * torch.nan, "_scale_inv"), "up.weight_scale_inv in .* holds NaN or Inf"),
        (DEEPSEEK, fp8(by(1, 1).bfloat16() * torch.inf, "_scale_inv"), "up.weight_scale_inv in .* holds NaN or Inf"),
        ({"quant_method": "mxfp8"}, fp8(filled(255, 4, 4)), "up.weight_scale in .* holds NaN"),
        ({"quant_method": "mxfp8"}, fp8(by(4, 4) * 3, "_scale_inv"), "must hold powers of two"),
        *((compressed(), nvfp4() | {"up.weight_scale": nan}, "weight_scale in .* holds NaN") for nan in NANS),
        ({"quant_method": "fp8"}, {"up.weight": NANS[0], "up.weight_scale": by()}, "up.weight in .* holds NaN"),
    ],
)
def test_damaged_values(tmp_path, config, tensors, message):
    with pytest.raises(ValueError, match=message):
        Checkpoint(save(tmp_path, tensors, config)).load("up.weight")


@pytest.mark.parametrize("divisor", [0.0, -1.0, float("inf"), float("nan")])
def test_unusable_global_scales(tmp_path, divisor):
    checkpoint = Checkpoint(save(tmp_path, nvfp4(divisor=divisor), compressed()))
    with pytest.raises(ValueError, match=f"up.weight_global_scale in .* is {divisor}, which is no usable"):
        checkpoint.load("up.weight")


def test_damaged_folders(tmp_path):
    def refusal(source=tmp_path):
        with pytest.raises(ValueError) as error:
            Checkpoint(source)
        return str(error.value)

    opened = Checkpoint(save(tmp_path, nvfp4(), compressed(), shards=3))
    opened.load("up.weight")
    shard = tmp_path / "1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert refusal().startswith(f"{shard} is not a whole safetensors file")
    with pytest.raises(ValueError, match=r"1\.safetensors is not a whole"):
        opened.load("up.weight")
    shutil.copyfile(tmp_path / "0.safetensors", shard)
    assert refusal() == f"{shard} has no up.weight_scale, though {INDEX} puts it there"
    assert "is a file, but a checkpoint is a folder" in refusal(shard)
    shard.unlink()
    assert refusal() == f"{shard} is missing: {INDEX} puts up.weight_scale there"
    (tmp_path / INDEX).write_text("{}")
    assert "has no weight_map" in refusal()
    (tmp_path / INDEX).unlink()
    assert "has neither model.safetensors nor" in refusal()
    (tmp_path / "config.json").unlink()
    assert refusal() == f"{tmp_path} has no config.json"
    assert refusal(str(tmp_path / "gone")).endswith("gone does not exist")


def test_shards_stay_inside_the_folder(tmp_path):
    outside = save(tmp_path, {"a": torch.ones(1)}) / "model.safetensors"
    folder = save(tmp_path / "model", {"a": torch.ones(1)}, shards=2)
    for shard in ("../model.safetensors", "x/../../model.safetensors", str(outside), 3, ["0.safetensors"]):
        (folder / INDEX).write_text(json.dumps({"weight_map": {"a": shard}}))
        with pytest.raises(ValueError, match=r"puts a in .*, which is no file inside the folder"):
            Checkpoint(folder)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"{", "is not JSON"),
        (lambda: b'{"a": "\xff"}', "is not JSON"),
        (lambda: b'{"a": ' + b"1" * 100_000 + b"}", "is not JSON"),
        (lambda: b"[]", "must hold an object"),
        (lambda: b'{"a": ' + b"[" * 32 + b"]" * 32 + b"}", "is nested more than 32 deep"),
        (lambda: b"[" * 1_000_000, "is nested more than 32 deep"),
        (lambda: b"{}".ljust((16 << 20) + 1), "may have at most 16 MiB"),
    ],
)
def test_configs_past_the_limits(tmp_path, make, cause):
    (tmp_path / "config.json").write_bytes(make())
    with pytest.raises(ValueError, match=f"config.json {cause}"):
        Checkpoint(tmp_path)


def test_a_config_at_the_limits_with_a_byte_order_mark(tmp_path):
    text = '\ufeff{"name": "é", "a": ' + "[" * 31 + "]" * 31 + "}"
    (save(tmp_path, {"a": torch.ones(1)}) / "config.json").write_bytes(text.encode().ljust(16 << 20))
    assert Checkpoint(tmp_path).config["name"] == "é"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "fp8", "float", "MIXED_PRECISION"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["weights", "a"]), inner),
    max_leaves=3,
)


@settings(max_examples=200)
@given(st.data())
def test_a_mangled_config_is_refused_or_changes_no_value(tmp_path_factory, data):
    mixed = {**MODELOPT, "quant_algo": "MIXED_PRECISION", "quantized_layers": {"up": {"quant_algo": "NVFP4"}}}
    full = compressed({"symmetric": True, "actorder": None}, transform_config={}, sparsity_config={"format": "dense"})
    config = {"quantization_config": copy.deepcopy(data.draw(st.sampled_from([full, full, mixed, DEEPSEEK])))}
    parent, key = data.draw(st.sampled_from(list(places_in(config))))
    parent[key] = data.draw(JSON)
    folder = save(tmp_path_factory.getbasetemp() / "mangled", nvfp4(), **config)
    try:
        checkpoint = Checkpoint(folder)
    except ValueError as error:
        assert str(folder) in str(error)
    else:
        assert fc.dequantize(checkpoint.load("up.weight")).unique().tolist() == [1]
