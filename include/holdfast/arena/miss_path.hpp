// Finds a block when the stream's cache has none, from the cheapest remedy to the dearest.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>

#include <holdfast/arena/host_batches.hpp>
#include <holdfast/arena/pacing.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Thread-safe. The host waits for a stream here only to pace itself. A search that fails gives
/// `nowhere`.
class miss_path {
 public:
  struct arena_parts {
    bool orders_streams;  // a stream may have a block before its earlier work on it has finished
    lanes& streams;
    supply& source;
    heap& shared;
    const backing& memory;
    pending_frees& pending;
    usage& used;
    observer* watcher;
  };

  explicit miss_path(const arena_parts& parts) : parts_(parts) {}

  /// The first step, with the stream's lane locked. It does not grow the arena.
  [[gnu::noinline]] address refill(lane& own, stream_ref stream,
                                   const placement::request& wanted) try {
    // Many unmerged blocks would spread the arena.
    if (std::exchange(own.cache.has_ended_phase, false) ||
        (own.cache.unmerged_bytes() > most_unmerged() && !batches_.is_filling(own, wanted.size))) {
      lanes_.flush(own, stream);
    }
    if (own.unreported.exceeds(most_unmerged())) parts_.used.report(own.unreported);
    ++own.refills;
    address block = lanes_.refill(own, wanted);
    if (block == nowhere && !parts_.orders_streams) block = recycle(own, stream, wanted);
    if (block == nowhere && supply_.shares_zones()) {
      block = placement::in_any_zone(wanted,
                                     [&](const auto& each) { return lanes_.refill(own, each); });
    }
    return block;
  } catch (const error&) {
    return nowhere;  // the general path tries again, and reports
  }

  /// Frees a block that the cache had no room for. If it throws, the block is not freed.
  void overflow(lane& own, stream_ref stream, range block) {
    lanes_.overflow(own, stream, block);
    own.unreported.freed(block.size);
    if (own.unreported.exceeds(most_unmerged())) parts_.used.report(own.unreported);
  }

  /// The caller counts the block as used.
  address find(maybe_stream stream, const placement::request& wanted, effort how) {
    if (how == effort::usual) return search_or_grow(stream, wanted);
    if (const locked_lane own = lanes_.claim(stream)) lanes_.flush_all(*own, *stream);
    // An ordered stream can adopt the unfinished batches as they are.
    collect(is_ordered(stream) ? many_batches : pending_frees::all);
    const bool may_wait = how == effort::waiting;
    const address block =
        supply_.rearrange(stream, wanted, may_wait ? device_wait::allowed : device_wait::forbidden);
    if (block != nowhere || !is_ordered(stream)) return block;
    lanes_.retire_all_pending();
    const std::size_t most = std::max(parts_.memory.limit(), parts_.memory.reserved());
    if (wanted.size > most - std::min(most, parts_.used.used())) return nowhere;
    return adopt_pending(*stream, wanted, std::nullopt);
  }

  /// Frees for everyone what has been seen to finish.
  void collect(std::size_t most_unfinished = many_batches,
               driver::stream_id except = lane::no_stream, std::size_t request = unlimited) {
    parts_.pending.collect(most_unfinished, [&](range unused) { release(unused); });
    lanes_.collect_all(except, request);
  }

  /// Before growth. See Note [Pacing].
  template <class PendingBytes, class Found>
  void pace(std::size_t size, const PendingBytes& pending_bytes, const Found& found) {
    const std::size_t peak = parts_.used.peak();
    const std::size_t grown = parts_.memory.reserved() + size;
    pacing_.wait(size, peak, grown - std::min(grown, peak), pending_bytes, found);
  }

  /// Before pages are mapped outside the heap: its own go first, if much is idle.
  void make_way(std::size_t bytes) {
    if (!has_much_idle()) return;
    collect();
    supply_.shrink(bytes, supply_.initial_size(), device_wait::forbidden);
  }

  void release(range unused) {
    if (parts_.watcher != nullptr) {
      parts_.watcher->blocks_removed(reinterpret_cast<void*>(unused.begin), unused.size);
    }
    parts_.shared.give(unused);
    parts_.used.freed(unused.size);
  }

 private:
  static constexpr std::size_t many_batches = 64;
  static constexpr std::size_t much_idle = 64 << 20;

  bool is_ordered(maybe_stream stream) const noexcept { return stream && parts_.orders_streams; }

  bool has_much_idle() const noexcept {
    const std::size_t reserved = parts_.memory.reserved();
    return reserved >= parts_.used.used() + std::max(much_idle, reserved / 8);
  }

