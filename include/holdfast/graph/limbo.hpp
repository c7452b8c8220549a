// Freed memory that belongs to no stream and still waits for work to finish.
#pragma once

#include <atomic>
#include <cstddef>
#include <list>
#include <mutex>
#include <vector>

#include <holdfast/core/event.hpp>
#include <holdfast/core/observer.hpp>
#include <holdfast/placement/range.hpp>

namespace holdfast::detail {

using placement::address;
using placement::nowhere;
using placement::range;

/// The work that must finish before a block is free for everyone.
struct prior_work {
  std::vector<fence> fences;
  /// Contexts with work on which no event could be recorded. See Note [Device-wide wait].
  std::vector<driver::context> unfenced;

  bool empty() const noexcept { return fences.empty() && unfenced.empty(); }

  void add(const prior_work& more) {
    fences.insert(fences.end(), more.fences.begin(), more.fences.end());
    for (const driver::context& context : more.unfenced) {
      if (unfenced.empty() || unfenced.back() != context) unfenced.push_back(context);
    }
  }
};

/// Thread-safe. No driver call is made under its lock, and a step that fails loses no range.
class limbo {
 public:
  struct batch {
    std::vector<range> ranges;
    prior_work work;
    bool on_legacy_stream = false;  // then a later event on that stream covers `work.unfenced`
  };
  using queue = std::list<batch>;

  /// A batch of one, to fill in before the step that must not fail.
  static queue prepare(std::vector<range> ranges) {
    queue made(1);
    made.front().ranges = std::move(ranges);
    return made;
  }

  void add(queue&& batches) noexcept {
    for (const batch& each : batches) bytes_ += size_of(each);
    put_back(batches);
  }

  std::size_t bytes() const noexcept { return bytes_.load(std::memory_order_relaxed); }
  std::size_t unfenced_bytes() const noexcept { return unfenced_bytes_.load(); }

  /// Releases what has finished, without waiting. Gives up after `patience` unfinished batches.
  template <class Release>
  void collect(std::size_t patience, const Release& release) {
    for (std::size_t left = fenced_count(); left > 0 && patience > 0; --left) {
      const auto finished = [](const fence& each) { return each->ready(); };
      if (!resolve_next(finished, release)) --patience;
    }
  }

  /// Waits for the oldest fenced batch and releases it. False if there is none.
  template <class Release>
  bool wait_for_next(const Release& release) {
    const auto finish = [](const fence& each) {
      const activity waiting("holdfast: wait for a stream");
      each->synchronize();
      return true;
    };
    return resolve_next(finish, release);
  }

  /// Orders a stream behind the oldest fenced batch, which only that stream may then use.
  template <class Take>
  bool hand_next_to(stream_ref stream, const Take& take) {
    const auto order = [&](const fence& each) {
      each->precede(stream);
      return true;
    };
    return resolve_next(order, take);
  }

  /// Waits device-wide, after which only fences hold the batches back.
  void wait_for_unfenced() {
    loan taken(*this, unfenced_, unfenced_count());
    std::vector<driver::context> waited;
    for (batch& each : taken.batches) {
      for (const driver::context& context : each.work.unfenced) {
        bool done = false;
        for (const driver::context& earlier : waited) done = done || earlier == context;
        if (done) continue;
        const activity waiting("holdfast: wait for the device");
        context.wait_for_all_work();
        waited.push_back(context);
      }
      each.work.unfenced.clear();
    }
  }

  /// Call when the legacy stream has been given and is usable again.
  void fence_legacy_frees() {
    if (!has_legacy_frees_.exchange(false)) return;
    loan taken(*this, unfenced_, unfenced_count());
    const driver::context here = driver::context::of(CU_STREAM_LEGACY);
    const fence after = fence_on(CU_STREAM_LEGACY);
    for (batch& each : taken.batches) {
      if (!each.on_legacy_stream || each.work.unfenced.front() != here) continue;
      each.work.fences.push_back(after);
      each.work.unfenced.clear();
    }
  }

  std::vector<range> list() const {
    const std::lock_guard lock(mutex_);
    std::vector<range> all;
    for (const queue* batches : {&fenced_, &unfenced_}) {
      for (const batch& each : *batches) {
        all.insert(all.end(), each.ranges.begin(), each.ranges.end());
      }
    }
    return all;
  }

 private:
  /// Batches that one thread works on, outside the lock. Those that it leaves go back.
  struct loan {
    loan(limbo& from, queue& source, std::size_t count) : lender(from) {
      const std::lock_guard lock(lender.mutex_);
      for (; count > 0 && !source.empty(); --count) {
        if (&source == &lender.unfenced_) lender.unfenced_bytes_ -= size_of(source.front());
        batches.splice(batches.end(), source, source.begin());
      }
    }
    ~loan() { lender.put_back(batches); }

    limbo& lender;
    queue batches;
  };

  static std::size_t size_of(const batch& each) noexcept {
    std::size_t total = 0;
    for (const range& part : each.ranges) total += part.size;
    return total;
  }

  void put_back(queue& batches) noexcept {
    const std::lock_guard lock(mutex_);
    while (!batches.empty()) {
      const batch& each = batches.front();
      const bool fenced = each.work.unfenced.empty();
      if (!fenced) unfenced_bytes_ += size_of(each);
      if (!fenced && each.on_legacy_stream) has_legacy_frees_ = true;
      queue& target = fenced ? fenced_ : unfenced_;
      target.splice(target.end(), batches, batches.begin());
    }
  }

  template <class Pass, class Release>
  bool resolve_next(const Pass& pass, const Release& release) {
    loan taken(*this, fenced_, 1);
    if (taken.batches.empty()) return false;
    batch& next = taken.batches.front();
    for (const fence& each : next.work.fences) {
      if (!pass(each)) return false;
    }
    for (; !next.ranges.empty(); next.ranges.pop_back()) {
      release(next.ranges.back());
      bytes_ -= next.ranges.back().size;
    }
    taken.batches.clear();
    return true;
  }

  std::size_t fenced_count() const noexcept {
    const std::lock_guard lock(mutex_);
    return fenced_.size();
  }

  std::size_t unfenced_count() const noexcept {
    const std::lock_guard lock(mutex_);
    return unfenced_.size();
  }

  mutable std::mutex mutex_;
  queue fenced_;
  queue unfenced_;
  std::atomic<std::size_t> bytes_{0};  // loans included
  std::atomic<std::size_t> unfenced_bytes_{0};
  std::atomic<bool> has_legacy_frees_{false};
};

}  // namespace holdfast::detail
