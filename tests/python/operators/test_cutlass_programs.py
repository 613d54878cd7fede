"""What programs that were written for CUTLASS do, beyond finding an operator and running it."""

import gc
import pkgutil
import weakref

import falchion as fc
import falchion.operators as ops
import numpy as np
import pytest
import torch
from falchion.operators.fusion import activation, evt_ops, trace_in_out
from falchion.operators.fusion.activation import identity, leaky_relu
from falchion.operators.fusion.evt_ops import min, multiply_add, permute, reshape
from falchion.operators.utils import common, dtype, tensor
from falchion.operators.utils import device as devices
from hypothesis import given, settings
from hypothesis import strategies as st
from operands import BF16, E4M3, E8M0, FP4, FP16, FP32, INT32, each_operator, scaled

PATHS = """
    arch.TargetSm artifact.CompiledArtifact base.Operator config.GlobalOptions manifest.Manifest status.Status
    typing.TensorLike typing.NumericLike heuristics.Heuristic providers.Provider providers.provider.Provider
    providers.register_provider arguments.GemmArguments arguments.base.Operand arguments.base.PerformanceControls
    arguments.base.RuntimeArguments arguments.gemm.GemmProblemSize arguments.epilogue.Load arguments.operand.ScaleMode
    arguments.grouped_gemm.IndexPtrGroupedGemmArguments metadata.base.OperatorMetadata"""


def integers(*shape, device="cpu", dtype=FP16):
    return torch.randint(-2, 3, shape).to(device, dtype)


@pytest.mark.parametrize("path", PATHS.split())
def test_a_name_is_where_cutlass_has_it(path):
    module, _, name = path.rpartition(".")
    assert pkgutil.resolve_name(f"falchion.operators.{module}:{name}") is getattr(ops, name)


def test_operands_give_back_their_tensors():
    a, _ = scaled(FP4, E8M0, (1, 1, 32), (1, 8, 64), "cpu")
    b, out = integers(1, 64, 4), torch.zeros(1, 8, 4)
    args = ops.GemmArguments(a, b, out, FP32)
    assert args.B.tensor.runtime_tensor is b and args.out.copy().tensor.runtime_tensor is out
    assert args.A.tensor.runtime_tensor is args.A.quantized.tensor.runtime_tensor is a.quantized.runtime_tensor
    assert args.A.scale.tensor.runtime_tensor.dtype == E8M0
    assert (args.A.dtype, args.A.shape, args.A.numel(), args.A.scale.numel()) == (fc.Float4E2M1FN, (1, 8, 64), 512, 16)
    assert isinstance(args.B.tensor, ops.TensorLike) and isinstance(b, ops.TensorLike)
    assert not isinstance([1.0], ops.TensorLike) and not hasattr(args.B, "absent")


@pytest.mark.parametrize("library", [torch, np])
def test_a_wrapper_stands_in_for_its_tensor(library):
    a, out = library.ones((2, 2), dtype=library.float32), library.zeros((2, 2), dtype=library.float32)
    x, y = ops.DenseTensor(a).tensor, ops.DenseTensor(out).tensor
    library.matmul(x, x, out=y)
    assert (out == 2).all() and (y == 2 * x).all() and (x @ x - x).sum() == 4
    y[0] = x[1]
    assert library.from_dlpack(y).tolist() == [[1, 1], [2, 2]]


