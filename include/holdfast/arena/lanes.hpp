// Moves blocks between the streams' lanes and the heap. See Note [Life of a free block].
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include <holdfast/arena/cache_allowance.hpp>
#include <holdfast/arena/heap.hpp>
#include <holdfast/arena/lane_table.hpp>
#include <holdfast/arena/usage.hpp>
#include <holdfast/core/statistics.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// A function that is given a lane needs it locked. One that is also given a stream needs the
/// lane's own, not capturing, and may unlock the lane for a while: see Note [Recording].
class lanes {
 public:
  lanes(lane_table& table, heap& shared, pending_frees& pending, usage& used,
        driver::context primary, bool reuses_frees, std::size_t limit)
      : table_(table),
        heap_(shared),
        pending_(pending),
        usage_(used),
        primary_(primary),
        reuses_frees_(reuses_frees),
        allowance_(limit) {}

  [[gnu::always_inline]] locked_lane find(driver::stream_id id) const noexcept {
    return table_.find(id);
  }

  locked_lane find_to_take(driver::stream_id id) const noexcept { return table_.find_to_take(id); }

  bool has_cached(driver::stream_id id) const noexcept {
    const locked_lane own = table_.find_to_take(id);
    return own && own->cache.allowance != 0;
  }
  std::size_t count() const noexcept { return table_.count(); }

  void set_limit(std::size_t limit) noexcept { allowance_.set_limit(limit); }

  /// The stream's lane, which it gets now if it has none.
  locked_lane claim(maybe_stream stream) {
    if (!stream) return {};
    return table_.claim(lane::id_of(stream), [&](lane& taken) {
      const driver::context context = driver::context::of(stream->get());
      pending_.note_context(context);
      collect(taken);
      retire_pending(taken);
      retire_cache(taken);
      if (taken.context != context) taken.open->after = taken.sealed->after = nullptr;
      taken.context = context;
      taken.handle = stream->get();
      taken.is_interleaved = false;
      taken.traffic = taken.refusals = taken.refills = 0;
      taken.unreported.reported = 0;
    });
  }

  /// The free ranges that a lane's stream may use, or with no lane those that any may. The heap
  /// must be locked.
  placement::free_space<region_map> space_of(lane* own) const noexcept {
    if (own == nullptr || !reuses_frees_) return {{&heap_.ranges}, heap_.regions};
    return {{&own->open->ranges, &own->sealed->ranges, &heap_.ranges}, heap_.regions};
  }

  /// Takes a block from the stream's ranges or the heap. A small size stocks the cache with more.
  address refill(lane& own, const placement::request& wanted) {
    own.passed_over = 0;
    const std::size_t size = wanted.size;
    std::size_t extra = size <= placement::largest_small_block ? own.cache.next_refill(size) : 0;
    if (extra == 0 || !make_room(own, extra * size)) return take(own, wanted);
    const address run = take(own, {(extra + 1) * size, wanted.alignment, wanted.zone});
    if (run != nowhere) {
      for (; extra > 0; --extra) own.cache.stock({run + extra * size, size});
      return run;
    }
    const address block = take(own, wanted);
    for (address more = block; extra > 0 && more != nowhere; --extra) {
      more = take(own, {size, placement::unit, wanted.zone});
      if (more != nowhere) own.cache.stock({more, size});
    }
    return block;
  }

  /// Frees a block that did not fit in the cache. If it throws, the block is not freed.
  void overflow(lane& own, stream_ref stream, range block) {
    const bool allowed = make_room(own, block.size);
    if (allowed) own.cache.spill(block.size);
    if (allowed && own.cache.put(block)) return;
    // Bins that fill the whole allowance with other sizes would send every free this way.
    const bool crowded = !allowed && block.size <= placement::largest_small_block &&
                         own.cache.bytes() > 2 * own.cache.unmerged_bytes();
    own.cache.has_ended_phase =
        reuses_frees_ && std::exchange(own.refills_at_overflow, own.refills) == own.refills;
    flush(own, stream, crowded ? with_bins : unmerged_only, {&block, 1});
    allowance_.lower(own.cache.allowance, own.cache.bytes());
  }

