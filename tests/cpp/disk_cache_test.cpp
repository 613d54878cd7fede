#include "cuda/runtime/disk_cache.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <iterator>

namespace falchion::detail::cuda {
namespace {

namespace fs = std::filesystem;

struct Cache : testing::Test {
  fs::path folder = fs::temp_directory_path() / ("falchion-test-" + std::to_string(getpid()));
  DiskCache cache{folder / "nested"};
  fs::path entry = folder / "nested" / "key";
  Cubin cubin{std::string("\x7F"
                          "ELF\n\0\r\nimage",
                          13),
              "a log\n"};

  void SetUp() override { cache.keep("key", cubin); }
  void TearDown() override { fs::remove_all(folder); }
};

TEST_F(Cache, ReturnsWhatWasKeptAndLeavesOneFile) {
  const Cubin found = cache.find("key").value_or(Cubin{});
  EXPECT_EQ(found.image, cubin.image);
  EXPECT_EQ(found.log, cubin.log);
  EXPECT_FALSE(cache.find("other"));
  EXPECT_EQ(std::distance(fs::directory_iterator(entry.parent_path()), {}), 1);
}

TEST_F(Cache, EveryTruncationAndEveryFlippedBitIsAMiss) {
  std::ifstream file(entry, std::ios::binary);
  const std::string whole(std::istreambuf_iterator<char>(file), {});
  const auto is_found = [&](const std::string& bytes) {
    std::ofstream(entry, std::ios::binary) << bytes;
    return cache.find("key").has_value();
  };
  for (size_t i = 0; i < whole.size(); ++i) {
    EXPECT_FALSE(is_found(whole.substr(0, i))) << i;
    for (int bit = 0; bit < 8; ++bit) {
      std::string damaged = whole;
      damaged[i] = char(damaged[i] ^ 1 << bit);
      EXPECT_FALSE(is_found(damaged)) << i;
    }
  }
  EXPECT_FALSE(is_found(whole + "more"));
  EXPECT_TRUE(is_found(whole));
}

TEST_F(Cache, AnEntryUnderAnotherNameIsAMiss) {
  fs::copy(entry, entry.parent_path() / "other");
  EXPECT_FALSE(cache.find("other"));
}

TEST_F(Cache, AFolderInAnEntrysPlaceCostsNothingButTime) {
  fs::create_directories(entry.parent_path() / "other" / "inside");
  cache.keep("other", cubin);
  EXPECT_FALSE(cache.find("other"));
  EXPECT_EQ(std::distance(fs::directory_iterator(entry.parent_path()), {}), 2);
}

TEST(Digest, TellsApartHowBytesWereCut) {
  EXPECT_NE(Digest().add("ab").add("c").hex(), Digest().add("a").add("bc").hex());
  EXPECT_EQ(Digest().add("ab").hex(), Digest().add("ab").hex());
}

}  // namespace
}  // namespace falchion::detail::cuda
