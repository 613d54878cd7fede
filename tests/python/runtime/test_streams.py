"""Streams, graphs and dependent launch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import falchion as fc
import pytest
import torch
from layers import capture, grouped_reference, offsets_of, on_both_gpu_kernels, operand
from reference import assert_linear, assert_rounded, constant_weight, same_bits, varied

BF16 = torch.bfloat16


@pytest.mark.gpu
def test_a_thread_that_has_never_touched_cuda():
    x = torch.full((4, 64), 2.0, dtype=BF16, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(fc.rms_norm, x, out=x).result() == 1).all()


@pytest.mark.gpu
def test_the_stream_of_the_warm_up_is_not_remembered():
    x = torch.full((4, 1024), 2.0, dtype=BF16, device="cuda")
    fc.rms_norm(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        y = fc.rms_norm(x)
    x.fill_(-2)
    graph.replay()
    assert (y == -1).all()


@pytest.mark.gpu
def test_a_first_call_can_be_captured():
    program = """
import torch, falchion as fc
x, dense = torch.ones(3, 256, device="cuda").bfloat16(), torch.ones(70, 256, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    q = fc.quantize(dense, "nvfp4", swizzled=True)
    y = fc.linear(fc.rms_norm(x), q) + fc.dequantize(fc.unpack(fc.pack(q)))[:, 0]
dense.fill_(4)
graph.replay()
print(y.round().unique().tolist())
"""
    assert subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE).stdout == b"[1028.0]\n"


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_a_graph_survives_other_work(packed):
    q = constant_weight("nvfp4", 128, 4096, 2, 0x38, "cuda")
    w, x = fc.pack(q) if packed else q, torch.ones(1, 4096, dtype=BF16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fc.linear(x, w)
    fc.linear(x.expand(2048, 4096), constant_weight("nvfp4", 8192, 4096, 7, 0x40, "cuda"))
    clutter = [torch.full((1 << 20,), 255, dtype=torch.uint8, device="cuda") for _ in range(16)]
    for _ in range(2):
        y.zero_()
        graph.replay()
        assert (y == 4096).all()
    assert all((tensor == 255).all() for tensor in clutter)


@on_both_gpu_kernels
def test_a_graph_replays_with_new_offsets(any_generation):
    x, offsets = torch.randn(61, 192, device="cuda").to(BF16), offsets_of([61, 0, 0], "cuda")
    w, values = operand("mxfp4", 3, 130, 192, device="cuda", packed=True)
    graph, y = capture(lambda: fc.grouped_linear(x, w, offsets))
    for sizes in ([0, 0, 61], [20, 40, 1], [1, 0, 7]):
        offsets.copy_(offsets_of(sizes, "cuda"))
        y.zero_()
        graph.replay()
        assert_rounded(y[: sum(sizes)], *grouped_reference(x, values, sizes))
        assert (y[sum(sizes) :] == 0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [37, 400])
def test_a_graph_of_expert_layers_replays_with_new_choices(tokens):
    """The layers feed each other, and take turns with one workspace."""
    gate_up, down = (operand("mxfp4", 8, n, 64, device="cuda", packed=True, size=0.1)[0] for n in (128, 64))
    x, weights = torch.randn(tokens, 64, device="cuda").to(BF16), torch.rand(tokens, 4, device="cuda")
    ids = torch.zeros(6, tokens, 4, dtype=torch.int64, device="cuda")

    def layers(after_each):
        y = x
        for chosen in ids:
            y = fc.moe(fc.rms_norm(y), gate_up, down, chosen, weights, activation="gpt_oss_swiglu")
            after_each()
        return y

    graph, y = capture(lambda: layers(lambda: None))
    for _ in range(3):
        ids.random_(-1, 8)
        graph.replay()
        assert same_bits(y, layers(torch.cuda.synchronize))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 200])
def test_what_the_kernel_before_wrote_is_used(m):
    """Falchion's kernels let the next one start early, so they are the ones to write its inputs here."""
    weights = [fc.quantize(varied(2048, 2048, device="cuda") * 4**i, "mxfp4") for i in range(2)]
    inputs = torch.randn(2, m, 2048, device="cuda").to(BF16)
    w, x, outs = fc.pack(weights[0]), torch.empty_like(inputs[0]), inputs.new_empty(40, m, 2048)

    def chain():
        for i, out in enumerate(outs):
            if i % 2 == 0:
                fc.pack(weights[i // 2 % 2], out=w)
            if i % 2 == 1 or i == 0:
                fc.rms_norm(inputs[(i + 1) // 2 % 2], out=x)
            fc.linear(x, w, out=out)

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain()
    outs.zero_()
    graph.replay()
    for i, out in enumerate(outs):
        assert_linear(out, fc.rms_norm(inputs[(i + 1) // 2 % 2]), weights[i // 2 % 2])


@pytest.mark.gpu
@pytest.mark.parametrize("m", [4, 300])
def test_layers_that_feed_each_other_through_two_buffers(m):
    """Each call overwrites what the one before it reads. A shift of the columns comes full circle."""
    w = fc.pack(fc.quantize(torch.eye(1024, device="cuda").roll(16, 0), "mxfp4"))
    start = torch.randn(m, 1024, device="cuda").to(BF16)
    a, b = start.clone(), torch.empty_like(start)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(32):
            fc.linear(fc.linear(a, w, out=b), w, out=a)
    graph.replay()
    assert torch.equal(a, start)
