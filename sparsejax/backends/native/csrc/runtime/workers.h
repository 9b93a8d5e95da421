// A parallel loop on someone else's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

#include "runtime/arithmetic.h"

namespace sparsejax {

class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;
  // `worker` is below size(), and no two calls that run at once share it. A task must not throw.
  using Task = std::function<void(int64_t task, int64_t worker)>;

  Workers(int64_t threads, Schedule schedule)
      : threads_(std::max<int64_t>(threads, 1)), schedule_(std::move(schedule)) {}

  int64_t size() const { return threads_; }

  // The caller takes tasks too and waits only for those already running, so a busy pool cannot deadlock it.
  void run(int64_t tasks, const Task& task) const {
    auto loop = std::make_shared<Loop>();
    auto work = [loop, tasks, &task](int64_t worker) {
      int64_t finished = 0;
      for (int64_t next; (next = loop->next.fetch_add(1)) < tasks; ++finished) task(next, worker);
      std::lock_guard<std::mutex> lock(loop->mutex);
      loop->finished += finished;
      if (loop->finished == tasks) loop->done.notify_one();
    };
    // Every worker treats subnormal numbers as the caller does, or the bits would depend on who took a task.
    std::fenv_t callers;
    std::fegetenv(&callers);
    for (int64_t worker = 1; worker < std::min(threads_, tasks); ++worker) {
      schedule_([work, worker, callers] {
        std::fenv_t own;
        std::fegetenv(&own);
        std::fesetenv(&callers);
        work(worker);
        std::fesetenv(&own);
      });
    }
    work(0);
    std::unique_lock<std::mutex> lock(loop->mutex);
    loop->done.wait(lock, [&] { return loop->finished == tasks; });
  }

 private:
  struct Loop {
    std::atomic<int64_t> next{0};
    std::mutex mutex;
    std::condition_variable done;
    int64_t finished = 0;
  };

  int64_t threads_;
  Schedule schedule_;
};

}  // namespace sparsejax
