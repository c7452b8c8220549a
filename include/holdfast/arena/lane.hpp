// What an arena keeps for each stream.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

#include <holdfast/arena/stream_cache.hpp>
#include <holdfast/arena/unreported_usage.hpp>
#include <holdfast/core/fence.hpp>
#include <holdfast/core/stream_id.hpp>
#include <holdfast/placement/free_ranges.hpp>
#include <holdfast/platform/spin_lock.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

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

  static driver::stream_id id_of(maybe_stream stream) {
    return stream ? id_of_eager(*stream) : no_stream;
  }

  explicit lane(bool reuses_frees) : cache(reuses_frees) {}

  spin_lock lock;
  bool touched = false;
  bool is_recording = false;    // see Note [Recording]
  bool is_interleaved = false;  // ranges that it once had in one set may now lie in three
  driver::stream_id stream = no_stream;
  unreported_usage unreported;
  stream_cache cache;
  std::unique_ptr<generation> open = std::make_unique<generation>();
  std::unique_ptr<generation> sealed = std::make_unique<generation>();
  driver::context context;
  CUstream handle = nullptr;  // only ever compared
  std::size_t traffic = 0;    // times that it has asked for an allowance
  std::size_t refusals = 0;   // see Note [Persistence]
  std::size_t refills = 0;
  std::size_t refills_at_overflow = 0;
  std::size_t passed_over = 0;           // see Note [Busy lanes]
  std::atomic<bool> has_pending{false};  // read without the lock, to pass over idle lanes
};

/// Note [Recording]
/// Recording an event blocks while the stream's queue is full, so it is done with the lane
/// unlocked. Others may collect from the lane meanwhile. Nothing may be freed into it, because the
/// event might not cover that block, so the stream's own calls wait.
class unlocked_to_record {
 public:
  explicit unlocked_to_record(lane& own) noexcept : own_(own) {
    own_.is_recording = true;
    own_.lock.unlock();
  }
  ~unlocked_to_record() {
    own_.lock.lock();
    own_.is_recording = false;
  }
  unlocked_to_record(const unlocked_to_record&) = delete;
  unlocked_to_record& operator=(const unlocked_to_record&) = delete;

 private:
  lane& own_;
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

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
