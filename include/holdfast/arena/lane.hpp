// What an arena keeps for each stream, and the table that finds it without a shared lock.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <utility>

#include <holdfast/arena/spin_lock.hpp>
#include <holdfast/arena/stream_cache.hpp>
#include <holdfast/arena/usage.hpp>
#include <holdfast/core/event.hpp>
#include <holdfast/driver/capture.hpp>
#include <holdfast/placement/free_ranges.hpp>

namespace holdfast::detail {

/// Ranges that a stream has freed, and the event that was recorded after the last of them.
struct generation {
  placement::free_ranges ranges;
  fence after;
};

/// Note [Life of a free block]
///   cache    unfenced; only its stream may take it
///   open     merged, behind an event that each later batch records again
///   sealed   behind an event that stays, so that it completes even if the stream is never idle
///   heap     for everyone, once another stream's miss has seen the event complete
/// Its own stream may take a device block at every stage. A block that the CPU touches goes
/// through all of them first.
struct alignas(64) lane {
  static constexpr driver::stream_id no_stream = ~driver::stream_id{0};

  explicit lane(bool reuses_frees) : cache(reuses_frees) {}

  spin_lock lock;
  bool touched = false;
  driver::stream_id stream = no_stream;
  usage_drift drift;
  stream_cache cache;
  std::unique_ptr<generation> open = std::make_unique<generation>();
  std::unique_ptr<generation> sealed = std::make_unique<generation>();
  driver::context context;
  std::size_t traffic = 0;               // misses and overflows
  std::atomic<bool> has_pending{false};  // read without the lock, to pass over idle lanes
};

/// A lane with its lock held, or none.
class locked_lane {
 public:
  locked_lane() = default;
  explicit locked_lane(lane& target) noexcept : lane_(&target) { target.lock.lock(); }
  locked_lane(locked_lane&& other) noexcept : lane_(std::exchange(other.lane_, nullptr)) {}
  ~locked_lane() {
    if (lane_ != nullptr) lane_->lock.unlock();
  }

  explicit operator bool() const noexcept { return lane_ != nullptr; }
  lane* get() const noexcept { return lane_; }
  lane* operator->() const noexcept { return lane_; }
  lane& operator*() const noexcept { return *lane_; }

 private:
  lane* lane_ = nullptr;
};

/// A fixed number of lanes, so that any number of streams leaves the bookkeeping bounded. A lane
/// passes from stream to stream and lives as long as the table.
class lane_table {
 public:
  explicit lane_table(bool reuses_frees) noexcept : reuses_frees_(reuses_frees) {
    for (slot& each : slots_) each.stream.store(lane::no_stream, std::memory_order_relaxed);
  }

  [[gnu::always_inline]] locked_lane find(driver::stream_id stream) const noexcept {
    const slot* place = &slots_[slot_of(stream, 0)];
    for (std::size_t step = 1; place->stream.load(std::memory_order_acquire) != stream; ++step) {
      if (step == neighbourhood) return {};
      place = &slots_[slot_of(stream, step)];
    }
    locked_lane found(*place->held);
    if (found->stream != stream) return {};
    found->touched = true;
    return found;
  }

  /// Finds the stream's lane, or gives it one. `prepare` readies a lane for its new stream.
  template <class Prepare>
  locked_lane claim(driver::stream_id stream, const Prepare& prepare) {
    if (locked_lane found = find(stream)) return found;
    const std::lock_guard one_at_a_time(mutex_);
    if (locked_lane found = find(stream)) return found;
    slot& chosen = slots_[choose(stream)];
    locked_lane taken(*chosen.held);
    prepare(*taken);
    taken->stream = stream;
    chosen.stream.store(stream, std::memory_order_release);
    return taken;
  }

  /// The lanes are not locked.
  template <class Visitor>
  void for_each(const Visitor& visitor) const {
    for (std::size_t i = 0, n = count_.load(std::memory_order_acquire); i < n; ++i) {
      visitor(*made_[i]);
    }
  }

 private:
  struct slot {
    std::atomic<driver::stream_id> stream;
    lane* held = nullptr;
  };

  static constexpr std::size_t capacity = 256;
  static constexpr std::size_t neighbourhood = 8;

  static std::size_t slot_of(driver::stream_id stream, std::size_t step) noexcept {
    return (placement::hash(stream, 8) + step) % capacity;
  }

  // An empty slot, or else the first whose lane has not been used since it was last considered.
  std::size_t choose(driver::stream_id stream) {
    for (std::size_t i = 0; i < neighbourhood; ++i) {
      slot& candidate = slots_[slot_of(stream, i)];
      if (candidate.held != nullptr) continue;
      made_[count_] = std::make_unique<lane>(reuses_frees_);
      candidate.held = made_[count_].get();
      ++count_;
      return slot_of(stream, i);
    }
    for (std::size_t i = 0; i < 2 * neighbourhood; ++i) {
      const locked_lane candidate(*slots_[slot_of(stream, i % neighbourhood)].held);
      if (!std::exchange(candidate->touched, false)) return slot_of(stream, i % neighbourhood);
    }
    return slot_of(stream, 0);
  }

  std::array<slot, capacity> slots_;
  const bool reuses_frees_;
  alignas(64) std::mutex mutex_;
  std::array<std::unique_ptr<lane>, capacity> made_;
  std::atomic<std::size_t> count_{0};
};

}  // namespace holdfast::detail
