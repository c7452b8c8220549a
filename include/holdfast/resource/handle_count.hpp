// Counts a resource's handles, without a counter that all threads write.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Every `buffer` copies a handle. While the first handle lives, no copy can be the last, so each
/// thread counts its copies in a shard of its own. The first one's end gathers the shards into one
/// count, and closes them.
class handle_count {
 public:
  void add_copy() noexcept {
    if (is_closed(own_shard().fetch_add(1, std::memory_order_relaxed))) ++gathered_;
  }

  /// These return whether that was the last handle.
  bool remove_copy() noexcept { return is_closed(own_shard().fetch_sub(1)) && --gathered_ == 0; }

  bool remove_first() noexcept {
    std::int64_t copies = 0;
    for (shard& each : shards_) copies += each.count.exchange(closed);
    return (gathered_ += copies - far_from_zero) == 0;
  }

 private:
  // Padded and not aligned, because this is part of a virtual base.
  struct shard {
    std::atomic<std::int64_t> count{0};  // a copy may end on another thread, so it can be negative
    std::array<std::byte, 56> padding{};
  };

  static constexpr std::int64_t closed = std::int64_t{1} << 62;
  static constexpr std::int64_t far_from_zero = std::int64_t{1} << 62;

  static bool is_closed(std::int64_t count) noexcept { return count > closed / 2; }

  std::atomic<std::int64_t>& own_shard() noexcept {
    static constinit std::atomic<std::size_t> threads{0};
    static constinit thread_local std::size_t own = 0;
    if (own == 0) own = ++threads;
    return shards_[own % shards_.size()].count;
  }

  std::array<shard, 64> shards_;
  std::atomic<std::int64_t> gathered_{far_from_zero};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
