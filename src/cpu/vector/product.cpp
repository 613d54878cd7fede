// The kernels differ from the plain loops at the ends of FP32's range: they may apply a scale after summing, and BF16
// dot products flush subnormal numbers. A scale lies within 2^±32 of 1 and a code within 2^±16, and so:
//
// - With a token's elements from 2^-64 to 2^48, nothing overflows, and every sum of exact products is a multiple of
// 2^-126.
// - A smaller element loses less than 2^-78 from a sum. Activations make such elements often, and they matter only to
//   sums that are themselves tiny.
#include "cpu/vector/product.hpp"

#include <algorithm>
#include <numeric>

#include "cpu/parallel.hpp"
#include "cpu/row_io.hpp"

namespace falchion::detail::cpu {
namespace {

constexpr uint32_t kTinyElement = bits_of(power_of_two(-64));
constexpr uint32_t kHugeElement = bits_of(power_of_two(48));
constexpr uint32_t kTinySum = bits_of(power_of_two(-36));

/// A task has about this many weights, or fewer by the number of tokens: some microseconds.
constexpr int64_t kTaskWeights = 1 << 16;

std::vector<RowRange> ranges_of_groups(const std::vector<uint8_t>& chosen, int rows) {
  std::vector<RowRange> ranges;
  for (int group = 0; group < std::ssize(chosen); ++group) {
    if (!chosen[group]) continue;
    if (group == 0 || !chosen[group - 1]) ranges.push_back({group * kGroupRows, 0});
    ranges.back().end = lesser((group + 1) * kGroupRows, rows);
  }
  return ranges;
}

}  // namespace

VectorProduct::VectorProduct(const GemmProblem& problem, int most_rows)
    : problem_(problem),
      kernel_(vector_kernel_for(problem)),
      blocks_(ceil_div(problem.k(), kBlockColumns), (most_rows + TokenBlocks::kOverrun) * block_words()),
      outliers_(most_rows) {}

void VectorProduct::load(const OperandMatrix& a, RowRange rows) {
  a_ = &a;
  first_row_ = rows.begin;
  parallel_for(rows.size(), problem_.k(), [&](int64_t begin, int64_t end) {
    std::vector<float> values(round_up(problem_.k(), kBlockColumns));
    for (int64_t token = begin; token < end; ++token) load_token(int(token), values.data());
  });
}

/// `values` has room for whole K blocks, with zeros after K.
void VectorProduct::load_token(int token, float* values) {
  const Rows& dense = problem_.a.data;
  const int64_t columns = problem_.k();
  load_row({const_cast<uint8_t*>(a_->data(first_row_ + token)), 1, columns, dense.column_stride, dense.dtype}, 0,
           values);

  // Each difference wraps round for what does not count: zero in the first, infinity and NaN in the second.
  uint32_t above_zero = UINT32_MAX;
  uint32_t below_infinity = UINT32_MAX;
  for (int64_t i = 0; i < columns; ++i) {
    above_zero = lesser(above_zero, magnitude_bits(values[i]) - 1);
    below_infinity = lesser(below_infinity, kInfinityBits - 1 - magnitude_bits(values[i]));
  }
  outliers_[token] = {above_zero < kTinyElement, below_infinity < kInfinityBits - kHugeElement};

  for (int64_t block = 0; block * kBlockColumns < columns; ++block, values += kBlockColumns) {
    Word* const words = blocks_[block] + token * block_words();
    if (kernel_.columns_per_word == 1) {
      std::memcpy(words, values, kBlockColumns * sizeof(float));
    } else {
      for (int i = 0; i < kBlockColumns / 2; ++i) words[i] = bits_of(values[2 * i]) >> 16 | bits_of(values[2 * i + 1]);
    }
  }
}

bool VectorProduct::is_in_doubt(int token, const Word* sums) const {
  const auto is_tiny = [](Word sum) { return magnitude_bits(float_of(sum)) < kTinySum; };
  return outliers_[token].huge || (outliers_[token].tiny && std::any_of(sums, sums + problem_.n(), is_tiny));
}

void VectorProduct::multiply(RowRange rows, const OperandMatrix& b, Matrix<Word>& sums) const {
  const int n = int(problem_.n());
  const int groups = ceil_div(n, kGroupRows);
  const int per_task = int(ceil_div(kTaskWeights, greater(kGroupRows * problem_.k() * rows.size(), 1)));
  const TokenBlocks tokens{blocks_[0] + rows.begin * block_words(), blocks_.width(), rows.size()};
  // Strides can cut the tokens of one weight into small batches, and that must not change a bit.
  const bool as_many = problem_.batch_invariant || (problem_.b.matrices == 1 && problem_.out.count > kMostDirectTokens);
  std::vector<uint8_t> refused(groups);
  const auto task = [&](int64_t index) {
    for (int group = int(index) * per_task, end = lesser(group + per_task, groups); group < end; ++group) {
      const int first = group * kGroupRows;
      refused[group] = !kernel_.multiply({b, first, tokens, sums[rows.begin] + first, sums.width(), as_many});
    }
  };
  run_tasks(ceil_div(groups, per_task), std::cref(task));

  std::vector<int> again(rows.size());
  std::iota(again.begin(), again.end(), rows.begin);
  multiply_plainly(again, b, ranges_of_groups(refused, n), sums);
  std::erase_if(again, [&](int token) { return !is_in_doubt(token, sums[token]); });
  multiply_plainly(again, b, {{0, n}}, sums);
}

void VectorProduct::multiply_plainly(const std::vector<int>& tokens, const OperandMatrix& b,
                                     const std::vector<RowRange>& columns, Matrix<Word>& sums) const {
  if (tokens.empty() || columns.empty()) return;
  const int count = int(tokens.size());
  std::vector<int> rows = tokens;
  for (int& row : rows) row += first_row_;
  PlainProduct<float> plain(problem_, count);
  plain.gather(*a_, rows);
  Matrix<Word> results(count, sums.width());
  for (const RowRange range : columns) {
    plain.multiply({0, count}, b, range, results);
    for (int i = 0; i < count; ++i) std::copy_n(results[i] + range.begin, range.size(), sums[tokens[i]] + range.begin);
  }
}

}  // namespace falchion::detail::cpu