  /// What a stream may leave unmerged, or unreported.
  std::size_t most_unmerged() const noexcept {
    return std::max<std::size_t>(1 << 20, std::bit_floor(parts_.memory.reserved() / 96));
  }

  /// Takes back the stream's own pinned or managed blocks: first those that are fenced already.
  address recycle(lane& own, stream_ref stream, const placement::request& wanted) {
    lanes_.collect(own);
    const address block = lanes_.refill(own, wanted);
    if (block != nowhere || batches_.needs_room(own, wanted.size)) return block;
    lanes_.flush(own, stream);
    lanes_.collect(own);
    return lanes_.refill(own, wanted);
  }

  address search_or_grow(maybe_stream stream, const placement::request& wanted) {
    bool grows_for_batch = false;
    if (const locked_lane own = lanes_.claim(stream)) {
      const bool is_cacheable = wanted.alignment <= placement::wide_unit;
      const address block = is_cacheable ? own->cache.take(wanted.size, wanted.alignment) : nowhere;
      if (block != nowhere) return block;
      // Where zones are shared, `refill` has looked for that room in the others.
      grows_for_batch = batches_.needs_room(*own, wanted.size) && !supply_.shares_zones();
    }
    address block = grows_for_batch ? supply_.grow(stream, wanted) : nowhere;
    if (block == nowhere) block = supply_.search(stream, wanted);
    if (block != nowhere) return block;

    // An ordered stream can use its own ranges as they are, those that it has lost included.
    const driver::stream_id id = is_ordered(stream) ? lane::id_of(stream) : lane::no_stream;
    collect(many_batches, id, wanted.size);
    block = supply_.search(stream, wanted);
    if (block == nowhere && is_ordered(stream)) block = adopt_pending(*stream, wanted, id);
    if (block == nowhere) block = await_pending(stream, id, wanted);
    if (block == nowhere && is_ordered(stream))
      block = supply_.stitch(*stream, wanted, stitcher::urgency::thrift);
    if (block != nowhere) return block;
    move_idle_pages(stream, wanted);
    return supply_.grow(stream, wanted);
  }

  address await_pending(maybe_stream stream, driver::stream_id ordered,
                        const placement::request& wanted) {
    if (!pacing::may_apply(wanted.size, parts_.used.peak(), parts_.memory.reserved()))
      return nowhere;
    // A lane's ranges share two events. Each batch that leaves it has its own, and comes back
    // sooner.
    lanes_.retire_all_pending(ordered, wanted.size);
    address block = nowhere;
    const auto pending_bytes = [&] {
      return parts_.pending.has_fenced() ? parts_.pending.bytes() : 0;
    };
    pace(wanted.size, pending_bytes, [&] {
      collect(many_batches, ordered, wanted.size);
      return (block = supply_.search(stream, wanted)) != nowhere;
    });
    return block;
  }

  /// Note [Moving pages]
  /// While much is idle in holes that do not serve the request, their pages go back before the
  /// arena grows. A loop that needs the holes again gets new pages there, and then needs no new
  /// addresses. From then on moves draw on an allowance, so the loop does not move pages at
  /// every step.
  void move_idle_pages(maybe_stream stream, const placement::request& wanted) {
    // Holes in a smaller zone that span a page would serve its requests as they are.
    if (wanted.zone == placement::zone::large) has_large_zone_ = true;
    if (!has_large_zone_ || !has_much_idle()) return;
    if (!supply_.should_move_pages(stream, wanted)) return;
    collect(many_batches, lane::no_stream, wanted.size);
    if (wanted.zone != placement::zone::large && parts_.shared.fits(wanted)) return;
    supply_.shrink(wanted.size, supply_.initial_size(), device_wait::forbidden);
  }

  /// Orders the stream behind pending batches, or behind those of `only`, until the block fits.
  address adopt_pending(stream_ref stream, const placement::request& wanted,
                        std::optional<driver::stream_id> only) {
    const auto adopt = [&](range part) {
      lanes_.adopt(*lanes_.claim(stream), stream, part);
      parts_.used.freed(part.size);
    };
    address block = nowhere;
    while (block == nowhere && parts_.pending.hand_next_to(stream, only, adopt)) {
      block = only ? supply_.search(stream, wanted) : supply_.search_any_zone(stream, wanted);
    }
    return block;
  }

  const arena_parts parts_;
  lanes& lanes_ = parts_.streams;
  supply& supply_ = parts_.source;
  std::atomic<bool> has_large_zone_{false};
  pacing pacing_;
  const host_batches batches_{!parts_.orders_streams, lanes_, parts_.memory, parts_.used, supply_};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
