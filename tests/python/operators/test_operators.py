"""Finding, compiling and running operators, and adding one's own."""

import falchion as fc
import falchion.operators as ops
import numpy as np
import pytest
import torch
from falchion._ops import plans as _plans
from operands import BF16, E4M3, E8M0, FP4, FP32, INT32, each_operator, each_product, matrix, scaled
from reference import FORMATS, assert_linear, same_bits, varied
from torch._subclasses import FakeTensorMode

SUM = "def f(accum):\n D = accum\n T = sum(accum)\n return D, T"


def ones(m, n, k, device, dtype=BF16):
    a, b = torch.ones(m, k, dtype=dtype, device=device), torch.ones(k, n, dtype=dtype, device=device)
    return ops.GemmArguments(a, b, torch.zeros(m, n, device=device), FP32)


def quantized(m, device, packed=True):
    q = fc.quantize(varied(256, 512, device=device), "nvfp4")
    x = torch.randn(m, 512, device=device).to(BF16)
    return ops.GemmArguments(x, fc.pack(q) if packed else q, x.new_zeros(m, 256), FP32)


def names(operators):
    return [operator.metadata.operator_name for operator in operators]


def instructions(operators):
    return list(dict.fromkeys(operator.metadata.design.mma_instruction_type for operator in operators))


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (None, [None]),
        ("0", []),
        ("75", []),
        ("80", ["mma.sync"]),
        ("90", ["mma.sync"]),
        ("90a", ["wgmma", "mma.sync"]),
        (ops.TargetSm(cc=90), ["wgmma", "mma.sync"]),
        ("100a", ["mma.sync"]),
        ("sm_120", ["mma.sync"]),
    ],
)
def test_a_target_stands_in_for_the_device(target, expected):
    assert instructions(ops.get_operators(quantized(4, "cpu"), target_sm=target)) == expected


@pytest.mark.parametrize("text", ["", "hopper", "80a", "90f", "90 "])
def test_targets_that_do_not_exist(text):
    with pytest.raises(ValueError, match="TargetSm"):
        ops.TargetSm(text)


def test_the_best_tile_grows_with_the_problem():
    def best(args, target="90a"):
        return ops.get_operators(args, target_sm=target)[0].metadata.design.tile_shape

    assert best(ones(1, 4096, 4096, "meta"), "80") < best(ones(4096, 4096, 4096, "meta"), "80") == (128, 128)
    assert best(ones(1, 4096, 4096, "meta")) < best(ones(4096, 4096, 4096, "meta"))
    assert best(quantized(1, "cpu")) < best(quantized(8192, "cpu"))


def test_a_search_with_no_arguments_lists_every_kind_once():
    found = ops.get_operators()
    assert len(set(names(found))) == len(found)
    kinds = {operator.supported_args_type for operator in found}
    assert kinds == {ops.GemmArguments, ops.IndexPtrGroupedGemmArguments, ops.RmsNormArguments, ops.QuantizeArguments}
    assert all(operator.metadata.supported_targets for operator in ops.get_operators(target_sm="90a"))
    assert set(names(ops.get_operators(ones(4, 4, 4, "cpu")))) < set(names(found))


def test_filters_and_manifests():
    def square(metadata):
        return metadata.design.tile_shape == (64, 64)

    args, manifest = ones(4, 4, 4, "cpu"), ops.Manifest()
    manifest.add_operators(ops.get_operators(target_sm="80"))
    [found] = ops.get_operators(args, square, "80")
    assert names(manifest.filter_operators(args, square, "80")) == names([found])
    assert found.metadata.operands.A.dtype is fc.BFloat16
    assert found.metadata.provider is ops.FalchionProvider


@pytest.mark.parametrize(
    ("dtype", "accumulator", "reason"),
    [(torch.float64, FP32, "A is float64"), (INT32, INT32, "cannot be int32"), (BF16, INT32, "int32 sums need int8")],
)
def test_when_nothing_fits_each_operator_says_why(dtype, accumulator, reason):
    a = torch.ones(4, 4, dtype=dtype)
    args = ops.GemmArguments(a, a, torch.ones(4, 4), accumulator)
    assert ops.get_operators(args) == []
    assert {reason in str(status) for status in ops.explain(args).values()} == {True}


