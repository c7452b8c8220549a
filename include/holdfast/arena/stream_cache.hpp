// The blocks that one stream has freed and not yet fenced. No CUDA, no lock, no allocation.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <holdfast/arena/size_class.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Bins hold small blocks that the stream may take at once. Other blocks stay in a list of unmerged
/// ones until the next merge. With `reuses_frees` off, for memory that the CPU touches, a freed
/// block only ever enters that list, and is never taken from there.
class stream_cache {
 public:
  explicit stream_cache(bool reuses_frees, std::size_t first_allowance = 0) noexcept
      : allowance(first_allowance), reuses_frees_(reuses_frees) {}

  std::size_t allowance;  // for `bytes`; see `cache_allowance`

  /// A burst of large frees ends a phase. The next large request then misses, and its lane merges
  /// them all. A loop thus lays its blocks out in the same way at each step, and its views serve
  /// again.
  bool has_ended_phase = false;

  std::size_t bytes() const noexcept { return bytes_; }
  std::size_t unmerged_bytes() const noexcept { return unmerged_bytes_; }

  /// `size` is rounded. Gives `nowhere` on a miss, and if the block that is next in line is not
  /// aligned. The caller's free then puts one in front of it that is.
  address take(std::size_t size, std::size_t alignment = placement::unit) noexcept {
    address block = placement::nowhere;
    if (size > placement::largest_small_block) {
      block = take_unmerged(size, alignment);
    } else if (const unsigned index = size_class::of(size);
               counts_[index] != 0 && is_aligned(bins_[index][counts_[index] - 1], alignment)) {
      block = bins_[index][--counts_[index]];
    }
    if (block != placement::nowhere) bytes_ -= size;
    return block;
  }

  /// False if the block does not fit.
  [[gnu::always_inline]] bool put(range block) noexcept {
    if (bytes_ + block.size > allowance) return false;
    if (reuses_frees_ && block.size <= placement::largest_small_block) return stock(block);
    if (unmerged_count_ == unmerged_.size()) return false;
    earlier_[unmerged_count_] =
        std::exchange(latest_of(block.size), static_cast<std::uint8_t>(unmerged_count_));
    unmerged_[unmerged_count_++] = block;
    unmerged_bytes_ += block.size;
    bytes_ += block.size;
    return true;
  }

  /// Adds a small block that the stream may take at once.
  bool stock(range block) noexcept {
    const unsigned index = size_class::of(block.size);
    if (counts_[index] == bin_depth) return false;
    bins_[index][counts_[index]++] = block.begin;
    bytes_ += block.size;
    return true;
  }

  /// How many more blocks a miss of this size should fetch. It grows with each miss, and
  /// always fits the bin.
  std::size_t next_refill(std::size_t size) noexcept {
    if (counts_[size_class::of(size)] != 0) return 0;
    std::uint8_t& last = refills_[size_class::of(size)];
    const std::size_t extra = last;
    last = static_cast<std::uint8_t>(std::min({2 * extra + 1, bin_depth - 1, refill_bytes / size}));
    return extra;
  }

  /// If the bin for this size is full, moves what fits of half of it to the unmerged blocks.
  void spill(std::size_t size) noexcept {
    if (size > placement::largest_small_block) return;
    const unsigned index = size_class::of(size);
    if (counts_[index] != bin_depth) return;
    while (counts_[index] > bin_depth / 2 && unmerged_count_ < unmerged_.size()) {
      unmerged_[unmerged_count_++] = {bins_[index][--counts_[index]], size};
      unmerged_bytes_ += size;
    }
  }

  /// Passes spans of blocks to `sink`. A span that it throws on stays here.
  template <class Sink>
  void empty_unmerged(const Sink& sink) {
    sink(std::span<const range>(unmerged_.data(), unmerged_count_));
    bytes_ -= unmerged_bytes_;
    unmerged_bytes_ = unmerged_count_ = 0;
  }

  template <class Sink>
  void empty_bins(const Sink& sink) {
    for (unsigned index = 0; index < size_class::count; ++index) {
      if (counts_[index] == 0) continue;
      const std::size_t size = size_class::size(index);
      std::array<range, bin_depth> blocks;
      for (unsigned i = 0; i < counts_[index]; ++i) blocks[i] = {bins_[index][i], size};
      sink(std::span<const range>(blocks.data(), counts_[index]));
      bytes_ -= size * counts_[index];
      counts_[index] = 0;
    }
    refills_ = {};
  }

  void list(std::vector<range>& out) const {
    out.insert(out.end(), unmerged_.data(), unmerged_.data() + unmerged_count_);
    for (unsigned index = 0; index < size_class::count; ++index) {
      for (unsigned i = 0; i < counts_[index]; ++i) {
        out.push_back({bins_[index][i], size_class::size(index)});
      }
    }
  }

 private:
  static constexpr std::size_t bin_depth = 32;
  static constexpr std::size_t refill_bytes = 128 << 10;
  std::uint8_t& latest_of(std::size_t size) noexcept { return latest_[placement::hash(size, 6)]; }

  static bool is_aligned(address block, std::size_t alignment) noexcept {
    return (block & (alignment - 1) & ~(placement::unit - 1)) == 0;
  }

  address take_unmerged(std::size_t size, std::size_t alignment) noexcept {
    std::uint8_t& latest = latest_of(size);
    const std::uint8_t at = latest;
    if (unmerged_[at].size != size || at >= unmerged_count_ || !reuses_frees_ || has_ended_phase)
      return placement::nowhere;
    const address block = unmerged_[at].begin;
    if (!is_aligned(block, alignment)) return placement::nowhere;
    latest = earlier_[at];
    unmerged_bytes_ -= size;
    if (at != --unmerged_count_) {
      unmerged_[at] = unmerged_[unmerged_count_];
      earlier_[at] = earlier_[unmerged_count_];
      latest_of(unmerged_[at].size) = at;
    }
    return block;
  }

  const bool reuses_frees_;
  std::size_t bytes_ = 0;

  std::size_t unmerged_bytes_ = 0;
  std::size_t unmerged_count_ = 0;
  std::array<std::uint8_t, size_class::count> counts_{};
  std::array<std::uint8_t, size_class::count> refills_{};
  std::array<range, 128> unmerged_{};
  // Where in `unmerged_` to look for a size, and where to look after that. Only hints.
  std::array<std::uint8_t, 64> latest_{};
  std::array<std::uint8_t, 128> earlier_{};
  std::array<std::array<address, bin_depth>, size_class::count> bins_{};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
