#include "cuda/runtime/nvrtc.hpp"

#include <algorithm>
#include <clocale>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <limits>
#include <memory>
#include <mutex>
#include <tuple>

#include "core/process.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/embedded.hpp"
#include "cuda/runtime/library.hpp"

namespace falchion::detail::cuda {
namespace {

using Program = struct OpaqueProgram*;

/// 12.3 has no wgmma of signed by unsigned bytes, and earlier ones no __builtin_bit_cast either.
constexpr std::pair kOldestVersion = {12, 4};

/// Held around every use of NVRTC, which has locks of its own, folds constants in the thread's floating-point mode,
/// and in release 12.4 leaves the thread in the C locale.
class Isolation {
 public:
  Isolation() = default;
  ~Isolation() { uselocale(locale_); }
  Isolation(const Isolation&) = delete;
  Isolation& operator=(const Isolation&) = delete;

 private:
  std::shared_lock<std::shared_timed_mutex> no_forks_ = delay_forks();
  DefaultFloatMode mode_;
  locale_t locale_ = uselocale(nullptr);
};

std::pair<int, int> version_of(const Library& library) {
  int (*get)(int*, int*) = nullptr;
  library.bind(get, "nvrtcVersion");
  std::pair<int, int> version;
  get(&version.first, &version.second);
  return version;
}

struct Nvrtc {
  Compiler compiler{};
  int (*create)(Program*, const char*, const char*, int, const char* const*, const char* const*) = nullptr;
  int (*destroy)(Program*) = nullptr;
  int (*compile)(Program, int, const char* const*) = nullptr;
  int (*log_size)(Program, size_t*) = nullptr;
  int (*log)(Program, char*) = nullptr;
  int (*cubin_size)(Program, size_t*) = nullptr;
  int (*cubin)(Program, char*) = nullptr;
  const char* (*describe)(int) = nullptr;
  int (*target_count)(int*) = nullptr;
  int (*targets)(int*) = nullptr;

  explicit Nvrtc(const Library& library) {
    library.bind(create, "nvrtcCreateProgram");
    library.bind(destroy, "nvrtcDestroyProgram");
    library.bind(compile, "nvrtcCompileProgram");
    library.bind(log_size, "nvrtcGetProgramLogSize");
    library.bind(log, "nvrtcGetProgramLog");
    library.bind(cubin_size, "nvrtcGetCUBINSize");
    library.bind(cubin, "nvrtcGetCUBIN");
    library.bind(describe, "nvrtcGetErrorString");
    library.bind(target_count, "nvrtcGetNumSupportedArchs");
    library.bind(targets, "nvrtcGetSupportedArchs");

    std::tie(compiler.major, compiler.minor) = version_of(library);
    Dl_info file{};
    dladdr(reinterpret_cast<void*>(compile), &file);
    compiler.path = file.dli_fname;
    std::error_code ignored;
    compiler.identity =
        concat(compiler.major, '.', compiler.minor, '-', std::filesystem::file_size(compiler.path, ignored));

    // NVRTC opens this companion by name, which finds it outside the loader's path only if it is already loaded.
    const auto builtins = concat("libnvrtc-builtins.so.", compiler.major, '.', compiler.minor);
    Library::open(std::filesystem::path(compiler.path).replace_filename(builtins));
  }

  void check(int result) const {
    if (result != 0) fail_at_run_time("NVRTC failed: ", describe(result));
  }
};

struct Suggestions {
  std::mutex mutex;
  std::vector<std::string> paths;
};

Suggestions& suggestions() {
  static Suggestions instance;
  return instance;
}

std::vector<std::string> candidates() {
  const std::scoped_lock lock(suggestions().mutex);
  std::vector<std::string> paths = suggestions().paths;
  for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
    for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
      if (const auto root = path_setting(variable); !root.empty()) paths.push_back(root / "lib64" / name);
    }
    paths.emplace_back(name);
    paths.push_back(concat("/usr/local/cuda/lib64/", name));
  }
  return paths;
}

std::string how_to_install() {
  return concat("run `pip install -U nvidia-cuda-nvrtc", newest_loadable_major() == 12 ? "-cu12" : "",
                "`, or set FALCHION_NVRTC to the path of a suitable libnvrtc.so");
}

/// Why this NVRTC will not do, to follow its path.
std::optional<std::string> obstacle(const Library& library) {
  const auto [major, minor] = version_of(library);
  const std::string is = concat(" is NVRTC ", major, '.', minor);
  if (std::pair(major, minor) < kOldestVersion) {
    return concat(is, ", but Falchion needs ", kOldestVersion.first, '.', kOldestVersion.second, " or later");
  }
  if (const int newest = newest_loadable_major(); major > newest) {
    return concat(is, ", which needs a driver for CUDA ", major, ", but this one is for CUDA ", newest);
  }
  return std::nullopt;
}