def test_the_compiled_object_runs_on_bare_tensors(device):
    def call(args, *values):
        ops.get_operators(args)[0].compile(args).compiled_obj(*values)

    stream = devices.to_cuda_stream(torch.cuda.current_stream() if device == "cuda" else None)
    a, b, out = integers(24, 64, device=device), integers(64, 32, device=device), torch.zeros(24, 32, device=device)
    product, args = a.float() @ b.float(), ops.GemmArguments(a[:8], b, out[:8], FP32)
    call(args, a, args.B.tensor, out, stream)
    assert torch.equal(out, product)
    with pytest.raises(TypeError, match="takes A, B, out, stream, but is given 2 arguments"):
        call(args, a, b)

    epilogue = ops.EpilogueArguments("def f(accum, k, C):\n D = accum * k + C\n return D", D=out, C=product, k=1.0)
    assert epilogue.parameter_names == ["k", "C", "D"]
    call(ops.GemmArguments(a, b, out, FP32, epilogue), a, b, stream, 2.0, *epilogue.parameters[1:])
    assert torch.equal(out, 3 * product)

    epilogue = ops.EpilogueArguments("def f(accum):\n D = sum(accum)\n return D", D=out[0, :1].zero_())
    call(ops.GemmArguments(a, b, product, FP32, epilogue), a, b, stream, *epilogue.parameters)
    assert out[0, 0] == product.sum()

    ends, stack = torch.tensor([8, 24], dtype=INT32, device=device), torch.stack([b, -b])
    call(ops.GroupedGemmArguments(a, stack, out, FP32, ends), a, stack, out, ends, stream)
    assert torch.equal(out, torch.cat([product[:8], -product[8:]]))

    ones = torch.ones(48, device=device)
    args = ops.GemmArguments(ops.ScaledOperand(a.to(E4M3), ones.to(E8M0), (1, 32)), b, out, FP32)
    call(args, a.to(E4M3), b, (4 * ones).to(E8M0), out)
    assert torch.equal(out, 4 * product)

    call(ops.RmsNormArguments(product, out, eps=0.5), product, out)
    assert torch.equal(out, fc.rms_norm(product, eps=0.5))
    q = fc.quantize(out, "mxfp8")
    call(ops.QuantizeArguments(out, q), product, q)
    assert torch.equal(fc.dequantize(q), fc.dequantize(fc.quantize(product, "mxfp8")))


def test_an_operator_and_its_artifact_keep_no_tensor_alive():
    tensors = integers(4, 8), integers(8, 4), torch.zeros(4, 4)
    epilogue = ops.EpilogueArguments("def f(accum):\n D = accum\n return D", D=ops.Store(tensors[2], "sync_gmem_store"))
    args = ops.GemmArguments(*tensors, FP32, epilogue)
    artifact, alive = ops.get_operators(args)[0].compile(args), list(map(weakref.ref, tensors))
    del tensors, epilogue, args
    gc.collect()
    assert [each() for each in alive] == [None] * 3
    assert artifact.operator_obj.metadata.epilogue.transports["D"].via is ops.Transport.SYNC_GMEM_STORE


def test_compile_takes_another_accumulator_than_the_search_had(device):
    a, b = integers(8, 4096, device=device).abs(), integers(4096, 8, device=device).abs()
    out = torch.zeros(8, 8, device=device)
    found = ops.get_operators(ops.GemmArguments(a, b, out, FP32), providers=[ops.CuTeDSLProvider()])
    # On Hopper, to round the sums and then store another type takes an epilogue, which the narrowest tiles cannot run.
    operator = next(each for each in found if device == "cpu" or each.metadata.design.tile_shape == (64, 64))
    halves = ops.GemmArguments(a, b, out, FP16)
    operator.run(halves, operator.compile(halves), assume_supported_args=True)
    assert torch.equal(out, (a.double() @ b.double()).half().float())
    with pytest.raises(ValueError, match="it takes GemmArguments, but is given RmsNormArguments"):
        operator.compile(ops.RmsNormArguments(a, a))


def test_accum_is_not_rounded_to_the_type_of_out(device):
    a, out = torch.full((8, 32), 64.0, dtype=FP16, device=device), torch.zeros(8, 8, dtype=FP16, device=device)
    epilogue = ops.EpilogueArguments("def f(accum, alpha):\n D = accum * alpha\n return D", alpha=0.25, D=out)
    for accumulator, expected in {FP32: 32768, FP16: torch.inf}.items():
        ops.get_operators(args := ops.GemmArguments(a, a.T, out, accumulator, epilogue))[0].run(args)
        assert (out == expected).all()


