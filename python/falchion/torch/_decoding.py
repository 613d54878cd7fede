"""Greedy decoding of one sequence, with each step in a CUDA graph.

The prompt goes through the model's own forward(). A step calls the model's projections, norms and MLPs from a loop of
its own, because transformers spends about twice as many small kernels between them, and those bound a 4-bit model.
"""

import torch
import transformers

from falchion._ops.norm import add_rms_norm
from falchion._ops.tensors import Tensor
from falchion.torch._modules import RMSNorm
from falchion.torch._swap import Module


def can_decode(model: Module) -> bool:
    """Whether attention is plain and causal, with rotations that do not depend on the sequence's length."""
    config = model.config
    return (
        config.model_type in ("llama", "qwen3", "qwen3_moe")
        and isinstance(model.model.norm, RMSNorm)
        and getattr(config, "sliding_window", None) is None
        and model.model.rotary_emb.rope_type in ("default", "linear", "llama3", "yarn")
    )


class Decoder:
    """For a model with Falchion's norms. `token`, (1, 1), is the likeliest by `logits`, and each step replaces both."""

    def __init__(self, model: Module, prompt: Tensor, steps: int) -> None:
        self._model, self._steps_left = model, steps
        device, length = prompt.device, prompt.shape[1]
        capacity = (length + steps + 63) // 64 * 64  # cuBLAS is slow on rows of odd lengths
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            # By position, after the mask and the positions: the cache's keyword differs between releases.
            self.logits = model(prompt, None, None, cache, use_cache=True, logits_to_keep=1).logits
        self.token = self.logits.argmax(-1)
        self._position = torch.tensor([length], device=device)
        self._places = torch.arange(capacity, device=device)
        wide = torch.float32 if model.dtype == torch.float16 else model.dtype  # scores can pass FP16's range
        self._caches = [
            [torch.nn.functional.pad(part[0], (0, 0, 0, capacity - length)).contiguous() for part in pair]
            for pair in ((each.keys.to(wide), each.values) for each in cache.layers)
        ]
        self._cos, self._sin = (table[0].to(wide) for table in model.model.rotary_emb(self.logits, self._places[None]))
        self._identity = torch.eye(self._cos.shape[1], dtype=self._cos.dtype, device=device)
        low, high = self._identity.chunk(2, 1)
        self._quarter_turn = torch.cat((-high, low), 1)
        self._run = self._captured().replay if device.type == "cuda" and steps else self._advance

    def step(self) -> None:
        """Appends `token` to the sequence. On a GPU it does not wait."""
        if self._steps_left == 0:
            raise RuntimeError("decode: the cache is full")
        self._steps_left -= 1
        self._run()

    def _captured(self) -> "torch.cuda.CUDAGraph":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.token.device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream), torch.no_grad():
                self._next_logits()  # cuBLAS sets itself up. The first step writes the same to the cache again.
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, stream=stream):
                self._advance()
        return graph

    def _advance(self) -> None:
        with torch.no_grad():
            self.logits.copy_(self._next_logits())
            self.token.copy_(self.logits.argmax(-1))
            self._position.add_(1)

    def _next_logits(self) -> Tensor:
        body = self._model.model
        cos, sin = (table.index_select(0, self._position) for table in (self._cos, self._sin))
        rotation = self._identity * cos + self._quarter_turn * sin  # as a matrix it takes one kernel, not five
        mask = cos.new_zeros(len(self._places)).masked_fill_(self._places > self._position, -torch.inf)

        x = body.embed_tokens(self.token)
        total = torch.zeros_like(x)
        for layer, (keys, values) in zip(body.layers, self._caches, strict=True):
            x, total = _add_and_norm(x, total, layer.input_layernorm)
            x = self._attend(layer.self_attn, x, keys, values, rotation, mask)
            x, total = _add_and_norm(x, total, layer.post_attention_layernorm)
            x = layer.mlp(x)
        return self._model.lm_head(_add_and_norm(x, total, body.norm)[0])

    def _attend(
        self, module: Module, x: Tensor, keys: Tensor, values: Tensor, rotation: Tensor, mask: Tensor
    ) -> Tensor:
        heads, _, width = keys.shape
        q, k, v = (project(x).view(-1, width) for project in (module.q_proj, module.k_proj, module.v_proj))
        if hasattr(module, "q_norm"):
            q, k = module.q_norm(q), module.k_norm(k)
        keys.index_copy_(1, self._position, (k.to(keys.dtype) @ rotation)[:, None])
        values.index_copy_(1, self._position, v[:, None])
        # The queries that share a head of keys are the rows of one matrix, so the cache is read once.
        queries = (q.to(keys.dtype) @ rotation).view(heads, -1, width)
        scores = torch.baddbmm(mask, queries, keys.mT, alpha=module.scaling)
        return module.o_proj(torch.bmm(scores.softmax(-1).to(values.dtype), values).view(1, 1, -1))


def _add_and_norm(x: Tensor, total: Tensor, norm: Module) -> tuple[Tensor, Tensor]:
    return add_rms_norm(x, total, norm.weight, norm.eps)
