#include "cuda/ops/gemm/tuning.hpp"

#include <fstream>
#include <iomanip>

#include "core/check.hpp"
#include "core/process.hpp"
#include "cuda/runtime/disk_cache.hpp"

namespace falchion::detail::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTitle = "falchion tuning ";
constexpr int kVersion = 1;
constexpr uintmax_t kMaxBytes = 16 << 20;

/// Whether the text holds these fields and nothing else.
template <class... Fields>
bool parse(const std::string& text, Fields&&... fields) {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  return (stream >> ... >> std::forward<Fields>(fields)) && (stream >> std::ws).eof();
}

}  // namespace

fs::path Tuning::default_file() {
  if (fs::path given = path_setting("FALCHION_TUNING_FILE"); !given.empty()) return given;
  const fs::path folder = DiskCache::default_folder();
  return folder.empty() ? folder : folder / "tuning.txt";
}

Tuning::Tuning(fs::path file) : file_(std::move(file)) {
  std::error_code error;
  const uintmax_t bytes = fs::file_size(file_, error);
  if (error) return;
  const auto require = [&](bool holds, const auto&... cause) {
    if (!holds) fail_at_run_time("the tuning file ", file_, ' ', cause..., "; delete it, and only speed will change");
  };
  require(bytes <= kMaxBytes, "has ", bytes, " bytes, but the limit is ", kMaxBytes);

  std::ifstream lines(file_);
  require(lines.is_open(), "cannot be read");
  std::string line;
  std::getline(lines, line);
  int version = 0;
  const size_t title = line.find(kTitle);
  require(title != std::string::npos && parse(line.substr(title + kTitle.size()), version), "does not begin with '",
          kTitle, kVersion, "' in UTF-8");
  require(version == kVersion, "is of version ", version, ", but this release reads version ", kVersion);

  for (int number = 2; std::getline(lines, line); ++number) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    std::string gpu;
    std::string shape;
    int64_t tokens = 0;
    std::string plan;
    require(parse(line, std::quoted(gpu), std::quoted(shape), tokens, std::quoted(plan)),
            "has something other than a GPU, a shape, tokens and a plan on line ", number);
    plans_[{gpu, shape, tokens}] = plan;
  }
}

const std::string* Tuning::find(const std::string& gpu, const std::string& shape, int64_t tokens) const {
  const auto next = plans_.lower_bound({gpu, shape, tokens});
  if (next == plans_.end()) return nullptr;
  const auto& [its_gpu, its_shape, its_tokens] = next->first;
  return its_gpu == gpu && its_shape == shape && its_tokens - tokens <= tokens / 3 ? &next->second : nullptr;
}

void Tuning::record(const std::string& gpu, const std::string& shape, int64_t tokens, const std::string& plan) {
  plans_[{gpu, shape, tokens}] = plan;
  std::string text = concat(kTitle, kVersion, '\n');
  for (const auto& [key, name] : plans_) {
    const auto& [its_gpu, its_shape, its_tokens] = key;
    text += concat(std::quoted(its_gpu), ' ', std::quoted(its_shape), ' ', its_tokens, ' ', std::quoted(name), '\n');
  }
  if (const auto error = replace_file(file_, text)) {
    fail_at_run_time("the tuning file ", file_, " cannot be written: ", error.message());
  }
}

}  // namespace falchion::detail::cuda
