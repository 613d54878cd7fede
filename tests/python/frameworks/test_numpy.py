"""NumPy arrays give the bytes that PyTorch tensors do."""

import falchion as fc
import ml_dtypes
import numpy as np
import pytest
import torch
from reference import FORMATS, raw, varied


def both(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor, raw(tensor).numpy().view(name).reshape(tensor.shape)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_whole_path(format, dtype):
    def layer(x, gain, dense, bias):
        q = fc.quantize(dense, format)
        return [q.data, q.scale, fc.dequantize(q, x.dtype), fc.linear(fc.rms_norm(x, gain), fc.pack(q), bias)]

    inputs = [both(varied(*shape, dtype=dtype)) for shape in [(2, 3, 96), (96,), (50, 96), (50,)]]
    for tensor, array in zip(*(layer(*side) for side in zip(*inputs, strict=True)), strict=True):
        assert isinstance(array, np.ndarray)
        assert (array.dtype, array.shape, array.tobytes()) == (both(tensor)[1].dtype, tensor.shape, bytes(raw(tensor)))


def test_read_only_and_reversed_arrays():
    x = np.random.default_rng(0).standard_normal((5, 64)).astype(ml_dtypes.bfloat16)
    view = x[::-1, ::-1]
    view.flags.writeable = False
    assert fc.rms_norm(view).tobytes() == fc.rms_norm(view.copy()).tobytes()
    assert fc.quantize(view, "mxfp4").data.tobytes() == fc.quantize(view.copy(), "mxfp4").data.tobytes()
    with pytest.raises(ValueError, match="rms_norm: out is read-only"):
        fc.rms_norm(x.copy(), out=view)


def test_numbers_and_types_in_any_spelling():
    q = fc.quantize(np.full(16, 3, np.float32), "nvfp4", global_scale=np.float32(0.5))
    for dtype in ("float16", np.float16, np.dtype("float16"), torch.float16):
        assert fc.dequantize(q, dtype).tobytes() == np.full(16, 3, np.float16).tobytes()
    assert (fc.rms_norm(np.ones(4, np.float32), eps=np.float32(3)) == 0.5).all()


def test_arrays_that_c_cannot_read_as_they_are_are_refused():
    with pytest.raises(ValueError, match="rms_norm: x must have aligned elements in this machine's byte order"):
        fc.rms_norm(np.ones(4, ">f4"))
    with pytest.raises(TypeError, match="rms_norm: x is float64, which is not supported"):
        fc.rms_norm(np.ones(4))
