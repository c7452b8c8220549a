#pragma once

#include <bit>
#include <cstddef>

#include <holdfast/placement/range.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Small sizes are rounded: to 256 bytes up to 4 KiB, then to one of eight steps a doubling.
struct size_class {
  static constexpr unsigned count = 48;

  static constexpr unsigned of(std::size_t bytes) noexcept {
    const auto units = static_cast<unsigned>((bytes - 1) / placement::unit);
    const auto shift = static_cast<unsigned>(28 - std::countl_zero(units | 15));
    return 8 * shift + (units >> shift);
  }

  static constexpr std::size_t size(unsigned index) noexcept {
    const unsigned shift = index < 16 ? 0 : index / 8 - 1;
    return (std::size_t{index - 8 * shift + 1} << shift) * placement::unit;
  }

  /// Larger sizes are rounded to 256 bytes. Without a branch: which kind comes next is a coin toss.
  static constexpr std::size_t round(std::size_t bytes) noexcept {
    const int shift = 60 - std::countl_zero(((bytes - 1) / placement::unit) | 15);
    const std::size_t step = placement::unit << (shift & -int{shift <= 4});
    return ((bytes - 1) | (step - 1)) + 1;
  }

  static constexpr std::size_t round(std::size_t bytes, bool wide) noexcept {
    return round(wide ? placement::round_up(bytes, placement::wide_unit) : bytes);
  }
};
static_assert(size_class::of(placement::largest_small_block) == size_class::count - 1);

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