def test_an_epilogue_is_its_own_reference(device):
    def layer(accum, C, bias):
        Z = multiply_add(identity(accum), 0.5, permute(C, indices=(0, 2, 1)))
        Y = leaky_relu(Z + reshape(bias, new_shape=(2, 1, -1)), 0.25)
        heads = reshape(Y, (2, 20, 3, 8))
        D = permute(heads, (0, 2, 1, 3))
        least = min(Z, dim=[0, 1])
        return D, least

    a, b = integers(2, 20, 16, device=device), integers(2, 16, 24, device=device)
    C, bias = integers(2, 24, 20, device=device), integers(48, device=device)
    accum = a.float() @ b.float()
    expected = layer(accum, C, bias)
    D, least = torch.zeros(2, 20, 3, 8, device=device).transpose(1, 2), torch.full((24,), torch.inf, device=device)
    assert trace_in_out(layer) == (["C", "bias"], ["D", "least"])
    epilogue = ops.EpilogueArguments(layer, C=ops.Load(C, "async_gmem_load", 64), bias=bias, D=D, least=least)
    assert list(epilogue.transports) == ["C"] and epilogue.tensors["C"] is C
    for _ in each_operator(ops.GemmArguments(a, b, accum, FP32, epilogue)):
        assert torch.equal(D, expected[0]) and torch.equal(least, expected[1])
        D.zero_(), least.fill_(torch.inf)


@settings(max_examples=200)
@given(st.lists(st.integers(1, 3), min_size=4, max_size=4), st.data())
def test_reshape_is_a_view_wherever_pytorch_can_make_one(sizes, data):
    order, steps = data.draw(st.permutations(range(4))), data.draw(st.tuples(*[st.sampled_from([1, 1, 2])] * 4))
    whole = torch.randn([size * step for size, step in zip(sizes, steps, strict=True)])
    x = whole[tuple(slice(None, None, step) for step in steps)].permute(order)
    shuffled = data.draw(st.permutations(sizes))
    shape = shuffled[0], shuffled[1] * shuffled[2], shuffled[3]
    source, out = f"def f(accum, x):\n D = accum + reshape(x, {shape})\n return D", torch.zeros(shape)
    try:
        expected = x.view(shape)
    except RuntimeError:
        with pytest.raises(ValueError, match="would need a copy"):
            ops.EpilogueArguments(source, x=x, D=out)
        return
    a, b = torch.zeros(*shape[:2], 1), torch.zeros(shape[0], 1, shape[2])
    for _ in each_operator(ops.GemmArguments(a, b, out, FP32, ops.EpilogueArguments(source, x=x, D=out))):
        assert torch.equal(out, expected)


OPTIONS = {"leaky_relu": [0.1], "maximum": [0.5], "minimum": [0.5], "multiply_add": [2, 3], "sum": [[0]], "max": [1]}


@pytest.mark.parametrize("name", [*activation.__all__, *evt_ops.__all__])
def test_the_functions_agree_on_numpy_and_pytorch(name):
    function, x = getattr(activation, name, None) or getattr(evt_ops, name), torch.randn(5, 6) * 4
    options = (OPTIONS | {"permute": [(1, 0)], "reshape": [(3, 10)]}).get(name, [])
    torch.testing.assert_close(torch.as_tensor(function(x.numpy(), *options)), function(x, *options))


@pytest.mark.parametrize("along", ["m", "n"])
def test_groups_along_an_axis(device, along):
    tokens, stack = integers(40, 32, device=device, dtype=BF16), integers(3, 32, 24, device=device, dtype=BF16)
    ends = torch.tensor([9, 9, 40], dtype=INT32, device=device)
    expected = torch.cat([tokens[:9] @ stack[0], tokens[9:] @ stack[2]])
    a, b, expected = (tokens, stack, expected) if along == "m" else (stack.mT, tokens.T, expected.T)
    out = torch.zeros(expected.shape, dtype=BF16, device=device)
    for operator in each_operator(ops.IndexPtrGroupedGemmArguments(a, b, out, FP32, ends, along)):
        assert torch.equal(out, expected) and operator.metadata.operands.offsets_along == along
        out.zero_()


def test_groups_that_no_operator_takes():
    a, b, out, ends = integers(4, 8), integers(8, 6), torch.zeros(2, 4, 6), torch.tensor([3, 8], dtype=INT32)
    args = ops.IndexPtrGroupedGemmArguments(a, b, out, FP32, ends, "k")
    assert ops.get_operators(args) == [] and all("along k" in str(status) for status in ops.explain(args).values())
    with pytest.raises(ValueError, match=r"out must be a tensor of rank 3, \(G = 2, M = 4, N = 6\), but has shape"):
        ops.IndexPtrGroupedGemmArguments(a, b, out[:1], FP32, ends, "k")
    with pytest.raises(ValueError, match="offsets_along must be one of m, n, k, but is 'M'"):
        ops.IndexPtrGroupedGemmArguments(a, b, out, FP32, ends, "M")
    with pytest.raises(ValueError, match="offsets must have an integer dtype"):
        ops.IndexPtrGroupedGemmArguments(a, b, out, FP32, ends.float(), "k")


