"""GPTQ, AWQ and compressed-tensors' integers, against their producers' own code."""

import hashlib
import json
import shutil
from pathlib import Path

import falchion as fc
import falchion.torch as ft
import pytest
import torch
import transformers
from checkpoint_files import error_between, places_in, save, seeded_weight, values_of
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import IntQuantizationCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from falchion._ops.kernel_set import KernelSet
from falchion.checkpoints._integers import encode
from falchion.checkpoints._reader import Checkpoint
from falchion.checkpoints._schemes import PACK_QUANTIZED
from falchion.cli import main
from falchion.torch._model_kernels import add_model
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny_models import build

EXPORTS = Path(__file__).parent / "integer_exports"
# The formats, whether there are zero points, and whether there is act-order.
EXPECTED = {
    "autogptq_symmetric": ({"int4_1x32"}, False, False),
    "autogptq_act_order": ({"int4_1x32"}, True, True),
    "autogptq_8_bits": ({"int8_row"}, False, False),
    "autoawq": ({"int4_1x32"}, True, False),
    "compressed_act_order": ({"int4_1x32"}, True, True),
    "gptqmodel_v1": ({"int4_1x64", "int8_1x128"}, True, False),
    "gptqmodel_v2": ({"int4_1x64"}, True, True),
}
TOKENS = torch.arange(3, 91, 8)[None]
Q = "model.layers.0.self_attn.q_proj"


def digest(weight):
    return hashlib.sha256((weight.float().cpu() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]


def dense_twin(folder, scratch):
    """What transformers makes of the checkpoint's values."""
    checkpoint = Checkpoint(folder)
    names = [name for name in checkpoint.names() if not checkpoint.is_idle_bias(name)]
    tensors = {name: values_of(checkpoint.load(name), torch.float32) for name in names}
    return transformers.AutoModelForCausalLM.from_pretrained(
        save(scratch, tensors, **checkpoint.config), dtype=torch.float32
    )


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.cpu()


def edited(export, folder, tensors=lambda stored: {}, **changes):
    folder = shutil.copytree(EXPORTS / export, folder / export)
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    stored = load_file(file := next(folder.glob("*.safetensors")))
    save_file({name: each.clone() for name, each in (stored | tensors(stored)).items() if each is not None}, file)
    return folder


@pytest.mark.parametrize("export", EXPECTED)
def test_every_weight_is_what_its_producer_reads(export, device):
    checkpoint, digests = Checkpoint(EXPORTS / export), json.loads((EXPORTS / export / "digests.json").read_bytes())
    weights = {name: checkpoint.load(name, device) for name in checkpoint.names() if checkpoint.format_of(name)}
    dtype = getattr(torch, checkpoint.dtype)
    assert {name: digest(values_of(weight, dtype)) for name, weight in weights.items()} == digests
    formats, has_zero_points, is_reordered = EXPECTED[export]
    assert {checkpoint.format_of(name) for name in weights} == formats
    for weight in weights.values():
        assert (weight.columns is not None) == is_reordered
        assert (weight.zero_point is not None) == has_zero_points
    if export.startswith("gptqmodel"):  # which the first version stores as -1
        assert 0 in weights[f"{Q}.weight"].zero_point


@pytest.mark.parametrize(
    ("export", "refusal"),
    [
        ("autogptq_symmetric", None),
        ("gptqmodel_v1", None),
        ("autogptq_act_order", "actorder='group' has been removed"),
        ("autoawq", "transformers misreads experts with zero points"),
    ],
)
def test_a_model_runs_and_is_saved_with_its_own_values(export, refusal, tmp_path, device):
    model, twin = ft.from_pretrained(EXPORTS / export, device=device), dense_twin(EXPORTS / export, tmp_path / "twin")
    assert isinstance(model.get_submodule(Q), ft.Linear) and model.dtype == torch.float16
    assert all(isinstance(each, ft.PackedTensor) for name, each in model.named_parameters() if "experts" in name)
    assert error_between(logits(model), logits(twin)) < 5e-3

    model.save_pretrained(saved := tmp_path / "saved")
    before, after = Checkpoint(EXPORTS / export), Checkpoint(saved)
    assert after.source.config["quantization_config"]["quant_method"] == "compressed-tensors"
    for name in after.names():
        assert after.format_of(name) == before.format_of(name)
        assert torch.equal(values_of(after.load(name)), values_of(before.load(name))), name
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            transformers.AutoModelForCausalLM.from_pretrained(saved)
    else:
        assert error_between(logits(transformers.AutoModelForCausalLM.from_pretrained(saved)), logits(twin)) < 5e-3


@pytest.mark.parametrize(("name", "format"), [("mixtral", "int4_1x32"), ("llama", "int8_row")])
def test_transformers_loads_what_the_command_writes(name, format, tmp_path):
    (dense := build(name, torch.bfloat16, num_hidden_layers=1)).save_pretrained(tmp_path / "dense")
    assert main(["quantize", str(tmp_path / "dense"), "--format", format, "-o", str(tmp_path / "out")]) == 0
    theirs, report = type(dense).from_pretrained(tmp_path / "out", output_loading_info=True)
    logits(theirs)  # which decompresses it
    ours, q = dense_twin(tmp_path / "out", tmp_path / "twin"), Checkpoint(tmp_path / "out").load(f"{Q}.weight")
    assert not any(report.values()) and torch.equal(
        q.data, fc.quantize(dense.get_submodule(Q).weight.data, format).data
    )
    for key, weight in ours.named_parameters():
        assert torch.equal(theirs.get_parameter(key), weight.bfloat16()), key
    assert main(["quantize", str(tmp_path / "out"), "-o", str(tmp_path / "again")]) == 1


def compressed_by_its_producer(weight, packs=True, **arguments):
    """The config's group, the tensors, and the values."""
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=ct.QuantizationArgs(**arguments))
    groups = weight.unflatten(1, (-1, arguments.get("group_size", weight.shape[1])))
    scale, zero_point = calculate_qparams(*groups.aminmax(dim=2), scheme.weights)
    compressor = PackedQuantizationCompressor if packs else IntQuantizationCompressor
    tensors = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}, scheme)
    return json.loads(scheme.model_dump_json()), tensors, compressor.decompress(tensors, scheme)["weight"]


