// Keeps a host that runs far ahead of the GPU from filling the device with pending frees.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>

#include <holdfast/core/observer.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Note [Pacing]
/// Once an arena holds a generous amount more than was ever in use, and much of that is pending, a
/// request waits for a pending block instead of growing. The work might be waiting for this very
/// host thread, so the wait is short. Each one in which nothing finishes doubles the amount and the
/// time, and after a few of those the arena just grows. Thread-safe.
class pacing {
 public:
  static bool may_apply(std::size_t size, std::size_t peak_used, std::size_t reserved) noexcept {
    return reserved + size > peak_used + generous_for(size, peak_used) / 2;
  }

  /// Polls `found` for as long as is due. `excess` is what growth would reserve beyond the peak
  /// use, and `pending_bytes()` is what a wait could bring back.
  template <class PendingBytes, class Found>
  void wait(std::size_t size, std::size_t peak_used, std::size_t excess,
            const PendingBytes& pending_bytes, const Found& found) {
    const std::size_t generous = generous_for(size, peak_used);
    const std::size_t pending = pending_bytes();
    if (pending < generous / 2) vain_waits_ = 0;
    const int vain = vain_waits_;
    if (pending < generous / 2 || vain > most_doublings || excess <= generous << vain) return;

    const activity waiting("holdfast: wait for a stream");
    const auto deadline = clock::now() + first_wait * (1 << doublings_);
    for (unsigned microseconds = 4; pending_bytes() != 0;
         microseconds = std::min(2 * microseconds, 200U)) {
      if (found()) return void(vain_waits_ = 0);
      if (clock::now() > deadline) {
        vain_waits_ = vain + 1;
        doublings_ = std::clamp(vain + 1, doublings_.load(), most_doublings);
        return;
      }
      usleep(microseconds);
    }
  }

 private:
  using clock = std::chrono::steady_clock;

  static constexpr std::size_t least_generous = 512 << 20;
  static constexpr std::chrono::milliseconds first_wait{100};
  static constexpr int most_doublings = 3;

  static std::size_t generous_for(std::size_t size, std::size_t peak_used) noexcept {
    return std::max({least_generous, 2 * size, peak_used / 8});
  }

  std::atomic<int> vain_waits_{0};  // in a row
  std::atomic<int> doublings_{0};   // of the time, which stays as long as the slowest step needs
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
