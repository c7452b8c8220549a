#pragma once

#include <algorithm>
#include <cstddef>

#include <holdfast/arena/usage.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// A loop whose holes keep shifting would map pages anew for ever, where growing once would serve
/// it for good. So such mapping is bounded for as long as the peak use stands still.
class remap_allowance {
 public:
  bool spend(const usage& used, std::size_t bytes, std::size_t most) noexcept {
    const std::size_t needed = std::max(used.peak(), used.used() + bytes);
    if (needed > needed_ + needed_ / 64) {
      needed_ = needed;
      spent_ = 0;
    }
    if (spent_ > most) return false;
    spent_ += bytes;
    return true;
  }

 private:
  std::size_t needed_ = 0;
  std::size_t spent_ = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
