// Counts an arena's used bytes and their peak without a shared counter on the hot path.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>

#include <holdfast/arena/unreported_usage.hpp>
#include <holdfast/pending/pending_frees.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// With one stream the peak is exact. With more, it is off by at most what the others have not
/// reported. Whatever enters or leaves the pending frees counts as allocated or freed then, and is
/// subtracted here.
class alignas(64) usage {
 public:
  explicit usage(const pending_frees& pending) noexcept : pending_(pending) {}

  void report(unreported_usage& change) noexcept {
    const std::ptrdiff_t before = total_.fetch_add(change.net, std::memory_order_relaxed);
    const std::size_t reached = less_pending(before + change.highest);
    raise(peak_, reached);
    raise(recent_peak_, reached);
    change = {.reported = change.reported + change.net};
  }

  void allocated(std::size_t bytes) noexcept {
    unreported_usage once;
    once.allocated(bytes);
    report(once);
  }

  void freed(std::size_t bytes) noexcept {
    total_.fetch_sub(static_cast<std::ptrdiff_t>(bytes), std::memory_order_relaxed);
  }

  std::size_t used() const noexcept {
    return pending_.subtract_from(
        [&] { return static_cast<std::size_t>(std::max<std::ptrdiff_t>(total_, 0)); });
  }
  std::size_t peak() const noexcept { return peak_.load(std::memory_order_relaxed); }
  void reset_peak() noexcept { peak_ = used(); }
  /// The peak since the last such call.
  std::size_t take_recent_peak() noexcept { return std::max(recent_peak_.exchange(0), used()); }

 private:
  static void raise(std::atomic<std::size_t>& peak, std::size_t reached) noexcept {
    std::size_t known = peak.load(std::memory_order_relaxed);
    while (reached > known &&
           !peak.compare_exchange_weak(known, reached, std::memory_order_relaxed)) {
    }
  }

  std::size_t less_pending(std::ptrdiff_t bytes) const noexcept {
    bytes -= static_cast<std::ptrdiff_t>(pending_.bytes());
    return bytes > 0 ? static_cast<std::size_t>(bytes) : 0;
  }

  const pending_frees& pending_;
  std::atomic<std::ptrdiff_t> total_{0};
  std::atomic<std::size_t> peak_{0};
  std::atomic<std::size_t> recent_peak_{0};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
