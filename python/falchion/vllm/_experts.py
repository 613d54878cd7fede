"""Routed experts. vLLM routes the tokens, runs the shared experts and sums over ranks."""

from functools import partial
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.layers.quantization.utils.quant_utils import amax_for_moe_weight_quant
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.utils import set_weight_attrs

from falchion._ops.formats import GPT_OSS_LIMIT, GPT_OSS_SLOPE
from falchion._ops.moe import moe
from falchion._ops.quantized import QuantizedTensor
from falchion._ops.tensors import Tensor
from falchion.vllm._integers import create_experts, take_integers
from falchion.vllm._kernels import ExpertsCall
from falchion.vllm._startup import Startup
from falchion.vllm._stored import Stored, take_stored
from falchion.vllm._weights import Slot, interleave, interleave_rows, set_parameter, take_dense

_ACTIVATIONS = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
}


class Activation(NamedTuple):
    name: str
    limit: float = GPT_OSS_LIMIT
    loads_interleaved: bool = False
    """gpt-oss stores gate and up as Falchion reads them."""


def activation_of(layer: Any, hf_config: Any) -> Activation | str:
    """Or the reason why Falchion has none like it."""
    name, limit = layer.activation.value, layer.swiglu_limit
    if name == "swigluoai":  # vLLM's model does not pass on its config's limit
        return Activation("gpt_oss_swiglu", limit or getattr(hf_config, "swiglu_limit", None) or GPT_OSS_LIMIT, True)
    alpha, beta = layer.swiglu_alpha or 1.0, layer.swiglu_beta or 0.0
    if name == "swigluoai_uninterleave" and limit and abs(alpha - GPT_OSS_SLOPE) < 1e-6 and beta == 1:
        return Activation("gpt_oss_swiglu", limit)
    if name in _ACTIVATIONS and (limit, alpha, beta) == (None, 1, 0):
        return Activation(_ACTIVATIONS[name])
    return f"activation {name}" + (" with a limit" if limit else "")


class FalchionExpertsMethod(OnlineMoEMethodBase):  # type: ignore[misc]
    """Its base tells vLLM that the checkpoint's layout is gone after loading, so that a reload goes layer by layer."""

    def __init__(
        self, startup: Startup, call: ExpertsCall, stored: Stored | None, config: Any, activation: Activation
    ) -> None:
        super().__init__(config)
        # gpt-oss's loader writes straight into dense parameters, which must therefore exist.
        self.uses_meta_device = stored is None and not activation.loads_interleaved
        self.weight_dtype = getattr(stored and stored.method, "weight_dtype", "")  # for that loader too
        self.call, self.gate_up, self.down = call, Slot("w13_weight"), Slot("w2_weight")
        self._startup, self._stored, self._activation = startup, stored, activation

    @property
    def supports_eplb(self) -> bool:
        return False

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_roundup_sizes(self, hidden_size: int, width: int, *_: Any, **__: Any) -> tuple[int, int]:
        """Where equal shards would cut a block of scales, each rank takes whole blocks, and the last ones zeros."""
        if self.call.width != width and not self._activation.loads_interleaved:  # gpt-oss's loader does so by itself
            self.moe.tp_shard_with_padding = True
        return hidden_size, self.call.width

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        if self.call.integers:
            create_experts(self.call.integers, layer, self.call.shapes, self.call.has_bias, sizes["weight_loader"])
            return
        if self._stored:
            # vLLM would cut FP8 blocks into smaller ones where we pad.
            vars(self._stored.method)["weight_scale_refine"] = None
            with skip_checkpoint_backend_selection():
                self._stored.method.create_weights(layer, **sizes)
            return
        gate_up, down = self.call.shapes
        shapes: dict[str, tuple[int, ...]] = {"w13_weight": gate_up, "w2_weight": down}
        if self.call.has_bias:
            shapes |= {"w13_bias": gate_up[:2], "w2_bias": down[:2]}
        for name, shape in shapes.items():
            device = "meta" if self.uses_meta_device else None
            set_parameter(layer, name, torch.zeros(shape, dtype=layer.params_dtype, device=device))
            set_weight_attrs(getattr(layer, name), {"weight_loader": sizes["weight_loader"]})
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.down.is_filled(layer):
            return
        self._startup.finish(next(layer.parameters()).device)
        has_halves = self.moe.is_act_and_mul and not self._activation.loads_interleaved
        rows = self.call.shapes[0][1]
        q, columns = self._take(layer, "w13_", [rows // 2] * 2 if has_halves else [rows])
        if has_halves:
            q = interleave(q)
            if (bias := getattr(layer, "w13_bias", None)) is not None:
                set_parameter(layer, "w13_bias", interleave_rows(bias.data.unsqueeze(-1)).squeeze(-1))
        self.gate_up.fill(layer, q, columns)
        del q
        self.down.fill(layer, *self._take(layer, "w2_", [self.call.hidden]))

    def _take(self, layer: Any, stem: str, widths: list[int]) -> tuple[QuantizedTensor, Tensor | None]:
        """And the order of its columns."""
        if layout := self.call.integers:
            q, columns = take_integers(layout, layer, stem, self.call.shapes[stem == "w2_"])
            self._settle_integers(layer, stem, q)
            return q, columns
        if self._stored:
            return take_stored(layer, stem, self.call.format, widths), None
        over_ranks = partial(amax_for_moe_weight_quant, moe_tp_size=self.moe.tp_size)
        return take_dense(layer, f"{stem}weight", self.call.format, widths, over_ranks), None

    def _settle_integers(self, layer: Any, stem: str, q: QuantizedTensor) -> None:
        is_padded, width = self.moe.tp_shard_with_padding, self.call.width
        if is_padded and stem == "w13_":  # the loader pads with the code 0 and the scale 1, which is not the value 0
            q.scale.unflatten(1, (-1, width))[:, :, max(self.moe.intermediate_size - self.moe.tp_rank * width, 0) :] = 0
        if self.call.has_bias or (bias := getattr(layer, f"{stem}bias", None)) is None:
            return
        if f"{stem}bias" not in layer._loaded_expert_biases or not bias.any():
            set_parameter(layer, f"{stem}bias", None)
        elif is_padded:
            raise ValueError(
                f"falchion: {layer.layer_name} has biases, which cannot be padded; use --enable-expert-parallel"
            )

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        if layer.expert_map is not None:  # it has -1 for another rank's experts, as the ids have for padding
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        return moe(
            x,
            self.gate_up.read(layer),
            self.down.read(layer),
            topk_ids,
            topk_weights,
            activation=self._activation.name,
            gate_up_bias=getattr(layer, "w13_bias", None),
            down_bias=getattr(layer, "w2_bias", None),
            precision=self.call.precision,
            swiglu_limit=self._activation.limit,
            weights_on_input=layer.apply_router_weight_on_input,
            batch_invariant=self.call.batch_invariant,
        )


class FalchionModelOptExpertsMethod(FalchionExpertsMethod):
    """vLLM's loader knows ModelOpt's scales by this word in the name of the method's class."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return self.call.format == "nvfp4"
