// Finds a stream's lane without a shared lock.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <utility>

#include <holdfast/arena/lane.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// A fixed number of lanes, so that any number of streams leaves the bookkeeping bounded. A lane
/// passes from stream to stream and lives as long as the table.
class lane_table {
 public:
  explicit lane_table(bool reuses_frees) noexcept : reuses_frees_(reuses_frees) {
    for (slot& each : slots_) each.stream.store(lane::no_stream, std::memory_order_relaxed);
  }

  [[gnu::always_inline]] locked_lane find(driver::stream_id stream) const noexcept {
    lane* const guess = guess_for(stream);
    if (guess == nullptr) return {};
    locked_lane found(*guess);
    if (found->is_recording) [[unlikely]] {
      await_recording(*found, stream);
    }
    if (found->stream != stream) return {};
    found->touched = true;
    return found;
  }

  /// For a caller that frees nothing into the lane, and so need not wait. See Note [Recording].
  locked_lane find_to_take(driver::stream_id stream) const noexcept {
    lane* const guess = guess_for(stream);
    if (guess == nullptr) return {};
    locked_lane found(*guess);
    if (found->stream != stream) return {};
    return found;
  }

  /// Finds the stream's lane, or gives it one. `prepare` readies a lane for its new stream.
  template <class Prepare>
  locked_lane claim(driver::stream_id stream, const Prepare& prepare) {
    for (;; sched_yield()) {
      if (locked_lane found = find(stream)) return found;
      const std::lock_guard one_at_a_time(mutex_);
      if (guess_for(stream) != nullptr) continue;
      slot& chosen = slots_[choose(stream)];
      locked_lane taken(*chosen.held);
      if (taken->is_recording) continue;
      prepare(*taken);
      taken->stream = stream;
      chosen.stream.store(stream, std::memory_order_release);
      return taken;
    }
  }

  std::size_t count() const noexcept { return count_.load(std::memory_order_acquire); }

  /// The lanes are not locked.
  template <class Visitor>
  void for_each(const Visitor& visitor) const {
    for (std::size_t i = 0, n = count(); i < n; ++i) {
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

  [[gnu::always_inline]] lane* guess_for(driver::stream_id stream) const noexcept {
    const slot* place = &slots_[slot_of(stream, 0)];
    for (std::size_t step = 1; place->stream.load(std::memory_order_acquire) != stream; ++step) {
      if (step == neighbourhood) return nullptr;
      place = &slots_[slot_of(stream, step)];
    }
    return place->held;
  }

  // A record mostly takes a microsecond, but may take as long as a kernel.
  [[gnu::noinline]] static void await_recording(lane& locked, driver::stream_id stream) noexcept {
    for (int tries = 0; locked.is_recording && locked.stream == stream; ++tries) {
      locked.lock.unlock();
      tries < 1000 ? sched_yield() : usleep(50);
      locked.lock.lock();
    }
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
      if (!std::exchange(candidate->touched, false) && !candidate->is_recording)
        return slot_of(stream, i % neighbourhood);
    }
    return slot_of(stream, 0);
  }

  std::array<slot, capacity> slots_;
  const bool reuses_frees_;
  alignas(64) std::mutex mutex_;
  std::array<std::unique_ptr<lane>, capacity> made_;
  std::atomic<std::size_t> count_{0};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
