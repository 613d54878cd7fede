// Compiled kernels on disk, shared by threads and processes with no locks.
//
// An entry is one file, named after its key: a header with a checksum, the cubin, the log. It appears by a rename, so
// it is never seen half written, and a damaged one reads as a miss.
//
// Each compiler has a folder of its own within the user's, and keys do not depend on it. So compilers neither read nor
// replace each other's work, and a process with no compiler can still find it.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "cuda/runtime/nvrtc.hpp"

namespace falchion::detail::cuda {

/// The standard library's 64-bit hash, in hex. It guards against accidents, not against someone who can write to the
/// cache. Another standard library's may differ, and then finds no entry.
std::string digest(std::string_view bytes);

/// Whole or not at all. Returns the reason if not.
std::error_code replace_file(const std::filesystem::path& path, std::string_view bytes);

class DiskCache {
 public:
  /// With an empty path nothing is kept.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// The one that was set, or FALCHION_CACHE_DIR, or else falchion/ in the user's cache folder. It is absolute, or
  /// empty if there is none.
  static std::filesystem::path default_folder();
  static void set_default_folder(const std::filesystem::path& folder);

  /// One compiler's part of such a folder.
  static DiskCache of(const std::filesystem::path& root, const Compiler& compiler);

  [[nodiscard]] std::filesystem::path file_of(const std::string& key) const { return folder_ / key; }

  [[nodiscard]] std::optional<Cubin> find(const std::string& key) const;
  /// Returns the reason if it could not.
  std::error_code keep(const std::string& key, const Cubin& cubin) const;

 private:
  std::filesystem::path folder_;
};

/// The entry of the newest compiler up to that major version which left a whole one. If there is none, the error says
/// why, and what to do.
Cubin require_entry(const std::filesystem::path& root, const std::string& key, int newest_major);

}  // namespace falchion::detail::cuda