def save_layers(folder, *layers):
    groups = {str(index): group for index, (group, _) in enumerate(layers)}
    tensors = {f"{index}.{part}": each for index, (_, parts) in enumerate(layers) for part, each in parts.items()}
    return save(folder, tensors, {"quant_method": "compressed-tensors", "config_groups": groups})


@given(
    st.sampled_from([(4, 32), (4, 64), (4, 96), (4, 128), (4, 256), (4, 0), (8, 128), (8, 256), (8, 0)]),
    st.booleans(),
    st.booleans(),
    st.integers(1, 19),
    st.integers(1, 5),
)
def test_compressed_tensors_both_ways(tmp_path_factory, sizes, symmetric, packs, n, groups):
    (bits, group), packs = sizes, packs or sizes[0] == 4
    weight = seeded_weight("weight", (n, groups * (group or 6))) + 0.02
    strategy = {"group_size": group} if group else {"strategy": "channel"}
    config, tensors, values = compressed_by_its_producer(weight, packs, num_bits=bits, symmetric=symmetric, **strategy)
    q = Checkpoint(save_layers(tmp_path_factory.getbasetemp() / "integers", (config, tensors))).load("0.weight")
    assert torch.equal(fc.dequantize(q, torch.bfloat16), values) and (q.zero_point is None) == symmetric
    if packs and PACK_QUANTIZED[q.format].group == group:
        written = encode(PACK_QUANTIZED[q.format], q)
        assert written.keys() == tensors.keys() and all(torch.equal(written[part], tensors[part]) for part in tensors)


def test_only_the_stored_shape_tells_some_mixed_widths_apart(tmp_path):
    weights = {4: seeded_weight("a", (8, 128)), 8: seeded_weight("b", (8, 64))}
    layers = [compressed_by_its_producer(each, num_bits=bits, strategy="channel") for bits, each in weights.items()]
    checkpoint = Checkpoint(save_layers(tmp_path, *(layer[:2] for layer in layers)))
    for index, (*_, values) in enumerate(layers):
        assert torch.equal(values_of(checkpoint.load(f"{index}.weight"), torch.bfloat16), values)


def test_a_partial_group_and_an_order_that_the_config_does_not_declare(tmp_path):
    codes = torch.arange(40) % 16
    words = (codes.reshape(5, 8) << torch.arange(0, 32, 4)).sum(1).int()[:, None].repeat(1, 8)
    g_idx, scales = (torch.arange(40) % 5 == 0).int(), torch.tensor([[1.0], [-2.0]]).half().repeat(1, 8)
    tensors = {"qweight": words, "qzeros": torch.full((2, 1), 0x77777777).int(), "scales": scales, "g_idx": g_idx}
    checkpoint = Checkpoint(save(tmp_path, tensors, {"quant_method": "gptq", "bits": 4, "group_size": 32}))
    assert torch.equal(values_of(checkpoint.load("weight")), ((codes - 8.0) * scales[g_idx, 0]).expand(8, 40))


