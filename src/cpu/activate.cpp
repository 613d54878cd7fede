#include "cpu/activate.hpp"

#include <vector>

#include "cpu/parallel.hpp"
#include "cpu/row_io.hpp"

namespace falchion::detail::cpu {
namespace {

/// x * sigmoid(t)
float gate_by(float x, float t) { return x / (1 + expf(-t)); }

float gelu(float x) { return on_floats<Op::kGelu>(x, x); }

float gelu_tanh(float x) { return gate_by(x, 2 * 0.797884561F * (x + 0.044715F * x * x * x)); }

float gpt_oss_swiglu(float gate, float up, float limit) {
  gate = on_floats<Op::kMinimum>(gate, limit);
  up = on_floats<Op::kMaximum>(on_floats<Op::kMinimum>(up, limit), -limit);
  return gate_by(gate, kGptOssSlope * gate) * (up + 1);
}

void activate_row(const GemmProblem& problem, Word* row, int64_t width) {
  const auto each = [=](auto function) {
    for (int64_t j = 0; j < width; ++j) row[j] = bits_of(function(float_of(row[j])));
  };
  const auto each_pair = [=](auto function) {
    for (int64_t j = 0; j < width / 2; ++j) row[j] = bits_of(function(float_of(row[2 * j]), float_of(row[2 * j + 1])));
  };
  switch (problem.activation) {
    case Activation::kNone: return;
    case Activation::kRelu: return each([](float x) { return on_floats<Op::kRelu>(x, x); });
    case Activation::kGelu: return each(gelu);
    case Activation::kGeluTanh: return each(gelu_tanh);
    case Activation::kSilu: return each([](float x) { return gate_by(x, x); });
    case Activation::kSwiglu: return each_pair([](float gate, float up) { return gate_by(gate, gate) * up; });
    case Activation::kGptOssSwiglu:
      return each_pair([&](float gate, float up) { return gpt_oss_swiglu(gate, up, problem.swiglu_limit); });
    case Activation::kGeglu: return each_pair([](float gate, float up) { return gelu(gate) * up; });
    case Activation::kGegluTanh: return each_pair([](float gate, float up) { return gelu_tanh(gate) * up; });
  }
}

}  // namespace

void activate(const GemmProblem& problem, const OperandMatrix& a, const OperandMatrix& b, const SumRows& sums) {
  const bool has_scales = problem.a.global_scale.data || problem.b.global_scale.data;
  if (!has_scales && !problem.bias.data && problem.activation == Activation::kNone) return;

  const int64_t n = problem.n();
  std::vector<float> by_column(n);
  for (int j = 0; float& scale : by_column) scale = b.global_scale(j++);
  std::vector<float> bias(n, -0.0F);  // adding that changes nothing, not even the sign of a zero
  if (problem.bias.data) load_row(problem.bias, sums.group, bias.data());

  parallel_for(sums.count, n, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const float by_row = a.global_scale(sums.first_row + int(i));
      Word* const row = sums.first + i * sums.pitch;
      for (int64_t j = 0; j < n; ++j) row[j] = bits_of(float_of(row[j]) * by_row * by_column[j] + bias[j]);
      activate_row(problem, row, n);
    }
  });
}

}  // namespace falchion::detail::cpu