  enum extent { unmerged_only, with_bins };

  /// Fences that part of the cache and `blocks` with one event, and merges them.
  void flush(lane& own, stream_ref stream, extent what = unmerged_only,
             std::span<const range> blocks = {}) {
    const bool bins_too = what == with_bins;
    if (blocks.empty() && (bins_too ? own.cache.bytes() : own.cache.unmerged_bytes()) == 0) return;
    record(own, stream);
    const auto give = [&](std::span<const range> freed) {
      if (own.is_interleaved && is_busy(own)) absorb_neighbours(own, freed);
      own.open->ranges.give(freed, heap_.regions);
    };
    own.cache.empty_unmerged(give);
    if (bins_too) own.cache.empty_bins(give);
    give(blocks);
  }

  /// Leaves the stream holding nothing unfenced, and no allowance.
  void flush_all(lane& own, stream_ref stream) {
    flush(own, stream, with_bins);
    allowance_.lower(own.cache.allowance, 0);
  }

  /// Gives the stream a stitched block that it frees, or a pending range that it now follows.
  void adopt(lane& own, stream_ref stream, range part) {
    record(own, stream);
    heap_.give_to(own.open->ranges, part, heap_.regions.zone_at(part.begin));
  }

  /// Frees for everyone what the lane's completed events cover. Does not wait.
  void collect(lane& any) {
    usage_.report(any.unreported);
    any.is_interleaved = any.is_interleaved || any.open->ranges.bytes() != 0;
    if (!free_if_complete(*any.sealed)) return;
    if (free_if_complete(*any.open)) {
      any.has_pending.store(false, std::memory_order_relaxed);
    } else {
      std::swap(any.open, any.sealed);
    }
  }

  /// `request` is the size that is wanted, if the caller can grow instead.
  void collect_all(driver::stream_id except = lane::no_stream, std::size_t request = unlimited) {
    table_.for_each([&](lane& each) {
      if (!each.has_pending.load(std::memory_order_relaxed)) return;
      const locked_lane locked(each);
      if (each.stream == except || keeps_its_ranges(each, request)) return;
      allowance_.lower(each.cache.allowance, each.cache.bytes());
      collect(each);
    });
  }

  /// Moves every fenced range to the pending frees, where it can be waited for without a lock.
  void retire_all_pending(driver::stream_id except = lane::no_stream,
                          std::size_t request = unlimited) {
    for_each([&](lane& each) {
      usage_.report(each.unreported);
      if (each.stream != except && !keeps_its_ranges(each, request)) retire_pending(each);
    });
  }

  /// Moves every cache there too, unfenced. Pass the result to `after_device_wait`.
  std::size_t retire_all_caches() {
    for_each([&](lane& each) { retire_cache(each); });
    return allowance_.take_stranded();
  }

  void after_device_wait(std::size_t retired) noexcept { allowance_.recover(retired); }

  /// Locks each lane in turn.
  template <class Visitor>
  void for_each(const Visitor& visitor) {
    table_.for_each([&](lane& each) {
      const locked_lane locked(each);
      visitor(each);
    });
  }

 private:
  // Streams that come and go with little traffic strand nothing.
  static constexpr std::size_t traffic_to_earn_an_allowance = 32;

  static constexpr std::size_t largest_modest_block = 16 << 20;

  bool is_busy(const lane& any) const noexcept { return reuses_frees_ && any.refills >= 256; }

  /// Note [Busy lanes]
  /// A stream that keeps allocating will need its own holes, and streams that took them from one
  /// another would all queue for the heap. So a modest request lets such a stream keep them, while
  /// they are few beside its live blocks, until others have grown by a little without its
  /// allocating.
  bool keeps_its_ranges(lane& other, std::size_t request) const noexcept {
    if (request > largest_modest_block || !is_busy(other)) return false;
    const auto free =
        static_cast<std::ptrdiff_t>(other.open->ranges.bytes() + other.sealed->ranges.bytes());
    const std::ptrdiff_t live =
        std::min(other.unreported.reported, static_cast<std::ptrdiff_t>(usage_.used()));
    other.passed_over += request;
    return other.passed_over <= 2 * largest_modest_block && free <= live / 4;
  }

