"""A wrong argument is named, and nothing is written."""

import falchion as fc
import falchion.operators as ops
import pytest
import torch


class Arguments:
    """Valid arguments, of which each case spoils one."""

    def __init__(self, device):
        self.x = torch.ones(4, 64, dtype=torch.bfloat16, device=device)
        self.out = torch.full_like(self.x, 7)
        self.v = self.x.new_ones(64)
        self.q = fc.quantize(self.x.new_ones(64, 64), "nvfp4")
        self.w = fc.pack(self.q)
        self.experts = self.x.new_ones(2, 64, 64)
        self.offsets = torch.tensor([1, 4], dtype=torch.int32, device=device)
        self.ids = torch.zeros(4, 2, dtype=torch.int64, device=device)

    def norm(self, **changes):
        fc.rms_norm(**{"x": self.x, "out": self.out, **changes})

    def linear(self, **changes):
        fc.linear(**{"x": self.x, "w": self.w, "out": self.out, **changes})

    def grouped(self, **changes):
        fc.grouped_linear(**{"x": self.x, "w": self.experts, "offsets": self.offsets, "out": self.out, **changes})

    def grouped_gemm(self, **changes):
        usual = {"A": self.x, "B": self.experts, "out": self.out, "offsets": self.offsets}
        ops.GroupedGemmArguments(accumulator_type=fc.Float32, **{**usual, **changes})

    def moe(self, **changes):
        layer = {"x": self.x, "gate_up": self.experts, "down": self.experts[..., :32]}
        fc.moe(**{**layer, "expert_ids": self.ids, "expert_weights": self.x[:, :2], **changes})

    def wrap(self, **changes):
        fc.QuantizedTensor(**{"data": self.q.data, "scale": self.q.scale, "format": "nvfp4", **changes})

    def spoiled(self, name, **changes):
        vars(getattr(self, name)).update(changes)
        return getattr(self, name)


