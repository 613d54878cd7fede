import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from falchion._ops.tensors import Tensor
from falchion.cli._common import choose_device, print_facts
from falchion.torch._decoding import Decoder, can_decode
from falchion.torch._loading import blaming, load_model, load_tokenizer


def run(arguments: argparse.Namespace) -> None:
    device, description = choose_device(arguments.device)
    if any("\ud800" <= char <= "\udfff" for char in arguments.prompt):
        raise ValueError(f"generate: the prompt has bytes that are not {sys.getfilesystemencoding()}")
    tokenizer = load_tokenizer(arguments.model)
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": arguments.prompt}]
        with blaming(f"generate: the chat template of {arguments.model} failed"):
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    else:
        prompt = tokenizer.encode(arguments.prompt)
    if not prompt:
        raise ValueError("generate: the prompt has no tokens")

    console = Console(stderr=True)
    progress = partial(track, description="load", console=console, transient=True, disable=not console.is_terminal)
    model = load_model(arguments.model, arguments.quantize, device, progress)
    config = model.config
    if max(prompt) >= config.vocab_size:
        raise ValueError(f"generate: the tokenizer gave token {max(prompt)}, but the model has {config.vocab_size}")
    if (room := config.max_position_embeddings - len(prompt)) < 1:
        raise ValueError(
            f"generate: the model has {config.max_position_embeddings} positions, but the prompt takes {len(prompt)}"
        )

    printer = _Printer(partial(tokenizer.decode, skip_special_tokens=True))
    _generate(model, torch.tensor([prompt], device=device), min(arguments.max_tokens, room), printer)
    times = printer.times
    facts = {"tokens": f"{len(times)}, after a prompt of {len(prompt)}"}
    if len(times) > 1:
        facts["speed"] = f"{(len(times) - 1) / (times[-1] - times[0]):,.1f} tokens per second, from the first token on"
    print_facts({**facts, "device": description})


class _Printer:
    """A streamer of transformers': it is given the prompt, and then each token."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self.times: list[float] = []
        self._decode, self._shown, self._past_prompt = decode, 0, False
        self._tokens: list[int] = []

    def put(self, tokens: Tensor) -> None:
        if self._past_prompt:
            self._tokens.append(int(tokens))
            self.times.append(time.perf_counter())
            self._show(self._decode(self._tokens).rstrip("\ufffd"))  # a character may span tokens
        self._past_prompt = True

    def end(self) -> None:
        self._show(self._decode(self._tokens) + "\n\n")

    def _show(self, text: str) -> None:
        """Without the control characters that a terminal would obey."""
        print("".join(c for c in text[self._shown :] if c in "\n\t" or not _is_control(c)), end="", flush=True)
        self._shown = max(self._shown, len(text))


def _is_control(char: str) -> bool:
    return char < " " or "\x7f" <= char <= "\x9f"


def _generate(model: Any, prompt: Tensor, most: int, printer: _Printer) -> None:
    ends = model.generation_config.eos_token_id
    ends = [] if ends is None else [ends] if isinstance(ends, int) else ends
    if not can_decode(model):
        model.generation_config = type(model.generation_config)(eos_token_id=ends or None, pad_token_id=0)
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=most, streamer=printer)
        return
    printer.put(prompt)
    decoder = Decoder(model, prompt, most - 1)
    for count in range(1, most + 1):
        printer.put(token := decoder.token.cpu())
        if count == most or int(token) in ends:
            break
        decoder.step()
    printer.end()
