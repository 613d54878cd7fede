"""Small checkpoints for the tests of reading and writing them."""

import json
import zlib

import falchion as fc
import numpy as np
import torch
from safetensors.torch import save_file

ERRORS = {"nvfp4": (0.08, 0.11), "mxfp4": (0.10, 0.13)}


def seeded_weight(name, shape):
    """The same on every machine and release. Its size differs from name to name, and so do global scales."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.from_numpy(random.uniform(0.01, 0.1) * random.standard_normal(shape)).bfloat16()


def error_between(actual, expected):
    actual, expected = (
        fc.dequantize(x) if isinstance(x, fc.QuantizedTensor) else x.float() for x in (actual, expected)
    )
    return ((actual - expected).norm() / expected.norm()).item()


def values_of(stored, dtype=torch.float32):
    return fc.dequantize(stored, dtype) if isinstance(stored, fc.QuantizedTensor) else stored.to(dtype)


def has_usual_error(q, original):
    """That of its format on normal data. A scale read in the wrong direction, place or type gives far more."""
    least, most = ERRORS.get(q.format, (0.02, 0.035))
    return least < error_between(q, original) < most


def same_bytes(a, b):
    return torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


def save(folder, tensors, quantization=None, shards=1, **config):
    """Deals tensors out in turn, so the parts of a weight land in different shards."""
    folder.mkdir(exist_ok=True)
    if quantization is not None:
        config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config))
    files = {name: f"{index % shards if shards > 1 else 'model'}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def small_model(kind="llama", **options):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **heads, **options})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.data = seeded_weight(name, parameter.shape)
    return model


def places_in(value):
    """Each key of a config, at any depth, with the object that holds it."""
    for key, child in value.items():
        yield value, key
        if isinstance(child, dict):
            yield from places_in(child)
