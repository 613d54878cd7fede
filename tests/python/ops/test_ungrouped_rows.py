"""The rows of a grouped product's result that belong to no group are zeroed, and nothing else is touched."""

import pytest
import torch
from falchion._ops.native import native
from hypothesis import given
from hypothesis import strategies as st
from layers import capture

VIEWS = {
    "whole": lambda buffer, width: buffer[:, :width],
    "shifted": lambda buffer, width: buffer[:, 1 : width + 1],
    "strided": lambda buffer, width: buffer[:, : 2 * width : 2],
}


@given(
    ends=st.lists(st.integers(-5, 60), max_size=70),
    rows=st.sampled_from([0, 1, 50, 1200]),
    width=st.sampled_from([0, 1, 8, 37, 300]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    view=st.sampled_from(list(VIEWS)),
)
def test_any_offsets_and_strides(device, ends, rows, width, dtype, view):
    buffer = torch.full((rows, 608), 1.001, dtype=dtype, device=device)
    expected = buffer.clone()
    VIEWS[view](expected, width)[max([0, *ends]) :] = 0
    offsets = torch.tensor(ends, dtype=torch.int32, device=device).repeat_interleave(2)[::2]
    native.clear_ungrouped_rows(offsets, VIEWS[view](buffer, width))
    assert torch.equal(buffer, expected)


@pytest.mark.gpu
def test_a_graph_replays_with_new_offsets():
    offsets, out = torch.tensor([2, 16], dtype=torch.int32, device="cuda"), torch.ones(16, 64, device="cuda")
    graph, _ = capture(lambda: native.clear_ungrouped_rows(offsets, out))
    offsets[1] = 4
    graph.replay()
    assert out.sum(1).tolist() == [64] * 4 + [0] * 12
