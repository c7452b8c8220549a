#pragma once

#include <cstddef>
#include <cstdint>

#include <holdfast/placement/range.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::placement {

/// What the block table knows of one address, in one word.
class block_record {
 public:
  enum flag : std::uint64_t {
    live = 1,       // allocated, and not yet freed
    listed = 2,     // a graph or a recorded use has a say in its free; this can outlast `live`
    bound = 4,      // see Note [Bound blocks]
    wide = 8,       // its size was rounded up to `wide_unit`
    stitched = 16,  // see Note [Views]
  };

  constexpr block_record() = default;
  constexpr block_record(address begin, std::size_t bytes, std::uint64_t flags) noexcept
      : word_(std::uint64_t{bytes} << 16 | position_of(begin) | flags) {}

  /// The word after a bound block's record holds a pointer, which reads as an empty record.
  static constexpr block_record from_word(std::uint64_t word) noexcept {
    block_record found;
    found.word_ = (word & (live | listed)) != 0 ? word : 0;
    return found;
  }

  constexpr std::uint64_t word() const noexcept { return word_; }
  constexpr explicit operator bool() const noexcept { return word_ != 0; }
  constexpr bool is(flag one) const noexcept { return (word_ & one) != 0; }
  /// Whether its free must leave the hot path.
  constexpr bool is_special() const noexcept { return (word_ & (listed | stitched)) != 0; }
  /// As requested.
  constexpr std::size_t bytes() const noexcept { return word_ >> 16; }

  /// Where in its 64 KiB of addresses the block begins.
  constexpr std::size_t position() const noexcept { return word_ & position_mask; }
  static constexpr std::size_t position_of(address begin) noexcept { return begin & position_mask; }

  constexpr block_record with(flag one) const noexcept { return from_word(word_ | one); }
  constexpr block_record without(flag one) const noexcept { return from_word(word_ & ~one); }

 private:
  static constexpr std::uint64_t position_mask = largest_small_block - unit;
  static_assert(position_mask == 0xff00);

  std::uint64_t word_ = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::placement
