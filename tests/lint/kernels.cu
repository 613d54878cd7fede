// Instantiates each kernel family for clang-tidy.
#include "nvrtc_builtins.cuh"

#include "copy.cuh"
#include "gather.cuh"
#include "gemm/portable/gemm.cuh"
#include "gemm/sm80/gemm.cuh"
#include "gemm/sm90/fp8_prepass.cuh"
#include "gemm/sm90/program.cuh"
#include "moe/combine.cuh"
#include "moe/sort.cuh"
#include "norm/backward.cuh"
#include "quantize/align.cuh"
#include "quantize/integers.cuh"
#include "quantize/pack.cuh"
#include "quantize/quantize.cuh"

namespace falchion::detail {

constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kFp16 = DType::kFloat16;
constexpr DType kFp32 = DType::kFloat32;

__device__ void hopper_family(const ProgramParams& product, const Fp8PrepassParams& weights) {
  using enum GemmStore;
  using enum Activation;
  constexpr DType kFp8 = DType::kFloat8E4M3FN;
  constexpr GemmSide kHalves{Feed::kTile, kBf16, {}, StageScales::kNone};
  constexpr GemmSide kDown{Feed::kTransposed, kBf16, {}, StageScales::kNone};
  constexpr GemmSide kBytes{Feed::kTile, DType::kInt8, {}, StageScales::kNone};
  constexpr GemmSide kRows{Feed::kTile, kFp8, {}, StageScales::kEach};
  constexpr GemmSide kSquares{Feed::kTile, kFp8, {}, StageScales::kShared};
  constexpr GemmSide kNvfp4{Feed::kPacked, DType::kFloat4E2M1FNx2, Format::kNvfp4, StageScales::kNone};
  constexpr GemmSide kMxfp4{Feed::kPacked, DType::kFloat4E2M1FNx2, Format::kMxfp4, StageScales::kNone};
  constexpr GemmSide kMxfp8{Feed::kPacked, kFp8, Format::kMxfp8, StageScales::kNone};
  constexpr GemmSide kInt4 = GemmSide::packed({Format::kInt4Block1x128, 0, 0, kFp16, true});
  gemm::hopper<GemmConfig{kInt4, kHalves, {64, 2, 1}, kStaged, kBf16, kNone, false}>(product.gemm);
  gemm::hopper<GemmConfig{kNvfp4, kHalves, {256, 2, 1}, kStaged, kBf16, kSwiglu, true}>(product.gemm);
  gemm::hopper<GemmConfig{kMxfp4, kHalves, {16, 2, 2}, kReduce, kFp16, kGelu, false}>(product.gemm);
  gemm::hopper<GemmConfig{kMxfp4, kHalves, {128, 2, 1}, kStaged, kBf16, kNone, false, true}>(product.gemm);
  gemm::hopper<GemmConfig{kMxfp4, kRows, {8, 1, 4}, kDirect, kFp32, kNone, false}>(product.gemm);
  gemm::hopper<GemmConfig{kMxfp8, kRows, {64, 1, 2}, kStaged, kBf16, kNone, false}>(product.gemm);
  gemm::hopper<GemmConfig{kSquares, kHalves, {32, 1, 3}, kDirect, kBf16, kNone, false}>(product.gemm);
  gemm::hopper<GemmConfig{kSquares, kHalves, {256, 2, 1}, kStaged, kBf16, kNone, false}>(product.gemm);
  gemm::hopper<GemmConfig{kRows, kSquares, {256, 2, 1, true}, kStaged, kBf16, kNone, false}>(product.gemm);
  gemm::hopper<GemmConfig{kBytes, kBytes, {64, 1, 2}, kReduce, DType::kInt32, kNone, false}>(product.gemm);
  gemm::hopper_with_program<GemmConfig{kDown, kDown, {128, 2, 1}, kProgram, kFp32, kNone, false},
                            Instruction{Op::kAccum, kFp32}, Instruction{Op::kStore, kFp32}>(product);
  gemm::fp8_prepass<kMxfp4>(weights);
  gemm::fp8_prepass<kInt4>(weights);
}

__device__ void movers(const PackParams& layouts, const CopyPlan& views) {
  quantize::pack<Format::kNvfp4>(layouts);
  quantize::unpack<Format::kMxfp8>(layouts);
  copy<2>(views);
}

__device__ void preparing(const QuantizeParams& values, const AlignParams& blocks, const CopyScalesParams& scales,
                          const QuantizedCopy& both) {
  constexpr Walk kStrip{RowAccess::kRagged, 16, 4, 128, 8};
  quantize::widen_scaled<QuantizeConfig{Format::kNvfp4, kBf16, kStrip}>(values);
  quantize::widen<QuantizeConfig{Format::kMxfp8, kBf16, kStrip}>(values);
  quantize::align_blocks<Format::kMxfp4, kStrip>(blocks);
  quantize::align_blocks<Format::kMxfp8E5M2, kStrip>(blocks);
  copy_scales<DType::kFloat8E8M0FNU>(scales);
  quantize::pack_scales<Format::kFp8Row>(both);
}

__device__ void row_families(const NormParams& rows, const NormBackwardParams& gradients,
                             const QuantizeParams& values) {
  constexpr NormTypes kMixed{kBf16, kFp32, kFp16, true, RowAccess::kRagged};
  constexpr NormTypes kPlain{kBf16, kBf16, kBf16, false, RowAccess::kAligned};
  constexpr Spread kShort{RowAccess::kShifted, 4, 2, 16, 8, 1, false};
  constexpr Spread kLong{RowAccess::kAligned, 8, 2, 512, 1, 16, true};
  norm::rms_norm<NormConfig{kMixed, true, true, Format::kNvfp4, kShort}>(rows);
  norm::rms_norm<NormConfig{kPlain, false, false, {}, kLong}>(rows);
  norm::backward<NormBackwardConfig{kMixed, true, true, true, kShort}>(gradients);
  norm::backward<NormBackwardConfig{kPlain, false, false, false, kLong}>(gradients);
  norm::reduce_partials<kBf16>(gradients);

  constexpr Walk kStrip{RowAccess::kStrided, 16, 2, 64, 4};
  quantize::find_peak<QuantizeConfig{Format::kNvfp4, kBf16, kStrip}>(values);
  quantize::peak_to_scale<QuantizeConfig{Format::kFp8Tensor, kBf16, kStrip}>(values);
  quantize::quantize<QuantizeConfig{Format::kMxfp8, kFp16, kStrip}>(values);
  quantize::quantize_squares<QuantizeConfig{Format::kFp8Block128x128, kBf16, kStrip}>(values);
  quantize::quantize_rows<Format::kFp8Row, kBf16, kLong>(values);
  quantize::dequantize<QuantizeConfig{Format::kMxfp4, kFp32, kStrip}>(values);
}

__device__ void ampere_family(const AmpereParams& product) {
  constexpr AmpereTile kTile{64, 128, 64, 32, 2, 1};
  constexpr GemmSide kFp8Blocks{Feed::kTile, DType::kFloat8E4M3FN, {}, StageScales::kEach};
  gemm::sm80::ampere<AmpereConfig{kBf16, {Feed::kTile, kBf16, {}, StageScales::kNone}, kTile, 2}>(product);
  gemm::sm80::ampere<AmpereConfig{kBf16, kFp8Blocks, kTile, 3}>(product);
  gemm::sm80::ampere<AmpereConfig{kFp16, GemmSide::packed({Format::kMxfp4}), kTile, 3, true}>(product);
  gemm::sm80::ampere<AmpereConfig{kFp16, GemmSide::packed({Format::kInt4Row}), kTile, 3}>(product);
}

__device__ void portable_family(const PortableParams& product, const ReduceParams& partials) {
  constexpr OperandConfig kAsync{Access::kAsync, false, kBf16, false, {}, {}};
  constexpr OperandConfig kVector{Access::kVector, true, DType::kFloat8E4M3FN, true, kFp32, {}};
  constexpr OperandConfig kScalar{Access::kScalar, true, DType::kInt8, false, {}, {}};
  constexpr OperandConfig kPacked{Access::kPacked, true, DType::kFloat4E2M1FNx2, true, {}, Format::kMxfp4};
  constexpr Instruction kAccum{Op::kAccum, kFp32};
  constexpr Instruction kSum{Op::kSum, kFp32};
  constexpr PortableTile kTile{64, 64, 2, 2};
  gemm::portable<PortableConfig{ComputeType::kBFloat16, kAsync, kPacked, kTile}, kAccum, kSum>(product);
  gemm::portable<PortableConfig{ComputeType::kFloat32, kVector, kScalar, kTile}, kAccum, Instruction{Op::kLoad, kFp16},
                 Instruction{Op::kGelu, kFp32}, Instruction{Op::kStore, kBf16}>(product);
  gemm::portable<PortableConfig{ComputeType::kInt8, kScalar, kScalar, kTile}, kAccum>(product);
  gemm::portable<PortableConfig{ComputeType::kTf32, kVector, kPacked, kTile, Activation::kSwiglu, true, true}, kAccum>(
      product);
  gemm::reduce<kSum>(partials);
}

__device__ void integers(const QuantizeParams& values, const PackParams& layouts, const GatherParams& tokens,
                         const PortableParams& product) {
  constexpr Format kInt4 = Format::kInt4Block1x32;
  constexpr OperandConfig kTokens{Access::kAsync, true, kBf16, false, {}, {}};
  constexpr OperandConfig kWeights{Access::kPacked, true, DType::kUint4x2, true, kFp16, kInt4, true, kBf16};
  quantize::quantize_integers<kInt4, kBf16, true>(values);
  quantize::dequantize_integers<Format::kInt8Row, kFp32, false>(values);
  quantize::pack<kInt4>(layouts);
  quantize::unpack<Format::kInt8Row>(layouts);
  gather_columns<2>(tokens);
  gemm::portable<PortableConfig{ComputeType::kBFloat16, kTokens, kWeights, {64, 64, 2, 2}},
                 Instruction{Op::kAccum, kFp32}>(product);
}

__device__ void moe_family(const MoeParams& layer) {
  moe::count(layer);
  moe::place(layer);
  moe::route<16>(layer);
  moe::gather<2>(layer);
  moe::combine<kBf16, true>(layer);
  moe::combine<kFp32, false>(layer);
}

}  // namespace falchion::detail