VALUE_ERRORS = {
    "rms_norm: weight must have shape (64,), but has (63,)": lambda a: a.norm(weight=a.v[1:]),
    "rms_norm: out must have shape (3, 64), but has (4, 64)": lambda a: a.norm(x=a.x[1:]),
    "rms_norm: x needs at least 1 dimension": lambda a: a.norm(x=a.x[0, 0]),
    "rms_norm: x may have at most 8 dimensions, but has 9": lambda a: a.norm(x=a.x[(None,) * 7]),
    "rms_norm: eps must be finite and not negative, but is -1": lambda a: a.norm(eps=-1.0),
    "rms_norm: eps must be finite and not negative, but is nan": lambda a: a.norm(eps=float("nan")),
    "rms_norm: weight_offset must be finite, but is inf": lambda a: a.norm(weight_offset=float("inf")),
    "rms_norm: out is written to, but overlaps x": lambda a: a.norm(x=a.out[1:], out=a.out[:-1]),
    "rms_norm: out is written to, but overlaps weight": lambda a: a.norm(weight=a.out[2]),
    "rms_norm: out is written to, but its strides (0, 1)": lambda a: a.norm(out=a.out[0].expand(4, 64)),
    "rms_norm: weight must be on the CPU or a CUDA GPU, but is on meta": lambda a: a.norm(weight=a.v.to("meta")),
    "rms_norm: x is a lazily negated view": lambda a: a.norm(x=a.x._neg_view()),
    "quantize: format must be one of nvfp4, mxfp4, mxfp8": lambda a: fc.quantize(a.x, "int4"),
    "quantize: rounding must be one of up, floor, even, but is 'down'": lambda a: fc.quantize(
        a.x, "mxfp4", rounding="down"
    ),
    "quantize: rounding can be chosen only for MX formats": lambda a: fc.quantize(a.x, "nvfp4", rounding="floor"),
    "quantize: mxfp4 holds two codes in a byte, so it needs an even last axis, but the shape is (4, 47)": (
        lambda a: fc.quantize(a.x[:, :47], "mxfp4")
    ),
    "quantize: fp8_128x128 shares a scale between rows, so it has no swizzled layout": lambda a: fc.quantize(
        a.x, "fp8_128x128", swizzled=True
    ),
    "rms_norm: fp8_tensor shares a scale between rows": lambda a: fc.rms_norm(a.x, quantize="fp8_tensor"),
    "rms_norm: nvfp4 needs its global_scale to be given": lambda a: fc.rms_norm(a.x, quantize="nvfp4"),
    "rms_norm: format must be one of": lambda a: fc.rms_norm(a.x, quantize="int4"),
    "rms_norm: out is QuantizedTensor(nvfp4, shape=(64, 64)), but quantize is Recipe(format='mxfp4'": lambda a: a.norm(
        quantize="mxfp4", out=a.q
    ),
    "rms_norm: out has logical shape (64, 64) but x has shape (4, 64)": lambda a: a.norm(quantize="nvfp4", out=a.q),
    "add_rms_norm: residual must have shape (4, 64), but has (64,)": lambda a: fc.add_rms_norm(a.x, a.v),
    "add_rms_norm: global_scale must be a positive": lambda a: fc.add_rms_norm(
        a.x, a.x, quantize=fc.Recipe("nvfp4", global_scale=-1)
    ),
    "quantize: mxfp8 has no global scale": lambda a: fc.quantize(a.x, "mxfp8", global_scale=2.0),
    "quantize: global_scale must be a positive, normal FP32 number, but is 0": lambda a: fc.quantize(
        a.x, "nvfp4", global_scale=0
    ),
    "QuantizedTensor: an nvfp4 tensor of shape (64, 64) has scales of shape (64, 4), but scale has shape (64, 2)": (
        lambda a: a.wrap(scale=a.q.scale[:, :2])
    ),
    "QuantizedTensor: a swizzled nvfp4 tensor of shape (64, 64) has 512 scales, but scale has 256": lambda a: a.wrap(
        swizzled=True
    ),
    "QuantizedTensor: global_scale must be one number, or one for each row or group": lambda a: a.wrap(
        global_scale=a.v[:5].float()
    ),
    "QuantizedTensor: format must be one of": lambda a: a.wrap(format="NVFP4"),
    "pack: a packed weight needs at least 2 dimensions": lambda a: fc.pack(fc.quantize(a.v, "mxfp4")),
    "linear: x has K = 32 but w has K = 64": lambda a: a.linear(x=a.x[:, :32]),
    "linear: out must have shape (2, 64), but has (4, 64)": lambda a: a.linear(x=a.x[:2]),
    "linear: bias must have shape (64,), but has (1, 64)": lambda a: a.linear(bias=a.v[None]),
    "linear: w must have shape (N, K), but has (1, 4, 64)": lambda a: a.linear(w=fc.quantize(a.x[None], "mxfp4")),
    "linear: out is written to, but overlaps x": lambda a: a.linear(x=a.out),
    "linear: w is in packed layout 0": lambda a: a.linear(w=a.spoiled("w", _packed=(0, *a.w.shape))),
    "linear: the packed layout of an nvfp4 weight": lambda a: a.linear(w=a.spoiled("w", _buffer=a.q.data.flatten())),
    "linear: an nvfp4 tensor of shape (64, 64) has scales": lambda a: a.linear(w=a.spoiled("q", scale=a.q.scale[1:])),
    "linear: activation must be one of relu, gelu, gelu_tanh, silu, swiglu, gpt_oss_swiglu, geglu, geglu_tanh, but": (
        lambda a: fc.linear(a.x, a.w, activation="tanh")
    ),
    "linear: precision must be one of exact, fast, fp8, but is 'tf32'": lambda a: fc.linear(a.x, a.w, precision="tf32"),
    "linear: swiglu pairs each gate row with an up row, so it needs an even N, but w has N = 3": lambda a: a.linear(
        w=a.x[:3], activation="swiglu"
    ),
    "linear: out must have shape (4, 32), but has (4, 64)": lambda a: a.linear(activation="swiglu"),
    "linear: x is a lazily negated view": lambda a: fc.linear(a.x._neg_view(), a.w),
    "linear: bias must be on the CPU or a CUDA GPU, but is on meta": lambda a: fc.linear(a.x, a.w, a.v.to("meta")),
    "linear: fp8_tensor shares a scale between rows": lambda a: fc.linear(a.x, a.w, quantize="fp8_tensor"),
    "linear: nvfp4 needs its global_scale to be given": lambda a: fc.linear(a.x, a.w, quantize="nvfp4"),
    "linear: out must have logical shape (4, 64), but has (64, 64)": lambda a: a.linear(quantize="nvfp4", out=a.q),
    "linear: out's data is written to, but overlaps data": lambda a: a.linear(
        x=a.q, quantize=fc.Recipe("nvfp4", global_scale=1.0), out=a.q
    ),
    "grouped_linear: w must have shape (G, N, K), but has (64, 64)": lambda a: a.grouped(w=a.w),
    "grouped_linear: x must have shape (M, K), but has (1, 4, 64)": lambda a: a.grouped(x=a.x[None]),
    "grouped_linear: offsets must have an end for each of 2 groups, but has shape (1,)": lambda a: a.grouped(
        offsets=a.offsets[1:]
    ),
    "grouped_linear: bias must have shape (2, 64), but has (4, 64)": lambda a: a.grouped(bias=a.x),
    "grouped_linear: out is written to, but overlaps offsets": lambda a: a.grouped(
        offsets=a.out[0, :4].view(torch.int32)
    ),
    "grouped_gemm: B must be of rank 3": lambda a: a.grouped_gemm(B=a.experts[0]),
    "grouped_gemm: A must have shape (M, K) or (1, M, K), but has (2, 64, 64)": lambda a: a.grouped_gemm(A=a.experts),
    "grouped_gemm: precision must be one of": lambda a: a.grouped_gemm(precision="high"),
    "grouped_gemm: the epilogue of a grouped product may have no sum, max or min": lambda a: a.grouped_gemm(
        epilogue=ops.EpilogueArguments("def f(accum):\n D = accum\n T = sum(D)\n return D, T", D=a.out, T=a.v)
    ),
    "moe: x has K = 32 but gate_up has K = 64": lambda a: a.moe(x=a.x[:, :32]),
    "moe: gate_up has 2 experts but down has 1": lambda a: a.moe(down=a.experts[:1]),
    "moe: gate_up and the activation give 64 columns but down has K = 32": lambda a: a.moe(activation="relu"),
    "moe: down_bias must have shape (64,), but has (63,)": lambda a: a.moe(down_bias=a.v[1:]),
    "moe: expert_ids must have a row for each row of x": lambda a: a.moe(expert_ids=a.ids[1:]),
    "moe: expert_weights must have shape (4, 2), but has (4, 64)": lambda a: a.moe(expert_weights=a.x),
}

