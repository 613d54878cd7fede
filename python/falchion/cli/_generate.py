import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from falchion._ops.tensors import Tensor
from falchion.cli._common import choose_device, print_facts
from falchion.torch import from_pretrained
from falchion.torch._decoding import Decoder, can_decode
from falchion.torch._hollow import blaming
from falchion.torch._tokenizer import load_tokenizer


def run(arguments: argparse.Namespace) -> None:
    device, description = choose_device(arguments.device)
    if any("\ud800" <= char <= "\udfff" for char in arguments.prompt):
        raise ValueError(f"generate: the prompt has bytes that are not {sys.getfilesystemencoding()}")
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    tokenizer = load_tokenizer(arguments.model)
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": arguments.prompt}]
        with blaming(f"generate: the chat template of {arguments.model} failed"):
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    else:
        prompt = tokenizer.encode(arguments.prompt)
    if not prompt:
        raise ValueError("generate: the prompt has no tokens")

    options = {"precision": arguments.precision, "rounding": arguments.rounding}
    model = from_pretrained(arguments.model, arguments.quantize, device=device, **options)
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise ValueError(f"generate: {arguments.model} is a {type(model).__name__}, which does not continue text")
    if max(prompt) >= (tokens := len(model.get_input_embeddings().weight)):
        raise ValueError(f"generate: the tokenizer gave token {max(prompt)}, but the model has {tokens}")
    room = arguments.max_tokens
    positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
    if positions > 0 and (room := min(room, positions - len(prompt))) < 1:  # a recurrent model has no limit
        raise ValueError(f"generate: the model has {positions} positions, but the prompt takes {len(prompt)}")

    printer = _Printer(partial(tokenizer.decode, skip_special_tokens=True))
    _generate(model, torch.tensor([prompt], device=device), room, printer)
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
        starts = {key: getattr(model.generation_config, key) for key in ("bos_token_id", "decoder_start_token_id")}
        model.generation_config = transformers.GenerationConfig(eos_token_id=ends or None, pad_token_id=0, **starts)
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
