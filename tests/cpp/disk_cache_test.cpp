#include "cuda/runtime/disk_cache.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <iterator>

#include "error_of.hpp"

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

  void SetUp() override { EXPECT_FALSE(cache.keep("key", cubin)); }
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
  EXPECT_EQ(cache.keep("other", cubin), std::errc::is_a_directory);
  EXPECT_FALSE(cache.find("other"));
  EXPECT_EQ(std::distance(fs::directory_iterator(entry.parent_path()), {}), 2);
}

struct Compilers : Cache {
  DiskCache of(int major, int minor) const {
    return DiskCache::of(folder, {.identity = std::to_string(major) + "." + std::to_string(minor) + "-1000"});
  }
  std::string refusal(int newest_major) const {
    return error_of([&] { require_entry(folder, "key", newest_major); });
  }
};

TEST_F(Compilers, NeitherReadNorReplaceEachOthersEntries) {
  EXPECT_FALSE(of(12, 9).keep("key", {"older", ""}));
  EXPECT_FALSE(of(13, 0).find("key"));
  EXPECT_FALSE(of(13, 0).keep("key", {"newer", ""}));
  EXPECT_EQ(of(12, 9).find("key").value_or(Cubin{}).image, "older");
}

TEST_F(Compilers, WithNoneTheNewestWholeEntryThatTheDriverLoadsIsTaken) {
  EXPECT_FALSE(of(12, 9).keep("key", {"12.9", ""}));
  EXPECT_FALSE(of(12, 10).keep("key", {"12.10", ""}));
  EXPECT_FALSE(of(13, 0).keep("key", {"13.0", ""}));
  EXPECT_FALSE(of(13, 1).keep("other", {"13.1", ""}));
  EXPECT_EQ(require_entry(folder, "key", 13).image, "13.0");
  EXPECT_EQ(require_entry(folder, "key", 12).image, "12.10");
  fs::resize_file(of(13, 0).file_of("key"), 9);
  EXPECT_EQ(require_entry(folder, "key", 13).image, "12.10");
}

TEST_F(Compilers, WithNoneAMissSaysWhy) {
  const auto says = [&](int newest_major, const std::string& part) {
    EXPECT_NE(refusal(newest_major).find(part), std::string::npos) << refusal(newest_major);
  };
  says(13, "key is not in the cache folder '" + folder.string() + "': run `falchion precompile`");
  EXPECT_FALSE(of(13, 0).keep("key", cubin));
  says(12, "is from NVRTC 13, which this driver of CUDA 12 cannot load");
  fs::resize_file(of(13, 0).file_of("key"), 9);
  says(13, of(13, 0).file_of("key").string() + " is damaged");
  fs::remove_all(folder);
  says(13, "is not in the cache folder");
}

TEST(Digest, ReadsEveryByte) {
  using namespace std::string_literals;
  EXPECT_NE(digest("a\0b"s), digest("a\0c"s));
  EXPECT_NE(digest("a"), digest("a\0"s));
}

}  // namespace
}  // namespace falchion::detail::cuda
