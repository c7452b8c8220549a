#pragma once

#include <sched.h>

#include <atomic>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// One atomic instruction where std::mutex takes two. Yields, so that a holder that is descheduled
/// or inside the driver can go on.
class spin_lock {
 public:
  void lock() noexcept {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      contend();
    }
  }

  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void contend() noexcept {
    // Backing off lets the holder take the lock again while the data is still in its cache.
    unsigned delay = 4;
    do {
      if (delay > 1024) {
        sched_yield();
      } else {
        for (unsigned i = 0; i < delay; ++i) pause();
        delay *= 2;
      }
    } while (held_.load(std::memory_order_relaxed) ||
             held_.exchange(true, std::memory_order_acquire));
  }

  static void pause() noexcept {
#if defined(__x86_64__)
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  std::atomic<bool> held_{false};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
