// Plans that `falchion tune` has measured to be the fastest. They change only speed.
//
// The file is text: "falchion tuning 1", then a line for each choice, with the GPU's name, the shape without its
// tokens, the tokens and the plan's name. Names are in double quotes. A plan that this release lacks is passed over.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <tuple>

namespace falchion::detail::cuda {

class Tuning {
 public:
  /// FALCHION_TUNING_FILE, or else tuning.txt in the kernel cache's folder.
  static std::filesystem::path default_file();

  /// A file that does not exist has no choices. Throws if it is damaged, over 16 MiB or of a later version.
  explicit Tuning(std::filesystem::path file);

  /// The choice for so many tokens, or else for the next number above if that is at most a third more. May be null.
  [[nodiscard]] const std::string* find(const std::string& gpu, const std::string& shape, int64_t tokens) const;

  /// Replaces the file as a whole, with this choice added.
  void record(const std::string& gpu, const std::string& shape, int64_t tokens, const std::string& plan);

 private:
  std::filesystem::path file_;
  std::map<std::tuple<std::string, std::string, int64_t>, std::string> plans_;
};

}  // namespace falchion::detail::cuda
