"""An Inductor pass that moves a gated activation into the product of gate and up.

The layer's rows are packed in turn, as the fused kernel reads them, and the layer sorts its result back into vLLM's
halves. That is right whatever the model does next. Where it is the activation, the pass replaces all three steps:

    activation(halves(linear(x, w)))  ->  linear(x, w, activation=...)
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._inductor.pattern_matcher import fwd_only
from vllm.compilation.passes.inductor_pass import InductorPass, enable_fake_mode
from vllm.config import CompilationMode
from vllm.platforms import current_platform

import falchion
from falchion._backends.torch.operators import packed_linear
from falchion._ops.formats import PACKED_LAYOUT
from falchion._ops.tensors import Tensor

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "geglu": F.gelu,
    "geglu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
_NAMES_IN_CONFIGS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "gelu_pytorch_tanh": "geglu_tanh"}


def halves(y: Tensor) -> Tensor:
    return torch.cat((y[..., 0::2], y[..., 1::2]), -1)


def install(config: Any, is_wanted: bool) -> str | None:
    """Adds the pass to vLLM's config, and returns the activation that it fuses."""
    compilation, model = config.compilation_config, config.model_config.hf_text_config
    if compilation.mode != CompilationMode.VLLM_COMPILE or compilation.backend != "inductor":
        return None
    passes, key = compilation.inductor_compile_config, current_platform.pass_key
    activation = _NAMES_IN_CONFIGS.get(getattr(model, "hidden_activation", None) or getattr(model, "hidden_act", ""))
    # An adapter adds to gate and up before the activation, and vLLM's own kernel for it is not looked for.
    uses_their_kernel = any(compilation.is_custom_op_enabled(op) for op in ("silu_and_mul", "gelu_and_mul"))
    if not is_wanted or config.lora_config or uses_their_kernel:
        activation = None
    if not isinstance(passes.get(key), FuseActivation):  # a draft model shares its target's
        passes[key] = FuseActivation(activation, passes.get(key))
    return activation if passes[key].activation == activation else None


class FuseActivation(InductorPass):  # type: ignore[misc]
    def __init__(self, activation: str | None, users_pass: Any = None) -> None:
        self.activation, self._users_pass = activation, users_pass

    def uuid(self) -> str:
        """A part of the key of vLLM's compile cache, whose graphs name our operator and the packed layout."""
        theirs = self._users_pass.uuid() if self._users_pass else None
        ours = falchion.__version__, PACKED_LAYOUT, self.activation, inspect.getsource(sys.modules[__name__])
        return str(self.hash_dict({"falchion": ours, "user": theirs}))

    def __call__(self, graph: fx.Graph) -> None:
        if self.activation:
            for product in graph.find_nodes(op="call_function", target=packed_linear):
                _fuse(graph, product, self.activation)
        if self._users_pass:
            from vllm.compilation.passes.inductor_pass import get_pass_context

            if self._users_pass.is_applicable_for_range(get_pass_context().compile_range):
                self._users_pass(graph)


def _fuse(graph: fx.Graph, product: fx.Node, activation: str) -> None:
    y = product.meta["val"]
    if not any(user.target is torch.ops.aten.slice.Tensor and user.args[4:] == (2,) for user in product.users):
        return
    pattern = _pattern(activation, y.ndim, int(y.shape[-1]), y.dtype)
    for result in graph.find_nodes(op="call_function", target=pattern.target):
        found: dict[fx.Node, fx.Node] = {}
        if not _is_same(pattern, result, product, found):
            continue
        steps = set(found.values())
        if any(user not in steps for step in steps - {result} for user in step.users):
            return  # something else reads gate or up
        # Inductor leaves out the last arguments where they are the defaults.
        arguments = (*product.args[:5], activation, *product.args[6:])
        with graph.inserting_before(product):
            fused = graph.call_function(packed_linear, arguments, dict(product.kwargs))
        fused.meta.update(val=result.meta["val"])
        result.replace_all_uses_with(fused)
        for step in sorted(steps, reverse=True):
            graph.erase_node(step)
        return


@functools.cache
@enable_fake_mode  # type: ignore[untyped-decorator]
def _pattern(activation: str, axes: int, width: int, dtype: torch.dtype) -> fx.Node:
    """The last step of the activation, as this release of Inductor spells it out."""

    def activate(y: Tensor) -> Tensor:
        y = halves(y)
        return _FUNCTIONS[activation](y[..., : width // 2]) * y[..., width // 2 :]

    traced = fwd_only(activate, [torch.empty(*[2] * (axes - 1), width, dtype=dtype, device="cpu")])
    return traced.graph.output_node().all_input_nodes[0]


def _is_same(wanted: Any, given: Any, product: fx.Node, found: dict[fx.Node, fx.Node]) -> bool:
    """Whether `given` is computed from the product as `wanted` is from its graph's input."""
    if isinstance(wanted, (list, tuple)):
        is_as_long = isinstance(given, (list, tuple)) and len(given) == len(wanted)
        return is_as_long and all(_is_same(*pair, product, found) for pair in zip(wanted, given, strict=True))
    if not isinstance(wanted, fx.Node) or not isinstance(given, fx.Node):
        return bool(wanted == given)
    if found.setdefault(wanted, given) is not given:
        return False
    if wanted.op == "placeholder":
        return given is product
    is_alike = (wanted.target, wanted.kwargs) == (given.target, given.kwargs)
    return is_alike and _is_same(wanted.args, given.args, product, found)
