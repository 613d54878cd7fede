// What an engine settles before it has memory: workspaces, kernels, the device and the cache.
//
// The tests of MockGpu need the driver and compiler of tests/mocks, which ctest gives them.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <falchion/falchion.hpp>
#include <fstream>
#include <functional>
#include <sstream>

#include "error_of.hpp"

namespace falchion {
namespace {

namespace fs = std::filesystem;
using enum DType;

/// Makes tensors with no data, or with addresses that only the mock driver would take.
struct Tensors {
  Device device;
  bool placed = false;
  uintptr_t count = 0;

  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  void* address() { return placed ? reinterpret_cast<void*>(++count << 40) : nullptr; }

  TensorSpan dense(DType dtype, const Dims& shape) { return TensorSpan::contiguous(address(), dtype, shape, device); }

  QuantizedTensor quantized(Format format, const Dims& shape, bool swizzled = false) {
    const QuantizedShapes shapes = quantized_shapes(shape, format, swizzled);
    QuantizedTensor q{.data = dense(kUint8, shapes.data), .scale = dense(info_of(format).scale, shapes.scale)};
    q.format = format;
    q.swizzled = swizzled;
    if (info_of(format).has_global_scale) q.global_scale = dense(kFloat32, {});
    return q;
  }

  PackedWeight packed(Format format, const Dims& shape) { return packed_weight(address(), shape, format, device); }
};

/// One call for some number of tokens, and all that can be done with it.
struct Call {
  std::function<int64_t()> bytes;
  std::function<int64_t()> most_bytes;
  std::function<void(KernelSet&)> add_to;
  std::function<void(const TensorSpan& workspace)> run;
};

Call linear_call(const Operand& x, const Operand& w, const auto& out, LinearOptions options) {
  return {[=] { return linear_workspace_bytes(x, w, out, options); },
          [=] { return max_linear_workspace_bytes(x, w, out, options); },
          [=](KernelSet& kernels) { kernels.linear(x, w, out, options); },
          [=](const TensorSpan& workspace) mutable {
            options.workspace = workspace;
            linear(x, w, out, options);
          }};
}

constexpr int64_t kN = 4096;
constexpr int64_t kK = 8192;

Call packed_linear(Tensors& t, int64_t m, Format format, Precision precision) {
  return linear_call(t.dense(kBFloat16, {m, kK}), t.packed(format, {kN, kK}), t.dense(kBFloat16, {m, kN}),
                     {.bias = t.dense(kFloat32, {kN}), .precision = precision});
}

Call mixture(Tensors& t, int64_t m, DType dtype, MoeOptions options) {
  const TensorSpan x = t.dense(dtype, {m, kN});
  const TensorSpan out = t.dense(dtype, {m, kN});
  const TensorSpan ids = t.dense(kInt32, {m, 4});
  const TensorSpan shares = t.dense(kFloat32, {m, 4});
  const PackedWeight gate_up = t.packed(Format::kNvfp4, {4, 2 * kK, kN});
  const PackedWeight down = t.packed(Format::kNvfp4, {4, kN, kK});
  return {[=] { return moe_workspace_bytes(x, gate_up, down, ids, shares, out, options); },
          [=] { return max_moe_workspace_bytes(x, gate_up, down, ids, shares, out, options); },
          [=](KernelSet& kernels) { kernels.moe(x, gate_up, down, ids, shares, out, options); },
          [=](const TensorSpan& workspace) mutable {
            options.workspace = workspace;
            moe(x, gate_up, down, ids, shares, out, options);
          }};
}

struct Case {
  const char* name;
  Call (*call)(Tensors&, int64_t m);
};

constexpr Case kCases[] = {
    {"nvfp4", [](Tensors& t, int64_t m) { return packed_linear(t, m, Format::kNvfp4, Precision::kExact); }},
    {"nvfp4 in fp8", [](Tensors& t, int64_t m) { return packed_linear(t, m, Format::kNvfp4, Precision::kFp8); }},
    {"mxfp4 in fp8", [](Tensors& t, int64_t m) { return packed_linear(t, m, Format::kMxfp4, Precision::kFp8); }},
    {"swizzled tokens by an unpacked weight, in passes",
     [](Tensors& t, int64_t m) {
       return linear_call(t.quantized(Format::kNvfp4, {m, kK}, true), t.quantized(Format::kNvfp4, {256, kK}),
                          t.dense(kFloat16, {m, 256}), {});
     }},
    {"fp8 tokens into a quantized result",
     [](Tensors& t, int64_t m) {
       return linear_call(t.quantized(parse_format("fp8_1x128"), {m, kK}), t.packed(Format::kMxfp8, {kN, kK}),
                          t.quantized(Format::kMxfp8, {m, kN}), {});
     }},
    {"groups",
     [](Tensors& t, int64_t m) {
       const TensorSpan x = t.dense(kBFloat16, {m, kK});
       const TensorSpan out = t.dense(kBFloat16, {m, kN});
       const TensorSpan ends = t.dense(kInt32, {2});
       const PackedWeight w = t.packed(Format::kMxfp4, {2, kN, kK});
       const LinearOptions options{.precision = Precision::kFp8};
       return Call{[=] { return grouped_linear_workspace_bytes(x, w, ends, out, options); },
                   [=] { return max_grouped_linear_workspace_bytes(x, w, ends, out, options); },
                   [=](KernelSet& kernels) { kernels.grouped_linear(x, w, ends, out, options); },
                   [=](const TensorSpan& workspace) {
                     grouped_linear(x, w, ends, out, {.workspace = workspace, .precision = options.precision});
                   }};
     }},
    {"experts in fp8", [](Tensors& t, int64_t m) { return mixture(t, m, kBFloat16, {.precision = Precision::kFp8}); }},
    {"experts in float16", [](Tensors& t, int64_t m) { return mixture(t, m, kFloat16, {.weights_on_input = true}); }},
};

/// A folder of its own for the test's kernels.
struct WithCache : testing::Test {
  fs::path folder = fs::temp_directory_path() / ("falchion-planning-" + std::to_string(getpid()));

