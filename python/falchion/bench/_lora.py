"""A step of LoRA on some layers of a Llama: frozen quantized projections beside frozen BF16 ones."""

from collections.abc import Iterator
from functools import partial

import torch

from falchion._ops.tensors import Tensor
from falchion.bench._measurement import Figure, check
from falchion.bench._model import shortened_models
from falchion.bench._timing import race
from falchion.torch._swap import Module

_LAYERS, _RANK = 4, 16
_TOLERANCE = 0.08  # both sides round to BF16 at every step, forward and back


class _Adapter(torch.nn.Module):  # type: ignore[misc]
    """In BF16, so that it adds to both times as little as an adapter can."""

    def __init__(self, base: Module) -> None:
        super().__init__()
        like = {"device": base.weight.device, "dtype": torch.bfloat16, "bias": False}
        self.base = base
        self.a = torch.nn.Linear(base.in_features, _RANK, **like)
        self.b = torch.nn.Linear(_RANK, base.out_features, **like)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.b(self.a(x))


def lora(device: str, format: str) -> Iterator[Figure]:
    dense, quantized, tokens = shortened_models(device, format, _LAYERS)
    models = {"BF16": dense, format: quantized}
    trained = {name: _adapt(model) for name, model in models.items()}
    for model in models.values():
        _backward(model, tokens)
    expected, found = (torch.cat([each.grad.flatten() for each in adapters]) for adapters in trained.values())
    check(f"the gradient in {format}", found, expected, _TOLERANCE)

    def step(model: Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        _backward(model, tokens)
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    optimizers = {name: torch.optim.AdamW(adapters, 1e-5, fused=True) for name, adapters in trained.items()}
    times = race({name: [partial(step, models[name], optimizers[name])] for name in models}, on_gpu=False)
    case = f"a step of {dense.config.num_hidden_layers} layers at {tokens.numel()} tokens"
    yield Figure(case, "ms", {name: time / 1e3 for name, time in times.items()})


def _adapt(model: Module) -> list[Tensor]:
    """Gives each projection an adapter, the same in every model, and returns their parameters."""
    torch.manual_seed(0)
    for name, module in list(model.named_modules()):
        if name.endswith("_proj"):
            model.set_submodule(name, _Adapter(module))
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _backward(model: Module, tokens: Tensor) -> None:
    model(tokens, labels=tokens, use_cache=False).loss.backward()
