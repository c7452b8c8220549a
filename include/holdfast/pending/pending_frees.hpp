// Freed memory that belongs to no stream and still waits for work to finish.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include <holdfast/core/observer.hpp>
#include <holdfast/pending/late_fences.hpp>
#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Thread-safe. A thread that waits keeps no batch from the others, and a step that fails loses no
/// range. `release(range)` is called under no lock, for each range whose work has finished.
class pending_frees {
 public:
  struct batch {
    std::vector<range> ranges;
    prior_work work;
    std::optional<driver::stream_id> stream{};  // if all of the work is that stream's
    std::uint64_t number = 0;                   // in the order of arrival
    bool is_claimed = false;                    // by a thread that works on it outside the lock
  };
  using queue = std::list<batch>;

  static constexpr std::size_t all = ~std::size_t{0};

  late_fences awaited;

  /// A batch of one, made before the step that must not fail.
  static queue prepare(std::vector<range> ranges, prior_work work) {
    queue made;
    made.push_back({std::move(ranges), std::move(work)});
    return made;
  }

  void add(queue&& batches) noexcept {
    const std::lock_guard lock(mutex_);
    while (!batches.empty()) {
      batch& each = batches.front();
      for (const range part : each.ranges) bytes_ += part.size;
      each.number = ++latest_;
      queue& target = each.work.needs_device_wait() ? unfenced_ : fenced_;
      target.splice(target.end(), batches, batches.begin());
    }
    fenced_count_ = fenced_.size();
  }

  bool has_fenced() const noexcept { return fenced_count_.load(std::memory_order_relaxed) != 0; }
  std::size_t bytes() const noexcept { return bytes_.load(std::memory_order_relaxed); }

  /// What `total()` gives, less the pending bytes in it. Batches that come or go meanwhile may make
  /// that too low, but not too high, so no request is refused for their sake.
  template <class Total>
  std::size_t subtract_from(const Total& total) const {
    const std::size_t before = bytes_;
    const std::size_t all_bytes = total();
    return all_bytes - std::min(all_bytes, std::max(before, bytes_.load()));
  }

  /// Call with the context of each stream that the resource is given, at least the first time.
  void note_context(const driver::context& context) {
    const std::lock_guard lock(mutex_);
    if (std::find(contexts_.begin(), contexts_.end(), context) != contexts_.end()) return;
    std::erase_if(contexts_, [](const driver::context& each) { return !each.alive(); });
    contexts_.push_back(context);
  }

  /// All work so far in those contexts.
  prior_work work_of_every_context() const {
    prior_work work;
    const std::lock_guard lock(mutex_);
    for (const driver::context& each : contexts_) work.add(prior_work::all_of(each));
    return work;
  }

  /// Call with each stream that is eager. See Note [Late fences].
  void fence_earlier_work(stream_ref stream) {
    awaited.note_stream(stream);
    if (!awaited.record(stream)) return;
    const std::lock_guard lock(mutex_);
    move_newly_fenced();
  }

  /// Releases what has finished, with no wait. It stops after that many unfinished batches.
  template <class Release>
  void collect(std::size_t most_unfinished, const Release& release) {
    for (std::size_t left = fenced_count_; left > 0 && most_unfinished > 0; --left) {
      const bool had_one = with_claim(any_batch, [&](batch& each) {
        if (each.work.has_finished()) return release_all(each, release);
        --most_unfinished;
      });
      if (!had_one) return;
    }
  }

  /// Orders a stream behind the oldest fenced batch, which only that stream may then use. With
  /// `only`, the batch must be that stream's own. False if there is none.
  template <class Take>
  bool hand_next_to(stream_ref stream, std::optional<driver::stream_id> only, const Take& take) {
    const auto suits = [&](const batch& each) { return !only || each.stream == only; };
    return with_claim(suits, [&](batch& each) {
      each.work.precede(stream);
      release_all(each, take);
    });
  }

  /// Releases the batches that are fenced now as they finish, in any order, until `enough()`. The
  /// driver has no wait for the first of several events, so this polls.
  template <class Release, class Enough>
  bool wait_for_fenced(const Release& release, const Enough& enough) {
    const std::uint64_t last = latest_;
    std::optional<activity> waiting;
    for (unsigned microseconds = 4; true; microseconds = std::min(microseconds * 5 / 4, 500U)) {
      const bool had_any = has_fenced_up_to(last);
      collect(all, release);
      if (enough()) return true;
      if (!had_any) return false;
      if (!has_fenced_up_to(last)) continue;
      if (!waiting) waiting.emplace("holdfast: wait for a stream");
      usleep(microseconds);
    }
  }

  /// Waits device-wide if need be, after which only events hold back the batches that are here now.
  void wait_for_unfenced() {
    prior_work unfenced;
    std::unique_lock lock(mutex_);
    for (const batch& each : unfenced_) unfenced.add_unfenced_of(each.work);
    lock.unlock();
    unfenced.wait();
    lock.lock();
    move_newly_fenced();
  }

  /// It leaves out what another thread is releasing.
  std::vector<range> list() const {
    const std::lock_guard lock(mutex_);
    std::vector<range> found;
    for (const queue* batches : {&fenced_, &unfenced_}) {
      for (const batch& each : *batches) {
        if (!each.is_claimed) found.insert(found.end(), each.ranges.begin(), each.ranges.end());
      }
    }
    return found;
  }

 private:
  static bool any_batch(const batch&) noexcept { return true; }

  /// Runs `step` on the first fenced batch that suits. One that it empties goes; any other moves to
  /// the back, so that the next call looks at another.
  template <class Suits, class Step>
  bool with_claim(const Suits& suits, const Step& step) {
    queue emptied;
    std::unique_lock lock(mutex_);
    const auto found = std::find_if(fenced_.begin(), fenced_.end(), [&](const batch& each) {
      return !each.is_claimed && suits(each);
    });
    if (found == fenced_.end()) return false;
    found->is_claimed = true;
    lock.unlock();
    const scope_guard end_claim([&] {
      lock.lock();
      found->is_claimed = false;
      queue& target = found->ranges.empty() ? emptied : fenced_;
      target.splice(target.end(), fenced_, found);
      fenced_count_ = fenced_.size();
    });
    step(*found);
    return true;
  }

  template <class Release>
  void release_all(batch& claimed, const Release& release) {
    for (auto& ranges = claimed.ranges; !ranges.empty(); ranges.pop_back()) {
      release(ranges.back());
      bytes_ -= ranges.back().size;
    }
  }

  bool has_fenced_up_to(std::uint64_t last) const {
    const std::lock_guard lock(mutex_);
    return std::any_of(fenced_.begin(), fenced_.end(),
                       [&](const batch& each) { return each.number <= last; });
  }

  void move_newly_fenced() noexcept {
    for (auto at = unfenced_.begin(); at != unfenced_.end();) {
      const auto each = at++;
      if (!each->work.needs_device_wait()) fenced_.splice(fenced_.end(), unfenced_, each);
    }
    fenced_count_ = fenced_.size();
  }

  mutable std::mutex mutex_;
  queue fenced_;
  queue unfenced_;
  std::vector<driver::context> contexts_;
  std::atomic<std::uint64_t> latest_{0};
  std::atomic<std::size_t> fenced_count_{0};
  std::atomic<std::size_t> bytes_{0};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
