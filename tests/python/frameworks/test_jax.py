"""JAX arrays give the bytes that PyTorch tensors do on the same device, eagerly and under jit."""

import pickle
import re
import subprocess
import sys

import falchion as fc
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from falchion._ops import formats
from falchion._ops.native import native

pytest.importorskip("jax_tvm_ffi")


@pytest.fixture
def place(device):
    with jax.default_device(found := jax.devices(device)[0]):
        yield found


@pytest.fixture(params=["eager", "jit"])
def same(request, device, place):
    """Runs a function on random BF16 tensors of some shapes in both frameworks, and compares all that it returns."""

    def compare(function, *shapes):
        tensors = [torch.randn(shape).bfloat16() for shape in shapes]
        arrays = [jnp.asarray(tensor.float().numpy().astype(jnp.bfloat16)) for tensor in tensors]
        got = (jax.jit(function) if request.param == "jit" else function)(*arrays)
        expected = function(*(tensor.to(device) for tensor in tensors))
        assert jax.tree.structure(got) == jax.tree.structure(expected)
        for array, tensor in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            assert array.devices() == {place}
            assert (array.shape, f"torch.{array.dtype}") == (tensor.shape, str(tensor.dtype))
            assert np.asarray(array).tobytes() == tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()

    return compare


def test_norms(same):
    def norms(x, residual, weight):
        recipe = fc.Recipe("nvfp4", global_scale=0.01, swizzled=True)
        return (
            fc.rms_norm(x),
            fc.rms_norm(x, weight, 1e-3, weight_offset=1.0),
            fc.rms_norm(x, weight, quantize="mxfp8"),
            fc.add_rms_norm(x, residual, weight),
            fc.add_rms_norm(x, x, quantize=recipe),
        )

    same(norms, (2, 5, 192), (2, 5, 192), (192,))


@pytest.mark.parametrize("format", [name for name, info in formats.FORMATS.items() if not info.is_integer])
def test_every_format(same, format):
    def round_trip(x, weight):
        q = fc.quantize(weight, format)
        w = fc.pack(q)
        return q, fc.dequantize(q), fc.dequantize(q, "bfloat16"), fc.unpack(w), fc.linear(x, w)

    same(round_trip, (3, 256), (192, 256))


def test_integers(same):
    def round_trip(x, weight):
        q = fc.quantize(weight, "int4_1x32", symmetric=False)
        w = fc.pack(q, columns=(abs(x[0]) >= 0).cumsum(0) * 3 % 256)
        return q, fc.unpack(w), fc.dequantize(fc.unpack(w)), fc.linear(x, w), fc.linear(x, q)

    same(round_trip, (3, 256), (192, 256))


def test_linear_options(same):
    def layers(x, weight, bias):
        q = fc.quantize(weight, "mxfp4", rounding="floor")
        return (
            fc.linear(x, weight, bias, activation="gelu", out_dtype="float32"),
            fc.linear(x, q, batch_invariant=True),  # a GPU packs it into the workspace
            fc.linear(x, fc.pack(q), bias, activation="swiglu", quantize="mxfp8"),
            fc.linear(fc.quantize(x, "fp8_1x128"), fc.pack(q), precision="fast"),
        )

    same(layers, (2, 9, 2048), (128, 2048), (128,))


def test_the_cpu_takes_the_workspace_that_a_gpu_would(monkeypatch):
    with jax.default_device(jax.devices("cpu")[0]):
        x = normal(4, 64)
        expected = fc.linear(x, x)
        monkeypatch.setattr(native, "linear_workspace_bytes", lambda *arguments: 4096)
        assert "u8[4096]" in str(jax.make_jaxpr(fc.linear)(x, x))
        assert np.array_equal(fc.linear(x, x), expected)


def test_empty_batch(same):
    same(lambda x, w: fc.linear(fc.rms_norm(x), fc.quantize(w, "nvfp4")), (0, 64), (64, 64))


def test_subnormals_are_not_flushed(place):
    x = np.full((2, 32), 2.0**-130, np.float32)
    assert np.asarray(jax.jit(lambda x: fc.dequantize(fc.quantize(x, "mxfp8")))(x)).tobytes() == x.tobytes()


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.bfloat16))


def test_layouts_that_xla_chooses_do_not_show(place):
    x = normal(64, 48)
    got = jax.jit(lambda x: fc.rms_norm(x.T[1::2]).T)(x)
    assert np.array_equal(got, fc.rms_norm(jnp.asarray(np.asarray(x).T[1::2].copy())).T)


