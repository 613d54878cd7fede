// Highway compiles this file once for each instruction set, and picks the best that the CPU has.
#include "cpu/vector/kernels.hpp"

#include <hwy/cache_control.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <span>
#include <utility>

#include "core/formats.hpp"
#include "cpu/matrix.hpp"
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

VectorKernel kernel_for(const GemmOperand& /*weight*/, DType /*tokens*/) { return {}; }

#else

// clang-format off: each needs those before it
#include "cpu/vector/lanes-inl.hpp"
#include "cpu/vector/codes-inl.hpp"
#include "cpu/vector/decoders-inl.hpp"
#include "cpu/vector/multiply-inl.hpp"
#if HWY_TARGET == HWY_AVX3_SPR
#include "cpu/vector/amx-inl.hpp"
#endif
// clang-format on

template <class Engine, size_t Index = 0>
GroupKernel byte_scaled_kernel(Format format) {
  if constexpr (Index + 1 < kPackedFormats.size()) {
    if (format != kPackedFormats[Index]) return byte_scaled_kernel<Engine, Index + 1>(format);
  }
  return multiply_group<Engine, ByteScaledDecoder<kPackedFormats[Index]> >;
}

template <class Engine>
GroupKernel group_kernel(const GemmOperand& weight) {
  if (weight.is_packed && !weight.has_integer_format()) return byte_scaled_kernel<Engine>(weight.format);
  if (weight.is_packed) return IntegerDecoder::takes(weight) ? multiply_group<Engine, IntegerDecoder> : nullptr;
  return RowMajorFp8Decoder::takes(weight) ? multiply_group<Engine, RowMajorFp8Decoder> : nullptr;
}

template <class Engine>
VectorKernel kernel_with(const GemmOperand& weight) {
  return {group_kernel<Engine>(weight), 2 / Engine::Arithmetic::kPairWords};
}

// The later sets add to AVX-512 only for BF16.
VectorKernel kernel_for(const GemmOperand& weight, [[maybe_unused]] DType tokens) {
#if HWY_TARGET == HWY_AVX3_SPR
  return tokens == DType::kBFloat16 && may_use_amx() ? kernel_with<AmxEngine>(weight)
                                                     : N_AVX3::kernel_for(weight, tokens);
#elif HWY_TARGET == HWY_AVX3_ZEN4
  return tokens == DType::kBFloat16 ? kernel_with<VectorEngine<Bf16Arithmetic> >(weight)
                                    : N_AVX3::kernel_for(weight, tokens);
#else
  return kernel_with<VectorEngine<Fp32Arithmetic> >(weight);
#endif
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

VectorKernel vector_kernel_for(const GemmProblem& problem) {
  const DType tokens = problem.a.data.dtype;
  if (!problem.b.has_format || problem.a.scaled || !is_floating(tokens)) return {};
  return HWY_DYNAMIC_DISPATCH(kernel_for)(problem.b, tokens);
}

bool has_avx2() { return HWY_DYNAMIC_DISPATCH(target_has_avx2)(); }

}  // namespace falchion::detail::cpu
#endif
