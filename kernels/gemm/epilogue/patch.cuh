// Runs an epilogue over a warp's patch of the result. Each lane has a column, so that a warp's accesses are adjacent.
//
// The program is a list of template arguments, so nothing of it is left at run time. It works on several rows at once,
// to have that many loads in flight.
#pragma once

#include "common/params/portable.hpp"
#include "falchion/common/tensor_view.hpp"
#include "grid.cuh"
#include "ptx/pair.cuh"

namespace falchion::detail::gemm {

// For 16-bit floats one instruction gives the bits of the common codecs.
template <class T>
FALCHION_DEVICE T element_of(Word word) {
  if constexpr (sizeof(T) == 2) return T::from_bits(uint16_t(ptx::narrow<T>(float_of(word), 0)));
  return narrow_from_word<T>(word);
}

template <class T>
FALCHION_DEVICE Word word_of(T element) {
  if constexpr (sizeof(T) == 2) return bits_of(ptx::widen<T>(element.bits()).x);
  return widen_to_word(element);
}

template <Op O, DType D>
FALCHION_DEVICE Word combine_across_warp(Word value) {
  FALCHION_UNROLL
  for (int distance = 16; distance > 0; distance /= 2) {
    value = Reducer<O, D>::combine(value, __shfl_xor_sync(ptx::kWholeWarp, value, distance));
  }
  return value;
}

template <int PatchRows, Instruction... Program>
class Patch {
  static constexpr int kCells = lesser(PatchRows, sizeof...(Program) <= 16 ? 16 : 8);

 public:
  /// `corner` is the patch's first element. The patch may reach past `extent`, which is that of one matrix.
  FALCHION_DEVICE Patch(const EpilogueOperands& operands, int batch, MatrixCoord corner, MatrixCoord extent)
      : operands_(operands),
        batch_(batch),
        m_(int(extent.row())),
        first_row_(int(corner.row())),
        column_(int(corner.column() + threadIdx.x % 32)),
        rows_(int(lesser(extent.row() - corner.row(), PatchRows))),
        has_column_(column_ < extent.column()) {}

  /// accum(row) is the sum in this lane's column, for a row counted from the corner.
  template <class Accum>
  FALCHION_DEVICE void run(Accum accum) {
    (prepare<Program>(), ...);
    FALCHION_ROLLED
    for (int row = 0; row < rows_; row += kCells) {
      int index = 0;
      (execute<Program>(values_[index++], row, accum), ...);
    }
    (finish<Program>(), ...);
  }

 private:
  template <Instruction I>
  FALCHION_DEVICE void prepare() {
    if constexpr (I.op == Op::kLoad || I.op == Op::kStore) {
      const auto& tensor = operands_.tensor<I.operand>();
      next_[I.operand] = tensor.row(int64_t{batch_} * m_ + first_row_) + column_ * tensor.column_stride;
    }
    if constexpr (I.reduces()) total_[I.operand] = Reducer<I.op, I.type>::kIdentity;
  }

  template <Instruction I, class Accum>
  FALCHION_DEVICE void execute(Word (&result)[kCells], int first, Accum accum) {
    FALCHION_UNROLL
    for (int cell = 0; cell < kCells; ++cell) {
      const int row = first + cell;
      const bool inside = has_column_ && row < rows_;
      if constexpr (I.op == Op::kAccum) {
        result[cell] = inside ? accum(row) : 0;
      } else if constexpr (I.op == Op::kNumber) {
        result[cell] = operands_.number[I.operand];
      } else if constexpr (I.op == Op::kLoad) {
        const auto* const element = take<I>();
        result[cell] = word_of(inside ? *element : TypeOf<I.type>{});
      } else if constexpr (I.op == Op::kStore) {
        auto* const element = take<I>();
        const auto value = element_of<TypeOf<I.type>>(values_[I.a][cell]);
        if (inside) *element = value;
      } else if constexpr (I.op == Op::kRound) {
        result[cell] = word_of(element_of<TypeOf<I.type>>(values_[I.a][cell]));
      } else if constexpr (I.reduces()) {
        reduce<I>(row, inside ? values_[I.a][cell] : Reducer<I.op, I.type>::kIdentity);
      } else {
        result[cell] = evaluate<I.op, I.type>(values_[I.a][cell], values_[I.b][cell]);
      }
    }
  }

  /// Addresses step down the rows outside any condition, so that an access is predicated and not branched around.
  template <Instruction I>
  FALCHION_DEVICE auto* take() {
    uint8_t* const element = next_[I.operand];
    next_[I.operand] += operands_.tensor<I.operand>().level[0].stride;
    return reinterpret_cast<TypeOf<I.type>*>(element);
  }

  template <Instruction I>
  FALCHION_DEVICE void reduce(int row, Word value) {
    if (operands_.reduced[I.operand].rows) {
      total_[I.operand] = Reducer<I.op, I.type>::combine(total_[I.operand], value);
    } else if (row < rows_) {
      record<I>(int64_t{batch_} * m_ + first_row_ + row, value);
    }
  }

  template <Instruction I>
  FALCHION_DEVICE void finish() {
    if constexpr (I.reduces()) {
      if (!operands_.reduced[I.operand].rows) return;
      record<I>(int64_t{batch_} * ceil_div(m_, PatchRows) + first_row_ / PatchRows, total_[I.operand]);
    }
  }

  /// Writes this warp's part of one row of the partial results.
  template <Instruction I>
  FALCHION_DEVICE void record(int64_t row, Word value) const {
    const auto& tensor = operands_.tensor<I.operand>();
    const TensorRef<Word, layout::RowMajor> partials(reinterpret_cast<Word*>(tensor.data), tensor.width);
    if (operands_.reduced[I.operand].columns) {
      value = combine_across_warp<I.op, I.type>(value);
      if (threadIdx.x % 32 == 0) partials.at({row, column_ / PortableTile::kPatchColumns}) = value;
    } else if (has_column_) {
      partials.at({row, column_}) = value;
    }
  }

  const EpilogueOperands& operands_;
  int batch_;
  int m_;
  int first_row_;
  int column_;
  int rows_;
  bool has_column_;
  uint8_t* next_[kMaxEpilogueTensors];  // in this lane's column, of each tensor
  Word total_[kMaxEpilogueTensors];
  Word values_[sizeof...(Program)][kCells];
};

/// A warp for each element of a reduction's destination. No atomics, so the same call gives the same bits.
template <Instruction I>
FALCHION_DEVICE void reduce(const ReduceParams& params) {
  const Coord<3>& extent = params.extent;
  const Coord<3> reduced_extent = params.reduced_extent();
  const auto position = [](int64_t index, int64_t rows, int64_t columns) {
    return Coord<3>(index / columns / rows, index / columns % rows, index % columns);
  };
  for_each_cell(params.elements(), 32, [&](int64_t element, int64_t lane) {
    const Coord<3> to = position(element, extent[1] / reduced_extent[1], extent[2] / reduced_extent[2]);
    Word total = Reducer<I.op, I.type>::kIdentity;
    for (int64_t part = lane; part < reduced_extent.product(); part += 32) {
      const Coord<3> at = to + position(part, reduced_extent[1], reduced_extent[2]);
      total = Reducer<I.op, I.type>::combine(total, params.partials[(at[0] * extent[1] + at[1]) * extent[2] + at[2]]);
    }
    total = combine_across_warp<I.op, I.type>(total);
    uint8_t* const row = params.destination.row(to[0] * params.m + to[1]);
    if (lane == 0) Reducer<I.op, I.type>::combine_into(row + to[2] * params.destination.column_stride, total);
  });
}

}  // namespace falchion::detail::gemm
