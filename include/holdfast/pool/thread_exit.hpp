// The driver hangs when a thread that has used a pool ends with unfinished work on its per-thread
// default stream. So such a thread waits for that stream first.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <vector>

#include <holdfast/driver/capture.hpp>
#include <holdfast/driver/context.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class thread_exit {
 public:
  /// The calling thread uses a pool of this context.
  static void expect(const driver::context& context) noexcept {
    if (latest_ != context) [[unlikely]] {
      add(context);
    }
  }

  ~thread_exit() {
    has_run_ = true;
    if (syscall(SYS_gettid) == getpid())
      return;  // the process ends, and must not wait for its kernels
    for (const driver::context& each : contexts_) {
      driver::guarded([&] {
        if (!each.alive()) return;
        const driver::scope active(each.get());
        if (!driver::is_eager(each.cuda(), CU_STREAM_PER_THREAD)) return;
        each.cuda().stream_synchronize.raw(CU_STREAM_PER_THREAD);  // nobody is left to tell
      });
    }
  }

 private:
  [[gnu::noinline]] static void add(const driver::context& context) noexcept {
    if (has_run_) return;
    thread_local thread_exit own;
    driver::guarded([&] {
      std::erase_if(own.contexts_, [&](const auto& each) { return each.get() == context.get(); });
      own.contexts_.push_back(context);
      latest_ = context;
    });
  }

  static inline constinit thread_local driver::context latest_;
  static inline constinit thread_local bool has_run_ = false;
  std::vector<driver::context> contexts_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
