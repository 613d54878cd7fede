"""Reads a file of calibration text, and cuts it into samples of tokens."""

import io
import itertools
import json
import os
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from falchion._ops.tensors import Tensor

SAMPLES, SAMPLE_TOKENS = 128, 2048

_MOST_BYTES = 1 << 30
_TOO_LONG = "is over 1 GiB: a few megabytes of it are enough"
_OVERHEAD = 256  # about the bytes that it takes to hold a document, however short
_FEWEST_TOKENS = 512
_MOST_HELD_OUT = 8
_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_PASSAGE = re.compile(r".{1,4096}\S{0,256}\s?", re.DOTALL)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Samples(NamedTuple):
    """Each is (samples, tokens)."""

    calibration: Tensor
    held_out: Tensor


class _Passage(NamedTuple):
    line: int
    content: str | list[dict[str, Any]]
    ends_document: bool


class Text:
    """Plain text, or JSON lines that each have `text` or `messages`. Making one checks the whole file."""

    def __init__(self, source: str | os.PathLike[str] | Iterable[str]) -> None:
        """Of a file, or of some documents."""
        self._last = 1
        if isinstance(source, str | os.PathLike):
            self._place = f"{source}, line"
            self._passages = list(self._read(Path(source).expanduser()))
        else:
            self._place = "quantize_: calibration, item"
            self._passages = list(self._documents(source))
        if not self._passages:
            raise self._error(self._last, "there is no text")
        random.Random(0).shuffle(self._passages)  # so that samples come from all over a long file

    def samples(self, tokenizer: Any, count: int, length: int) -> Samples:
        """`count` samples to calibrate on, and an eighth as many to hold out. A short text gives fewer, or shorter."""
        wanted = (count + _held_out(count)) * length
        tokens: list[int] = []
        for passage in self._passages:
            tokens += self._tokens(tokenizer, passage)
            if len(tokens) >= max(wanted, _FEWEST_TOKENS):
                break
        if len(tokens) < _FEWEST_TOKENS:
            cause = f"the text ends after {len(tokens)} tokens, but calibration needs at least {_FEWEST_TOKENS}"
            raise self._error(self._last, cause)
        if len(tokens) < wanted:
            length = min(length, len(tokens) // 8)
        marked, bare = (tokenizer.encode("a", add_special_tokens=special) for special in (True, False))
        start = list(itertools.takewhile(lambda token: token not in bare, marked))  # what it puts before any text
        rows = torch.tensor(tokens[: len(tokens) // length * length], device="cpu").view(-1, length)
        rows = torch.cat((rows.new_tensor(start).expand(len(rows), -1), rows), 1)[:, :length]
        held_out = _held_out(min(count, len(rows)))
        return Samples(rows[held_out : held_out + count], rows[:held_out])

    def _read(self, path: Path) -> Iterator[_Passage]:
        lines = dict(self._lines(path))
        self._last = max(lines, default=1)
        if path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*\{\s*"', next(iter(lines.values()), "")):
            yield from (passage for number, line in lines.items() for passage in self._record(number, line))
        else:
            yield from (_Passage(1, each, False) for each in _PASSAGE.findall("\n".join(lines.values())))

    def _documents(self, texts: Iterable[str]) -> Iterator[_Passage]:
        size = 0
        for number, text in enumerate(texts, 1):
            if not isinstance(text, str):
                raise self._error(number, f"this is {type(text).__name__}, but the first is a string")
            self._last, size = number, size + len(text) + _OVERHEAD
            if size > _MOST_BYTES:
                raise self._error(number, f"the text {_TOO_LONG}")
            yield from _passages(number, text)

    def _lines(self, path: Path) -> Iterator[tuple[int, str]]:
        with path.open("rb") as file:
            data = b"" if path.stat().st_size > _MOST_BYTES else file.read(_MOST_BYTES + 1)
            if len(data) > _MOST_BYTES or file.read(1):
                raise ValueError(f"{path} {_TOO_LONG}")
        for number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), "utf-8", "surrogateescape"), 1):
            if _NOT_TEXT.search(line):
                raise self._error(number, "this is not UTF-8 text: save the file as UTF-8")
            if line := _tidy(line):
                yield number, line

    def _record(self, number: int, line: str) -> list[_Passage]:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise self._error(number, f"each line must be one JSON object, but this is not JSON: {cause}") from None
        text, messages = (record.get(key) if isinstance(record, dict) else None for key in ("text", "messages"))
        if messages is not None:
            if not (messages and isinstance(messages, list) and all(map(_is_message, messages))):
                raise self._error(number, '"messages" must be a list of objects that each have "role" and "content"')
            return [_Passage(number, messages, False)]
        if not isinstance(text, str):
            raise self._error(number, 'each line must be an object with a string "text" or a list "messages"')
        return _passages(number, text)

    def _tokens(self, tokenizer: Any, passage: _Passage) -> list[int]:
        text = passage.content
        if not isinstance(text, str):
            if not tokenizer.chat_template:
                raise self._error(passage.line, 'the model has no chat template for "messages": use "text"')
            try:
                text = str(tokenizer.apply_chat_template(text, tokenize=False))
            except Exception as error:  # a template may raise anything
                raise self._error(passage.line, f"the model's chat template refuses these messages: {error}") from error
        if found := _NOT_TEXT.search(text.replace("\0", "")):
            raise self._error(passage.line, f"{found[0]!a} is half of a character")
        end = [tokenizer.eos_token_id] if passage.ends_document and tokenizer.eos_token_id is not None else []
        return [*tokenizer.encode(text, add_special_tokens=False, verbose=False), *end]

    def _error(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self._place} {line}: {cause}")


def _passages(line: int, document: str) -> list[_Passage]:
    pieces = _PASSAGE.findall("\n".join(filter(None, map(_tidy, io.StringIO(document, None)))))
    return [_Passage(line, piece, at == len(pieces)) for at, piece in enumerate(pieces, 1)]


def _tidy(line: str) -> str:
    """Files that were joined may have a byte-order mark on any line."""
    return line.removeprefix("\ufeff").rstrip()


def _is_message(message: object) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str | list) or "tool_calls" in message


def _held_out(count: int) -> int:
    return min(max(count // 8, 1), _MOST_HELD_OUT)
