// One device's statistics and history: of holdfast's blocks, and of the native allocator's too.
#pragma once

#include <cstddef>
#include <mutex>
#include <vector>

#include "block_counters.hpp"
#include "history.hpp"

namespace holdfast::torch {

/// Thread-safe.
class figures final : public framework::listener {
 public:
  explicit figures(DeviceIndex device) noexcept : events(device) {}

  block_counters blocks;
  history events;

  void reserved(void* begin, std::size_t size, bool is_small) noexcept override {
    count_memory(size, is_small, &Stat::increase);
    events.record(TraceEntry::SEGMENT_MAP, {begin, size});
  }

  void released(void* begin, std::size_t size, bool is_small) noexcept override {
    count_memory(size, is_small, &Stat::decrease);
    events.record(TraceEntry::SEGMENT_UNMAP, {begin, size});
  }

  void completed(const framework::block& delayed) noexcept override {
    blocks.no_longer_active(delayed.bytes);
    if (events.is_watched()) events.completed(delayed, nullptr);
  }

  /// Counts what the native allocator has now. `follow_native` keeps that up.
  void adopt_native(const SegmentInfo& segment) {
    count_memory(segment.total_size, is_small_segment(segment.total_size), &Stat::increase);
    for (const caching::BlockInfo& block : segment.blocks) {
      if (block.active) blocks.allocated(block.requested_size);
      if (block.active && !block.allocated) blocks.freed_but_active(block.requested_size);
    }
  }

  void follow_native(const TraceEntry& entry) {
    const std::size_t size = entry.size_;
    switch (entry.action_) {
      case TraceEntry::ALLOC:
        blocks.allocated(size);
        break;
      case TraceEntry::FREE_REQUESTED:
        blocks.freed_but_active(size);
        break;
      case TraceEntry::FREE_COMPLETED:
        blocks.no_longer_active(size);
        break;
      case TraceEntry::SEGMENT_ALLOC:
      case TraceEntry::SEGMENT_MAP:
        count_native_segment(entry, &Stat::increase);
        break;
      case TraceEntry::SEGMENT_FREE:
      case TraceEntry::SEGMENT_UNMAP:
        count_native_segment(entry, &Stat::decrease);
        break;
      case TraceEntry::SNAPSHOT:
      case TraceEntry::OOM:
        return;  // the backend records its own
      default:
        break;
    }
    events.record(entry);
  }

  void count_failure() {
    const std::lock_guard lock(mutex_);
    ++rest_.num_ooms;
  }

  void count_pool([[maybe_unused]] MempoolId_t id, [[maybe_unused]] std::size_t bytes) {
#if HOLDFAST_TORCH_SINCE(13)
    const std::lock_guard lock(mutex_);
    for (const auto kind : {StatType::AGGREGATE, StatType::LARGE_POOL}) {
      set_to(rest_.reserved_bytes_by_private_pools[id][static_cast<std::size_t>(kind)], bytes);
    }
#endif
  }

  /// `shortages` is the arena's count so far.
  DeviceStats read(std::size_t shortages) {
    std::unique_lock lock(mutex_);
    DeviceStats now = rest_;
    now.num_alloc_retries = static_cast<std::int64_t>(shortages - shortages_at_reset_);
    lock.unlock();
    now.max_split_size = -1;
    blocks.fill_in(now);
    return now;
  }

  void reset_peaks() {
    blocks.reset_peaks();
    const std::lock_guard lock(mutex_);
    for_each_stat(&Stat::reset_peak);
  }

  void reset_totals(std::size_t shortages) {
    blocks.reset_totals();
    const std::lock_guard lock(mutex_);
    for_each_stat(&Stat::reset_accumulated);
    rest_.num_ooms = rest_.num_device_alloc = rest_.num_device_free = 0;
    shortages_at_reset_ = shortages;
  }

 private:
  using StatType = c10::CachingAllocator::StatType;

  static bool is_small_segment(std::size_t size) noexcept {
    return size <= c10::CachingAllocator::kSmallBuffer;
  }

  void count_memory(std::size_t size, bool is_small, void (Stat::*change)(std::size_t)) noexcept {
    const std::lock_guard lock(mutex_);
    change_both(rest_.reserved_bytes, size, is_small, change);
    ++(change == &Stat::increase ? rest_.num_device_alloc : rest_.num_device_free);
  }

  void count_native_segment(const TraceEntry& entry, void (Stat::*change)(std::size_t)) {
    const bool is_small = is_small_segment(entry.size_);
    count_memory(entry.size_, is_small, change);
#if HOLDFAST_TORCH_SINCE(13)
    if (number_of(entry.mempool_) == framework::no_pool) return;
    const std::lock_guard lock(mutex_);
    change_both(rest_.reserved_bytes_by_private_pools[entry.mempool_], entry.size_, is_small,
                change);
#endif
  }

  static void change_both(c10::CachingAllocator::StatArray& stats, std::size_t size, bool is_small,
                          void (Stat::*change)(std::size_t)) noexcept {
    for (const auto kind :
         {StatType::AGGREGATE, is_small ? StatType::SMALL_POOL : StatType::LARGE_POOL}) {
      (stats[static_cast<std::size_t>(kind)].*change)(size);
    }
  }

  void for_each_stat(void (Stat::*reset)()) {
    for (Stat& each : rest_.reserved_bytes) (each.*reset)();
#if HOLDFAST_TORCH_SINCE(13)
    for (auto& [id, stats] : rest_.reserved_bytes_by_private_pools) {
      for (Stat& each : stats) (each.*reset)();
    }
#endif
  }

  std::mutex mutex_;
  DeviceStats rest_;  // all but the counts of blocks
  std::size_t shortages_at_reset_ = 0;
};

}  // namespace holdfast::torch