def test_an_operator_refuses_what_it_was_not_found_for(device):
    operator, other = ops.get_operators(ones(4, 4, 4, device))[0], ones(4, 4, 4, device, FP32)
    status = operator.supports(other)
    assert not status
    assert str(status.error) == "A must be BFloat16, but is Float32"
    with pytest.raises(ValueError, match="does not support these arguments: A must be BFloat16"):
        operator.run(other)
    with pytest.raises(ValueError, match="but the artifact is of"):
        ops.get_operators(other)[0].run(other, operator.compile(ones(4, 4, 4, device)))
    assert not other.out.tensor.any()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"args": torch.ones(2)}, "args must be RuntimeArguments"),
        ({"metadata_filter": "90a"}, "metadata_filter must be a function"),
        ({"target_sm": 90}, "a target must be a TargetSm or a str"),
        ({"providers": ["falchion"]}, "providers must be a list of Provider classes"),
        ({"providers": ops.FalchionProvider}, "providers must be a list of Provider classes"),
    ],
)
def test_a_search_with_the_wrong_kind_of_argument(wrong, message):
    with pytest.raises(TypeError, match=message):
        ops.get_operators(**wrong)


@pytest.mark.parametrize("name", ["compiled_artifact", "stream", "workspace"])
def test_a_run_with_the_wrong_kind_of_argument(name):
    args = ones(4, 4, 4, "cpu")
    with pytest.raises(TypeError, match=f"{name} must .* but is str"):
        ops.get_operators(args)[0].run(args, **{name: "text"})


def test_a_gpu_operator_never_runs_on_cpu_tensors():
    args = ones(4, 4, 4, "cpu")
    with pytest.raises(ValueError, match="it runs on a GPU, but the tensors are on the CPU"):
        ops.get_operators(args, target_sm="80")[0].run(args, assume_supported_args=True)


@pytest.mark.parametrize("target", ["80", "86", "89", "90a", "100a", "120"])
def test_fake_tensors_compile_with_no_gpu(target):
    with FakeTensorMode():
        a = ops.ScaledOperand(torch.empty(64, 64, dtype=FP4), torch.empty(64, 8, dtype=E4M3), (1, 16))
        args = ops.GemmArguments(a, torch.empty(128, 64, dtype=BF16), torch.empty(64, 64), FP32)
    operator = ops.get_operators(args, target_sm=target)[0]
    artifact = operator.compile(args)
    assert artifact.compiled_for == ops.TargetSm(target)
    assert any("gemm" in name for name in artifact.compiled_obj)
    with pytest.raises(ValueError, match="can be compiled for but not run"):
        operator.run(args, artifact, assume_supported_args=True)


def test_an_artifact_from_fake_tensors_serves_other_sizes_with_no_compiling(device, tmp_path, monkeypatch):
    with FakeTensorMode():
        fake = ones(128, 128, 128, device)
    operator = ops.get_operators(fake)[0]
    artifact = operator.compile(fake)
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    for m, n, k in [(3, 8, 8), (500, 264, 72)]:
        args = ones(m, n, k, device)
        operator.run(args, artifact, assume_supported_args=True)
        assert (args.out.tensor == k).all()
    assert not list(tmp_path.iterdir())


def test_plain_dlpack_gives_the_same_bits(device, monkeypatch):
    a, b = scaled(FP4, E8M0, (1, 1, 32), (1, 20, 64), device)[0], matrix(BF16, (1, 64, 30), device, offset=1)[0]
    usual = list(each_product(a, b, (1, 20, 30), device))
    monkeypatch.setattr(ops.GlobalOptions(), "use_tvm_ffi", False)
    assert all(map(same_bits, each_product(a, b, (1, 20, 30), device), usual))


