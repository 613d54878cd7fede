#include "cuda/runtime/disk_cache.hpp"

#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <map>
#include <mutex>
#include <random>

#include "core/check.hpp"
#include "core/process.hpp"

namespace falchion::detail::cuda {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kMaxEntryBytes = 64 << 20;
constexpr std::string_view kCompilerPrefix = "nvrtc-";

/// The checksum covers the key, so an entry under another's name is damaged too.
std::string header_of(const std::string& key, const Cubin& cubin) {
  return concat(cubin.image.size(), ' ', digest(key), digest(cubin.image), digest(cubin.log));
}

/// The compilers' folders by major and minor version, the newest first.
auto compiler_folders(const fs::path& root) {
  std::multimap<std::pair<int, int>, fs::path, std::greater<>> folders;
  std::error_code error;
  for (const fs::path& folder : fs::directory_iterator(root, error)) {
    const std::string name = folder.filename();
    if (!name.starts_with(kCompilerPrefix)) continue;
    std::istringstream text(name.substr(kCompilerPrefix.size()));
    int major = 0;
    int minor = 0;
    if ((text >> major).ignore() >> minor) folders.emplace(std::pair(major, minor), folder);
  }
  return folders;
}

struct Chosen {
  std::mutex mutex;
  fs::path folder;
};

Chosen& chosen() {
  static Chosen instance;
  return instance;
}

}  // namespace

std::string digest(std::string_view bytes) {
  return concat(std::hex, std::setfill('0'), std::setw(16), std::hash<std::string_view>()(bytes));
}

void DiskCache::set_default_folder(const fs::path& folder) {
  const auto no_forks = delay_forks();
  const std::scoped_lock lock(chosen().mutex);
  chosen().folder = folder;
}

fs::path DiskCache::default_folder() {
  {
    const auto no_forks = delay_forks();
    const std::scoped_lock lock(chosen().mutex);
    if (!chosen().folder.empty()) return chosen().folder;
  }
  if (fs::path folder = path_setting("FALCHION_CACHE_DIR"); !folder.empty()) return folder;
  if (const fs::path caches = path_setting("XDG_CACHE_HOME"); !caches.empty()) return caches / "falchion";
  const fs::path home = path_setting("HOME");
  return home.empty() ? home : home / ".cache/falchion";
}

DiskCache DiskCache::of(const fs::path& root, const Compiler& compiler) {
  return DiskCache(root.empty() ? root : root / concat(kCompilerPrefix, compiler.identity));
}

std::optional<Cubin> DiskCache::find(const std::string& key) const {
  std::error_code error;
  const uintmax_t size = fs::file_size(folder_ / key, error);
  if (folder_.empty() || error || size > kMaxEntryBytes) return std::nullopt;
  std::string bytes(size, '\0');
  std::ifstream(folder_ / key, std::ios::binary).read(bytes.data(), std::streamsize(size));

  const size_t newline = bytes.find('\n');
  const size_t image_size = std::strtoull(bytes.c_str(), nullptr, 10);
  if (newline == std::string::npos || image_size >= bytes.size() - newline) return std::nullopt;
  Cubin cubin{bytes.substr(newline + 1, image_size), bytes.substr(newline + 1 + image_size)};
  if (bytes.compare(0, newline, header_of(key, cubin)) != 0) return std::nullopt;
  return cubin;
}

std::error_code DiskCache::keep(const std::string& key, const Cubin& cubin) const {
  return replace_file(folder_.empty() ? folder_ : folder_ / key,
                      concat(header_of(key, cubin), '\n', cubin.image, cubin.log));
}

Cubin require_entry(const fs::path& root, const std::string& key, int newest_major) {
  std::string cause = concat("the kernel ", key, " is not in the cache folder '", root.string(), "'");
  for (const auto& [version, folder] : compiler_folders(root)) {
    const std::string file = folder / key;
    std::error_code error;
    if (!fs::exists(file, error) && !error) continue;
    if (version.first > newest_major) {
      cause = concat("the kernel ", file, " is from NVRTC ", version.first, ", which this driver of CUDA ",
                     newest_major, " cannot load");
    } else if (auto cubin = DiskCache(folder).find(key)) {
      return std::move(*cubin);
    } else {
      cause = concat("the kernel ", file, " is damaged or cannot be read");
    }
  }
  fail_at_run_time("FALCHION_NO_COMPILE is 1, but ", cause, ": run `falchion precompile` for this model or layer and ",
                   "this GPU's --target, and point FALCHION_CACHE_DIR at its folder");
}

std::error_code replace_file(const fs::path& path, std::string_view bytes) {
  if (path.empty()) return make_error_code(std::errc::no_such_file_or_directory);
  std::error_code error;
  if (path.has_parent_path()) fs::create_directories(path.parent_path(), error);
  if (error) return error;
  // Process ids repeat across the machines and containers that share a folder, so the name is random.
  std::random_device random;
  const fs::path draft = concat(path.string(), '.', random(), '.', random(), ".tmp");
  std::ofstream file(draft, std::ios::binary);
  file << bytes;
  file.close();
  if (!file) error.assign(errno != 0 ? errno : EIO, std::generic_category());
  if (!error) fs::rename(draft, path, error);
  std::error_code ignored;
  fs::remove(draft, ignored);
  return error;
}

}  // namespace falchion::detail::cuda
