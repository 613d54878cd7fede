import copy
import pickle

import falchion as fc
import pytest
import torch
from falchion._native import native
from falchion.bench._linear import FIVE_LAYERS
from hypothesis import given
from hypothesis import strategies as st
from reference import BLOCK, FORMATS, random_bytes, raw, same_bits, varied


@given(
    format=st.sampled_from(FORMATS),
    stack=st.sampled_from([(), (1,), (3,), (2, 2)]),
    n=st.integers(1, 200),
    blocks=st.integers(1, 20),
)
def test_any_bytes_survive_the_round_trip(device, format, stack, n, blocks):
    q = random_bytes(format, *stack, n, blocks * BLOCK[format], device=device)
    w = fc.pack(q)
    back = fc.unpack(w)
    assert (w.shape, w.format, back.shape, back.global_scale) == (q.shape, format, q.shape, None)
    assert torch.equal(raw(back.data), raw(q.data))
    assert torch.equal(raw(back.scale), raw(q.scale))


def test_a_packed_weight_is_independent_of_its_source(device):
    q = fc.quantize(varied(8, 64, device=device), "nvfp4", global_scale=torch.rand(8, 1, device=device) + 0.1)
    expected, w = fc.dequantize(q), fc.pack(q)
    q.data.zero_()
    q.global_scale.zero_()
    fc.unpack(w).global_scale.zero_()
    assert same_bits(fc.dequantize(fc.unpack(w)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_cpu_and_gpu_write_the_same_layout(format):
    x = varied(100, 352) * torch.exp2(torch.randint(-60, 60, (100, 11)).float()).repeat_interleave(32, 1)
    x[3, :32], x[5, 100] = 0, float("nan")
    options = {"global_scale": 1.0} if format == "nvfp4" else {}
    assert same_bits(*(fc.pack(fc.quantize(t, format, **options))._buffer for t in (x, x.cuda())))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("n", "k"), FIVE_LAYERS)
def test_packing_adds_under_two_percent(format, n, k):
    plain = n * k // (1 if format == "mxfp8" else 2) + n * k // BLOCK[format]
    assert plain <= native.packed_bytes((n, k), format) <= 1.02 * plain


def test_copies_and_pickles_hold_no_packed_bytes(device):
    w = fc.pack(fc.quantize(varied(70, 64, device=device), "nvfp4"))
    assert isinstance(w.__reduce__()[1][0], fc.QuantizedTensor)
    for other in (copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert same_bits(other._buffer, w._buffer)
        assert same_bits(other._global_scale, w._global_scale)
