"""A whole Llama with random weights: quantized projections beside BF16 ones, and the same code otherwise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import transformers

import falchion as fc
from falchion._ops.tensors import Tensor
from falchion.bench._measurement import Figure, check
from falchion.bench._timing import race
from falchion.torch import Linear, quantize_
from falchion.torch._decoding import Decoder
from falchion.torch._hollow import hollow_model
from falchion.torch._swap import Module


@dataclass(frozen=True)
class _Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int
    prefill: int
    context: int
    steps: int
    """In each turn of decoding."""


_SHAPES = {
    "cuda": _Shape(32, 4096, 14336, 32, 8, 128256, prefill=4096, context=512, steps=32),  # Llama-3-8B
    "cpu": _Shape(2, 256, 512, 4, 2, 512, prefill=64, context=16, steps=2),
}
_ROUNDS = 7
# Each side rounds to BF16 some 400 times on the way, which parts their logits by about 0.02.
_TOLERANCE = 0.08


def model(device: str, format: str) -> Iterator[Figure]:
    shape = _SHAPES[device]
    dense, quantized = _models(shape, device, format)
    models = {"BF16": dense, format: quantized}
    tokens = torch.randint(shape.vocabulary, (1, shape.prefill), device=device)

    def milliseconds(calls: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
        def turn(call: Callable[[], object]) -> None:
            for _ in range(repeats):
                call()
            if device == "cuda":
                torch.cuda.synchronize()

        times = race({name: [partial(turn, call)] for name, call in calls.items()}, on_gpu=False, rounds=_ROUNDS)
        return {name: time / repeats / 1e3 for name, time in times.items()}

    prompt = tokens[:, : shape.context]
    decoders = {name: Decoder(each, prompt, 1 + shape.steps * (_ROUNDS + 1)) for name, each in models.items()}
    for name, decoder in decoders.items():
        longer = torch.cat((prompt, decoder.token), 1)
        decoder.step()
        check(f"decoding in {name}", decoder.logits, _last_logits(dense, longer), _TOLERANCE)
    times = milliseconds({name: decoder.step for name, decoder in decoders.items()}, shape.steps)
    yield Figure(f"decode after {shape.context} tokens", "ms a token", times)

    check(f"prefill in {format}", _last_logits(quantized, tokens), _last_logits(dense, tokens), _TOLERANCE)
    times = milliseconds({name: partial(_last_logits, each, tokens) for name, each in models.items()}, 1)
    yield Figure(f"prefill of {shape.prefill} tokens", "ms", times)

    yield Figure("projections", "MB", {name: _projection_bytes(each) / 1e6 for name, each in models.items()})
    yield Figure("all weights", "MB", {name: _weight_bytes(each) / 1e6 for name, each in models.items()})


def _models(shape: _Shape, device: str, format: str) -> tuple[Module, Module]:
    """The dense one has the quantized one's values, so it is both the reference and the rival."""
    config = transformers.LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        vocab_size=shape.vocabulary,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
    )
    dense, quantized = (hollow_model(transformers.LlamaForCausalLM, config, torch.bfloat16) for _ in range(2))
    weights = {name: _random(name, hollow, device) for name, hollow in dense.state_dict().items()}
    for each in (dense, quantized):
        each.eval().requires_grad_(False).load_state_dict(weights, assign=True)
        each.model.rotary_emb = type(each.model.rotary_emb)(config).to(device)  # which no state dict has
        quantize_(each, format, lambda _, name: name.endswith("norm"))
    quantize_(quantized, format, lambda _, name: name.endswith("_proj"))
    for name, module in quantized.named_modules():
        if isinstance(module, Linear):
            weights[f"{name}.weight"].copy_(fc.dequantize(fc.unpack(module.weight), torch.bfloat16))
    return dense, quantized


def shortened_models(device: str, format: str, layers: int) -> tuple[Module, Module, Tensor]:
    """The two models and a prompt. The vocabulary shrinks with the layers, so that the head keeps its share."""
    whole = _SHAPES[device]
    layers = min(layers, whole.layers)
    shape = replace(whole, layers=layers, vocabulary=whole.vocabulary * layers // whole.layers)
    return *_models(shape, device, format), torch.randint(shape.vocabulary, (1, shape.prefill), device=device)


def _random(name: str, hollow: Tensor, device: str) -> Tensor:
    """Scaled so that activations stay near 1, and rounding errors do not grow from layer to layer."""
    weight = torch.empty_like(hollow, device=device)
    if weight.ndim == 1:
        return weight.fill_(1)
    return weight.normal_(std=1 if "embed" in name else weight.shape[1] ** -0.5)


def _last_logits(model: Module, tokens: Tensor) -> Tensor:
    with torch.no_grad():
        return model(tokens, use_cache=True, logits_to_keep=1).logits


def _projection_bytes(model: Module) -> int:
    return sum(module.weight.nbytes for name, module in model.named_modules() if name.endswith("_proj"))


def _weight_bytes(model: Module) -> int:
    return sum(int(parameter.nbytes) for parameter in model.parameters())
