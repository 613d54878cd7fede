"""Plans in which a tile's sums pass from one CTA to another through the workspace."""

import falchion as fc
import falchion.operators as ops
import pytest
import torch
from falchion._ops.native import native
from falchion._ops.plans import kernel_name, linear_arguments, plans
from layers import LOOPS, capture, layer_reference, operand, spread_one_row
from operands import BF16, slack_for, type_name
from reference import Guarded, assert_rounded, same_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("pair", [LOOPS[i] for i in (0, 1, 2, 5, 8)], ids=lambda pair: "-".join(map(type_name, pair)))
def test_every_plan_with_few_tiles_and_with_many(pair):
    """With few, several CTAs relay to one. With many, whole tiles come first."""
    for m, n, k in [(150, 5000, 4512), (700, 17000, 928)]:
        x, x_values = operand(pair[0], m, k, device="cuda")
        w, w_values = spread_one_row(operand(pair[1], n, k, device="cuda")[0])
        bias, result = torch.randn(n, device="cuda"), Guarded(m, n, BF16, "cuda")
        expected = layer_reference(x_values, w_values, bias, error=slack_for(*pair, "cuda"))
        streamed = [plan for plan in plans(x, w, bias, result.out) if "streamed" in plan.name]
        assert len(streamed) >= 2
        for plan in streamed:
            print(plan.name)
            plan.run()
            assert_rounded(result.take(), *expected)


@pytest.fixture
def layer():
    x, (w, values) = torch.randn(128, 5120, device="cuda").to(BF16), operand("nvfp4", 25600, 5120, device="cuda")
    w = fc.pack(w)
    if "streamed" not in kernel_name(x, w, x.new_empty(128, 25600)):
        pytest.skip("this GPU's number of SMs suits the layer as it is")
    return x, w, values


def test_the_workspace_may_hold_anything(layer):
    x, w, values = layer
    expected, out = fc.linear(x, w), x.new_empty(128, 25600)
    assert_rounded(expected, *layer_reference(x, values))
    arguments = linear_arguments(x, w, None, out)
    size = native.linear(*arguments, None)
    whole = torch.empty(size + 2, dtype=torch.uint8, device="cuda")
    for byte in (0, 1, 255):
        whole.fill_(byte)
        out.zero_()
        assert native.linear(*arguments, whole[1:-1]) == 0
        assert same_bits(out, expected)
        assert whole[0] == whole[-1] == byte


def test_the_operator_api_streams_where_it_has_room(layer):
    x, w, values = layer
    out = x.new_empty(128, 25600)
    args = ops.GemmArguments(x, w, out, fc.Float32)
    operator = ops.get_operators(args)[0]
    assert operator.get_workspace_size(args) > 0
    operator.run(args)
    assert same_bits(out, fc.linear(x, w))
    out.zero_()
    operator.run(args, workspace=torch.empty(1, dtype=torch.uint8, device="cuda"))
    assert_rounded(out, *layer_reference(x, values))


def test_a_graph_never_meets_the_sums_of_its_last_replay(layer):
    x, w, _ = layer
    graph, results = capture(lambda: [fc.linear(x, w, activation=name) for name in (None, None, "swiglu")])
    for _ in range(50):
        x.normal_()
        graph.replay()
        assert torch.equal(results[0], results[1])
        assert torch.equal(results[1], fc.linear(x, w))
        assert torch.equal(results[2], fc.linear(x, w, activation="swiglu"))


def test_kernels_that_compete_for_the_sms_all_finish(layer):
    x, w, _ = layer
    expected = fc.linear(x, w)
    streams, results = [torch.cuda.Stream(priority=-i) for i in range(3)], []
    torch.cuda.synchronize()
    for stream in streams * 40:
        with torch.cuda.stream(stream):
            results.append(fc.linear(x, w))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


def test_a_quantized_result_has_the_bytes_of_the_dense_one(layer):
    x, w, _ = layer
    assert same_bits(fc.linear(x, w, quantize="mxfp8").data, fc.quantize(fc.linear(x, w), "mxfp8").data)
