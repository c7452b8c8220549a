// Bounds the bytes that all of an arena's streams hold unfenced.
//
// A stream that dies or goes idle strands its cache, because its handle may not be touched. So each
// stream borrows its cache's share from here. One that gets none fences every free.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>

#include <holdfast/placement/range.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class cache_allowance {
 public:
  explicit cache_allowance(std::size_t arena_limit) noexcept : total_(total_for(arena_limit)) {}

  void set_limit(std::size_t arena_limit) noexcept { total_ = total_for(arena_limit); }

  /// Note [Persistence]
  /// Streams that die without notice use up any fixed allowance, and no event can bring it back. So
  /// the ceiling rises by half of `total_` with each eightfold of the refusals that a stream has
  /// met. A stream that outlasts the dead ones thus gets its cache, and what they can strand grows
  /// only with the logarithm of their lives. Beyond the first ceiling, large shares are for streams
  /// that allocate: one that only frees would keep its blocks from everyone.
  ///
  /// Makes `share` at least `wanted`, if the allowance can spare that.
  bool raise(std::size_t& share, std::size_t wanted, std::size_t& refusals,
             bool allocates) noexcept {
    if (wanted <= share) return true;
    const std::size_t total = total_.load(std::memory_order_relaxed);
    wanted = rounded(wanted);
    if (wanted > total / 2) return false;
    const bool is_small = wanted <= total / 64;
    const std::size_t rises = is_small || allocates ? (std::bit_width(refusals / 256) + 2) / 3 : 0;
    // Large shares leave room, so that every stream can still cache small blocks.
    const std::size_t ceiling = total / 2 * (rises + 1) + (is_small ? total / 8 : 0);
    std::size_t lent = lent_.load(std::memory_order_relaxed);
    do {
      if (lent + wanted - share > ceiling) return ++refusals, false;
    } while (!lent_.compare_exchange_weak(lent, lent + wanted - share, std::memory_order_relaxed));
    share = wanted;
    return true;
  }

  /// Takes back what `share` has beyond `needed`.
  void lower(std::size_t& share, std::size_t needed) noexcept {
    needed = rounded(needed);
    if (needed >= share) return;
    lent_.fetch_sub(share - needed, std::memory_order_relaxed);
    share = needed;
  }

  /// A cache of `bytes` has lost its stream. They stay lent until a device-wide wait.
  void strand(std::size_t& share, std::size_t bytes) noexcept {
    lent_.fetch_sub(share - bytes, std::memory_order_relaxed);
    stranded_ += bytes;
    share = 0;
  }

  /// Pass the result to `recover` after that wait.
  std::size_t take_stranded() noexcept { return stranded_.exchange(0); }
  void recover(std::size_t bytes) noexcept { lent_.fetch_sub(bytes, std::memory_order_relaxed); }

 private:
  static std::size_t total_for(std::size_t arena_limit) noexcept {
    return std::min<std::size_t>(256 << 20, arena_limit / 16);
  }

  std::size_t rounded(std::size_t bytes) const noexcept {
    const std::size_t total = total_.load(std::memory_order_relaxed);
    return placement::round_up(bytes, std::bit_floor(std::max(total / 1024, placement::unit)));
  }

  std::atomic<std::size_t> total_;
  std::atomic<std::size_t> lent_{0};
  std::atomic<std::size_t> stranded_{0};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