def test_weights_are_pytrees(place):
    x, weights = normal(4, 128), [fc.pack(fc.quantize(normal(128, 128, seed=i), "nvfp4")) for i in (1, 2)]
    expected = fc.linear(fc.linear(x, weights[0]), weights[1])
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)
    assert np.array_equal(jax.lax.scan(lambda x, w: (fc.linear(x, w), None), x, stacked)[0], expected)
    assert np.array_equal(jax.vmap(fc.linear, (None, 0))(x, stacked)[1], fc.linear(x, weights[1]))
    assert jax.eval_shape(lambda x: fc.quantize(x, "mxfp4"), x).data.shape == (4, 64)
    assert np.array_equal(fc.linear(x, pickle.loads(pickle.dumps(weights[0]))), fc.linear(x, weights[0]))


def test_stored_bytes_and_numpy_operands(place):
    x, q = normal(4, 128), fc.quantize(np.asarray(normal(64, 128, seed=1)), "nvfp4")
    data, scale = jnp.asarray(q.data), jnp.asarray(q.scale.view(np.uint8))
    stored = fc.QuantizedTensor(data, scale, "nvfp4", global_scale=float(q.global_scale))
    assert stored.shape == (64, 128)
    assert np.array_equal(fc.dequantize(stored), fc.dequantize(q))
    assert np.array_equal(fc.linear(x, fc.pack(q)), fc.linear(x, fc.pack(stored)))


def test_a_traced_global_scale(place):
    x, run = normal(4, 64), jax.jit(lambda x, scale: fc.dequantize(fc.quantize(x, "nvfp4", global_scale=scale)))
    for scale in (0.01, 0.37):
        assert np.array_equal(run(x, scale), fc.dequantize(fc.quantize(np.asarray(x), "nvfp4", global_scale=scale)))


ERRORS = {
    "linear: x has K = 64 but w has K = 32": lambda x: fc.linear(x, x[:, :32]),
    "linear: w must be a JAX or NumPy array, but is None": lambda x: fc.linear(x, None),
    "linear: beside JAX arrays w must be a JAX or NumPy array, but is Tensor": lambda x: fc.linear(
        x, torch.ones(4, 64)
    ),
    "linear: w is a JAX array": lambda x: fc.linear(np.ones((4, 64), np.float32), x),
    "linear: nvfp4 needs its global_scale": lambda x: fc.linear(x, x, quantize="nvfp4"),
    "linear: with quantize there is no out_dtype": lambda x: fc.linear(x, x, quantize="mxfp8", out_dtype="float32"),
    "rms_norm: JAX arrays cannot be written to": lambda x: fc.rms_norm(x, out=x),
    "rms_norm: x must be float32, float16 or bfloat16, but is int32": lambda x: fc.rms_norm(x.astype(jnp.int32)),
    "rms_norm: eps must be a Python number": lambda x: fc.rms_norm(x, eps=x[0, 0]),
    "add_rms_norm: residual": lambda x: fc.add_rms_norm(x, x[:2]),
    "quantize: ": lambda x: fc.quantize(x, "mxfp4", rounding="down"),
    "QuantizedTensor: ": lambda x: fc.QuantizedTensor(x.astype(jnp.uint8), x.astype(jnp.uint8), "mxfp4"),
    "pack: ": lambda x: fc.pack(fc.quantize(x[0], "mxfp4")),
    "moe: x is a JAX array": lambda x: fc.moe(x, x[None], x[None], x, x),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_are_raised_while_tracing(message):
    with pytest.raises((ValueError, TypeError), match=f"^{re.escape(message)}"):
        jax.eval_shape(ERRORS[message], jax.ShapeDtypeStruct((4, 64), jnp.bfloat16))


def test_there_is_no_silent_derivative():
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda x: fc.rms_norm(x).sum())(jnp.ones((2, 8)))


def test_jax_is_imported_only_by_its_user():
    program = "import sys, numpy, falchion; falchion.rms_norm(numpy.ones(4, 'f4')); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_pytree_prints_whatever_its_leaves():
    q = jax.eval_shape(lambda x: fc.quantize(x, "mxfp4"), jnp.ones((3, 64)))
    assert repr(q) == "QuantizedTensor(mxfp4, shape=(3, 64))"
    assert repr(jax.tree.map(lambda leaf: leaf.size, q)) == "QuantizedTensor(mxfp4, data=96)"
