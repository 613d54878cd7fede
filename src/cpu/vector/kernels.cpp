// Highway compiles this file once for each instruction set, and picks the best that the CPU has.
#include "cpu/vector/kernels.hpp"

#include <hwy/cache_control.h>

#include <array>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "core/formats.hpp"
#include "cpu/parallel.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/vector/kernels.cpp"
#include <hwy/foreach_target.h>  // must come first
#include <hwy/highway.h>

/// For a loop whose body is long enough as it is.
#define FALCHION_ONCE_IN_CODE _Pragma("GCC unroll 1")

HWY_BEFORE_NAMESPACE();
namespace falchion::detail::cpu::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

VectorKernel kernel_for(const GemmProblem& /*problem*/) { return {}; }

#else

// clang-format off: each needs those before it
#include "cpu/vector/lanes-inl.hpp"
#include "cpu/vector/codes-inl.hpp"
#include "cpu/vector/decoders-inl.hpp"
#include "cpu/vector/multiply-inl.hpp"
// clang-format on

template <class Decoder>
VectorKernel kernel_with([[maybe_unused]] DType tokens) {
#if HWY_NATIVE_DOT_BF16
  if (tokens == DType::kBFloat16) return {multiply_group<Bf16Arithmetic, Decoder>, 2};
#endif
  return {multiply_group<Fp32Arithmetic, Decoder>, 1};
}

template <size_t Index = 0>
VectorKernel byte_scaled_kernel(Format format, DType tokens) {
  if constexpr (Index + 1 < kPackedFormats.size()) {
    if (format != kPackedFormats[Index]) return byte_scaled_kernel<Index + 1>(format, tokens);
  }
  return kernel_with<ByteScaledDecoder<kPackedFormats[Index]> >(tokens);
}

VectorKernel kernel_for(const GemmProblem& problem) {
  const GemmOperand& weight = problem.b;
  const DType tokens = problem.a.data.dtype;
  if (!weight.has_format || problem.a.scaled || !is_floating(tokens)) return {};
  if (!weight.is_packed) {
    const bool fits = weight.data.dtype == DType::kFloat8E4M3FN && is_floating(weight.scale.dtype) &&
                      (weight.block.columns % kBlockColumns == 0 || weight.block.columns >= weight.columns);
    return fits ? kernel_with<RowMajorFp8Decoder>(tokens) : VectorKernel{};
  }
  return weight.has_integer_format() ? kernel_with<IntegerDecoder>(tokens) : byte_scaled_kernel(weight.format, tokens);
}

#endif

bool target_has_avx2() { return HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2; }

}  // namespace
}  // namespace falchion::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace falchion::detail::cpu {

HWY_EXPORT(kernel_for);
HWY_EXPORT(target_has_avx2);

VectorKernel vector_kernel_for(const GemmProblem& problem) { return HWY_DYNAMIC_DISPATCH(kernel_for)(problem); }

bool has_avx2() { return HWY_DYNAMIC_DISPATCH(target_has_avx2)(); }

}  // namespace falchion::detail::cpu
#endif
