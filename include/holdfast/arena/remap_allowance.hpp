#pragma once

#include <cstddef>

#include <holdfast/arena/usage.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// A loop whose holes keep shifting would map pages anew for ever, where growing once would serve
/// it for good. So such mapping is bounded until the peak use has risen by a quarter. A request
/// that sets a new peak would map pages in any case, and is free.
class remap_allowance {
 public:
  bool spend(const usage& used, std::size_t bytes, std::size_t most) noexcept {
    const std::size_t peak = used.peak();
    if (used.used() + bytes > peak) return true;
    if (peak > peak_ + peak_ / 4) {
      peak_ = peak;
      spent_ = 0;
    }
    if (spent_ > most) return false;
    spent_ += bytes;
    return true;
  }

 private:
  std::size_t peak_ = 0;
  std::size_t spent_ = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
