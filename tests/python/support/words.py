"""A tokenizer for the tiny models, whose tokens are the words w3 to w94, and text for it."""

import random

import tokenizers
import transformers

TEMPLATE = "{% for m in messages %}{{ raise_exception('no such role') if m.role == 'odd' else m.content }} {% endfor %}"


def tokenizer(**settings):
    known = {"?": 0, "<s>": 1, "</s>": 2} | {f"w{i}": i for i in range(3, 95)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(known, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")  # so that stray characters show
    words.normalizer = tokenizers.normalizers.Replace("\n", " ")
    if "bos_token" in settings:
        words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **{"chat_template": TEMPLATE} | settings)


def lines(count, seed=0):
    """Of ten words each. As in a language, a few are common."""
    choices = random.Random(seed).choices
    return [" ".join(f"w{i}" for i in choices(range(3, 95), [1 / i for i in range(1, 93)], k=10)) for _ in range(count)]
