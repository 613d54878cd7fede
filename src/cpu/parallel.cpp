// Tasks run on OpenMP's threads, which PyTorch shares and which spin, so that work starts within a microsecond. But a
// parallel region ends only once every thread has come through it, and where another job has the cores that takes a
// time slice of the scheduler. So a caller that keeps waiting turns for a while to threads that sleep between jobs, and
// that no job waits for unless they have taken a task.
#include "cpu/parallel.hpp"

#include <semaphore.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>

#include "core/process.hpp"

// clang-tidy comes without <omp.h>.
extern "C" int omp_get_max_threads();
extern "C" int omp_get_thread_num();

namespace falchion::detail::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// Unlike std::counting_semaphore, it neither spins nor yields before it sleeps.
class Semaphore {
 public:
  Semaphore() { sem_init(&semaphore_, 0, 0); }
  ~Semaphore() { sem_destroy(&semaphore_); }
  Semaphore(const Semaphore&) = delete;
  Semaphore& operator=(const Semaphore&) = delete;

  void raise_to(int target) {
    int value = 0;
    for (sem_getvalue(&semaphore_, &value); value < target; ++value) sem_post(&semaphore_);
  }
  void acquire() {
    while (sem_wait(&semaphore_) != 0) continue;  // a signal came
  }

 private:
  sem_t semaphore_{};
};

/// Tasks that any thread may take. One that comes after the last was taken touches nothing of the caller's.
class Job {
 public:
  Job(int64_t count, const std::function<void(int64_t)>& task) : task_(task), count_(count), unfinished_(count) {}

  /// Takes one of `shares` of the remaining tasks at a time, or a single task. Neighbouring tasks read neighbouring
  /// memory, and the last to be taken are short. Returns how many this thread ran.
  int64_t work(int64_t shares = INT64_MAX) {
    const DefaultFloatMode mode;
    int64_t ran = 0;
    for (int64_t first = next_; first < count_;) {
      const int64_t end = first + greater((count_ - first) / shares, 1);
      if (!next_.compare_exchange_weak(first, end)) continue;
      ran += end - first;
      for (; first < end; ++first) run(first);
    }
    if (ran > 0 && unfinished_.fetch_sub(ran) == ran) finished_.raise_to(1);
    return ran;
  }

  /// The last tasks usually end soon, and a thread that sleeps may not get its core back at once.
  void finish() {
    for (const auto end = Clock::now() + 200us; unfinished_ != 0 && Clock::now() < end;) continue;
    if (unfinished_ != 0) finished_.acquire();
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void run(int64_t index) {
    try {
      task_(index);
    } catch (...) {  // an exception may not leave an OpenMP region, or a thread
      if (!failed_.test_and_set()) failure_ = std::current_exception();
    }
  }

  const std::function<void(int64_t)>& task_;
  int64_t count_;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> unfinished_;
  Semaphore finished_;
  std::atomic_flag failed_;
  std::exception_ptr failure_;
};

/// The threads that sleep between one caller's jobs. They end when it does.
class Helpers {
 public:
  Helpers() = default;
  ~Helpers() {
    board_->closed = true;
    board_->calls.raise_to(started_);
  }
  Helpers(const Helpers&) = delete;
  Helpers& operator=(const Helpers&) = delete;

  /// A fork leaves the threads behind.
  [[nodiscard]] bool are_in_this_process() const { return process_ == getpid(); }

  void offer(std::shared_ptr<Job> job, int helpers) {
    try {
      for (; started_ < helpers; ++started_) std::thread([board = board_] { board->serve(); }).detach();
    } catch (const std::system_error&) {
      helpers = started_;
    }
    {
      const std::scoped_lock lock(board_->mutex);
      board_->job.swap(job);
    }
    board_->calls.raise_to(helpers);
  }

 private:
  struct Board {
    Semaphore calls;
    std::atomic<bool> closed = false;
    std::mutex mutex;
    std::shared_ptr<Job> job;

    std::shared_ptr<Job> latest() {
      const std::scoped_lock lock(mutex);
      return job;
    }
    void serve() {
      for (calls.acquire(); !closed; calls.acquire()) latest()->work();
    }
  };

  std::shared_ptr<Board> board_ = std::make_shared<Board>();
  int started_ = 0;
  pid_t process_ = getpid();
};

/// Tells from a caller's waits in OpenMP whether the cores are crowded.
class Crowding {
 public:
  [[nodiscard]] bool is_crowded() const { return Clock::now() < until_; }

  /// Work forgives half its length in waiting, and no single wait decides.
  void record(Clock::duration worked, Clock::duration waited) {
    lost_ = std::max(lost_ + std::min(waited - worked / 2, kPatience / 3), Clock::duration::zero());
    if (lost_ <= kPatience) return;
    lost_ = {};
    until_ = Clock::now() + kRespite;
  }

 private:
  static constexpr Clock::duration kPatience = 9ms;
  static constexpr Clock::duration kRespite = 1s;

  Clock::duration lost_{};
  Clock::time_point until_;
};

void run_with_openmp(Job& job, int threads, Crowding& crowding) {
  const int shares = 2 * threads;
  const auto start = Clock::now();
  Clock::duration worked{};
  int64_t ran = 0;
#pragma omp parallel num_threads(threads)
  if (omp_get_thread_num() == 0) {
    const auto begun = Clock::now();
    ran = job.work(shares);
    worked = Clock::now() - begun;
  } else {
    job.work(shares);
  }
  // Waiting for as long as a task takes is no sign of anything.
  crowding.record(worked, Clock::now() - start - worked - worked / greater(ran, 1));
}

void run_with_helpers(const std::shared_ptr<Job>& job, int threads) {
  thread_local std::optional<Helpers> helpers;
  if (!helpers || !helpers->are_in_this_process()) helpers.emplace();
  helpers->offer(job, threads - 1);
  job->work();
}

}  // namespace

void run_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  const int threads = count > 1 ? omp_get_max_threads() : 1;
  if (threads == 1) {
    const DefaultFloatMode mode;
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  thread_local Crowding crowding;
  const auto job = std::make_shared<Job>(count, task);
  // In a forked child libgomp would wait for its pool, whose threads stayed in the parent.
  if (is_forked() || crowding.is_crowded()) {
    run_with_helpers(job, int(lesser(count, threads)));
  } else {
    run_with_openmp(*job, threads, crowding);
  }
  job->finish();
}

}  // namespace falchion::detail::cpu
