import falchion as fc
import pytest
import torch
from falchion._ops.norm import kernel_name
from hypothesis import given
from hypothesis import strategies as st
from reference import FLOAT_TYPES, Guarded, assert_norm, offset_copy, same_bits

BF16 = torch.bfloat16


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("has_weight", [False, True])
@pytest.mark.parametrize("width", [1, 7, 128, 576, 4096, 4099, 32768, 65536, 300_000])
def test_matches_fp64(device, dtype, has_weight, width):
    x = torch.randn(5, width, device=device).mul(torch.arange(1, 6, device=device)[:, None]).to(dtype)
    weight = torch.randn(width, device=device).to(dtype) if has_weight else None
    y = fc.rms_norm(x, weight)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert_norm(y, x, weight)


@given(
    rows=st.integers(1, 70),
    width=st.integers(1, 2500),
    dtype=st.sampled_from(FLOAT_TYPES),
    weight_dtype=st.sampled_from(FLOAT_TYPES),
    border=st.sampled_from([1, 8]),
    eps=st.sampled_from([1e-6, 0.5]),
    offset=st.sampled_from([0.0, 1.0]),
)
def test_any_shape_is_right_and_stays_in_bounds(device, rows, width, dtype, weight_dtype, border, eps, offset):
    x = torch.randn(rows, width, device=device).to(dtype)
    weight = torch.randn(width, device=device).to(weight_dtype)
    result = Guarded(rows, width, dtype, device, border)
    assert fc.rms_norm(x, weight, eps, weight_offset=offset, out=result.out) is result.out
    assert_norm(result.take(), x, weight, eps, offset)


@pytest.mark.parametrize("edge", [16, 256, 512, 1024, 3584, 4096, 16384, 32768, 65536, 131072, 262144, 524288])
@pytest.mark.parametrize("past", [0, 8])
def test_each_side_of_a_change_of_kernel(device, edge, past):
    x = torch.stack([torch.ones(edge + past), torch.randn(edge + past), torch.randn(edge + past)]).to(device, BF16)
    y = fc.rms_norm(x)
    assert (y[0] == 1).all()
    assert_norm(y, x)


def edges_between(narrow, wide):
    """The widths, in steps of a vector, on each side of every change of kernel. A kernel serves one range of them."""
    rows = [torch.empty(1, width, dtype=BF16, device="cuda") for width in (narrow, wide)]
    if len({kernel_name(row, None, row) for row in rows}) == 1:
        return []
    middle = (narrow + wide) // 16 * 8
    return [narrow, wide] if middle == narrow else edges_between(narrow, middle) + edges_between(middle, wide)


@pytest.mark.gpu
@pytest.mark.parametrize("narrow", [8 * 4**power for power in range(9)])
def test_ones_on_each_side_of_every_change_of_kernel(narrow):
    widths = edges_between(narrow, 4 * narrow)
    assert widths
    for width in widths:
        assert (fc.rms_norm(torch.ones(3, width, dtype=BF16, device="cuda")) == 1).all(), width


@pytest.mark.parametrize("width", [576, 4099, 65536])
def test_every_generation(any_generation, width):
    x, weight = torch.randn(2, 5, width, device=any_generation).to(BF16)
    assert_norm(fc.rms_norm(x, weight[0]), x, weight[0])


def test_a_row_of_sixteen_million(any_generation):
    assert (fc.rms_norm(torch.ones(1, 2**24, dtype=BF16, device=any_generation)) == 1).all()


def test_the_heads_of_a_fused_projection_in_place(device):
    qkv, weight = torch.randn(4, 4096, device=device).to(BF16), torch.randn(128, device=device)
    before = qkv.clone()
    q = qkv[:, :2048].view(4, 16, 128)
    fc.rms_norm(q, weight, out=q)
    assert same_bits(q, fc.rms_norm(before[:, :2048].reshape(4, 16, 128).contiguous(), weight))
    assert same_bits(qkv[:, 2048:], before[:, 2048:])


def test_rows_stored_by_columns(device):
    x = torch.tensor([[1.0, 2], [1, -2], [1, 2], [1, -2]], dtype=BF16, device=device).T
    assert fc.rms_norm(x).tolist() == [[1, 1, 1, 1], [1, -1, 1, -1]]