TYPE_ERRORS = {
    "rms_norm: x must be a PyTorch tensor, or a NumPy or JAX array, but is list": lambda a: a.norm(x=[1.0]),
    "rms_norm: x must be a PyTorch tensor, or a NumPy or JAX array, but is None": lambda a: a.norm(x=None),
    "rms_norm: x is float64, which is not supported": lambda a: a.norm(x=a.x.double()),
    "rms_norm: weight is int64, which is not supported": lambda a: a.norm(weight=a.v.long()),
    "rms_norm: x must be float32, float16 or bfloat16, but is uint8": lambda a: a.norm(x=a.x.byte()),
    "rms_norm: out is bfloat16 but x is float16": lambda a: a.norm(x=a.x.half()),
    "rms_norm: eps must be a number, but is None": lambda a: a.norm(eps=None),
    "rms_norm: quantize must be a format's name or a Recipe, but is bool": lambda a: a.norm(quantize=True),
    "rms_norm: with quantize, out must be a QuantizedTensor, but is Tensor": lambda a: a.norm(quantize="mxfp8"),
    "add_rms_norm: residual must be a PyTorch tensor, or a NumPy or JAX array, but is NoneType": lambda a: (
        fc.add_rms_norm(a.x, None)
    ),
    "add_rms_norm: residual must be float32, float16 or bfloat16": lambda a: fc.add_rms_norm(a.x, a.x.byte()),
    "quantize: format must be a str, but is int": lambda a: fc.quantize(a.x, 4),
    "quantize: global_scale must be float32, but is bfloat16": lambda a: fc.quantize(a.x, "nvfp4", global_scale=a.v[0]),
    "QuantizedTensor: scale must be float8_e8m0fnu or uint8 for mxfp4, but is float8_e4m3fn": lambda a: a.wrap(
        format="mxfp4"
    ),
    "dequantize: q must be a QuantizedTensor, but is PackedWeight": lambda a: fc.dequantize(a.w),
    "dequantize: dtype must be float32, float16 or bfloat16, but is int8": lambda a: fc.dequantize(a.q, torch.int8),
    "pack: q must be a QuantizedTensor, but is Tensor": lambda a: fc.pack(a.x),
    "unpack: w must be in the packed layout": lambda a: fc.unpack(a.q),
    "PackedWeight: only pack() produces the packed layout": lambda a: fc.PackedWeight(a.q.data),
    "linear: x must be float32, float16 or bfloat16, but is uint8": lambda a: a.linear(x=a.x.byte()),
    "linear: out_dtype is float32 but out is torch.bfloat16": lambda a: a.linear(out_dtype=torch.float32),
    "linear: w must be a QuantizedTensor, or in the packed layout": lambda a: a.linear(w=a.q.data),
    "linear: activation must be a str or None, but is int": lambda a: fc.linear(a.x, a.w, activation=1),
    "linear: batch_invariant must be a bool, but is None": lambda a: fc.linear(a.x, a.w, batch_invariant=None),
    "linear: with quantize there is no out_dtype": lambda a: fc.linear(a.x, a.w, quantize="mxfp8", out_dtype="float32"),
    "grouped_linear: offsets must be int32, but is int64": lambda a: a.grouped(offsets=a.offsets.long()),
    "grouped_linear: offsets must be a PyTorch tensor, or a NumPy or JAX array, but is NoneType": lambda a: a.grouped(
        offsets=None
    ),
    "moe: expert_ids must be int32 or int64, but is float32": lambda a: a.moe(expert_ids=a.ids.float()),
    "moe: expert_weights must be float32, float16 or bfloat16": lambda a: a.moe(expert_weights=a.ids.int()),
    "moe: down must be a QuantizedTensor, or in the packed layout": lambda a: a.moe(down=a.experts.byte()),
}

