// The state of the process that Falchion runs in: floating-point modes, forks and environment variables.
#pragma once

#include <cfenv>
#include <filesystem>
#include <shared_mutex>

namespace falchion::detail {

/// While it lives, this thread rounds to nearest and keeps subnormal numbers, such as E8M0's least scale. XLA's threads
/// and torch.set_flush_denormal flush them. Every way into the library has one, and so does every OpenMP task.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    fegetmode(&callers_);
    fesetmode(FE_DFL_MODE);
  }
  ~DefaultFloatMode() { fesetmode(&callers_); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  femode_t callers_{};
};

/// Whether this process came from fork() with no exec since, even if that was before the library loaded.
bool is_forked();

/// Other threads' forks wait while this is held. Hold it around a lock, ours or NVRTC's, that a child may need: the
/// child has no thread to release it.
[[nodiscard]] std::shared_lock<std::shared_timed_mutex> delay_forks();

/// The absolute path that an environment variable names, or an empty one if it is unset or empty. A leading ~ or ~user
/// is expanded as by a shell, which unit files and containers leave undone.
std::filesystem::path path_setting(const char* variable);

}  // namespace falchion::detail
