"""Seeded damage to what our parsers read. Each input works, or gets an error that says where the fault is."""

import copy
import json

import falchion as fc
import falchion.operators as ops
import pytest
import torch
from checkpoint_files import places_in, save
from falchion._ops.native import native
from falchion.checkpoints._reader import Checkpoint
from hypothesis import example, given, settings
from hypothesis import strategies as st

# Any character, with those that end lines, strings and paths, or that no encoding takes, far likelier.
TEXT = st.text(st.sampled_from("\0\r\n\f\x1b\x85\u2028\ufeff\ud800\udcff\\/.#'\" \t") | st.characters(), max_size=4)


def spliced(whole, start, removed, inserted):
    start %= len(whole) + 1
    return whole[:start] + inserted + whole[start + removed :]


NUMBERS = st.sampled_from(["0", "-1", "0x7fffffff", "-2147483648", "1e999", "1e-999", str(2**63), "1j", "True"])
ODDITIES = st.sampled_from(["D", "T", "...", "()", "b''", "f'{x}'", "(yield)", "(x:=1)", "[x]", "*x", "(lambda:x)"])
CALLS = st.sampled_from(["relu", "tanh", "maximum", "sum", "max", "min", "x", "größe"])
DIMS = st.sampled_from(["", "", *(f", dim={dim}" for dim in ("0", "-1", "2", "[0, 1]", "(1, 1)", "[]", "1.0", "None"))])
EXPRESSIONS = st.recursive(
    st.sampled_from(["accum", "x", "v"]) | NUMBERS | ODDITIES,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*/"), inner)
        | st.builds("-{}".format, inner)
        | st.builds("{}({}{})".format, CALLS, st.lists(inner, min_size=1, max_size=2).map(", ".join), DIMS)
    ),
    max_leaves=4,
)
EPILOGUE = "def f(accum, x, v):\n    D = {}\n    T = {}\n    return D, T\n"


def check_epilogue(source):
    """Its result, if it is accepted."""
    out = torch.zeros(4, 6)
    try:
        epilogue = ops.EpilogueArguments(source, x=2, v=torch.ones(6), D=out, T=torch.zeros(4, 1))
        args = ops.GemmArguments(torch.ones(4, 8), torch.ones(8, 6), out, torch.float32, epilogue)
    except (ValueError, TypeError) as error:
        assert "of the epilogue: " in str(error)
        return None
    ops.get_operators(args)[0].run(args)
    return out


@settings(max_examples=150)
@given(EXPRESSIONS, st.just("sum(D, dim=1)") | EXPRESSIONS)
def test_epilogues_of_any_expression(first, second):
    out = check_epilogue(EPILOGUE.format(first, second))
    assert out is None or out.unique().numel() == 1 or out.isnan().all()  # as every input is constant


@settings(max_examples=150)
@given(st.integers(0, 200), TEXT, st.booleans())
@example(0, "\f", False)
@example(0, "\x1c\n", False)
def test_epilogues_with_any_characters(start, inserted, indented):
    source = EPILOGUE.format("accum + x * v", "sum(D, dim=1)")
    if indented:
        source = "".join(f"  {line}\n" for line in source.splitlines())
    check_epilogue(spliced(source, start, 0, inserted))


@pytest.mark.parametrize("link", ["-", "relu(", "x+", "x if x else ", "lambda:", "x.", "[", "x**", "not ", "f'{"])
@pytest.mark.parametrize("count", [150, 1200, 5000])
def test_epilogues_of_any_depth(link, count):
    closing = {"(": ")", "[": "]", "{": "}'"}.get(link[-1], "")
    assert check_epilogue(EPILOGUE.format(link * count + "x" + closing * count, "sum(D, dim=1)")) is None


INDEX, MODELOPT = "model.safetensors.index.json", "hf_quant_config.json"
TENSORS = {
    "up.weight": torch.full((4, 64), 0x77, dtype=torch.uint8),
    "up.weight_scale": torch.full((4, 8), 448.0).to(torch.float8_e4m3fn),
    "up.weight_scale_2": torch.tensor(1 / 2688),
}
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16}
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"up": NVFP4}}
SHARDS = {name: f"{index % 2}.safetensors" for index, name in enumerate(TENSORS)}
DOCUMENTS = [
    ("config.json", {"quantization_config": {"quant_method": "modelopt", **NVFP4}}),
    ("config.json", {"compression_config": MIXED}),
    (MODELOPT, {"producer": {"name": "modelopt"}, "quantization": NVFP4}),
    (MODELOPT, MIXED),
    *[(INDEX, {"metadata": {"total_size": 292}, "weight_map": SHARDS})] * 2,
]
SCHEMES = ["FP8", "nvfp4", "fp8", "mxfp4", "compressed-tensors", "quantization", *NVFP4, *MIXED]
WORDS = TEXT | st.sampled_from([*SCHEMES, *SHARDS, *SHARDS.values(), "config.json", "./1.safetensors", "x" * 5000])
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("fuzz"), TENSORS, NVFP4, shards=2)


def check_checkpoint(folder, name, content):
    (folder / MODELOPT).unlink(missing_ok=True)
    for file, document in (DOCUMENTS[0], DOCUMENTS[-1]):
        (folder / file).write_text(json.dumps(document))
    (folder / name).write_bytes(content)
    try:
        weight = Checkpoint(folder).load("up.weight")
    except ValueError as error:
        assert str(folder) in str(error)
    else:
        assert fc.dequantize(weight).unique().tolist() == [1]


@settings(max_examples=200)
@given(st.sampled_from(DOCUMENTS), st.integers(0, 59), st.sampled_from(["drop", "rename", "replace"]), WORDS, VALUES)
@example(DOCUMENTS[-1], 3, "replace", "", "x" * 5000)
def test_configs_with_any_keys_and_values(folder, original, place, change, word, value):
    name, document = copy.deepcopy(original)
    places = list(places_in(document))
    parent, key = places[place % len(places)]
    old = parent.pop(key)
    parent.update({"drop": {}, "rename": {word: old}, "replace": {key: value}}[change])
    check_checkpoint(folder, name, json.dumps(document).encode())


@settings(max_examples=120)
@given(st.sampled_from(DOCUMENTS), st.integers(0, 300), st.sampled_from([0, 1, 300]), st.binary(max_size=3))
def test_configs_with_any_bytes(folder, original, start, removed, inserted):
    name, document = original
    check_checkpoint(folder, name, spliced(json.dumps(document).encode(), start, removed, inserted))


def test_a_damaged_cache_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    image, _ = native.compile_kernel(90, "falchion_moe_count")
    [entry] = tmp_path.glob("*/*")
    whole = entry.read_bytes()
    header = whole[: whole.index(b"\n") + 1]
    rest = whole.partition(b" ")[2]
    sizes = st.sampled_from([-1, 0, len(image) + 1, len(whole), 2**63, 2**64 - 1, 10**30])

    @settings(max_examples=5)
    @given(
        sizes.map(lambda size: b"%d %s" % (size, rest))
        | st.builds(spliced, st.just(whole), st.integers(0, len(whole)), st.integers(0, 4096), st.binary())
    )
    @example(b"")
    @example(header)
    @example(whole.replace(b"\n", b"\r\n"))
    def check(damaged):
        entry.write_bytes(damaged)
        rebuilt, log = native.compile_kernel(90, "falchion_moe_count")
        assert rebuilt == image and list(entry.parent.iterdir()) == [entry]
        assert entry.read_bytes().partition(b"\n")[2] == image + log.encode()

    check()
