"""The files that belong to a model beside its config and weights.

People upload what is written, and a training folder also holds keys, logs and scripts. So files go by a list of names.
"""

from fnmatch import fnmatchcase
from pathlib import Path

_TOKENIZER = (
    "tokenizer.* tokenizer_config.json special_tokens_map.json added_tokens.json tekken.json *.model *.spm *.tiktoken "
    "*.tokenizer vocab.json vocab.txt vocab-*.json *_vocab.json merges.txt bpe.codes dict.txt byte_maps.json "
    "emoji.json normalizer.json word_pronunciation.json word_shape.json chat_template.json chat_template*.jinja"
)
_SETTINGS = (
    "generation_config.json *processor_config.json *_tokenizer_config.json modules.json "
    "config_sentence_transformers.json sentence_*_config.json"
)
_TERMS = [
    spelled + suffix
    for word in ("license", "licence", "notice", "copying", "use_policy", "readme")
    for spelled in (word, word.upper(), word.title())
    for suffix in ("", ".md", ".txt", ".rst", ".pdf")
]
_STAGE = "[0-9]_[A-Z]*"  # of sentence-transformers, such as 1_Pooling
_FOLDERS = "additional_chat_templates", _STAGE

COMPANIONS = (
    *_TOKENIZER.split(),
    *_SETTINGS.split(),
    *_TERMS,
    *("LICEN[CS]E[-_.]*", "*[-_]LICEN[CS]E", "*[-_]LICEN[CS]E.*", "NOTICE[-_S]*", "additional_chat_templates/*.jinja"),
    *(f"{_STAGE}/{name}" for name in ("*config.json", "model.safetensors", "pytorch_model.bin")),
)


def companions(folder: Path) -> tuple[list[str], list[str]]:
    """The model's own files, and the other files and folders, as paths within `folder`."""
    names = []
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() and any(fnmatchcase(entry.name, pattern) for pattern in _FOLDERS):
            names += sorted(file.relative_to(folder).as_posix() for file in entry.rglob("*") if not file.is_dir())
        else:
            names.append(entry.name + "/" * entry.is_dir())
    own = [name for name in names if name[-1] != "/" and any(fnmatchcase(name, pattern) for pattern in COMPANIONS)]
    own += _code(folder, {name for name in names if name.endswith(".py")}, own)
    return own, sorted(set(names) - set(own))


def _code(folder: Path, scripts: set[str], own: list[str]) -> list[str]:
    """The modules whose classes a config names, as "module.Class", and those that they import."""
    configs = ["config.json", *(name for name in own if name.endswith(("config.json", "modules.json")))]
    text = b"".join((folder / name).read_bytes() for name in configs) if scripts else b""
    code = [name for name in sorted(scripts) if f'"{name[:-2]}'.encode() in text.replace(b"--", b'"')]
    for name in code:  # which grows
        from transformers.dynamic_module_utils import get_relative_imports

        code += sorted({f"{module}.py" for module in get_relative_imports(folder / name)} & scripts - set(code))
    return code
