// PyTorch's counts of blocks and their peaks, with no lock and no counter that threads share.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>

#include "release.hpp"
#include "thread_number.hpp"

namespace holdfast::torch {

/// Note [Shares of the peak]
/// Each thread counts in a shard, which has a share of every peak; the shares add up to the peak.
/// While a shard stays within its shares, the total cannot pass the peak, so it tells nobody. One
/// that runs over takes spare room from the others. If there is none, the total is a new peak.
///
/// Only its thread writes a shard's counts. The counts are always exact. A peak may leave out a
/// block that another thread allocates in the very instant in which its room is taken.
class block_counters {
 public:
  [[gnu::always_inline]] void allocated(std::size_t bytes) noexcept {
    const change block(bytes);
    shard* over = nullptr;
    in_own_shard([&](shard& own) {
      std::int64_t signs = 0;
#pragma GCC unroll 5
      for (std::size_t i = 0; i < gauge_count; ++i) {
        signs |= own.share[i] - own.current[i].add(block.amounts[i]);
        signs |= own.share[block.kind + i] - own.current[block.kind + i].add(block.amounts[i]);
        own.added[block.kind + i].add(block.amounts[i]);
      }
      if (signs < 0) over = &own;
    });
    if (over != nullptr) [[unlikely]] {
      make_room(*over);
    }
  }

  /// A block stops being allocated at its free, and stops being active once it can be used again.
  void freed(std::size_t bytes) noexcept { lower<0, gauge_count>(bytes); }
  void freed_but_active(std::size_t bytes) noexcept { lower<0, first_active_gauge>(bytes); }
  void no_longer_active(std::size_t bytes) noexcept {
    lower<first_active_gauge, gauge_count>(bytes);
  }

  void fill_in(DeviceStats& stats) {
    const std::lock_guard lock(mutex_);
    const std::array targets{&stats.allocation, &stats.allocated_bytes, &stats.active,
                             &stats.active_bytes, &stats.requested_bytes};
    for (std::size_t at = 0; at < table_size; ++at) {
      Stat& stat = (*targets[at % gauge_count])[at / gauge_count];
      stat = sums_at(at);
      stat.allocated -= at_reset_[at].allocated;
      stat.freed = std::max<std::int64_t>(stat.freed - at_reset_[at].freed, 0);
    }
  }

  void reset_peaks() {
    const std::lock_guard lock(mutex_);
    for (shard& each : shards_in_use()) {
      for (std::size_t at = 0; at < table_size; ++at) each.share[at].add(-each.room(at));
    }
  }

  void reset_totals() {
    const std::lock_guard lock(mutex_);
    for (std::size_t at = 0; at < table_size; ++at) at_reset_[at] = sums_at(at);
  }

 private:
  // The gauges, in the order of `fill_in`: for all blocks, for small ones, and for large ones.
  static constexpr std::size_t gauge_count = 5;
  static constexpr std::size_t first_active_gauge = 2;
  static constexpr std::size_t table_size = 3 * gauge_count;

  struct change {
    explicit change(std::size_t bytes) noexcept
        : kind(bytes <= c10::CachingAllocator::kSmallSize ? gauge_count : 2 * gauge_count) {
      const auto size = static_cast<std::int64_t>(counted_size(bytes));
      amounts = {1, size, 1, size, static_cast<std::int64_t>(bytes)};
    }

    std::size_t kind;  // where its gauges begin in a table
    std::array<std::int64_t, gauge_count> amounts{};
  };

  /// One thread at a time writes it, and any may read it.
  class figure {
   public:
    operator std::int64_t() const noexcept { return value_.load(std::memory_order_relaxed); }

    std::int64_t add(std::int64_t amount) noexcept {
      const std::int64_t sum = *this + amount;
      value_.store(sum, std::memory_order_relaxed);
      return sum;
    }

   private:
    std::atomic<std::int64_t> value_{0};
  };

  struct alignas(128) shard {
    std::array<figure, table_size> current;
    std::array<figure, table_size> added;  // for small and large blocks only
    std::array<figure, table_size> share;  // written under the mutex

    std::int64_t room(std::size_t at) const noexcept { return share[at] - current[at]; }
    std::int64_t added_at(std::size_t at) const noexcept {
      return at < gauge_count ? added[at + gauge_count] + added[at + 2 * gauge_count] : added[at];
    }
  };

  std::span<shard> shards_in_use() noexcept {
    return std::span(shards_).first(thread_number::highest() + 1);
  }

  template <class Step>
  [[gnu::always_inline]] void in_own_shard(const Step& step) noexcept {
    const std::size_t number = thread_number::own();
    std::unique_lock lock(mutex_, std::defer_lock);
    if (number == thread_number::none) [[unlikely]] {
      lock.lock();
    }
    step(shards_[number]);
  }

  template <std::size_t First, std::size_t Last>
  [[gnu::always_inline]] void lower(std::size_t bytes) noexcept {
    const change block(bytes);
    in_own_shard([&](shard& own) {
#pragma GCC unroll 5
      for (std::size_t i = First; i < Last; ++i) {
        own.current[i].add(-block.amounts[i]);
        own.current[block.kind + i].add(-block.amounts[i]);
      }
    });
  }

  Stat sums_at(std::size_t at) noexcept {
    Stat sum;
    for (const shard& each : shards_in_use()) {
      sum.peak += each.share[at];
      sum.current += each.current[at];
      sum.allocated += each.added_at(at);
    }
    sum.peak = std::max(sum.peak, sum.current);
    sum.freed = sum.allocated - sum.current;
    return sum;
  }

  // It takes half of a large room, so that it need not come back soon.
  [[gnu::noinline]] void make_room(shard& own) noexcept {
    const std::lock_guard lock(mutex_);
    for (std::size_t at = 0; at < table_size; ++at) {
      for (shard& other : shards_in_use()) {
        const std::int64_t missing = -own.room(at);
        if (missing <= 0) break;
        const std::int64_t spare = other.room(at);
        if (spare <= 0) continue;
        const std::int64_t amount = std::clamp(missing, spare / 2, spare);
        other.share[at].add(-amount);
        own.share[at].add(amount);
      }
      own.share[at].add(std::max<std::int64_t>(-own.room(at), 0));
    }
  }

  std::array<shard, thread_number::most + 1> shards_;
  std::mutex mutex_;
  std::array<Stat, table_size> at_reset_{};
};

}  // namespace holdfast::torch
