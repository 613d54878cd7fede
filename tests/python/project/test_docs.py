"""The manual: its Python runs, its commands parse, and what it points to exists. tests/cpp runs its C++."""

import re
import runpy
import shlex
from pathlib import Path

import falchion.operators as ops
import pytest
import tiny_models
import tokenizers
import torch
import torch.distributed as dist
import transformers
from falchion.cli import _parser
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[3]
PAGES = {
    path.relative_to(ROOT).as_posix(): MarkdownIt().enable("table").parse(path.read_text("utf-8"))
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return [token.content for token in PAGES[page] if token.type == "fence" and token.info == language]


def spans(tokens, *kinds):
    return [span for token in tokens for span in token.children or [] if span.type in kinds]


def test_no_block_escapes_by_its_language():
    languages = {token.info for tokens in PAGES.values() for token in tokens if token.type == "fence"}
    assert languages <= {"python", "sh", "cpp", "cmake", "text"}
    assert [page for page in PAGES if blocks(page, "cpp")] == ["docs/cpp.md"]


@pytest.fixture
def hub_model(tmp_path, monkeypatch):
    """A tiny model in a folder of that name, which wins over the hub."""
    monkeypatch.chdir(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        chat_template="{{ messages[0].content }}",
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.save_pretrained(tiny_models.write("llama", tmp_path / HUB_MODEL))


@pytest.fixture
def one_rank(device, tmp_path, monkeypatch):
    """In place of torchrun."""
    for variable, value in {"WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(variable, value)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples(page, device, request, tmp_path, monkeypatch):
    """A page is one program, and asserts what it claims."""
    text = "\n".join(blocks(page, "python"))
    if "import jax" in text:
        pytest.importorskip("jax_tvm_ffi")
    for sign, fixture in {HUB_MODEL: "hub_model", "WORLD_SIZE": "one_rank"}.items():
        if sign in text:
            request.getfixturevalue(fixture)
    (program := tmp_path / "examples.py").write_text(text, "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setitem(ops.available_providers, "mine", ops.FalchionProvider)  # so that it is removed afterwards
    assert runpy.run_path(str(program)).get("device", device) == device


def shell_commands():
    """The arguments that each line of shell gives to `falchion`."""
    for page in PAGES:
        for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
            line = re.sub(r'^make demo ARGS="(.*)"', r"falchion demo \1", line)
            if found := re.match(r"(?:\w+=\S+ +)*falchion ([^|>&;]*)", line):
                yield shlex.split(found[1], comments=True)


@pytest.mark.parametrize("arguments", list(shell_commands()), ids=" ".join)
def test_shell_examples_parse(arguments):
    assert _parser().parse_args(arguments).command == arguments[0]


def test_commands_in_the_text_have_their_options(capsys):
    """They hold placeholders in capitals, so they cannot be parsed whole."""
    unknown = []
    for page, tokens in PAGES.items():
        for span in spans(tokens, "code_inline"):
            if found := re.fullmatch(r"falchion (\w+)(.*)", span.content):
                with pytest.raises(SystemExit) as exit:
                    _parser().parse_args([found[1], "--help"])
                known = set(re.findall(r"[\w-]+", capsys.readouterr().out))
                suite_and_flags = re.findall(r"(?<=^ )[a-z_]+\b|(?<=[ \[])-[\w-]+", found[2])
                if exit.value.code or not known.issuperset(suite_and_flags):
                    unknown.append(f"{page}: {span.content}")
    assert not unknown, "\n".join(unknown)


def anchors(page):
    """As GitHub makes them."""
    tokens = PAGES[page]
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page, tokens):
    """The file and anchor of each relative link and picture."""
    for span in spans(tokens, "link_open", "image"):
        if ":" not in (target := span.attrs.get("href") or span.attrs["src"]):
            file, _, anchor = target.partition("#")
            yield ((ROOT / page).parent / (file or Path(page).name)).resolve(), anchor


def test_links_resolve():
    broken = [
        f"{page}: {file.name} {anchor}".strip()
        for page, tokens in PAGES.items()
        for file, anchor in links(page, tokens)
        if not file.exists() or (anchor and anchor not in anchors(file.relative_to(ROOT).as_posix()))
    ]
    assert not broken, "\n".join(broken)


def test_the_readme_lists_every_page():
    listed = {file for file, _ in links("README.md", PAGES["README.md"])}
    assert listed >= set(ROOT.glob("docs/*.md"))


def test_each_step_of_extending_names_what_its_files_hold():
    page, absent = "docs/extending.md", []
    steps = [token for token in PAGES[page] if token.type == "inline" and token.level > 1]
    for step in steps:
        code = "".join(file.read_text("utf-8") for file, _ in links(page, [step]))
        names = [span.content for span in spans([step], "code_inline") if span.content.isidentifier()]
        absent += [name for name in names if not re.search(rf"\b{name}\b", code)]
    assert steps and absent == []
