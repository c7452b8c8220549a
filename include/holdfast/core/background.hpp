// A short-lived thread, for work that a driver callback may not do itself.
#pragma once

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>
#include <new>
#include <utility>

#include <holdfast/driver/api.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class background {
 public:
  using job = std::unique_ptr<std::function<void()>>;

  /// Runs and destroys `work` on a new thread. Once the process is exiting, the job is left undone
  /// and undestroyed, since the driver is about to go.
  static void run(job work) noexcept {
    [[maybe_unused]] static const int registered = std::atexit(wait_at_exit);
    std::function<void()>* const handed_over = work.release();
    ++running_;
    pthread_t thread{};
    if (!exiting_ && pthread_create(&thread, nullptr, main, handed_over) == 0) {
      pthread_detach(thread);
      return;
    }
    --running_;
    if (!exiting_) diagnose(severity::error, "holdfast: no thread to release a graph's memory");
  }

 private:
  static void* main(void* argument) {
    job work(static_cast<std::function<void()>*>(argument));
    driver::guarded(*work);
    work.reset();
    --running_;
    return nullptr;
  }

  // A job may be waiting for a stream that never finishes, so this wait is bounded.
  static void wait_at_exit() {
    exiting_ = true;
    for (int ms = 0; ms < 5000 && running_ > 0 && !driver::forked(); ++ms) usleep(1000);
  }

  static inline std::atomic<int> running_{0};
  static inline std::atomic<bool> exiting_{false};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
