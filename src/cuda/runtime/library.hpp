// Shared libraries that load at run time, so that one binary works with and without them.
#pragma once

#include <dlfcn.h>

#include <optional>
#include <string>

#include "core/check.hpp"

namespace falchion::detail::cuda {

/// It stays loaded for the life of the process.
class Library {
 public:
  /// If it does not load, dlerror() says why.
  static std::optional<Library> open(const std::string& path) {
    void* const handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    return handle ? std::optional(Library(handle, path)) : std::nullopt;
  }

  template <class Function>
  void bind_if_present(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
  }

  template <class Function>
  void bind(Function*& function, const char* name) const {
    bind_if_present(function, name);
    if (!function) fail_at_run_time(path_, " has no ", name, ": it is another library, or a damaged one");
  }

 private:
  Library(void* handle, std::string path) : handle_(handle), path_(std::move(path)) {}

  void* handle_;
  std::string path_;
};

}  // namespace falchion::detail::cuda
