// Freed memory that belongs to no stream and still waits for work to finish.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <list>
#include <mutex>
#include <utility>
#include <vector>

#include <holdfast/core/observer.hpp>
#include <holdfast/pending/prior_work.hpp>
#include <holdfast/placement/range.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Thread-safe. No driver call is made under its lock, and a step that fails loses no range.
class pending_frees {
 public:
  struct batch {
    std::vector<range> ranges;
    prior_work work;
    bool on_legacy_stream = false;  // then a later event on that stream covers `work.unfenced`
    bool must_finish = false;       // being ordered behind its work is not enough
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
    count_ += batches.size();
    const std::lock_guard lock(mutex_);
    put_back(batches);
  }

  /// False if all that is here needs a device-wide wait.
  bool may_collect() const noexcept { return count_ != unfenced_count_ || has_legacy_frees_; }
  std::size_t bytes() const noexcept { return bytes_.load(std::memory_order_relaxed); }
  std::size_t unfenced_bytes() const noexcept { return unfenced_bytes_.load(); }

  /// Releases what has finished, without waiting. Gives up after `patience` unfinished batches.
  template <class Release>
  void collect(std::size_t patience, const Release& release) {
    for (std::size_t left = count_; left > 0 && patience > 0; --left) {
      loan taken(*this, fenced_, brief, 1);
      if (taken.batches.empty()) return;
      const std::vector<fence>& fences = taken.batches.front().work.fences;
      if (std::all_of(fences.begin(), fences.end(), [](const fence& f) { return f->ready(); })) {
        resolve_first(taken, release);
      } else {
        --patience;
      }
    }
  }

  /// Orders a stream behind the oldest fenced batch, which only that stream may then use.
  template <class Take>
  bool hand_next_to(stream_ref stream, const Take& take) {
    loan taken(*this, fenced_, brief, 1);
    if (taken.batches.empty() || taken.batches.front().must_finish) return false;
    for (const fence& each : taken.batches.front().work.fences) each->precede(stream);
    resolve_first(taken, take);
    return true;
  }

  /// Waits for the batches that are fenced now and releases them in turn, until `enough()`.
  /// One thread at a time may wait.
  template <class Release, class Enough>
  bool wait_for_fenced(const Release& release, const Enough& enough) {
    loan taken(*this, fenced_, lengthy, everything);
    while (!enough()) {
      if (taken.batches.empty()) return false;
      const activity waiting("holdfast: wait for a stream");
      for (const fence& each : taken.batches.front().work.fences) each->synchronize();
      resolve_first(taken, release);
    }
    return true;
  }

  /// Waits device-wide, after which only fences hold the batches back.
  void wait_for_unfenced() {
    loan taken(*this, unfenced_, lengthy, everything);
    std::vector<driver::context> waited;
    for (batch& each : taken.batches) {
      for (const driver::context& context : each.work.unfenced) {
        if (std::find(waited.begin(), waited.end(), context) != waited.end()) continue;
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
    loan taken(*this, unfenced_, brief, everything);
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
  enum term { brief, lengthy };
  static constexpr std::size_t everything = ~std::size_t{0};

  /// Batches that one thread works on, outside the lock. Those that it leaves go back. A lengthy
  /// loan waits for the brief ones, so that it misses nothing.
  struct loan {
    loan(pending_frees& from, queue& source, term how_long, std::size_t count) : lender(from) {
      std::unique_lock lock(lender.mutex_);
      while (true) {
        for (; count > 0 && !source.empty(); --count) {
          if (&source == &lender.unfenced_) {
            lender.unfenced_bytes_ -= size_of(source.front());
            --lender.unfenced_count_;
          }
          batches.splice(batches.end(), source, source.begin());
        }
        if (how_long == brief || lender.brief_loans_ == 0) break;
        lock.unlock();
        sched_yield();
        lock.lock();
      }
      counted = how_long == brief && !batches.empty();
      if (counted) ++lender.brief_loans_;
    }

    ~loan() {
      const std::lock_guard lock(lender.mutex_);
      lender.put_back(batches);
      if (counted) --lender.brief_loans_;
    }

    pending_frees& lender;
    queue batches;
    bool counted = false;
  };

  static std::size_t size_of(const batch& each) noexcept {
    std::size_t total = 0;
    for (const range& part : each.ranges) total += part.size;
    return total;
  }

  void put_back(queue& batches) noexcept {
    while (!batches.empty()) {
      const batch& each = batches.front();
      const bool fenced = each.work.unfenced.empty();
      if (!fenced) {
        unfenced_bytes_ += size_of(each);
        ++unfenced_count_;
        if (each.on_legacy_stream) has_legacy_frees_ = true;
      }
      queue& target = fenced ? fenced_ : unfenced_;
      target.splice(target.end(), batches, batches.begin());
    }
  }

  template <class Release>
  void resolve_first(loan& taken, const Release& release) {
    for (auto& ranges = taken.batches.front().ranges; !ranges.empty(); ranges.pop_back()) {
      release(ranges.back());
      bytes_ -= ranges.back().size;
    }
    taken.batches.pop_front();
    --count_;
  }

  mutable std::mutex mutex_;
  queue fenced_;
  queue unfenced_;
  std::size_t brief_loans_ = 0;
  std::atomic<std::size_t> count_{0};  // this and `bytes_` include the loans
  std::atomic<std::size_t> bytes_{0};
  std::atomic<std::size_t> unfenced_count_{0};
  std::atomic<std::size_t> unfenced_bytes_{0};
  std::atomic<bool> has_legacy_frees_{false};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
