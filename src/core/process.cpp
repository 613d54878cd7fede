#include "core/process.hpp"

#include <pthread.h>
#include <pwd.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <sstream>

namespace falchion::detail {
namespace {

/// Linux sets PF_FORKNOEXEC among the flags, which are the seventh field after the command's name.
bool kernel_says_forked() {
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string field;
  for (int index = 0; index < 7; ++index) fields >> field;
  return (std::strtoul(field.c_str(), nullptr, 10) & 0x40) != 0;
}

bool forked = kernel_says_forked();  // NOLINT(bugprone-throwing-static-initialization): only for want of memory
std::shared_timed_mutex fork_mutex;
thread_local bool holds_fork_mutex = false;

// The wait is bounded, since the work that delays a fork may itself wait for a lock that fork() holds.
void before_fork() { holds_fork_mutex = fork_mutex.try_lock_for(std::chrono::seconds(30)); }

void in_parent() {
  if (holds_fork_mutex) fork_mutex.unlock();
}

void in_child() {
  forked = true;
  std::construct_at(&fork_mutex);  // it belongs to a thread of the parent
}

[[maybe_unused]] const int registered = pthread_atfork(before_fork, in_parent, in_child);

/// Empty if there is no such user. With no name, it is this process's.
std::string home_of(const std::string& user) {
  if (const char* const home = std::getenv("HOME"); user.empty() && home && *home) return home;
  passwd entry{};
  passwd* found = nullptr;
  char text[4096];
  user.empty() ? getpwuid_r(getuid(), &entry, text, sizeof(text), &found)
               : getpwnam_r(user.c_str(), &entry, text, sizeof(text), &found);
  return found ? found->pw_dir : "";
}

}  // namespace

bool is_forked() { return forked; }

std::shared_lock<std::shared_timed_mutex> delay_forks() { return std::shared_lock(fork_mutex); }

std::filesystem::path path_setting(const char* variable) {
  const char* const value = std::getenv(variable);
  std::string path = value ? value : "";
  if (path.starts_with('~')) {
    const std::string prefix = path.substr(0, path.find('/'));
    if (const std::string home = home_of(prefix.substr(1)); !home.empty()) path.replace(0, prefix.size(), home);
  }
  std::error_code error;
  return path.empty() ? std::filesystem::path() : std::filesystem::absolute(path, error);
}

}  // namespace falchion::detail