def test_a_workspace_by_its_address(device):
    a, out, total = integers(40, 16, device=device), torch.zeros(40, 40, device=device), torch.zeros((), device=device)
    epilogue = ops.EpilogueArguments("def f(accum):\n D = accum\n T = sum(accum)\n return D, T", D=out, T=total)
    operator = ops.get_operators(args := ops.GemmArguments(a, a.T, out, FP32, epilogue))[0]
    memory = torch.empty(operator.get_workspace_size(args).size_bytes, dtype=torch.uint8, device=device)
    operator.run(args, workspace=ops.workspace.Workspace(memory.data_ptr()))
    assert total == (a.float() @ a.float().T).sum()


def test_the_target_comes_from_the_environment_or_the_gpu(monkeypatch):
    monkeypatch.delenv("CUTE_DSL_ARCH", raising=False)
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        assert devices.device_or_env_target_sm().cc == devices.device_cc() == 10 * major + minor
    else:
        assert devices.device_or_env_target_sm() is None
        assert str(devices.device_or_env_supports("80")) == "it needs 80, but this machine has no GPU"
    with pytest.raises(RuntimeError, match="no GPU 99"):
        devices.device_cc(99)
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    assert devices.device_or_env_target_sm() == ops.TargetSm("90a")
    assert devices.device_or_env_supports(["100f", "80"]) and not devices.device_or_env_supports("100f")
    monkeypatch.setenv("CUTE_DSL_ARCH", "hopper")
    with pytest.raises(ValueError, match=r"CUTE_DSL_ARCH: .*'hopper'"):
        devices.device_or_env_target_sm()
    assert devices.get_cuda_version() >= (12, 0)


def test_the_environment_sets_an_option(monkeypatch):
    monkeypatch.setattr(ops.GlobalOptions, "_instance", None)
    monkeypatch.setenv("CUTLASS_OPERATORS_USE_TVM_FFI", "maybe")
    with pytest.raises(ValueError, match="but is 'maybe'"):
        ops.GlobalOptions()
    monkeypatch.setenv("CUTLASS_OPERATORS_USE_TVM_FFI", "Off")
    assert ops.GlobalOptions().use_tvm_ffi is False


def test_types_go_there_and_back():
    for theirs, ours in dtype.get_torch_to_cutlass_dtype_map().items():
        assert dtype.torch_type_from_cutlass_type(ours) == theirs
        assert dtype.to_cutlass_type(dtype.jax_type_from_cutlass_type(ours)) is ours
        assert dtype.torch_storage_packing_factor(ours) == (2 if theirs == FP4 else 1)
    assert dtype.get_jax_to_cutlass_dtype_map()[np.dtype("bfloat16")] is fc.BFloat16
    with pytest.raises(KeyError, match="complex64"):
        dtype.to_cutlass_type(torch.complex64)


def test_sizes_and_strides():
    assert [(common.ceil_div(n, 4), common.round_up(n, 4)) for n in (0, 1, 4, 5)] == [(0, 0), (1, 4), (1, 4), (2, 8)]
    assert tensor.normalized_major_stride((4, 6), (1, 4), 3) == ops.utils.layout.normalized_col_major()
    assert tensor.normalized_major_stride((1, 4, 6), (1, 6, 1), 2) == ops.utils.layout.normalized_row_major()
    assert tensor.normalized_major_stride((4, 6), (12, 2)) is None and tensor.major_mode((1, 1), (5, 5)) == 1
    assert (tensor.get_stride_order((60, 1, 6)), tensor.get_stride_rank((60, 1, 6))) == ((0, 2, 1), (2, 0, 1))
    assert tensor.strides_to_layout_string((0, 0, 1), (1, 0)) == "tn"
    assert tensor.is_numpy_tensor(np.ones(1)) and not tensor.is_jax_array(np.ones(1))
