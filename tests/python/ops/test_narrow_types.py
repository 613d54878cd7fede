"""The C++ codecs against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from falchion._ops.native import native

SIGNED = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def every_code(name):
    return np.arange(2 ** ml_dtypes.finfo(name).bits).astype(f"u{np.dtype(name).itemsize}").view(name)


def narrow(name, values, saturate=False):
    return np.frombuffer(native.narrow(name, np.asarray(values, np.float32).tobytes(), saturate), name)


def assert_same(ours, theirs):
    nan = np.isnan(theirs.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(ours.astype(np.float32)), nan)
    assert ours[~nan].tobytes() == theirs[~nan].tobytes()


def probes(name):
    """Every value, every tie between neighbours, the FP32 numbers beside those, and random bit patterns."""
    values = np.unique(every_code(name).astype(np.float64))
    values = values[np.isfinite(values)]
    beyond = 2 * values[-1] - values[-2]
    values = np.concatenate([[-beyond], values, [beyond]])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [np.inf, -np.inf, -0.0]]).astype(np.float32)
    noise = np.random.default_rng(0).integers(2**32, size=200_000, dtype=np.uint32).view(np.float32)
    return np.concatenate(
        [points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf), noise[~np.isnan(noise)]]
    )


@pytest.mark.parametrize("name", [*SIGNED, "float8_e8m0fnu"])
def test_every_code_widens_exactly_and_comes_back(name):
    codes = every_code(name)
    values = np.frombuffer(native.widen(name, codes.tobytes()), np.float32)
    assert_same(values, codes.astype(np.float32))
    assert_same(narrow(name, values), codes)


@pytest.mark.parametrize("name", SIGNED)
def test_narrowing_rounds_to_nearest_even(name):
    values = probes(name)
    assert_same(narrow(name, values), values.astype(name))


@pytest.mark.parametrize("name", SIGNED)
def test_saturation_stops_at_the_largest_value(name):
    values, top = probes(name), np.float32(ml_dtypes.finfo(name).max)
    assert_same(narrow(name, values, saturate=True), values.clip(-top, top).astype(name))


@pytest.mark.parametrize(("name", "code"), [("float8_e4m3fn", 0x7F), ("float8_e5m2", 0x7F), ("float4_e2m1fn", 7)])
def test_nan_of_either_sign_gets_the_hardware_code(name, code):
    assert narrow(name, [np.nan, -np.nan], saturate=True).tobytes() == bytes([code, code])


def test_e8m0_rounds_up():
    values = [0, 2.0**-130, 2.0**-127, 1.5 * 2.0**-127, 1, 1 + 2.0**-23, -3, 2.0**127, 3e38, np.inf, np.nan]
    assert list(narrow("float8_e8m0fnu", values).tobytes()) == [0, 0, 0, 1, 127, 128, 129, 254, 255, 255, 255]
