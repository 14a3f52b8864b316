// Runs one function on several threads, and divides work among them.
#pragma once

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <vector>

namespace devres::convolution {

// Calls `work()` on this thread and on up to `count - 1` others, and waits for all of them.
//
// torch's OpenMP threads are borrowed where the process shows them. They spin for milliseconds
// after each of torch's operations, so threads of our own would find the cores taken.
template <class F>
void run_on_threads(size_t count, bool borrow, F& work) {
  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  const auto call = [](void* given) { (*static_cast<F*>(given))(); };
  if (void* parallel = borrow ? dlsym(RTLD_DEFAULT, "GOMP_parallel") : nullptr)
    return reinterpret_cast<Parallel>(parallel)(call, &work, count, 0);

  const auto start = [](void* given) -> void* { return (*static_cast<F*>(given))(), nullptr; };
  std::vector<pthread_t> started;
  for (pthread_t thread; started.size() + 1 < count;) {
    if (pthread_create(&thread, nullptr, start, &work)) break;
    started.push_back(thread);
  }
  work();
  for (pthread_t thread : started) pthread_join(thread, nullptr);
}

// Shares out the parts of a sequence of stages, each of which needs the ones before it.
//
// Unlike a barrier, it waits only for parts that some thread has taken. So any number of threads
// may turn up, and the others do the work of one that comes late.
class Stages {
 public:
  explicit Stages(size_t threads) : threads_(threads) {}

  // Each thread goes through the same stages, with its own `start`, which begins at zero.
  template <class F>
  void share(size_t& start, size_t parts, F run) {
    const size_t end = start + parts;
    for (size_t first = taken_; first < end;) {
      // Long stretches first, for the caches; short ones last, to finish together.
      const size_t count = std::max<size_t>(1, (end - first) / (2 * threads_));
      if (!taken_.compare_exchange_weak(first, first + count)) continue;
      wait_until_done(start);
      for (size_t part = first; part < first + count; ++part) run(part - start);
      if ((done_ += count) == end) {
        std::lock_guard lock(mutex_);
        stage_ended_.notify_all();
      }
      first = taken_;
    }
    start = end;
  }

 private:
  // Spins for about as long as a part takes. Yielding instead would give whole time slices to
  // other processes.
  void wait_until_done(size_t parts) {
    using Clock = std::chrono::steady_clock;
    const auto is_done = [&] { return done_ >= parts; };
    if (is_done()) return;
    for (const auto limit = Clock::now() + std::chrono::microseconds(50); Clock::now() < limit;)
      if (is_done()) return;
    std::unique_lock lock(mutex_);
    stage_ended_.wait(lock, is_done);
  }

  std::mutex mutex_;
  std::condition_variable stage_ended_;
  const size_t threads_;
  std::atomic<size_t> taken_{0}, done_{0};
};

}  // namespace devres::convolution