  void SetUp() override { set_cache_folder(folder); }
  void TearDown() override {
    set_cache_folder({});
    fs::remove_all(folder);
  }
};

struct MockGpu : WithCache {
  using Text = const char* (*)();
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  Text take_launches = driver ? reinterpret_cast<Text>(dlsym(driver, "take_launches")) : nullptr;

  void SetUp() override {
    if (!take_launches) GTEST_SKIP() << "the driver is not the mock";
    WithCache::SetUp();
  }

  [[nodiscard]] int64_t cached_files() const {
    return std::distance(fs::recursive_directory_iterator(folder), fs::recursive_directory_iterator());
  }
};

TEST_F(MockGpu, WhatWasPlannedWithNoDataServesEveryNumberOfTokens) {
  constexpr int64_t kMost = 700;
  int falls = 0;
  for (const auto& [name, call] : kCases) {
    SCOPED_TRACE(name);
    Tensors none{Device::cuda()};
    const int64_t most = call(none, kMost).most_bytes();
    KernelSet kernels(Device::cuda());
    call(none, 1).add_to(kernels);
    kernels.build(2);
    const std::vector<std::string> names = kernels.names();
    const int64_t files = cached_files();

    int64_t largest = 0;
    for (int64_t m = 1; m <= kMost; ++m) {
      Tensors real{Device::cuda(), true};
      const Call request = call(real, m);
      const int64_t bytes = request.bytes();
      ASSERT_EQ(call(none, m).bytes(), bytes) << m;
      falls += bytes < largest;
      largest = std::max(largest, bytes);
      if (m % 233 == 1) {
        EXPECT_EQ(call(none, m).most_bytes(), largest) << m;
      }

      request.run(real.dense(kUint8, {bytes}));
      const std::string fastest = take_launches();
      request.run(real.dense(kUint8, {most}));
      ASSERT_EQ(take_launches(), fastest) << m;
      std::istringstream lines(fastest);
      for (std::string kernel, rest; lines >> kernel && std::getline(lines, rest);) {
        ASSERT_NE(std::ranges::count(names, kernel), 0) << kernel << " for " << m;
      }
    }
    EXPECT_EQ(most, largest);
    EXPECT_EQ(cached_files(), files) << "a request had to compile";
  }
  EXPECT_GT(falls, 0) << "more tokens never needed less, so M alone would have passed";
}

TEST_F(MockGpu, NormsAndQuantizersAreBuiltAheadToo) {
  const auto calls = [](auto&& on, Tensors t, int64_t m) {
    const auto rows = [&] { return t.dense(kBFloat16, {m, kN}); };
    on(rows(), rows(), rows(), rows(), t.quantized(Format::kNvfp4, {m, kN}));
  };
  KernelSet kernels(90);
  calls(
      [&](auto x, auto residual, auto out, auto total, auto q) {
        kernels.rms_norm(x, q);
        kernels.add_rms_norm(x, residual, out, total);
        kernels.quantize(x, q);
      },
      {Device::cpu()}, 8);
  kernels.build();
  const int64_t files = cached_files();
  for (const int64_t m : {1, 3, 200, 100000}) {
    calls(
        [](auto x, auto residual, auto out, auto total, auto q) {
          rms_norm(x, q);
          add_rms_norm(x, residual, out, total);
          quantize(x, q);
        },
        {Device::cuda(), true}, m);
  }
  EXPECT_STRNE(take_launches(), "");
  EXPECT_EQ(cached_files(), files);
  EXPECT_GT(rms_norm_backward_workspace_bytes(Tensors{Device::cuda()}.dense(kBFloat16, {512, kN})), 0);
}

TEST_F(MockGpu, SaysWhichDevicesAreSupported) {
  EXPECT_TRUE(is_supported(Device::cuda(0)));
  EXPECT_EQ(why_unsupported(Device::cuda(1)), "there is no cuda:1 among 1 GPUs");
  EXPECT_FALSE(is_supported(Device::cuda(-1)));
}

TEST_F(MockGpu, ACompilersFailureLeavesTheThreadsThatBuild) {
  Tensors none{Device::cpu()};
  KernelSet kernels(120);
  kCases[0].call(none, 8).add_to(kernels);
  EXPECT_NE(error_of([&] { kernels.build(3); }).find("cannot compile for sm_120"), std::string::npos);
}

TEST(Planning, TheCpuNeedsNoWorkspaceAndNoKernels) {
  KernelSet kernels(Device::cpu());
  for (const Case& each : kCases) {
    Tensors none{Device::cpu()};
    const Call call = each.call(none, 9);
    EXPECT_EQ(call.bytes() + call.most_bytes(), 0) << each.name;
    call.add_to(kernels);
    EXPECT_NE(error_of([&] { call.run(none.dense(kUint8, {0})); }).find("but no data"), std::string::npos);
  }
  kernels.build();
  EXPECT_TRUE(kernels.names().empty());
  EXPECT_TRUE(is_supported(Device::cpu()));
}

TEST(Planning, TensorsWithNoDataAreStillChecked) {
  Tensors t{Device::cpu()};
  const PackedWeight w = t.packed(Format::kNvfp4, {8, 64});
  const auto most = [&](const Dims& x, const Dims& out) {
    return error_of([&] { max_linear_workspace_bytes(t.dense(kFloat16, x), w, t.dense(kFloat16, out)); });
  };
  EXPECT_EQ(most({4, 32}, {4, 8}), "linear: x has K = 32 but w has K = 64");
  EXPECT_EQ(most({2, 4, 64}, {2, 4, 8}),
            "linear: x must have shape (M, K), where M is the most tokens, but is of rank 3");
  EXPECT_EQ(most({1 << 21, 64}, {1 << 21, 8}),
            "linear: a workspace is sized for at most 2^20 tokens, but x has 2097152");
  EXPECT_EQ(error_of([&] { KernelSet(90).linear(t.dense(kFloat16, {4, 32}), w, t.dense(kFloat16, {4, 8})); }),
            "linear: x has K = 32 but w has K = 64");
  EXPECT_EQ(error_of([&] { KernelSet(75).linear(t.dense(kFloat16, {4, 64}), w, t.dense(kFloat16, {4, 8})); }),
            "linear: no operator runs on such a GPU");
}

TEST_F(WithCache, TheFolderThatWasSetWins) {
  EXPECT_EQ(cache_folder(), folder);
  set_cache_folder("relative");
  EXPECT_EQ(cache_folder(), fs::current_path() / "relative");
  std::ofstream(folder) << "a file";
  EXPECT_NE(error_of([&] { set_cache_folder(folder); }).find("is not a folder"), std::string::npos);
  set_cache_folder({});
  EXPECT_NE(cache_folder(), fs::current_path() / "relative");
}

}  // namespace
}  // namespace falchion
