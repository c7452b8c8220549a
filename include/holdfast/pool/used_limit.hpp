#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>

#include <holdfast/core/statistics.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Keeps a pool's blocks within its limit. The driver's own maximum is rounded up, and managed
/// pools have none. Without a limit nothing is counted.
class used_limit {
 public:
  explicit used_limit(std::size_t limit) noexcept : limit_(limit) {}

  std::size_t charged() const noexcept { return charged_; }

  bool charge(std::size_t size) noexcept {
    if (limit_ == unlimited) return true;
    std::size_t before = charged_;
    do {
      if (size > limit_ - before) return false;
    } while (!charged_.compare_exchange_weak(before, before + size));
    return true;
  }

  /// A shared pool's block may have been charged elsewhere, so the count stops at zero.
  void refund(std::size_t size) noexcept {
    std::size_t before = charged_;
    while (before != 0 &&
           !charged_.compare_exchange_weak(before, before - std::min(before, size))) {
    }
  }

 private:
  const std::size_t limit_;
  std::atomic<std::size_t> charged_{0};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
