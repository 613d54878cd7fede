// An operand's rows as the numbers that they stand for, short of the global scale.
#pragma once

#include "common/gemm/operand.hpp"
#include "cpu/integers.hpp"
#include "cpu/row_io.hpp"

namespace falchion::detail::cpu {

inline constexpr int kLanes = 8;

template <class T>
using Vector [[gnu::vector_size(kLanes * sizeof(T))]] = T;

/// Two rows that share lanes in the packed layout, from the even `row` on, padding included.
template <Format F>
void decode_packed_rows(const OperandMatrix& matrix, int row, float* first, float* second) {
  using Traits = FormatTraits<F>;
  constexpr int kRegisterBytes = 2 / Traits::kPerByte;
  const int first_lane = row % kGroupRows / 2 * 4;
  for (int64_t step = 0; step < matrix.operand().packed_layout().steps(); ++step) {
    const uint8_t* const unit = matrix.units(row) + step * PackedLayout::unit_bytes(F);
    uint32_t words[4 * kStepSlices * kRegisterBytes];
    for (int lane = 0; lane < 4; ++lane) {
      const auto codes = LaneCodes<F>::load(unit, first_lane + lane);
      std::memcpy(words + lane * kStepSlices * kRegisterBytes, &codes, sizeof(codes));
    }
    if constexpr (Traits::kPerByte == 2) {
#pragma omp simd
      for (int i = 0; i < 4 * kStepSlices; ++i) words[i] = Fp4Word<F>::gather(words[i]);
    }

    const auto& registers = reinterpret_cast<const uint8_t (&)[4][kStepSlices * kRegisterBytes][4]>(words);
    const auto scales = LaneScales<F>::load(unit, first_lane);
    for (int half = 0; half < 2; ++half) {
      float* const values = (half == 0 ? first : second) + step * kStepColumns;
      for (int octet = 0; octet < kStepColumns / 8; ++octet) {
        const uint8_t code = scales.get(half, 8 * octet / Traits::kBlock) & LaneScales<F>::kMagnitude;
        const int word = LaneCodes<F>::word_of(octet / 2, octet % 2 * 2 + half);
        const int first_byte = LaneCodes<F>::place_of(octet / 2, octet % 2 * 2 + half) * kRegisterBytes;
        const auto element = [&](int column) {
          const uint8_t byte = registers[column / 2][word][first_byte + column % 2 / Traits::kPerByte];
          return kByteValues<typename Traits::Element>[byte][column % Traits::kPerByte];
        };
        const Vector<float> scaled = Vector<float>{element(0), element(1), element(2), element(3),
                                                   element(4), element(5), element(6), element(7)} *
                                     kByteValues<typename Traits::Scale>[code][0];
        std::memcpy(values + 8 * octet, &scaled, sizeof(scaled));
      }
    }
  }
}

template <DType D, class Value>
void decode_elements(const OperandMatrix& matrix, int row, Value* values) {
  using T = TypeOf<D>;
  const GemmOperand& operand = matrix.operand();
  const Rows line{const_cast<uint8_t*>(matrix.data(row)), 1, operand.data.width, operand.data.column_stride};
  if constexpr (D != DType::kFloat4E2M1FNx2) {
    for_each_element<T>(line, 0, [values](int64_t i, const T& element) {
      if constexpr (kSame<Value, float>) {
        values[i] = float(element);
      } else {
        values[i] = widen_to_word(element);
      }
    });
  } else if (operand.pairs_down) {
    for_each_element<uint8_t>(line, 0, [=](int64_t i, uint8_t byte) { values[i] = kByteValues<T>[byte][row % 2]; });
  } else {
    decode_bytes<T>(line, 0, values);
  }
}

template <DType D>
void apply_scales(const OperandMatrix& matrix, int row, float* values) {
  const GemmOperand& operand = matrix.operand();
  const uint8_t* const scales = matrix.scales(row);
  for (int64_t first = 0; first < operand.columns; first += operand.block.columns) {
    const auto scale = float(*reinterpret_cast<const TypeOf<D>*>(scales + matrix.scale_offset(int(first))));
    const int64_t end = lesser(first + operand.block.columns, operand.columns);
    for (int64_t i = first; i < end; ++i) values[i] *= scale;
  }
}

/// Decodes `count` rows, from an even one on, to places `pitch` apart. There must be room for an even number of rows
/// of whole steps of the packed layout. `Value` is FP32, or unsigned for int32 sums, which wrap.
template <class Value>
void decode_rows(const OperandMatrix& matrix, int first, int count, Value* values, int64_t pitch) {
  const GemmOperand& operand = matrix.operand();
  if constexpr (kSame<Value, float>) {
    if (operand.has_integer_format()) return decode_integer_rows(matrix, first, count, values, pitch);
    if (operand.is_packed) {
      return with_packed_format(operand.format, [&]<Format F>() {
        for (int i = 0; i < count; i += 2) {
          decode_packed_rows<F>(matrix, first + i, values + i * pitch, values + (i + 1) * pitch);
        }
      });
    }
  }
  for (int i = 0; i < count; ++i) {
    with_dtype(operand.data.dtype, [&]<DType D>() {
      if constexpr (kSame<Value, float> || is_integer(D)) decode_elements<D>(matrix, first + i, values + i * pitch);
    });
    if constexpr (kSame<Value, float>) {
      if (!operand.scaled) continue;
      with_dtype(operand.scale.dtype, [&]<DType D>() { apply_scales<D>(matrix, first + i, values + i * pitch); });
    }
  }
}

}  // namespace falchion::detail::cpu
