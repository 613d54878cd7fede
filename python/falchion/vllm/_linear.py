"""Dense layers, and the output head."""

from functools import partial
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.layers.quantization.utils.quant_utils import amax_for_tp_weight_quant

from falchion._backends.torch.operators import packed_linear
from falchion._ops.tensors import Tensor
from falchion.vllm._fusion import halves
from falchion.vllm._integers import create_linear, take_integers
from falchion.vllm._kernels import LinearCall
from falchion.vllm._startup import Startup
from falchion.vllm._stored import Stored, take_stored
from falchion.vllm._weights import Slot, interleave, set_parameter, take_dense


@register_weight_loader_v2_supported_method
class FalchionLinearMethod(OnlineLinearBase):  # type: ignore[misc]
    """Its base tells vLLM that the checkpoint's layout is gone after loading, so that a reload goes layer by layer."""

    def __init__(self, startup: Startup, call: LinearCall, stored: Stored | None) -> None:
        super().__init__()
        self.uses_meta_device = stored is None
        self.call, self.slot = call, Slot("weight")
        self._startup, self._stored = startup, stored
        # What apply() reads, as the plain values that a compiler traces fastest.
        self._options = None, call.precision, call.batch_invariant
        self._is_interleaved = call.activation is not None
        self._is_reordered = self._reads_all_ranks = False

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        if self._stored is None:
            super().create_weights(layer, *sizes, **attributes)
            return
        if self.call.integers:
            create_linear(self.call.integers, layer, *sizes, **attributes)
            return
        with skip_checkpoint_backend_selection():
            self._stored.method.create_weights(layer, *sizes, **attributes)
        vars(layer).pop("_input_quant_key", None)  # with which the layer before would quantize its result for us

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.slot.is_filled(layer):
            return
        self._startup.finish(next(layer.parameters()).device)
        widths = layer.output_partition_sizes
        if self.call.integers:
            q, columns = take_integers(self.call.integers, layer, "", self.call.shape)
            set_parameter(layer, "falchion_columns", columns)
            self._is_reordered = columns is not None
            self._reads_all_ranks = self._is_reordered and self.call.shape[1] != layer.input_size
        elif self._stored:
            q = take_stored(layer, "", self.call.format, widths)
        else:
            is_sharded = 1 < layer.tp_size == get_tensor_model_parallel_world_size()
            over_ranks = partial(amax_for_tp_weight_quant, is_sharded=is_sharded)
            q = take_dense(layer, "weight", self.call.format, widths, over_ranks)
        if self._is_interleaved:
            q = interleave(q)
        self.slot.fill(layer, q)

    def apply(self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._is_reordered:  # here and not in the product, so that Inductor can fuse it into what makes x
            x = tensor_model_parallel_all_gather(x) if self._reads_all_ranks else x
            x = x.index_select(-1, layer.falchion_columns)
        weight, global_scale = layer.falchion_weight, layer.falchion_weight_global_scale
        y = packed_linear(x, weight, global_scale, bias, self.slot.label, *self._options)
        return halves(y) if self._is_interleaved else y