def test_numpy_and_jax_operands():
    jnp = pytest.importorskip("jax.numpy")
    import jax

    a, b = np.arange(12, dtype=np.float32).reshape(3, 4), np.arange(20, dtype=np.float32).reshape(5, 4).T
    out = np.empty((3, 5), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        for _ in each_operator(ops.GemmArguments(jnp.asarray(a, jnp.bfloat16), b, out, np.float32)):
            assert (out == a @ b).all()


def test_norms_and_quantizers_are_operators_too(device):
    x, weight = varied(130, 96, dtype=BF16, device=device), torch.randn(96, device=device)
    out = torch.empty_like(x)
    for _ in each_operator(ops.RmsNormArguments(x, out, weight, 1e-3, weight_offset=1)):
        assert same_bits(out, fc.rms_norm(x, weight, 1e-3, weight_offset=1))
    for format in FORMATS:
        q, expected = fc.quantize(-2 * x, format, swizzled=True), fc.quantize(x, format, swizzled=True)
        for _ in each_operator(ops.QuantizeArguments(x, q)):
            assert same_bits(fc.dequantize(q), fc.dequantize(expected))
    data, scale = x.new_empty(130, 96, dtype=E4M3), x.new_empty(390, dtype=E8M0)
    for _ in each_operator(ops.QuantizeArguments(x, ops.ScaledOperand(data, scale, (1, 32)), rounding="floor")):
        assert same_bits(scale, fc.quantize(x, "mxfp8", rounding="floor").scale.flatten())


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 40, 700])
def test_linear_runs_the_first_operator(m):
    args = quantized(m, "cuda")
    x, w, out = args.A.runtime_tensor, args.B, args.out.runtime_tensor
    first = ops.get_operators(args)[0]
    first.run(args)
    assert same_bits(out, fc.linear(x, w))
    assert _plans.kernel_name(x, w, out).split()[0] in first.compile(args).compiled_obj


@pytest.mark.gpu
def test_the_callers_workspace():
    args = quantized(20, "cuda", packed=False)
    operator = ops.get_operators(args)[0]
    size = operator.get_workspace_size(args).size_bytes
    memory = torch.full((size + 2,), 77, dtype=torch.uint8, device="cuda")
    with pytest.raises(ValueError, match=f"need a workspace of {size} bytes, but it has {size - 1}"):
        operator.run(args, workspace=memory[: size - 1])
    assert not args.out.tensor.any()
    operator.initialize_workspace(args, memory[1:-1])
    operator.run(args, workspace=memory[1:-1])
    assert_linear(args.out.runtime_tensor, args.A.runtime_tensor, args.B)
    assert memory[0] == memory[-1] == 77


@pytest.mark.gpu
@pytest.mark.parametrize("spell", [lambda stream: None, lambda stream: stream, lambda stream: stream.cuda_stream])
def test_work_goes_to_the_stream_and_into_its_graph(spell):
    plain, total = ones(200, 72, 64, "cuda"), torch.zeros((), device="cuda")
    epilogue = ops.EpilogueArguments(SUM, D=plain.out, T=total)
    args = ops.GemmArguments(plain.A, plain.B, plain.out, FP32, epilogue)
    operator, graph, stream = ops.get_operators(args)[0], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        operator.run(args, stream=spell(stream))
    assert total == 0
    graph.replay()
    graph.replay()
    assert total == 2 * 200 * 72 * 64


@pytest.mark.gpu
def test_cupy_tensors_and_streams():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, out = cupy.ones((40, 64), cupy.float16), cupy.zeros((40, 40), cupy.float32)
        stream.synchronize()
        args = ops.GemmArguments(a, a.T, out, cupy.float32)
        ops.get_operators(args)[0].run(args, stream=stream)
        assert (out == 64).all()


def test_a_provider_of_ones_own(monkeypatch):
    monkeypatch.setitem(ops.available_providers, "mine", None)  # so that it is removed afterwards

    @ops.register_provider("mine")
    class Mine(ops.Provider):
        pass

    @Mine.register
    class Doubles(ops.Operator):
        supported_args_type = ops.GemmArguments

        @classmethod
        def _generate_operators(cls, metadata_filter, epilogue_args=None, target_sm=None, args=None):
            return [cls(ops.OperatorMetadata("doubles", cls, []))]

        def _supports(self, args, target_sm=None):
            return ops.Status.success() if args.A.dtype is fc.Float64 else ops.Status.fail("A must be FP64")

        def _compile(self, args, target_sm=None):
            return ops.CompiledArtifact(torch.matmul, self, None)

        def _run(self, args, compiled_artifact, stream, workspace):
            compiled_artifact.compiled_obj(args.A.tensor, args.B.tensor, out=args.out.tensor)

    a = torch.ones(3, 3, dtype=torch.float64)
    args = ops.GemmArguments(a, a, torch.empty_like(a), fc.Float64)
    assert names(each_operator(args)) == ["doubles"]
    assert (args.out.tensor == 3).all()
    assert ops.get_operators(args, providers=[ops.FalchionProvider]) == []
    assert str(ops.explain(ones(3, 3, 3, "cpu"), providers=[Mine])["doubles"]) == "A must be FP64"
