// A thread that ends with its work, for work that a driver callback may not do itself, or that may
// block.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <utility>

#include <holdfast/driver/api.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Runs one function on a thread of its own, on request. Make it with `new`, and never destroy it.
class background_task {
 public:
  explicit background_task(void (*work)()) noexcept : work_(work) {
    static const int registered = std::atexit(finish_all);
    static_cast<void>(registered);
    for (next_ = all_; !all_.compare_exchange_weak(next_, this);) {
    }
  }

  /// The function runs once more from its start, unless the process is exiting or has no thread to
  /// spare. It allocates nothing.
  void request() noexcept {
    const std::lock_guard lock(mutex_);
    is_due_ = !is_exiting_;
    if (is_running_ || !is_due_) return;
    pthread_t made{};
    is_running_ = pthread_create(&made, nullptr, main, this) == 0;
    if (is_running_) predecessor_ = std::exchange(thread_, made);
  }

  /// Whether it is idle, or becomes so within that time.
  bool finishes_within(std::chrono::milliseconds time) {
    std::unique_lock lock(mutex_);
    return finished_.wait_for(lock, time, [&] { return !is_running_; });
  }

  /// For the function itself. False, and at once, if the process is exiting.
  bool rest(std::chrono::milliseconds time) {
    std::unique_lock lock(mutex_);
    return !finished_.wait_for(lock, time, [] { return is_exiting_.load(); });
  }

 private:
  static void* main(void* argument) {
    background_task& self = *static_cast<background_task*>(argument);
    std::unique_lock lock(self.mutex_);
    join(self.predecessor_, lock);
    while (std::exchange(self.is_due_, false) && !is_exiting_) {
      lock.unlock();
      driver::guarded(self.work_);
      lock.lock();
    }
    self.is_running_ = false;
    self.finished_.notify_all();
    return nullptr;
  }

  // The driver is about to go. A task may be waiting for a stream that never finishes.
  static void finish_all() {
    if (driver::forked()) return;
    is_exiting_ = true;
    for (background_task* each = all_; each != nullptr; each = each->next_) {
      each->finished_.notify_all();
      each->finishes_within(std::chrono::seconds(5));
      // A library that is being unloaded must outlast the thread's last instruction.
      std::unique_lock lock(each->mutex_);
      if (!each->is_running_) join(each->thread_, lock);
    }
  }

  static void join(std::optional<pthread_t>& thread, std::unique_lock<std::mutex>& lock) {
    const std::optional<pthread_t> ending = std::exchange(thread, std::nullopt);
    lock.unlock();
    if (ending) pthread_join(*ending, nullptr);
    lock.lock();
  }

  static inline std::atomic<background_task*> all_{nullptr};
  static inline std::atomic<bool> is_exiting_{false};
  void (*const work_)();
  background_task* next_ = nullptr;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::optional<pthread_t> thread_;
  std::optional<pthread_t> predecessor_;
  bool is_running_ = false;
  bool is_due_ = false;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
