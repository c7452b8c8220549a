// Two-level segregated fit: a list head for each band of sizes, and bitmaps of the non-empty ones.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <holdfast/placement/range.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::placement {

using node_id = std::uint32_t;
inline constexpr node_id no_node = 0;

class size_index {
 public:
  static constexpr unsigned bands_per_level = 32;  // a band spans 3% of its size
  static constexpr unsigned levels = 38;           // ranges below 1 PiB
  static constexpr unsigned no_band = bands_per_level * levels;

  static constexpr unsigned band_of(std::size_t size) noexcept {
    const std::size_t units = size / unit;
    const auto shift = static_cast<unsigned>(58 - std::countl_zero(units | bands_per_level));
    return shift * bands_per_level + static_cast<unsigned>(units >> shift);
  }

  node_id head(unsigned band) const noexcept { return heads_[band]; }

  void set_head(unsigned band, node_id node) noexcept {
    const unsigned level = band / bands_per_level;
    heads_[band] = node;
    set_bit(bands_[level], band % bands_per_level, node != no_node);
    set_bit(levels_, level, bands_[level] != 0);
  }

  /// Returns the previous head.
  node_id push(unsigned band, node_id node) noexcept {
    bands_[band / bands_per_level] |= std::uint32_t{1} << (band % bands_per_level);
    levels_ |= std::uint64_t{1} << (band / bands_per_level);
    return std::exchange(heads_[band], node);
  }

  /// The first non-empty band from `band` upwards, or `no_band`.
  unsigned first_from(unsigned band) const noexcept {
    unsigned level = band / bands_per_level;
    std::uint32_t bits = bands_[level] & (~std::uint32_t{0} << (band % bands_per_level));
    if (bits == 0) {
      const std::uint64_t higher = levels_ & (~std::uint64_t{1} << level);
      if (higher == 0) return no_band;
      level = static_cast<unsigned>(std::countr_zero(higher));
      bits = bands_[level];
    }
    return level * bands_per_level + static_cast<unsigned>(std::countr_zero(bits));
  }

  /// The last non-empty band below `band`, or `no_band`.
  unsigned last_below(unsigned band) const noexcept {
    unsigned level = band / bands_per_level;
    std::uint32_t bits = bands_[level] & ((std::uint32_t{1} << (band % bands_per_level)) - 1);
    if (bits == 0) {
      const std::uint64_t lower = levels_ & ((std::uint64_t{1} << level) - 1);
      if (lower == 0) return no_band;
      level = static_cast<unsigned>(63 - std::countl_zero(lower));
      bits = bands_[level];
    }
    return level * bands_per_level + static_cast<unsigned>(31 - std::countl_zero(bits));
  }

 private:
  template <class Word>
  static void set_bit(Word& word, unsigned bit, bool value) noexcept {
    word = (word & ~(Word{1} << bit)) | (Word{value} << bit);
  }
  std::uint64_t levels_ = 0;
  std::array<std::uint32_t, levels + 1> bands_{};  // the extra level makes `no_band` a valid start
  std::array<node_id, no_band> heads_{};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::placement
