// Results do not depend on the state of the caller's process.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cmath>
#include <falchion/falchion.hpp>
#include <filesystem>
#include <latch>
#include <random>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "cpu/parallel.hpp"

extern "C" int omp_get_max_threads();
extern "C" void omp_set_num_threads(int);

namespace falchion {
namespace {

constexpr int64_t kRows = 256;
constexpr int64_t kWidth = 512;

/// Enough work for several threads. Row 0 is subnormal.
struct Process : testing::Test {
  std::vector<float> x = std::vector<float>(kRows * kWidth);
  int threads = omp_get_max_threads();

  void SetUp() override {
    omp_set_num_threads(3);
    std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): tests repeat
    std::normal_distribution<float> normal;
    for (size_t i = 0; i < x.size(); ++i) x[i] = std::ldexp(normal(random), i < kWidth ? -130 : 0);
  }
  void TearDown() override { omp_set_num_threads(threads); }

  /// The bytes of a norm, a round trip through MXFP8, and a product.
  [[nodiscard]] std::vector<uint8_t> results() const {
    std::vector<uint8_t> bytes(x.size() * 16);
    uint8_t* next = bytes.data();
    const auto take = [&](DType dtype, int64_t rows, int64_t width) {
      return TensorSpan::contiguous(std::exchange(next, next + rows * width * (dtype == DType::kFloat32 ? 4 : 1)),
                                    dtype, {rows, width});
    };
    const auto input = TensorSpan::contiguous(x.data(), DType::kFloat32, {kRows, kWidth});
    const QuantizedTensor q{take(DType::kFloat8E4M3FN, kRows, kWidth), take(DType::kFloat8E8M0FNU, kRows, kWidth / 32),
                            Format::kMxfp8};
    rms_norm(input, take(DType::kFloat32, kRows, kWidth));
    quantize(input, q);
    dequantize(q, take(DType::kFloat32, kRows, kWidth));
    linear(TensorSpan::contiguous(x.data(), DType::kFloat32, {4, kWidth}), q, take(DType::kFloat32, 4, kRows));
    return bytes;
  }
};

TEST_F(Process, TheRoundingModeOfEveryThreadIsIgnoredAndKept) {
  const std::vector<uint8_t> expected = results();
  for (const int mode : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO, FE_TONEAREST}) {
#pragma omp parallel
    std::fesetround(mode);
    EXPECT_TRUE(results() == expected) << mode;
#pragma omp parallel
    EXPECT_EQ(std::fegetround(), mode);
  }
}

TEST_F(Process, AForkedChildComputesAsItsParentDid) {
  const std::vector<uint8_t> expected = results();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(results() == expected ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

/// Whether tasks run once each, on as many threads as OpenMP is set to, and a failure comes out after the others.
bool tasks_run_side_by_side() {
  std::latch all_threads(3);
  detail::cpu::run_tasks(3, [&](int64_t /*task*/) { all_threads.arrive_and_wait(); });
  std::vector<std::atomic<int>> runs(100);
  try {
    detail::cpu::run_tasks(std::ssize(runs), [&](int64_t i) {
      ++runs[i];
      if (i == 50) throw std::length_error("a task failed");
    });
  } catch (const std::length_error&) {
    return std::ranges::all_of(runs, [](int count) { return count == 1; });
  }
  return false;
}

TEST_F(Process, TasksRunOnOpenMpsThreads) { EXPECT_TRUE(tasks_run_side_by_side()); }

// A forked child has no OpenMP, so it takes the threads that a crowded machine would.
TEST_F(Process, TasksRunOnThreadsThatSleepAndEndWithTheirCaller) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    const auto threads_alive = [] {
      return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
    };
    bool right = true;
    std::thread([&] {
      omp_set_num_threads(3);
      for (int i = 0; i < 20; ++i) right &= tasks_run_side_by_side();
      right &= threads_alive() == 4;
    }).join();
    while (threads_alive() > 1) std::this_thread::yield();
    _exit(right ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Version, TheStringSpellsTheNumbers) {
  static_assert(FALCHION_VERSION_MAJOR > 0 || FALCHION_VERSION_MINOR >= 2);
  EXPECT_EQ(FALCHION_VERSION_STRING, std::to_string(FALCHION_VERSION_MAJOR) + "." +
                                         std::to_string(FALCHION_VERSION_MINOR) + "." +
                                         std::to_string(FALCHION_VERSION_PATCH));
}

}  // namespace
}  // namespace falchion