Nvrtc load() {
  if (std::filesystem::path path = path_setting("FALCHION_NVRTC"); !path.empty()) {
    // A bare name that is no file here is the loader's to find.
    const char* const given = std::getenv("FALCHION_NVRTC");
    if (std::error_code error; !std::strchr(given, '/') && !std::filesystem::exists(path, error)) path = given;
    const auto library = Library::open(path);
    const auto reason = library ? obstacle(*library) : concat(" does not load (", dlerror(), ')');
    if (!reason) return Nvrtc(*library);
    fail_at_run_time("FALCHION_NVRTC is '", path.string(), "', which", *reason,
                     ": unset it, or point it at a suitable libnvrtc.so");
  }
  std::string passed_over;
  for (const std::string& path : candidates()) {
    const auto library = Library::open(path);
    if (!library) continue;
    const auto reason = obstacle(*library);
    if (!reason) return Nvrtc(*library);
    if (passed_over.empty()) passed_over = concat(" that Falchion can use (", path, *reason, ')');
  }
  fail_at_run_time("no NVRTC was found", passed_over, ": ", how_to_install());
}

/// NVRTC's own complaint names neither the target nor the ones that it knows.
void require_target(const Nvrtc& api, int sm) {
  int count = 0;
  api.check(api.target_count(&count));
  std::vector<int> known(count);
  api.check(api.targets(known.data()));
  if (std::ranges::find(known, sm) != known.end()) return;
  std::string list;
  for (const int target : known) list += concat(list.empty() ? "sm_" : ", ", target);
  fail_at_run_time("NVRTC ", api.compiler.major, '.', api.compiler.minor, " at ", api.compiler.path,
                   " cannot compile for sm_", sm, ", only for ", list, ": ", how_to_install());
}

const Nvrtc& nvrtc() {
  if (compiling_is_forbidden()) fail_at_run_time("FALCHION_NO_COMPILE is 1, so NVRTC may not be used");
  static const Nvrtc loaded = load();
  return loaded;
}

}  // namespace

void suggest_compilers(std::vector<std::string> paths) {
  const auto no_forks = delay_forks();
  const std::scoped_lock lock(suggestions().mutex);
  suggestions().paths = std::move(paths);
}

bool compiling_is_forbidden() {
  const char* const setting = std::getenv("FALCHION_NO_COMPILE");
  const std::string_view value = setting && *setting ? setting : "0";
  if (value != "0" && value != "1") fail_at_run_time("FALCHION_NO_COMPILE must be 0 or 1, but is '", value, "'");
  return value == "1";
}

int newest_loadable_major() {
  try {
    return driver().version / 1000;
  } catch (const Error&) {
    return std::numeric_limits<int>::max();
  }
}

const Compiler& compiler() {
  const Isolation isolation;
  return nvrtc().compiler;
}

void require_compiler_for(int sm) {
  const Isolation isolation;
  require_target(nvrtc(), sm);
}

Cubin run_compiler(const std::string& source, std::span<const std::string> options) {
  const Isolation isolation;
  const Nvrtc& api = nvrtc();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const EmbeddedFile& file : embedded_files()) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  std::vector<const char*> flags;
  for (const std::string& option : options) {
    constexpr std::string_view kTarget = "-arch=sm_";
    if (option.starts_with(kTarget)) require_target(api, std::stoi(option.substr(kTarget.size())));
    flags.push_back(option.c_str());
  }

  Program program = nullptr;
  api.check(api.create(&program, source.c_str(), "kernel.cu", int(names.size()), texts.data(), names.data()));
  const std::unique_ptr<Program, int (*)(Program*)> owner(&program, api.destroy);
  const auto fetch = [&](auto get_size, auto get) {
    size_t size = 0;
    api.check(get_size(program, &size));
    std::string bytes(size, '\0');
    api.check(get(program, bytes.data()));
    return bytes;
  };

  const int result = api.compile(program, int(flags.size()), flags.data());
  std::string log = fetch(api.log_size, api.log);
  std::erase(log, '\0');
  if (result != 0) fail_at_run_time(api.compiler.path, " failed with ", api.describe(result), ":\n", log, "\n", source);
  return {fetch(api.cubin_size, api.cubin), log};
}

}  // namespace falchion::detail::cuda