def test_contiguous_is_not_aligned(device):
    x, weight = (
        offset_copy(torch.full(shape, value, dtype=BF16, device=device))
        for shape, value in [((4, 1024), 2), ((1024,), 1)]
    )
    assert (fc.rms_norm(x, weight) == 1).all()


@pytest.mark.parametrize("width", [4, 128, 4096, 4099, 40000])
def test_strides_and_alignment_do_not_change_the_bits(device, width):
    x = torch.randn(2, 3, 4, width, device=device).to(BF16)
    weight = torch.randn(width, device=device).to(BF16)
    expected = fc.rms_norm(x, weight)
    by_columns = x.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)
    permuted = x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    sliced = torch.cat([x, x], 2)[:, :, :4]
    for view in (by_columns, permuted, sliced, offset_copy(x)):
        assert same_bits(fc.rms_norm(view, weight), expected)
        assert same_bits(fc.rms_norm(x, weight, out=torch.empty_like(view)), expected)
    assert same_bits(fc.rms_norm(x, offset_copy(weight)), expected)
    assert same_bits(fc.rms_norm(x, weight.repeat_interleave(2)[::2]), expected)
    assert same_bits(fc.rms_norm(x[0, 0, 0].expand(3, width), weight), expected[0, 0, 0].expand(3, width))


def test_odd_width(device):
    signs = torch.tensor([(-1.0) ** row for row in range(7)], device=device)[:, None].expand(7, 769)
    x = (signs * torch.arange(1, 8, device=device)[:, None]).half()
    buffer = torch.full((7 * 769 + 64,), 5.0, dtype=torch.float16, device=device)
    fc.rms_norm(x, out=buffer[:-64].view(7, 769))
    assert torch.equal(buffer[:-64].view(7, 769), signs.half())
    assert (buffer[-64:] == 5).all()


@pytest.mark.parametrize("shape", [(3, 0, 2520), (0, 4096), (4, 0)])
def test_empty(device, shape):
    x = torch.empty(shape, dtype=BF16, device=device)
    assert fc.rms_norm(x, x.new_ones(shape[-1])).cpu().shape == shape


@pytest.mark.parametrize("weight_dtype", [BF16, torch.float32])
def test_the_offset_is_added_in_fp32(device, weight_dtype):
    x = torch.tensor([3.0, 4.0] * 4, dtype=BF16, device=device)
    weight = torch.full((8,), 2.0**-8, dtype=weight_dtype, device=device)
    assert fc.rms_norm(x, weight, 0.0, weight_offset=1)[0] == 0.8515625


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_row_does_not_depend_on_its_batch(device, dtype):
    x = torch.randn(4096, 4096, device=device).to(dtype)
    alone = fc.rms_norm(x[:64])
    for rows in (255, 256, 4096):
        assert same_bits(fc.rms_norm(x[:rows])[:64], alone)
    assert same_bits(fc.rms_norm(x[63]), alone[63])


@pytest.mark.parametrize("width", [16, 2048])
def test_nan_and_inf_stay_in_their_rows(device, width):
    x = torch.ones(8, width, dtype=BF16, device=device)
    x[1, 3], x[4, 0] = float("nan"), float("inf")
    y = fc.rms_norm(x)
    assert y[1].isnan().all()
    assert y[4, 0].isnan()
    assert (y[[0, 2, 3, 5, 6, 7]] == 1).all()


@pytest.mark.parametrize("width", [576, 4099, 65536, 600_001])
def test_in_place(device, width):
    x = torch.randn(3, width, device=device).to(BF16)
    expected = fc.rms_norm(x)
    assert same_bits(fc.rms_norm(x, out=x), expected)


def test_one_slice_of_a_buffer_into_another(device):
    buffer = torch.randn(6, 256, device=device).to(BF16)
    assert_norm(fc.rms_norm(buffer[:, :128], out=buffer[:, 128:]), buffer[:, :128])


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.zeros(524289, 4096, dtype=BF16, device="cuda")
    x[-1] = 3
    y = fc.rms_norm(x)
    assert (y[-1] == 1).all()
    assert not y[:-1].any()
