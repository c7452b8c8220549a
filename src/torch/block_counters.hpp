// PyTorch's counts of blocks, with exact peaks and no counter that threads share.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include <holdfast/platform/spin_lock.hpp>

#include "release.hpp"

namespace holdfast::torch {

/// Note [Shares of the peak]
/// Each thread counts in a shard, which has a share of every peak; the shares add up to the peak.
/// While a shard stays within its shares, the total cannot pass the peak, so it tells nobody. One
/// that runs over takes spare room from the others. If there is none, the total is a new peak.
class block_counters {
 public:
  void allocated(std::size_t bytes) noexcept {
    const change block(bytes);
    shard& own = own_shard();
    std::unique_lock lock(own.lock);
    std::int64_t signs = 0;
    for (std::size_t i = 0; i < gauge_count; ++i) {
      signs |= (own.room[i] -= block.amounts[i]) | (own.room[block.kind + i] -= block.amounts[i]);
      own.added[block.kind + i] += block.amounts[i];
    }
    lock.unlock();
    if (signs < 0) [[unlikely]] {
      make_room(own);
    }
  }

  /// A block stops being allocated at its free, and stops being active once it can be used again.
  void freed(std::size_t bytes) noexcept { lower<0, gauge_count>(bytes); }
  void freed_but_active(std::size_t bytes) noexcept { lower<0, first_active_gauge>(bytes); }
  void no_longer_active(std::size_t bytes) noexcept {
    lower<first_active_gauge, gauge_count>(bytes);
  }

  void fill_in(DeviceStats& stats) {
    const all_shards all(*this);
    const std::array targets{&stats.allocation, &stats.allocated_bytes, &stats.active,
                             &stats.active_bytes, &stats.requested_bytes};
    for (std::size_t at = 0; at < table_size; ++at) {
      Stat& stat = (*targets[at % gauge_count])[at / gauge_count];
      stat = {};
      for (const shard& each : all) {
        stat.peak += each.share[at];
        stat.current += each.share[at] - each.room[at];
        stat.allocated += each.added_at(at);
      }
      stat.peak = std::max(stat.peak, stat.current);
      stat.freed = at_reset_[at] + stat.allocated - stat.current;
    }
  }

  void reset_peaks() {
    for (shard& each : all_shards(*this)) {
      for (std::size_t at = 0; at < table_size; ++at) each.give_up(at, each.room[at]);
    }
  }

  void reset_totals() {
    const all_shards all(*this);
    at_reset_ = {};
    for (shard& each : all) {
      each.added = {};
      for (std::size_t at = 0; at < table_size; ++at)
        at_reset_[at] += each.share[at] - each.room[at];
    }
  }

 private:
  // The gauges, in the order of `fill_in`: for all blocks, for small ones, and for large ones.
  static constexpr std::size_t gauge_count = 5;
  static constexpr std::size_t first_active_gauge = 2;
  static constexpr std::size_t table_size = 3 * gauge_count;
  using table = std::array<std::int64_t, table_size>;

  struct change {
    explicit change(std::size_t bytes) noexcept
        : kind(bytes <= c10::CachingAllocator::kSmallSize ? gauge_count : 2 * gauge_count) {
      const auto size = static_cast<std::int64_t>(counted_size(bytes));
      amounts = {1, size, 1, size, static_cast<std::int64_t>(bytes)};
    }

    std::size_t kind;  // where its gauges begin in a table
    std::array<std::int64_t, gauge_count> amounts{};
  };

  struct alignas(128) shard {
    detail::spin_lock lock;
    table room{};   // how far the shard is below its share
    table added{};  // for small and large blocks only
    table share{};

    void give_up(std::size_t at, std::int64_t amount) noexcept {
      share[at] -= amount;
      room[at] -= amount;
    }
    std::int64_t added_at(std::size_t at) const noexcept {
      return at < gauge_count ? added[at + gauge_count] + added[at + 2 * gauge_count] : added[at];
    }
  };

  static constexpr std::size_t shard_count = 32;

  /// The shards in use, locked in address order.
  class all_shards {
   public:
    explicit all_shards(block_counters& of) noexcept
        : begin_(of.shards_.data()), end_(begin_ + shards_in_use()) {
      for (shard& each : *this) each.lock.lock();
    }
    all_shards(const all_shards&) = delete;
    all_shards& operator=(const all_shards&) = delete;
    ~all_shards() {
      for (shard& each : *this) each.lock.unlock();
    }

    shard* begin() const noexcept { return begin_; }
    shard* end() const noexcept { return end_; }

   private:
    shard* begin_;
    shard* end_;
  };

  static std::size_t shards_in_use() noexcept { return std::min(threads_.load(), shard_count); }

  shard& own_shard() noexcept {
    static constinit thread_local std::size_t number = 0;
    if (number == 0) [[unlikely]] {
      number = ++threads_;
    }
    return shards_[(number - 1) % shard_count];
  }

  template <std::size_t First, std::size_t Last>
  void lower(std::size_t bytes) noexcept {
    const change block(bytes);
    shard& own = own_shard();
    const std::lock_guard lock(own.lock);
    for (std::size_t i = First; i < Last; ++i) {
      own.room[i] += block.amounts[i];
      own.room[block.kind + i] += block.amounts[i];
    }
  }

  /// Both are locked. It takes half of a large room, so that it need not come back soon. Returns
  /// whether `own` then has enough.
  static bool take_room(shard& own, shard& other) noexcept {
    bool enough = true;
    for (std::size_t at = 0; at < table_size; ++at) {
      if (own.room[at] < 0 && other.room[at] > 0) {
        const std::int64_t amount = std::clamp(-own.room[at], other.room[at] / 2, other.room[at]);
        other.give_up(at, amount);
        own.give_up(at, -amount);
      }
      enough = enough && own.room[at] >= 0;
    }
    return enough;
  }

  [[gnu::noinline]] void make_room(shard& own) noexcept {
    const std::size_t count = shards_in_use();
    for (std::size_t step = 1; step < count; ++step) {
      shard& other = shards_[(static_cast<std::size_t>(&own - shards_.data()) + step) % count];
      const std::lock_guard first(std::min(&own, &other)->lock);
      const std::lock_guard second(std::max(&own, &other)->lock);
      if (take_room(own, other)) return;
    }
    const all_shards all(*this);
    for (shard& other : all) take_room(own, other);
    for (std::size_t at = 0; at < table_size; ++at) {
      own.give_up(at, std::min<std::int64_t>(own.room[at], 0));
    }
  }

  static inline std::atomic<std::size_t> threads_{0};
  std::array<shard, shard_count> shards_;
  table at_reset_{};  // guarded by the shards' locks together
};

}  // namespace holdfast::torch
