// Moves blocks between the streams' caches and the heap. See Note [Life of a free block].
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <holdfast/arena/allowance.hpp>
#include <holdfast/arena/heap.hpp>

namespace holdfast::detail {

/// A function that is given a lane needs it locked. One that is also given a stream needs the
/// lane's own, not capturing.
class lanes {
 public:
  lanes(heap& ranges, limbo& waiting, driver::context primary, bool reuses_frees, std::size_t limit)
      : table_(reuses_frees),
        heap_(ranges),
        limbo_(waiting),
        primary_(primary),
        allowance_(limit) {}

  locked_lane find(driver::stream_id id) const noexcept { return table_.find(id); }

  locked_lane claim(stream_ref stream, driver::stream_id id) {
    return table_.claim(id, [&](lane& taken) {
      const driver::context context = driver::context::of(stream.get());
      {
        const heap::visit ranges(heap_);
        ranges->add_owner(taken.open.owner);
        ranges->add_owner(taken.sealed.owner);
      }
      sweep(taken);
      retire_pending(taken);
      retire_cache(taken);
      if (taken.context != context) taken.open.after = taken.sealed.after = nullptr;
      taken.context = context;
      taken.traffic = 0;
    });
  }

  /// Takes a block from the heap, and for a small size stocks the cache with more.
  address refill(lane& own, const placement::request& wanted) {
    const std::size_t size = wanted.size;
    std::size_t extra = 0;
    if (size <= placement::largest_small_block && wanted.alignment == placement::unit) {
      extra = own.cache.next_refill(size);
      if (extra != 0 && !make_room(own, extra * size)) extra = 0;
    }
    const heap::visit ranges(heap_, &own);
    const auto take = [&](std::size_t bytes) {
      return ranges.taken(ranges->take({bytes, wanted.alignment, wanted.zone}, own.rights), bytes);
    };
    if (extra == 0) return take(size);
    ranges->reserve(extra + 2);
    if (const address run = take((extra + 1) * size); run != nowhere) {
      for (; extra > 0; --extra) own.cache.stock({run + extra * size, size});
      return run;
    }
    const address block = take(size);
    for (address more = block; extra > 0 && more != nowhere; --extra) {
      if ((more = take(size)) != nowhere) own.cache.stock({more, size});
    }
    return block;
  }

  /// Frees a block that did not fit in the cache. If it throws, the block is not freed.
  void overflow(lane& own, stream_ref stream, range block) {
    const bool allowed = make_room(own, block.size);
    if (allowed) own.cache.spill(block.size);
    if (allowed && own.cache.put(block)) return;
    // Bins that fill the whole budget with other sizes would send every free this way.
    const bool crowded = !allowed && block.size <= placement::largest_small_block &&
                         own.cache.bytes() > 2 * own.cache.outbox_bytes();
    flush(own, stream, crowded, {&block, 1});
  }

  /// Fences the outbox, perhaps the bins, and `blocks` with one event, and moves them to the heap.
  void flush(lane& own, stream_ref stream, bool bins_too, std::span<const range> blocks = {}) {
    if (blocks.empty() && (bins_too ? own.cache.bytes() : own.cache.outbox_bytes()) == 0) return;
    record(own, stream);
    {
      const heap::visit ranges(heap_, &own);
      const auto give = [&](std::span<const range> freed) { ranges.give(freed, own.open.owner); };
      own.cache.empty_outbox(give);
      if (bins_too) own.cache.empty_bins(give);
      give(blocks);
    }
    allowance_.lower(own.cache.budget, own.cache.bytes());
  }

  /// Gives the stream a range that it has been ordered behind.
  void adopt(lane& own, stream_ref stream, range part) {
    record(own, stream);
    heap::visit(heap_, &own).give(part, own.open.owner);
  }

  /// Frees for everyone what the lane's completed events cover. Does not wait.
  void sweep(lane& any) {
    if (any.sealed.pending && !free_if_complete(any.sealed)) return;
    if (any.open.pending && !free_if_complete(any.open)) std::swap(any.open, any.sealed);
    any.has_pending.store(any.sealed.pending, std::memory_order_relaxed);
  }

  void sweep_all(driver::stream_id except = lane::no_stream) {
    table_.for_each([&](lane& each) {
      if (!each.has_pending.load(std::memory_order_relaxed)) return;
      const locked_lane locked(each);
      if (each.stream != except) sweep(each);
    });
  }

  /// Moves every fenced range to limbo, where it can be waited for without a lock.
  void retire_all_pending() {
    for_each([&](lane& each) { retire_pending(each); });
  }

  /// Moves every cache to limbo too, and waits device-wide if anything there is unfenced.
  void recover_unfenced() {
    for_each([&](lane& each) { retire_cache(each); });
    const std::size_t stranded = allowance_.stranded();
    limbo_.wait_for_unfenced();
    allowance_.recover(stranded);
  }

  /// Locks each lane in turn.
  template <class Visitor>
  void for_each(const Visitor& visitor) {
    table_.for_each([&](lane& each) {
      const locked_lane locked(each);
      if (each.stream != lane::no_stream) visitor(each);
    });
  }

 private:
  // Streams that come and go with little traffic strand nothing.
  static constexpr std::size_t traffic_to_earn_a_budget = 32;

  // Only the arena's own context is covered by its device-wide wait.
  bool make_room(lane& own, std::size_t bytes) noexcept {
    return ++own.traffic > traffic_to_earn_a_budget && own.context == primary_ &&
           allowance_.raise(own.cache.budget, own.cache.bytes() + bytes);
  }

  static void record(lane& own, stream_ref stream) {
    if (!own.open.after) own.open.after = std::make_shared<event>(own.context);
    own.open.after->record(stream);
    own.open.pending = true;
    own.has_pending.store(true, std::memory_order_relaxed);
  }

  bool free_if_complete(generation& batch) {
    if (!batch.after->ready()) return false;
    heap::visit(heap_)->disown(batch.owner);
    batch.pending = false;
    return true;
  }

  void retire_pending(lane& any) {
    for (generation* each : {&any.sealed, &any.open}) {
      if (!each->pending) continue;
      const heap::visit ranges(heap_, &any);
      limbo::queue batch = limbo::prepare(ranges->list(each->owner));
      batch.front().work.fences.reserve(1);
      ranges->reserve(1);
      each->pending = false;
      if (batch.front().ranges.empty()) continue;
      batch.front().work.fences.push_back(std::move(each->after));
      for (const range part : batch.front().ranges) {
        ranges->cut(part, part);
        ranges.taken(part.begin, part.size);
      }
      limbo_.add(std::move(batch));
    }
    any.has_pending.store(false, std::memory_order_relaxed);
  }

  void retire_cache(lane& any) {
    const std::size_t bytes = any.cache.bytes();
    if (bytes != 0) {
      limbo::queue batch = limbo::prepare({});
      any.cache.list(batch.front().ranges);
      batch.front().work.unfenced.push_back(primary_);
      const heap::visit ranges(heap_, &any);
      const auto discard = [](std::span<const range>) {};
      any.cache.empty_outbox(discard);
      any.cache.empty_bins(discard);
      limbo_.add(std::move(batch));
    }
    allowance_.strand(any.cache.budget, bytes);
  }

  lane_table table_;
  heap& heap_;
  limbo& limbo_;
  const driver::context primary_;
  alignas(64) allowance allowance_;
};

}  // namespace holdfast::detail
