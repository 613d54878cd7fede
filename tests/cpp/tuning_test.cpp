#include "cuda/ops/gemm/tuning.hpp"

#include <gtest/gtest.h>

#include <fstream>

#include "error_of.hpp"

namespace falchion::detail::cuda {
namespace {

class TuningFile : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::remove_all(folder); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  void write(const std::string& text) const {
    std::filesystem::create_directories(folder);
    std::ofstream(file, std::ios::binary) << text;
  }
  [[nodiscard]] std::string plan_for(int64_t tokens, const std::string& gpu = "H100") const {
    const Tuning tuning(file);
    const std::string* const plan = tuning.find(gpu, "layer", tokens);
    return plan ? *plan : "none";
  }
  [[nodiscard]] bool refuses(const std::string& text, const std::string& cause) const {
    write(text);
    const std::string error = error_of([&] { return plan_for(1); });
    return error.find(file.string()) != std::string::npos && error.find(cause) != std::string::npos;
  }

  std::filesystem::path folder =
      std::filesystem::path(testing::TempDir()) / testing::UnitTest::GetInstance()->current_test_info()->name();
  std::filesystem::path file = folder / "tuning.txt";
};

TEST_F(TuningFile, MayBeAbsent) { EXPECT_EQ(plan_for(16), "none"); }

TEST_F(TuningFile, KeepsChoicesForTheirGpuAndNearTheirTokens) {
  Tuning(file).record("H100", "layer", 64, "first");
  Tuning(file).record("H100", "layer", 16, "second");
  Tuning(file).record("a \"GPU\"", "layer", 64, "third");
  Tuning(file).record("H100", "layer", 64, "fourth");
  EXPECT_EQ(plan_for(16), "second");
  EXPECT_EQ(plan_for(47), "none");
  EXPECT_EQ(plan_for(48), "fourth");
  EXPECT_EQ(plan_for(65), "none");
  EXPECT_EQ(plan_for(64, "a \"GPU\""), "third");
  EXPECT_EQ(plan_for(64, "H200"), "none");
}

TEST_F(TuningFile, OfVersionOneOpensAsAnEditorSavesIt) {
  write("\uFEFFfalchion tuning 1\r\n\r\n\"H100\" \"layer\" 8 \"a plan\"\r\n\"H100\" \"layer\" 9 \"another\"");
  EXPECT_EQ(plan_for(8), "a plan");
  EXPECT_EQ(plan_for(9), "another");
}

TEST_F(TuningFile, ThatIsDamagedNamesTheCause) {
  EXPECT_TRUE(refuses("", "does not begin with 'falchion tuning 1'"));
  EXPECT_TRUE(refuses("falchion tuning 2\n", "is of version 2"));
  EXPECT_TRUE(refuses("falchion tuning 1\n\n\"H100\" \"layer\" many \"a plan\"\n", "on line 3"));
  EXPECT_TRUE(refuses("falchion tuning 1\n\"H100\" \"layer\" 8 \"cut sh", "on line 2"));
  EXPECT_TRUE(refuses(std::string((16 << 20) + 1, ' '), "the limit is"));
}

TEST_F(TuningFile, ThatCannotBeWrittenSaysSo) {
  write("");
  EXPECT_TRUE(error_of([&] {
                Tuning(file / "inside").record("H100", "layer", 1, "plan");
              }).ends_with("be written: Not a directory"));
}

}  // namespace
}  // namespace falchion::detail::cuda
