// Decides when an arena has held idle pages for long enough to give them to a device that is short.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Memory is idle if a whole period has not needed it. A loop whose step is longer than that takes
/// back what was given away, and then the period grows until it covers the step. For one thread.
class idle_watch {
 public:
  /// Less than this is not worth a thread.
  static constexpr std::size_t least_idle = 64 << 20;

  /// `used` is the peak since the last tick. Gives the reserved bytes to keep, if the rest is idle.
  std::optional<std::size_t> tick(std::size_t used, std::size_t reserved) noexcept {
    if (regret_ticks_ > 0 && reserved >= regretted_at_) {
      period_ = std::min(4 * period_, longest_period);
      regret_ticks_ = 0;
    } else if (regret_ticks_ > 0) {
      --regret_ticks_;
      if (regret_ticks_ == 0) period_ = first_period;
    }
    needed_ = std::max(needed_, used + used / 8);
    if (++ticks_ < period_) return {};
    ticks_ = 0;
    const std::size_t keep = std::exchange(needed_, 0);
    return reserved >= keep + least_idle ? std::optional(keep) : std::nullopt;
  }

  void note_shrink(std::size_t before, std::size_t after) noexcept {
    if (after >= before) return;
    regretted_at_ = after + (before - after + 1) / 2;
    regret_ticks_ = longest_period;
  }

 private:
  static constexpr int first_period = 3;
  static constexpr int longest_period = 768;

  int period_ = first_period;
  int ticks_ = 0;
  std::size_t needed_ = 0;
  int regret_ticks_ = 0;  // for how much longer growth to `regretted_at_` counts as taking back
  std::size_t regretted_at_ = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
