"""falchion.testing, and the RMSNorm runner that is built on it."""

import falchion as fc
import ml_dtypes
import numpy as np
import pytest
import torch
from falchion.bench import rmsnorm
from falchion.testing import ClampMode
from falchion.testing import assert_close_with_reference_conversion as check
from hypothesis import given
from hypothesis import strategies as st
from operands import BF16, E4M3, FP4, FP16, matrix


def rounded(values, dtype, **options):
    reference = np.array(values, np.float64)
    return check(np.zeros(len(values), dtype), reference, dtype, skip_check=True, **options).astype(np.float64).tolist()


@given(st.lists(st.floats(-448, 448, width=32), min_size=1), st.sampled_from([BF16, FP16, E4M3, torch.float8_e5m2]))
def test_rounding_agrees_with_pytorch_within_range(device, values, dtype):
    reference = torch.tensor(values, device=device)
    assert torch.equal(check(reference.to(dtype), reference, dtype).float(), reference.to(dtype).float().cpu())


def test_fp64_is_rounded_once():
    assert rounded([1 + 2**-8 + 2**-40, 1 + 2**-8], ml_dtypes.bfloat16) == [1 + 2**-7, 1]


def test_each_clamp_mode():
    assert rounded([1e6, -1e6], ml_dtypes.float8_e4m3fn) == [448, -448]
    assert np.isnan(rounded([1e6], ml_dtypes.float8_e4m3fn, clamp=ClampMode.NoClamp)).all()
    assert rounded([1e6], np.float16) == [np.inf]
    assert rounded([1e6], np.float16, clamp=True) == [65504]
    assert rounded([300, -2.9], np.int8) == [44, -2]
    assert rounded([300, -2.9], np.int8, clamp=ClampMode.Clamp) == [127, -2]


def test_a_failure_gives_the_count_and_the_worst_element():
    reference = torch.ones(3, 4)
    result = reference.to(BF16)
    result[0, 1], result[2, 3] = 1 + 2**-7, 1 + 3 * 2**-7
    with pytest.raises(AssertionError) as failure:
        check(result, reference, fc.BFloat16, msg="layer 7")
    assert str(failure.value) == (
        "layer 7: 2 of 12 elements differ by more than rtol=0 and atol=0 allow. The worst is at index (2, 3): "
        "the result is 1.0234375 and the reference is 1.0, 3 ULP apart in BFloat16"
    )
    check(result, reference, BF16, rtols=0.03)


@pytest.mark.parametrize(("result", "reference"), [(np.nan, np.nan), (np.nan, 1), (1, np.inf), (np.inf, -np.inf)])
def test_no_tolerance_covers_nan_or_infinity(result, reference):
    with pytest.raises(AssertionError, match="1 of 1 elements"):
        check(np.float32([result]), np.float32([reference]), np.float32, 1e9, 1e9)


def test_equal_nan_and_equal_infinities():
    values = np.float32([np.nan, np.inf])
    assert np.isinf(check(values, values, fc.Float32, equal_nan=True)[1])


def test_lists_are_left_alone():
    results, references = [torch.ones(2, dtype=FP16), torch.ones(3, dtype=BF16)], [torch.ones(2), torch.ones(3) * 2]
    dtypes, rtols = [fc.Float16, BF16], [0.1]
    with pytest.raises(AssertionError, match="result 1: 3 of 3"):
        check(results, references, dtypes, rtols)
    assert (dtypes, rtols, references[0].dtype) == ([fc.Float16, BF16], [0.1], torch.float32)


def test_shapes_do_not_broadcast():
    with pytest.raises(AssertionError, match=r"shape \(2, 2\), but the reference has shape \(2,\)"):
        check(torch.ones(2, 2), torch.ones(2), torch.float32)


@pytest.mark.parametrize("by_columns", [False, True])
def test_packed_fp4(by_columns):
    result, values = matrix(FP4, (4, 6), "cpu", by_columns)
    assert torch.equal(check(result, values * 1.05, fc.Float4E2M1FN).double(), values)


def test_jax():
    jnp = pytest.importorskip("jax.numpy")
    reference = jnp.linspace(-3, 3, 50)
    check(reference.astype(jnp.bfloat16), reference, jnp.bfloat16)
    with pytest.raises(AssertionError, match="50 of 50"):
        check(reference.astype(jnp.bfloat16), reference + 1, fc.BFloat16)


def test_the_runner_knows_the_gpu():
    major, minor = torch.cuda.get_device_capability(0) if torch.cuda.is_available() else (0, 0)
    assert (rmsnorm.get_sm_version(), rmsnorm.supports_cluster()) == (10 * major + minor, major >= 9)


@pytest.mark.parametrize("dtype", [fc.Float16, BF16, np.float32])
def test_the_runner_checks_and_times(dtype):
    assert rmsnorm.run(5, 769, dtype, has_weight=False) is None
    assert rmsnorm.run(5, 769, dtype, iterations=3, benchmark=True) > 0


def test_the_runner_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr(fc, "rms_norm", lambda x, *_: x * 2)
    with pytest.raises(AssertionError, match="rmsnorm, from row 0"):
        rmsnorm.run(4, 64, fc.Float32)
    assert rmsnorm.run(4, 64, fc.Float32, skip_ref_check=True) is None
