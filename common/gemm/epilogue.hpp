// Epilogues as flat typed programs, and what each instruction means. The CPU interprets a program, and the GPU
// unrolls it at compile time, with these same definitions.
#pragma once

#include "common/formats/rows.hpp"

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

namespace falchion::detail {

inline constexpr int kMaxEpilogueNodes = 96;  ///< operands, numbers, operations and results, as the user counts them
inline constexpr int kMaxEpilogueTensors = 24;

/// A value in flight: the bits of an FP32 number, or an int32. Narrower types are held widened.
using Word = uint32_t;

enum class Op : uint8_t {
  kAccum,
  kLoad,    ///< from tensor `operand`
  kNumber,  ///< number `operand`
  kToFloat,
  kToInt,
  kRound,  ///< to the instruction's type, and back
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kLeakyRelu,
  kNegate,
  kRelu,
  kTanh,
  kSigmoid,
  kExp,
  kSilu,
  kHardswish,
  kGelu,
  kStore,  ///< into tensor `operand`, as are the reductions
  kSum,
  kMin,
  kMax,
};

FALCHION_HOST_DEVICE constexpr bool is_reduction(Op op) { return op > Op::kStore; }

/// Inputs are named by the index of the instruction that made them. Arithmetic is of type FP32 or int32 only.
struct Instruction {
  Op op;
  DType type;
  uint16_t a = 0;
  uint16_t b = 0;
  uint16_t operand = 0;

  bool operator==(const Instruction&) const = default;

  [[nodiscard]] FALCHION_HOST_DEVICE constexpr bool reduces() const { return is_reduction(op); }
};

/// The axes of the (L, M, N) result along which a reduction's destination has one element.
struct ReducedAxes {
  bool batches;
  bool rows;
  bool columns;
};

/// The Rows of an (L, M, N) tensor, in a third of the space. A kernel's parameters may take 4 KB in all.
struct BatchedRows {
  uint8_t* data;
  int64_t width;
  int64_t column_stride;
  Rows::Level level[2];  ///< the second has no size if one is enough

  [[nodiscard]] FALCHION_HOST_DEVICE uint8_t* row(int64_t index) const {
    if (level[1].size == 0) return data + index * level[0].stride;
    return data + index % level[0].size * level[0].stride + index / level[0].size * level[1].stride;
  }
};

/// Each tensor is broadcast to the shape of the result.
struct EpilogueOperands {
  Rows first;  ///< alone it is a layer's `out`, which may have any number of axes
  BatchedRows later[kMaxEpilogueTensors - 1];
  ReducedAxes reduced[kMaxEpilogueTensors];
  Word number[kMaxEpilogueNodes];

  template <int Operand>
  [[nodiscard]] FALCHION_HOST_DEVICE const auto& tensor() const {
    if constexpr (Operand == 0) {
      return first;
    } else {
      return later[Operand - 1];
    }
  }

  /// Enough of it to find its elements.
  [[nodiscard]] FALCHION_HOST_DEVICE Rows rows(int operand) const {
    if (operand == 0) return first;
    const BatchedRows& t = later[operand - 1];
    const int levels = t.level[1].size == 0 ? 1 : 2;
    return {t.data, 0, t.width, t.column_stride, DType::kUint8, levels, {t.level[0], t.level[1]}};
  }

