"""What a server does, for test_precompile.py to run in a new process: a function's name, then its arguments in JSON.

With the mock driver, host memory passes for a GPU's. Every call then goes its real way up to the launch.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import sys

import falchion as fc
import numpy as np
from falchion._backends.numpy import NumPy
from falchion._ops import formats
from falchion._ops import linear as _linear
from falchion._ops import norm as _norm
from falchion._ops import plans as _plans
from falchion._ops.call import Call
from falchion._ops.native import native
from falchion._ops.numeric import spelling_of
from falchion.cli import main

# On both sides of each tile, of moe's counting, of prefolding and of a second pass over the tokens.
TOKENS = [*range(1, 10), *(m + more for m in range(16, 257, 16) for more in (0, 1)), 513, 1025, 1279, 1280, 4097, 20000]


def precompile(*commands):
    for arguments in commands:
        assert main(["precompile", *arguments]) == 0


def pass_host_memory_off_as_a_gpus():
    def export_torch(self, operation, name, x, written):
        return x.data_ptr(), spelling_of(x.dtype), tuple(x.shape), x.stride(), 0

    export_numpy = NumPy.export
    NumPy.export = lambda *arguments: (*export_numpy(*arguments)[:-1], 0)
    with contextlib.suppress(ImportError):
        from falchion._backends.torch.tensors import Torch

        Torch.export = export_torch
    # The short way and workspaces skip the export.
    _linear.plain_result = _norm.plain_result = lambda *_: None
    Call.workspace = lambda call, size: (1 << 60, "uint8", (size,), (1,), 0)


def layer(n, k, options):
    pass_host_memory_off_as_a_gpus()
    run_layer(n, k, **options)


def run_layer(n, k, format="nvfp4", input="bfloat16", activation=None, precision="exact", experts=None):
    dtype, groups = "bfloat16" if input in formats.FORMATS else input, [experts] if experts else []

    def weight(*shape):
        if format not in formats.FORMATS:
            return np.empty((*groups, *shape), format)
        return [fc.pack(fc.quantize(np.empty((*groups, *shape), each), format)) for each in ("float32", dtype)][-1]

    w, gain = weight(n, k), np.empty(k, dtype)
    for m, bias, invariant in itertools.product(TOKENS, (None, np.empty(n, dtype)), (False, True)):
        x = fc.rms_norm(np.empty((m, k), dtype))
        x = tokens = fc.add_rms_norm(x, x, gain)[0]
        if input != dtype:
            tokens = fc.quantize(x, input)
            if input not in ("fp8_128x128", "fp8_tensor"):
                fc.rms_norm(x, gain, quantize=fc.Recipe(input, global_scale=tokens.global_scale))
        options = {"activation": activation, "precision": precision, "batch_invariant": invariant}
        offsets = np.empty(groups, np.int32) if experts else None
        y = fc.grouped_linear(tokens, w, offsets, bias, **options) if experts else fc.linear(tokens, w, bias, **options)
        if m in (1, 257, 1025):  # a tuning file may name any of these
            for plan in _plans.plans(tokens, w, bias, y, offsets, **options):
                plan.run()
        if input == dtype and experts:
            choices = np.empty((m, 2), np.int32), np.empty((m, 2), np.float32)
            fc.moe(x, w, weight(k, y.shape[1]), *choices, activation=activation, gate_up_bias=bias)
        elif input == dtype:
            fc.linear(np.empty((2, m + 1, k), dtype)[:, 1:], w, bias, **options)


def run_model(folder, format, device):
    import torch
    from falchion.torch import from_pretrained
    from falchion.torch._decoding import Decoder, can_decode

    model = from_pretrained(folder, format, device=device)
    with torch.no_grad():
        for batch, length in ((1, 1), (1, 11), (3, 50), (2, 300)):
            model(torch.ones(batch, length, dtype=torch.int64, device=device), logits_to_keep=2)
    prompt = torch.arange(3, 91, 8, device=device)[None]
    if can_decode(model):
        Decoder(model, prompt, 1).step()
    return model.generate(prompt, max_new_tokens=4, do_sample=False, pad_token_id=0).tolist()


def generate(folder, format):
    print(run_model(folder, format, "cuda"))


def mock_models(*cases):
    """A case is a model, the format to quantize it to, and the folder of its kernels."""
    import transformers.models.llama.modeling_llama  # noqa: F401  (slow, so once for all the children)

    pass_host_memory_off_as_a_gpus()
    for folder, format, kernels in cases:
        os.environ["FALCHION_CACHE_DIR"] = kernels
        # Kernels stay loaded, so each model needs a process of its own.
        child = multiprocessing.get_context("fork").Process(target=run_model, args=(folder, format, "cpu"))
        child.start()
        child.join()
        assert child.exitcode == 0, (folder, format)


def mock_planned_linear(format, precision, most_tokens):
    """Builds what a GPU's plans use, and then runs every number of tokens with no compiler."""
    from falchion._ops import building, kernel_set

    shape, options = (4096, 1024), ("swiglu", precision, False)
    planned, possible = kernel_set.KernelSet(90), kernel_set.KernelSet(90)
    w = planned.pack(kernel_set.quantized_sketch(shape, format))
    planned.planned_linear(0, most_tokens, "bfloat16", w, None, *options)
    possible.linear("bfloat16", w, None, *options)
    assert len(planned.kernels) < len(possible.kernels) / 2
    building.build_apart(native.cache_folder(), 90, sorted(planned.kernels))
    os.environ["FALCHION_NO_COMPILE"] = "1"
    workspace = kernel_set.Sketch((1 << 30,), "uint8")
    for rows in range(1, most_tokens + 1):
        x, out = (kernel_set.Sketch((rows, width), "bfloat16") for width in (shape[1], shape[0] // 2))
        assert native.linear(*kernel_set._exported((None, x, w, out, None, *options, workspace))) == 0


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(json.loads, sys.argv[2:]))
