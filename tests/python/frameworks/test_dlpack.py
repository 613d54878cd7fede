"""DLPack tensors that the specification allows, but that PyTorch and NumPy never export."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

import falchion as fc
import numpy as np
import pytest
import tvm_ffi
from falchion._ops.native import native

CPU, PINNED, ROCM, MANAGED = 1, 3, 10, 13
FLOAT, FLOAT4_E2M1FN = 2, 17


class ManagedTensor(ctypes.Structure):
    """DLManagedTensor, flattened."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
    )


new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def rms_norm(data, shape, **fields):
    """Of an FP32 tensor on the CPU with null strides, unless `fields` say otherwise."""
    fields = {"device_type": CPU, "code": FLOAT, "bits": 32, "lanes": 1, **fields}
    tensor = ManagedTensor(data, ndim=len(shape), shape=(c_int64 * len(shape))(*shape), **fields)
    out = np.empty(shape, np.float32)
    x = tvm_ffi.from_dlpack(new_capsule(ctypes.addressof(tensor), b"dltensor", None))
    try:
        native.rms_norm(x, None, 1e-6, 0.0, None, None, tvm_ffi.from_dlpack(out))
    finally:
        del x  # which reads `tensor` as it goes
    return out


@pytest.mark.parametrize("device_type", [CPU, PINNED])
def test_null_strides_and_a_byte_offset(device_type):
    x = np.arange(24, dtype=np.float32).reshape(3, 8)
    result = rms_norm(x.ctypes.data, (2, 8), byte_offset=x[0].nbytes, device_type=device_type)
    np.testing.assert_array_equal(result, fc.rms_norm(x[1:]))


def test_only_an_empty_tensor_may_have_null_data():
    assert rms_norm(None, (0, 8)).shape == (0, 8)
    with pytest.raises(ValueError, match="but no data"):
        rms_norm(None, (2, 8))


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"device_type": MANAGED}, ValueError, "x is in managed memory, for which DLPack names no GPU: copy it"),
        ({"device_type": ROCM}, ValueError, "x must be on the CPU or a CUDA GPU, but is on DLPack device type 10"),
        ({"lanes": 4}, TypeError, "x is float32x4, which is not supported"),
        ({"code": FLOAT4_E2M1FN, "bits": 4}, TypeError, "x is float4_e2m1fn, which is not supported"),
    ],
)
def test_other_memory_and_types_are_refused(fields, error, message):
    x = np.ones((2, 32), np.float32)
    with pytest.raises(error, match=message):
        rms_norm(x.ctypes.data, (2, 8), **fields)