CPU_ERRORS = {
    "grouped_linear: offsets must not decrease or be negative, but offsets[1] is 1 after 4": lambda a: a.grouped(
        offsets=a.offsets.flip(0)
    ),
    "grouped_linear: offsets must not pass M = 4, but offsets[1] is 5": lambda a: a.grouped(offsets=a.offsets + 1),
}

GPU_ERRORS = {
    "rms_norm: weight is on cpu but x is on cuda:0": lambda a: a.norm(weight=a.v.cpu()),
    "rms_norm: out is on cuda:0 but x is on cpu": lambda a: a.norm(x=a.x.cpu()),
    "QuantizedTensor: scale is on cpu but data is on cuda:0": lambda a: a.wrap(scale=a.q.scale.cpu()),
    "linear: w is on cuda:0 but x is on cpu": lambda a: a.linear(x=a.x.cpu()),
    "linear: bias is on cpu but x is on cuda:0": lambda a: a.linear(bias=a.v.cpu()),
    "grouped_linear: offsets is on cpu but x is on cuda:0": lambda a: a.grouped(offsets=a.offsets.cpu()),
    "moe: expert_ids is on cpu but x is on cuda:0": lambda a: a.moe(expert_ids=a.ids.cpu()),
}


def assert_refused(kind, message, call, device):
    arguments = Arguments(device)
    with pytest.raises(kind) as caught:
        call(arguments)
    assert str(caught.value).startswith(message)
    assert (arguments.out == 7).all()


@pytest.mark.parametrize("message", VALUE_ERRORS)
def test_wrong_values(device, message):
    assert_refused(ValueError, message, VALUE_ERRORS[message], device)


@pytest.mark.parametrize("message", TYPE_ERRORS)
def test_wrong_types(device, message):
    assert_refused(TypeError, message, TYPE_ERRORS[message], device)


@pytest.mark.parametrize("message", CPU_ERRORS)
def test_wrong_indices_on_the_cpu(message):
    assert_refused(ValueError, message, CPU_ERRORS[message], "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("message", GPU_ERRORS)
def test_mixed_devices(message):
    assert_refused(ValueError, message, GPU_ERRORS[message], "cuda")