@pytest.mark.parametrize(
    ("export", "changes", "cause"),
    [
        ("gptqmodel_v2", {"bits": 3}, "bits is 3; integers must have 4 or 8 bits"),
        ("gptqmodel_v2", {"group_size": 16}, "group_size is 16; .* 4-bit integers must be a multiple of 32"),
        ("gptqmodel_v2", {"bits": 8}, "group_size is 64; .* 8-bit integers must be a multiple of 128"),
        ("gptqmodel_v2", {"dynamic": {"+:.*": {"bits": 2}}}, r"dynamic.\+:.\*.bits is 2"),
        ("gptqmodel_v2", {"checkpoint_format": "marlin"}, "only gptq and gptq_v2"),
        ("gptqmodel_v2", {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        ("gptqmodel_v2", {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        ("gptqmodel_v2", {"adapter": {"name": "lora"}}, "low-rank residuals"),
        ("gptqmodel_v2", {"group_size": 32}, r"has shape \(2, .*4-bit GPTQ v2 in groups of 32 .* needs \(4,"),
        ("gptqmodel_v2", {"sym": True}, "qzeros .* must all be 8"),
        ("autogptq_symmetric", {"checkpoint_format": "gptq_v2"}, "qzeros .* must all be 8 as GPTQ v2"),
        ("autoawq", {"version": "gemv"}, "version is 'gemv'; only gemm"),
        ("autoawq", {"quant_method": "gptq"}, "has shape"),
    ],
)
def test_configs_that_are_refused(export, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        Checkpoint(edited(export, tmp_path, **changes)).load(f"{Q}.weight")


UP = "model.layers.0.mlp.experts.1.up_proj"


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (lambda t: {f"{Q}.g_idx": t[f"{Q}.g_idx"] * 0}, "q_proj.g_idx .* is no permutation of whole groups"),
        (lambda t: {f"{Q}.g_idx": t[f"{Q}.g_idx"] - 1}, "q_proj.g_idx .* is no permutation of whole groups"),
        (lambda t: {f"{Q}.g_idx": None}, "has no .*g_idx, which act-order needs"),
        (lambda t: {f"{Q}.qzeros": None}, "has no .*qzeros"),
        (lambda t: {f"{Q}.qweight": t[f"{Q}.qweight"].long()}, "must be I32"),
        (lambda t: {f"{Q}.scales": t[f"{Q}.scales"] / 0}, "holds NaN or Inf"),
        (lambda t: {f"{Q}.bias": t[f"{Q}.bias"] + 1}, "q_proj.bias .* has no place in the qwen3_moe model"),
        (lambda t: {f"{UP}.g_idx": t[f"{UP}.g_idx"].flip(0)}, "gate and up .* have different g_idx"),
        (lambda t: {f"{UP}.scales": t[f"{UP}.scales"].float()}, "up_proj.qweight .* differs in its scales' type"),
    ],
)
def test_tensors_that_are_refused(tensors, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        ft.from_pretrained(edited("autogptq_act_order", tmp_path, tensors), device="cpu")


@given(st.data())
def test_a_mangled_config_is_refused_or_changes_no_value(tmp_path_factory, data):
    source = EXPORTS / data.draw(st.sampled_from(["autogptq_act_order", "autoawq", "compressed_act_order"]))
    folder = shutil.copytree(source, tmp_path_factory.getbasetemp() / source.name, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_bytes())
    parent, key = data.draw(st.sampled_from(list(places_in(config["quantization_config"]))))
    parent[key] = data.draw(st.sampled_from([None, True, False, -1, 0, 8, 64, 2**70, 0.5, "", "a", [], [1], {}]))
    (folder / "config.json").write_text(json.dumps(config))
    try:
        weight = values_of(Checkpoint(folder).load(f"{Q}.weight"))
    except ValueError as error:
        assert str(folder) in str(error)
    else:
        assert torch.equal(weight, values_of(Checkpoint(source).load(f"{Q}.weight")))


def test_precompile_lists_the_kernels_of_act_order():
    listed = {export: KernelSet(90) for export in ("autogptq_symmetric", "autogptq_act_order")}
    for export, kernels in listed.items():
        add_model(kernels, str(EXPORTS / export), None)
    plain, reordered = ({kernel[0] for kernel in kernels.kernels} for kernels in listed.values())
    assert any("int4" in name for name in plain)
    assert [any("column" in name for name in names) for names in (plain, reordered)] == [False, True]
