// Fits the cost model's constants to the timings that measure.py prints, and rewrites them in their header.
//
//     fit_cost_model samples.tsv src/cuda/ops/gemm/sm90/cost_model.hpp [NAME...]
//
// Given names, it changes only those constants.
// What counts is the choice, not the time. So it minimises the time that is lost when a plan is drawn with a
// probability that falls with its predicted time, and only a little the predictions' own error.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <map>
#include <numeric>
#include <regex>
#include <set>
#include <sstream>

#include "cuda/ops/gemm/sm90/cost.hpp"

namespace falchion::detail::cuda {
namespace {

using Constants = std::array<float, sizeof(CostModel) / sizeof(float)>;

struct Sample {
  GemmShape shape;
  GemmPlan plan;
  PrepassBytes prepass;
  double log_time;
};

/// The plans that were timed for one product.
struct Contest {
  std::string label;
  GemmMachine machine;
  std::vector<Sample> samples;
};

/// Every plan of a product's size, for the operands that measure.py uses, by name.
std::map<std::string, Sample> plans_by_name(GemmShape shape) {
  using enum DType;
  using enum StageScales;
  const auto tile = [](DType element, StageScales scales = kNone) {
    return GemmSide{Feed::kTile, element, {}, scales};
  };
  const auto packed = [](Format format) { return GemmSide::packed({.format = format, .scale = kBFloat16}); };
  std::map<std::string, Sample> plans;
  for (const GemmSide x : {tile(kBFloat16), tile(kFloat8E4M3FN), tile(kFloat8E4M3FN, kEach)}) {
    for (const GemmSide w : {tile(kBFloat16), tile(kFloat8E4M3FN), tile(kFloat8E5M2), tile(kFloat8E4M3FN, kShared),
                             packed(Format::kNvfp4), packed(Format::kMxfp4), packed(Format::kInt4Block1x128)}) {
      shape.x = x;
      shape.w = w;
      for (const GemmPlan& plan : rank_plans(shape, kH100)) plans.try_emplace(plan.name(), Sample{shape, plan});
    }
  }
  return plans;
}

std::vector<Contest> read_contests(std::istream& lines) {
  std::vector<Contest> contests;
  std::map<std::string, Sample> plans;
  std::string previous;
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    GemmShape shape{.out = DType::kBFloat16, .store = GemmStore::kStaged, .may_stream = true, .may_sum_long = true};
    PrepassBytes prepass;
    std::string label;
    std::string name;
    GemmMachine machine = kH100;
    double microseconds = 0;
    fields >> label >> machine.bytes_per_second;
    fields >> shape.m >> shape.n >> shape.k >> shape.groups >> prepass.tokens >> prepass.weights;
    std::getline(fields >> microseconds >> std::ws, name);
    if (const std::string product = concat(label, shape.m, ' ', shape.n, ' ', shape.k); product != previous) {
      contests.push_back({label, machine});
      plans = plans_by_name(shape);
      previous = product;
    }
    // A plan may have gone since, or have needed another chip's clusters.
    if (const auto found = plans.find(name); found != plans.end()) {
      contests.back().samples.push_back(
          {found->second.shape, found->second.plan, prepass, std::log(1e3 * microseconds)});
    }
  }
  std::erase_if(contests, [](const Contest& contest) { return contest.samples.empty(); });
  return contests;
}

bool is_fitted(const Contest& contest) { return contest.label.starts_with("fitted"); }

double log_prediction(const CostModel& model, const Contest& contest, const Sample& sample) {
  return std::log(predict_nanoseconds(sample.shape, contest.machine, sample.plan, model) +
                  predict_nanoseconds(sample.prepass, contest.machine, model));
}

double least_log_time(const Contest& contest) {
  return std::ranges::min(contest.samples, {}, &Sample::log_time).log_time;
}

double loss(const Constants& constants, const std::vector<Contest>& contests) {
  constexpr double kTemperature = 0.02;  // predictions this close are nearly a tie
  constexpr double kErrorWeight = 1;
  const auto model = std::bit_cast<CostModel>(constants);
  constexpr double kInertia = 0.02;  // a constant that the samples say little about stays near where it was
  const auto before = std::bit_cast<Constants>(CostModel{});
  double total = 0;
  for (size_t i = 0; i < constants.size(); ++i) total += kInertia * std::pow(std::log(constants[i] / before[i]), 2);
  std::vector<double> predicted;
  for (const Contest& contest : contests) {
    if (!is_fitted(contest)) continue;
    predicted.clear();
    for (const Sample& sample : contest.samples) predicted.push_back(log_prediction(model, contest, sample));
    const double first = std::ranges::min(predicted);
    const double best = least_log_time(contest);
    double chances = 0;
    double lost = 0;
    double error = 0;
    for (size_t i = 0; i < predicted.size(); ++i) {
      const double chance = std::exp((first - predicted[i]) / kTemperature);
      const double behind = contest.samples[i].log_time - best;
      chances += chance;
      lost += chance * behind * (1 + 5 * behind);  // a bad choice is worse than several poor ones
      error += std::pow(predicted[i] - contest.samples[i].log_time, 2);
    }
    total += lost / chances + kErrorWeight * error / double(predicted.size());
  }
  return total;
}

/// Moves one constant at a time, by a factor that grows while it helps and shrinks when it does not.
Constants fitted(Constants constants, const std::vector<size_t>& free, const std::vector<Contest>& contests) {
  constexpr int kSweeps = 200;
  Constants steps;
  steps.fill(0.1F);
  double least = loss(constants, contests);
  for (size_t turn = 0; turn < kSweeps * free.size(); ++turn) {
    const size_t i = free[turn % free.size()];
    Constants moved = constants;
    moved[i] *= std::exp(steps[i]);
    const double now = loss(moved, contests);
    steps[i] = std::clamp(steps[i] * (now < least ? 1.5F : -0.7F), -0.3F, 0.3F);
    if (now < least) std::tie(constants, least) = std::pair(moved, now);
  }
  return constants;
}

/// How much slower than the best plan the chosen one is.
void report(const char* when, const Constants& constants, const std::vector<Contest>& contests) {
  const auto model = std::bit_cast<CostModel>(constants);
  std::map<std::string, std::vector<double>> regrets;
  for (const Contest& contest : contests) {
    const Sample chosen =
        std::ranges::min(contest.samples, {}, [&](const Sample& each) { return log_prediction(model, contest, each); });
    regrets[contest.label].push_back(100 * std::expm1(chosen.log_time - least_log_time(contest)));
  }
  for (const auto& [label, each] : regrets) {
    std::printf("%-6s %-36s %3zu products: mean %4.1f%%, worst %4.1f%%\n", when, label.c_str(), each.size(),
                std::accumulate(each.begin(), each.end(), 0.0) / double(each.size()), std::ranges::max(each));
  }
}

constexpr const char* kLiteral = R"(\b\d+\.\d*(e-?\+?\d+)?F)";

/// Of the constants in the header's members with these names, or with no names of all.
std::vector<size_t> indices_of(const std::vector<std::string>& names, const std::string& header) {
  const std::regex member_or_literal(concat(R"((?:LoopCost|float) (\w+)|)", kLiteral));
  std::vector<size_t> indices;
  std::set<std::string> unknown(names.begin(), names.end());
  std::string member;
  size_t index = 0;
  for (std::sregex_iterator each(header.begin(), header.end(), member_or_literal), end; each != end; ++each) {
    if ((*each)[1].matched) {
      member = (*each)[1];
      unknown.erase(member);
      continue;
    }
    if (names.empty() || std::ranges::count(names, member) > 0) indices.push_back(index);
    ++index;
  }
  if (!unknown.empty()) throw std::runtime_error(concat("the cost model has no constant ", *unknown.begin()));
  return indices;
}

std::string with_constants(std::string rest, const Constants& constants) {
  const std::regex literal(kLiteral);
  std::string text;
  std::smatch found;
  for (const float constant : constants) {
    std::regex_search(rest, found, literal);
    std::array<char, 32> number{};
    std::snprintf(number.data(), number.size(), "%#.4gF", constant);
    text += found.prefix().str() + number.data();
    rest = found.suffix();
  }
  return text + rest;
}

}  // namespace
}  // namespace falchion::detail::cuda

int main(int count, char** arguments) try {
  using namespace falchion::detail::cuda;
  std::ifstream samples(count >= 3 ? arguments[1] : "");
  std::stringstream header;
  if (!samples || !(header << std::ifstream(arguments[2]).rdbuf())) {
    throw std::runtime_error("usage: fit_cost_model SAMPLES HEADER [NAME...], with two readable files");
  }
  const std::vector<Contest> contests = read_contests(samples);
  const auto before = std::bit_cast<Constants>(CostModel{});
  const Constants after = fitted(before, indices_of({arguments + 3, arguments + count}, header.str()), contests);
  report("before", before, contests);
  report("after", after, contests);
  const std::string text = with_constants(header.str(), after);
  return std::ofstream(arguments[2]) << text ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