  FALCHION_HOST_DEVICE void set(int operand, const Rows& t) {
    if (operand == 0) {
      first = t;
    } else {
      later[operand - 1] = {t.data, t.width, t.column_stride, {t.level[0], t.levels > 1 ? t.level[1] : Rows::Level{}}};
    }
  }
};

template <class T>
FALCHION_HOST_DEVICE Word widen_to_word(T element) {
  if constexpr (kIsInteger<T>) {
    return Word(int32_t{element});
  } else {
    return bits_of(float(element));
  }
}

/// Integers wrap. FP8 saturates, as the tensor cores' conversions do.
template <class T>
FALCHION_HOST_DEVICE T narrow_from_word(Word word) {
  if constexpr (kIsInteger<T>) {
    return T(word);
  } else if constexpr (sizeof(T) == 1) {
    return T::saturate(float_of(word));
  } else {
    return T(float_of(word));
  }
}

template <Op O>
FALCHION_HOST_DEVICE float on_floats(float a, float b) {
  if constexpr (O == Op::kAdd) return a + b;
  if constexpr (O == Op::kSubtract) return a - b;
#ifdef __CUDA_ARCH__
  if constexpr (O == Op::kMultiply) return __fmul_rn(a, b);  // PyTorch rounds before it adds, so nothing may fuse
#else
  if constexpr (O == Op::kMultiply) return a * b;
#endif
  if constexpr (O == Op::kDivide) return a / b;
  if constexpr (O == Op::kMaximum) return a > b || a != a ? a : b;  // NOLINT(misc-redundant-expression): NaN wins
  if constexpr (O == Op::kMinimum) return a < b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
  if constexpr (O == Op::kLeakyRelu) return a > 0 ? a : on_floats<Op::kMultiply>(a, b);
  if constexpr (O == Op::kNegate) return -a;
  if constexpr (O == Op::kRelu) return a < 0 ? 0 : a;
  if constexpr (O == Op::kTanh) return tanhf(a);
  if constexpr (O == Op::kSigmoid) return 1 / (1 + expf(-a));
  if constexpr (O == Op::kExp) return expf(a);
  if constexpr (O == Op::kSilu) return a / (1 + expf(-a));
  if constexpr (O == Op::kHardswish) return a * lesser(greater(a + 3, 0.0F), 6.0F) / 6;
  if constexpr (O == Op::kGelu) return on_floats<Op::kMultiply>(0.5F * a, erfcf(a * -0.70710678F));
  return a;
}

/// Unsigned arithmetic wraps as two's complement does.
template <Op O>
FALCHION_HOST_DEVICE Word on_integers(Word a, Word b) {
  if constexpr (O == Op::kAdd) return a + b;
  if constexpr (O == Op::kSubtract) return a - b;
  if constexpr (O == Op::kMultiply) return a * b;
  if constexpr (O == Op::kMaximum) return greater(int32_t(a), int32_t(b));
  if constexpr (O == Op::kMinimum) return lesser(int32_t(a), int32_t(b));
  if constexpr (O == Op::kNegate) return 0 - a;
  if constexpr (O == Op::kRelu) return greater(int32_t(a), 0);
  return a;
}

/// Towards zero. What is out of range saturates, and NaN gives 0.
FALCHION_HOST_DEVICE Word truncate_to_int(float value) {
  if (magnitude_bits(value) > kInfinityBits) return 0;
  return value >= 0x1p31F ? 0x7FFFFFFF : Word(int32_t(greater(value, -0x1p31F)));
}

/// Any instruction that neither reads nor writes memory.
template <Op O, DType D>
FALCHION_HOST_DEVICE Word evaluate(Word a, Word b) {
  if constexpr (O == Op::kToFloat) {
    return bits_of(float(int32_t(a)));
  } else if constexpr (O == Op::kToInt) {
    return truncate_to_int(float_of(a));
  } else if constexpr (O == Op::kRound) {
    return widen_to_word(narrow_from_word<TypeOf<D>>(a));
  } else if constexpr (kIsInteger<TypeOf<D>>) {
    return on_integers<O>(a, b);
  } else {
    return bits_of(on_floats<O>(float_of(a), float_of(b)));
  }
}

/// How a reduction combines values for a destination of type D.
template <Op O, DType D>
struct Reducer {
  static constexpr Word kLowest = kIsInteger<TypeOf<D>> ? 0x80000000 : 0x80000000 | kInfinityBits;
  static constexpr Word kHighest = kIsInteger<TypeOf<D>> ? 0x7FFFFFFF : kInfinityBits;
  static constexpr Word kIdentity = O == Op::kSum ? 0 : O == Op::kMax ? kLowest : kHighest;

  FALCHION_HOST_DEVICE static Word combine(Word a, Word b) {
    constexpr Op kStep = O == Op::kSum ? Op::kAdd : O == Op::kMax ? Op::kMaximum : Op::kMinimum;
    return evaluate<kStep, D>(a, b);
  }

  FALCHION_HOST_DEVICE static void combine_into(uint8_t* destination, Word total) {
    auto& element = *reinterpret_cast<TypeOf<D>*>(destination);
    element = narrow_from_word<TypeOf<D>>(combine(widen_to_word(element), total));
  }
};

}  // namespace falchion::detail
