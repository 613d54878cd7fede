#include "cuda/runtime/nvrtc.hpp"

#include <cstdlib>
#include <filesystem>
#include <limits>
#include <memory>
#include <mutex>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/embedded.hpp"
#include "cuda/runtime/library.hpp"

namespace falchion::detail::cuda {
namespace {

using Program = struct OpaqueProgram*;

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

  explicit Nvrtc(const Library& library) {
    library.bind(create, "nvrtcCreateProgram");
    library.bind(destroy, "nvrtcDestroyProgram");
    library.bind(compile, "nvrtcCompileProgram");
    library.bind(log_size, "nvrtcGetProgramLogSize");
    library.bind(log, "nvrtcGetProgramLog");
    library.bind(cubin_size, "nvrtcGetCUBINSize");
    library.bind(cubin, "nvrtcGetCUBIN");
    library.bind(describe, "nvrtcGetErrorString");

    int (*version)(int*, int*) = nullptr;
    library.bind(version, "nvrtcVersion");
    version(&compiler.major, &compiler.minor);
    Dl_info file{};
    dladdr(reinterpret_cast<void*>(version), &file);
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
      if (const char* root = std::getenv(variable)) paths.push_back(concat(root, "/lib64/", name));
    }
    paths.emplace_back(name);
    paths.push_back(concat("/usr/local/cuda/lib64/", name));
  }
  return paths;
}

Nvrtc load() {
  if (const char* path = std::getenv("FALCHION_NVRTC"); path && *path) {
    if (const auto library = Library::open(path)) return Nvrtc(*library);
    fail_at_run_time("FALCHION_NVRTC is '", path, "', which does not load: ", dlerror());
  }
  const int newest = newest_loadable_major();
  for (const std::string& path : candidates()) {
    const auto library = Library::open(path);
    if (!library) continue;
    Nvrtc found(*library);
    if (found.compiler.major <= newest) return found;
  }
  fail_at_run_time("no NVRTC was found that this driver can use: run `pip install nvidia-cuda-nvrtc",
                   newest == 12 ? "-cu12" : "", "`, or set FALCHION_NVRTC to the path of libnvrtc.so");
}

const Nvrtc& nvrtc() {
  if (compiling_is_forbidden()) fail_at_run_time("FALCHION_NO_COMPILE is 1, so NVRTC may not be used");
  static const Nvrtc loaded = load();
  return loaded;
}

}  // namespace

void suggest_compilers(std::vector<std::string> paths) {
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

const Compiler& compiler() { return nvrtc().compiler; }

Cubin run_compiler(const std::string& source, std::span<const std::string> options) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const EmbeddedFile& file : embedded_files()) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  std::vector<const char*> flags;
  for (const std::string& option : options) flags.push_back(option.c_str());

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
