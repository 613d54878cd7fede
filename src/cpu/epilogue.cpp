#include "cpu/epilogue.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/parallel.hpp"
#include "cpu/row_io.hpp"

namespace falchion::detail::cpu {
namespace {

constexpr int kStretch = 256;

/// The pairs that EpilogueBuilder emits.
constexpr bool exists(Op op, DType type) {
  if (!is_epilogue_type(type)) return false;
  if (op == Op::kLoad || op == Op::kStore) return true;
  if (op == Op::kRound) return bytes_of(type) == 2 || is_integer(type);
  if (is_reduction(op)) return is_floating(type) || type == DType::kInt32;
  return type == DType::kFloat32 || type == DType::kInt32;
}

constexpr auto kOps = [] {
  std::array<Op, int(Op::kMax) + 1> ops{};
  for (int i = 0; Op& op : ops) op = Op(i++);
  return ops;
}();

/// Calls visit<op, type>(), so that the loop inside has no choice left to make.
template <class Visit>
void with_constants(const Instruction& instruction, const Visit& visit) {
  with_constant<kOps>(instruction.op, [&]<Op O>() {
    with_dtype(instruction.type, [&]<DType D>() {
      if constexpr (exists(O, D)) visit.template operator()<O, D>();
    });
  });
}

double identity_of(const Instruction& reduction) {
  if (reduction.op == Op::kSum) return 0;
  if (is_integer(reduction.type)) return reduction.op == Op::kMax ? INT32_MIN : INT32_MAX;
  return reduction.op == Op::kMax ? -HUGE_VAL : HUGE_VAL;
}

}  // namespace

struct EpilogueInterpreter::Stretch {
  int64_t row;
  int64_t first_column;
  int64_t width;
  const Word* sums;
  const Word* values;  ///< kStretch for each instruction

  [[nodiscard]] Rows of(Rows tensor) const {
    tensor.data += first_column * tensor.column_stride;
    tensor.width = width;
    return tensor;
  }
};

EpilogueInterpreter::EpilogueInterpreter(const GemmProblem& problem)
    : epilogue_(problem.epilogue()), extent_(problem.batches(), problem.m(), problem.out.width) {
  for (const Instruction& instruction : epilogue_.program) {
    if (!instruction.reduces()) continue;
    totals_[instruction.operand].assign(kept(instruction.operand).product(), identity_of(instruction));
    reduces_ = true;
  }
}

Coord<3> EpilogueInterpreter::kept(int operand) const {
  const ReducedAxes reduced = epilogue_.operands.reduced[operand];
  return {reduced.batches ? 1 : extent_[0], reduced.rows ? 1 : extent_[1], reduced.columns ? 1 : extent_[2]};
}

template <Op O, DType D>
void EpilogueInterpreter::execute(const Instruction& instruction, const Stretch& stretch, Word* result) {
  using T = TypeOf<D>;
  const Word* const a = stretch.values + instruction.a * kStretch;
  const Word* const b = stretch.values + instruction.b * kStretch;
  const int64_t width = stretch.width;
  if constexpr (O == Op::kAccum) {
    std::copy_n(stretch.sums, width, result);
  } else if constexpr (O == Op::kNumber) {
    std::fill_n(result, width, epilogue_.operands.number[instruction.operand]);
  } else if constexpr (O == Op::kLoad) {
    for_each_element<T>(stretch.of(epilogue_.operands.rows(instruction.operand)), stretch.row,
                        [result](int64_t i, const T& element) { result[i] = widen_to_word(element); });
  } else if constexpr (O == Op::kStore) {
    for_each_element<T>(stretch.of(epilogue_.operands.rows(instruction.operand)), stretch.row,
                        [a](int64_t i, T& element) { element = narrow_from_word<T>(a[i]); });
  } else if constexpr (is_reduction(O)) {
    const Coord<3> size = kept(instruction.operand);
    const int64_t row = stretch.row / extent_[1] % size[0] * size[1] + stretch.row % size[1];
    for (int64_t i = 0; i < width; ++i) {
      double& total = totals_[instruction.operand][row * size[2] + (size[2] == 1 ? 0 : stretch.first_column + i)];
      if constexpr (kIsInteger<T>) {
        total = int32_t(Reducer<O, D>::combine(int32_t(total), a[i]));
      } else {
        const double value = float_of(a[i]);
        const bool stays = std::isnan(total) || (O == Op::kMax ? total > value : total < value);
        total = O == Op::kSum ? total + value : stays ? total : value;
      }
    }
  } else {
    for (int64_t i = 0; i < width; ++i) result[i] = evaluate<O, D>(a[i], b[i]);
  }
}

void EpilogueInterpreter::take(int64_t first_row, int64_t rows, const Word* sums, int64_t pitch) {
  const auto run = [&](int64_t begin, int64_t end) {
    std::vector<Word> values(epilogue_.program.size() * kStretch);
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t column = 0; column < extent_[2]; column += kStretch) {
        const Stretch stretch{first_row + row, column, lesser(extent_[2] - column, kStretch),
                              sums + row * pitch + column, values.data()};
        for (Word* result = values.data(); const Instruction& instruction : epilogue_.program) {
          with_constants(instruction, [&]<Op O, DType D>() { execute<O, D>(instruction, stretch, result); });
          result += kStretch;
        }
      }
    }
  };
  // Totals are added to in the order of the rows, by one thread.
  if (reduces_) return run_vectorised(run, 0, rows);
  parallel_for(rows, extent_[2], run);
}

void EpilogueInterpreter::finish() const {
  for (const Instruction& instruction : epilogue_.program) {
    with_constants(instruction, [&]<Op O, DType D>() {
      if constexpr (is_reduction(O)) {
        const Coord<3> size = kept(instruction.operand);
        const Rows destination = epilogue_.operands.rows(instruction.operand);
        for (int64_t i = 0; const double total : totals_[instruction.operand]) {
          const int64_t row = i / size[2] / size[1] * extent_[1] + i / size[2] % size[1];
          Reducer<O, D>::combine_into(destination.row(row) + i % size[2] * destination.column_stride,
                                      is_integer(D) ? Word(int32_t(total)) : bits_of(float(total)));
          ++i;
        }
      }
    });
  }
}

}  // namespace falchion::detail::cpu