  /// Moves the heap's modest ranges that adjoin these blocks into the lane, where they can merge.
  void absorb_neighbours(lane& own, std::span<const range> freed) {
    own.open->ranges.reserve(3 * freed.size());
    const std::lock_guard lock(heap_.lock);
    for (const range block : freed) {
      if (block.size <= placement::largest_small_block) continue;
      const std::size_t before = heap_.ranges.ending_at(block.begin);
      for (const range each : {range{block.begin - before, before},
                               range{block.end(), heap_.ranges.beginning_at(block.end())}}) {
        if (each.size == 0 || each.size > largest_modest_block) continue;
        own.open->ranges.give(each, heap_.ranges.remove(each.begin), heap_.regions);
      }
    }
  }

  // With the default alignment no small range is split in three, so this then does not throw.
  address take(lane& own, const placement::request& wanted) {
    if (own.is_interleaved && wanted.zone == placement::zone::large && reuses_frees_ &&
        (wanted.size > largest_modest_block || !is_busy(own))) {
      const std::lock_guard lock(heap_.lock);
      return space_of(&own).take_from_shortest_run(wanted);
    }
    if (reuses_frees_) {
      address block = own.open->ranges.take(wanted);
      if (block == nowhere) block = own.sealed->ranges.take(wanted);
      if (block != nowhere) return block;
    }
    return heap_.take(wanted);
  }

  // Only the arena's own context is covered by its device-wide wait.
  bool make_room(lane& own, std::size_t bytes) noexcept {
    return ++own.traffic > traffic_to_earn_an_allowance && own.context == primary_ &&
           allowance_.raise(own.cache.allowance, own.cache.bytes() + bytes, own.refusals,
                            own.refills != 0);
  }

  static void record(lane& own, stream_ref stream) {
    // An event that a sealed or a pending batch waits for must stay where it is.
    fence after = own.open->after.use_count() == 1 ? own.open->after : nullptr;
    {
      const unlocked_to_record unlocked(own);
      if (!after) after = event_stock::take(own.context);
      after->record(stream);
    }
    own.open->after = std::move(after);
    own.has_pending.store(true, std::memory_order_relaxed);
  }

  bool free_if_complete(generation& batch) {
    if (batch.ranges.bytes() == 0) return true;
    if (!batch.after->ready()) return false;
    const std::lock_guard lock(heap_.lock);
    batch.ranges.give_all_to(heap_.ranges, heap_.regions);
    return true;
  }

  void retire_pending(lane& any) {
    for (generation* each : {any.sealed.get(), any.open.get()}) {
      if (each->ranges.bytes() == 0) continue;
      pending_frees::queue batch =
          pending_frees::prepare(each->ranges.list(), prior_work(each->after));
      each->after = nullptr;
      send_to_pending(any, std::move(batch), each->ranges.bytes());
      each->ranges.clear();
    }
    any.has_pending.store(false, std::memory_order_relaxed);
  }

  void retire_cache(lane& any) {
    const std::size_t bytes = any.cache.bytes();
    if (bytes != 0) {
      pending_frees::queue batch =
          pending_frees::prepare({}, pending_.awaited.work_on(any.handle, any.stream, primary_));
      any.cache.list(batch.front().ranges);
      const auto discard = [](std::span<const range>) {};
      any.cache.empty_unmerged(discard);
      any.cache.empty_bins(discard);
      send_to_pending(any, std::move(batch), bytes);
    }
    allowance_.strand(any.cache.allowance, bytes);
  }

  void send_to_pending(lane& from, pending_frees::queue batch, std::size_t bytes) noexcept {
    usage_.report(from.unreported);
    batch.front().stream = from.stream;
    pending_.add(std::move(batch));
    usage_.allocated(bytes);
  }

  lane_table& table_;
  heap& heap_;
  pending_frees& pending_;
  usage& usage_;
  const driver::context primary_;
  const bool reuses_frees_;
  alignas(64) cache_allowance allowance_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
