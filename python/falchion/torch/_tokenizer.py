"""A model's tokenizer, loaded without running any code that comes with it."""

from pathlib import Path
from typing import Any

import transformers

from falchion.checkpoints._source import Source
from falchion.torch._hollow import blaming, config_of

_TOKENIZER = "tokenizer.json"


def load_tokenizer(name_or_folder: str | Path) -> Any:
    source = Source(name_or_folder)
    config, _ = config_of(source)  # by whose name transformers corrects some models' tokenizer class
    where = source.name if source.is_on_hub else source.folder
    missing = f"{source.name} has no {_TOKENIZER}, nor other files that make a tokenizer"
    with blaming(f"the tokenizer in {where} cannot be read" if source.file(_TOKENIZER) else missing):
        tokenizer = transformers.AutoTokenizer.from_pretrained(where, config=config, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # with no files, transformers makes an empty one
        raise ValueError(missing)
    return tokenizer
