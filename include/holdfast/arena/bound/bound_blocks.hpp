// Allocates and frees under the frameworks' rule. See Note [Bound blocks].
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <list>
#include <mutex>
#include <stdexcept>
#include <vector>

#include <holdfast/arena/bound/bound_lane_table.hpp>
#include <holdfast/arena/bound/delayed_frees.hpp>
#include <holdfast/arena/bound/recorded_streams.hpp>
#include <holdfast/arena/live_blocks.hpp>
#include <holdfast/arena/miss_path.hpp>
#include <holdfast/graph/graph_blocks.hpp>
#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

enum class bound_free { unknown, complete, delayed };

/// Thread-safe. `reuse` and `deallocate`, at the top, are the hot path.
class bound_blocks {
 public:
  /// A block from what the stream has freed, or null. It never waits.
  [[gnu::always_inline]] void* reuse(stream_ref stream, std::size_t bytes, pool_id pool) {
    if (bytes - 1 >= most_bytes.load(std::memory_order_relaxed)) return nullptr;
    driver::stream_id id;
    if (pool == no_pool && is_eager(cuda_, stream, id)) [[likely]] {
      if (bound_lane* const own = lanes_.guess(id)) [[likely]] {
        const std::lock_guard lock(own->lock);
        if (own->stream == id && own->delayed.empty()) [[likely]] {
          return take(*own, bytes);
        }
      }
    }
    return reuse_generally(stream, bytes, pool);
  }

  /// Touches no stream but those given to `record_stream`. An unknown block changes nothing.
  [[gnu::always_inline]] bound_free deallocate(void* pointer, bound_block& freed) noexcept try {
    const auto begin = reinterpret_cast<address>(pointer);
    const found_block found = look_up(begin);
    if (found.own == nullptr) return bound_free::unknown;
    bound_lane& own = *found.own;
    if (cuda_.forked) return bound_free::complete;  // the lane's lock may be held for good
    std::unique_lock lock(own.lock);
    if (!found.is_current()) return bound_free::unknown;
    freed = {begin, found.record.bytes(), own.handle, own.pool};
    const range block{begin, parts_.live.size_of(found.record)};
    if (parts_.watcher != nullptr) parts_.watcher->blocks_removed(pointer, block.size);
    if (found.record.is(block_record::listed)) [[unlikely]] {
      return delay({freed, block.size}, found, lock);
    }
    if (found.record.is(block_record::stitched)) [[unlikely]] {
      put_stitched(own, block);
    } else {
      own.put(block, parts_.shared.regions);
    }
    own.count_freed(block.size);
    --own.users;
    found.slot->store({});
    return bound_free::complete;
  } catch (const std::exception& failure) {
    diagnose(severity::error, failure.what());
    return bound_free::complete;
  }

  /// What it needs of its arena.
  struct arena_parts {
    driver::context primary;
    graph_blocks& graphs;
    pending_frees& pending;
    block_table& table;
    const live_blocks& live;
    heap& shared;
    usage& used;
    supply& source;
    miss_path& misses;
    observer* watcher;
  };

  std::atomic<std::size_t> most_bytes{0};  // that `reuse` serves

  explicit bound_blocks(const arena_parts& parts)
      : parts_(parts),
        lanes_(parts.shared.regions, parts.pending, parts.used, parts.primary),
        delayed_(parts.shared) {}

  /// An allocation that `reuse` could not serve. It goes on with `find_room` and `hand_out`.
  struct request {
    lane_user own;
    placement::request wanted;
    bool knows_stream;  // a failed or blocked stream tells nothing by which to know it
    bool has_met_shortage = false;
    bool has_waited = false;
  };

  request prepare(stream_ref stream, std::size_t bytes, pool_id pool) {
    const driver::capture capture = driver::capture_of(stream.get());
    return {lane_user(claim(stream, pool, capture)),
            {parts_.live.size_of(bytes, true), placement::wide_unit},
            pool != no_pool || capture.state == driver::stream_state::eager ||
                capture.state == driver::stream_state::capturing};
  }

  /// A block, or `nowhere`.
  address find_room(request& asked, effort how) {
    if (!asked.knows_stream) return take_unused(asked, how);
    address block = find_near(*asked.own, asked.wanted);
    if (block != nowhere || how == effort::usual) return block;
    block = stitch(*asked.own, asked.wanted, stitcher::urgency::shortage);
    if (block != nowhere) return block;
    if (!std::exchange(asked.has_met_shortage, true)) ++shortages_;
    while (block == nowhere && parts_.source.shrink(asked.wanted.size, 0, device_wait::forbidden)) {
      block = parts_.source.grow(*asked.own, asked.wanted);
    }
    // Other zones and other lanes' addresses are a last resort, because blocks there split holes.
    return block != nowhere || how != effort::waiting || !std::exchange(asked.has_waited, true)
               ? block
               : take_unused(asked, how);
  }

  void* hand_out(const request& asked, address block, std::size_t bytes) {
    const std::lock_guard lock(asked.own->lock);
    const bool is_stitched = parts_.shared.regions.views.contains(block);
    void* const opened = open(*asked.own, {block, asked.wanted.size}, bytes,
                              is_stitched ? block_record::stitched : 0UL);
    parts_.used.report(asked.own->unreported);
    return opened;
  }

  /// `begin` is 0 if no live bound block begins there.
  bound_block find(const void* pointer) const noexcept {
    const auto begin = reinterpret_cast<address>(pointer);
    const found_block found = look_up(begin);
    if (found.own == nullptr || cuda_.forked) return {};
    const std::lock_guard lock(found.own->lock);
    return {begin, found.record.bytes(), found.own->handle, found.own->pool};
  }

  /// The block's free will wait for all that the stream has queued by then. A default stream is
  /// that of the current context.
  void record_stream(stream_ref stream, const void* pointer) {
    const auto begin = reinterpret_cast<address>(pointer);
    const found_block found = require(begin);
    const driver::context context = context_of(stream);
    if (stream.get() == found.own->handle && context == found.own->context &&
        stream != stream_ref(CU_STREAM_PER_THREAD)) {
      return;
    }
    const bool eager = driver::capture_of(stream.get()).state != driver::stream_state::capturing;
    recorded_.add(begin, {stream, context, eager});
    mark_recorded(found);
  }

  /// The block's free will wait for the work that the stream has queued so far.
  void record_use(stream_ref stream, address begin) {
    const found_block found = require(begin);
    driver::require_eager(stream.get(), "record_use of a bound block");
    recorded_.add(begin, prior_work(fence_on(stream)));
    mark_recorded(found);
  }

  /// The stream is about to be destroyed. See Note [Bequests].
  void end_stream(stream_ref stream) {
    const lane_user own(find_lane(stream, no_pool));
    if (!own) return;
    const relaxed_capture_scope relaxed;
    lanes_.bequeath(id_of_eager(stream), fence_on(stream));
  }

  /// A pool is open from its first allocation until this call.
  void close_pool(pool_id pool) { lanes_.close_pool(pool, false); }

  /// No capture is under way, so no block waits for a capture's branches any longer.
  void end_captures() { finish_delayed(delayed_frees::after_captures); }

  std::size_t pool_bytes(pool_id pool) {
    std::size_t total = 0;
    lanes_.for_each_in(pool, [&](bound_lane& each) { total += each.borrowed; });
    return total;
  }

  /// Makes free memory of a stream or a pool into this block. False if it is not all free there.
  bool restore(const bound_block& earlier) {
    const lane_user own(find_lane(earlier.stream, earlier.pool));
    if (!own || earlier.begin % placement::wide_unit != 0) return false;
    delayed_.finish(*own, delayed_frees::wait);
    const range block{earlier.begin, parts_.live.size_of(earlier.bytes, true)};
    const std::lock_guard lock(own->lock);
    own->merge_cache(parts_.shared.regions, true);
    if (!own->ranges.take_exactly(block)) return false;
    open(*own, block, earlier.bytes);
    return true;
  }

  /// Moves what lanes have freed to the pending frees, except in open pools. It may wait for
  /// recorded streams.
  void retire_all() {
    finish_delayed(delayed_frees::wait);
    lanes_.retire_all();
  }

  void add_to(statistics& now) {
    lanes_.for_each([&](bound_lane& each) {
      parts_.used.report(each.unreported);
      (each.is_held ? now.graph_bytes : now.cached_bytes) += each.free_bytes();
      (each.is_held ? now.graph_bytes : now.pending_bytes) += each.delayed_bytes;
    });
  }

  /// Locks each lane in turn.
  template <class Visitor>
  void for_each_lane(const Visitor& visitor) {
    lanes_.for_each(visitor);
  }

  std::vector<bound_block> list_live() const {
    std::vector<bound_block> all;
    parts_.table.for_each_live([&](address begin, block_record, const block_table::slot&) {
      const bound_block found = find(reinterpret_cast<void*>(begin));
      if (found.begin != 0) all.push_back(found);
    });
    return all;
  }

  /// Set it before the first allocation. It hears of each delayed free's end, under no lock.
  void on_delay_ended(std::function<void(const bound_block&)> listener) {
    delayed_.listener = std::move(listener);
  }

  /// How often a request has found that the arena could not simply grow.
  std::size_t shortages() const noexcept { return shortages_.load(); }

 private:
  struct found_block {
    block_table::slot* slot = nullptr;
    block_record record;
    bound_lane* own = nullptr;

    bool is_current() const noexcept {
      return slot->load().word() == record.word() && slot->owner() == own;
    }
  };

  // The second look rules out an owner's word that a racing double free has let others overwrite.
  [[gnu::always_inline]] found_block look_up(address begin) const noexcept {
    block_table::slot* const slot = parts_.table.find(begin);
    const block_record record = slot != nullptr ? slot->load() : block_record();
    if (!record.is(block_record::bound) || record.position() != block_record::position_of(begin)) {
      return {};
    }
    const found_block found{slot, record, static_cast<bound_lane*>(slot->owner())};
    return found.is_current() ? found : found_block{};
  }

  found_block require(address begin) const {
    driver::refuse_if_forked();
    const found_block found = look_up(begin);
    if (found.own == nullptr) throw std::invalid_argument("holdfast: no bound block begins there");
    return found;
  }

  static void mark_recorded(const found_block& found) noexcept {
    found.slot->update([](block_record now) { return now.with(block_record::listed); });
  }

  /// Needs the lane locked.
  [[gnu::always_inline]] void* take(bound_lane& own, std::size_t bytes) {
    const std::size_t size = parts_.live.size_of(bytes, true);
    address block = own.cache.take(size);
    if (block == nowhere) block = take_merged(own, size);
    return block != nowhere ? open(own, {block, size}, bytes) : nullptr;
  }

  [[gnu::noinline]] address take_merged(bound_lane& own, std::size_t size) {
    if (own.unreported.exceeds(unreported_bytes)) parts_.used.report(own.unreported);
    own.merge_cache(parts_.shared.regions, false);
    if (own.is_interleaved && size > placement::largest_medium_block) {
      return parts_.source.borrow(own, {size, placement::wide_unit});
    }
    return own.ranges.take({size});
  }

  /// Needs the lane locked. If it throws, the lane has the range back.
  [[gnu::always_inline]] void* open(bound_lane& own, range block, std::size_t bytes,
                                    std::uint64_t flags = 0) {
    block_table::slot* slot = parts_.table.slot_for(block);
    if (slot == nullptr) [[unlikely]] {
      slot = &make_slot(own, block);
    }
    slot->set_owner(&own);
    slot->store({block.begin, bytes,
                 block_record::live | block_record::bound | block_record::wide | flags});
    own.count_allocated(block.size);
    own.touched = true;
    ++own.users;
    void* const pointer = reinterpret_cast<void*>(block.begin);
    if (parts_.watcher != nullptr) parts_.watcher->block_added(pointer, bytes);
    return pointer;
  }

  [[gnu::noinline]] void put_stitched(bound_lane& own, range block) const {
    own.put_any(block, parts_.shared);
  }

  [[gnu::noinline]] block_table::slot& make_slot(bound_lane& own, range block) {
    scope_guard give_back([&] { driver::guarded([&] { own.put_any(block, parts_.shared); }); });
    block_table::slot& made = parts_.table.make_slot(block);
    give_back.dismiss();
    return made;
  }

  /// With one more user, or null.
  bound_lane* find_lane(stream_ref stream, pool_id pool) {
    if (pool != no_pool) return lanes_.find(bound_lane_table::key_in(pool, stream.get()));
    driver::stream_id id = 0;
    return is_eager(cuda_, stream, id) ? lanes_.find({no_pool, id}) : nullptr;
  }

  [[gnu::noinline]] void* reuse_generally(stream_ref stream, std::size_t bytes, pool_id pool) {
    driver::refuse_if_forked();
    const lane_user own(find_lane(stream, pool));
    if (!own) return nullptr;
    delayed_.finish(*own, delayed_frees::poll_oldest);
    const std::lock_guard lock(own->lock);
    return take(*own, bytes);
  }

  bound_lane* claim(stream_ref stream, pool_id pool, const driver::capture& capture) {
    bound_lane_table::key name = bound_lane_table::key_in(pool, stream.get());
    if (pool == no_pool && capture.state == driver::stream_state::capturing) {
      name.pool = pool_of(capture);
    } else if (pool == no_pool && capture.state == driver::stream_state::eager) {
      name.stream = id_of_eager(stream);
    } else if (pool == no_pool) {
      name.stream = lane::no_stream;
    }
    if (bound_lane* const found = lanes_.find(name)) return found;
    return &lanes_.claim(name, stream.get(), context_of(stream));
  }

  pool_id pool_of(const driver::capture& capture) {
    const pool_id pool = capture_pools | capture.id;
    parts_.graphs.at_end_of(capture, [this, pool](bool launches_have_finished) {
      lanes_.close_pool(pool, launches_have_finished);
    });
    return pool;
  }

  driver::context context_of(stream_ref stream) const {
    const driver::context found = driver::context::of_or(stream.get(), parts_.primary);
    parts_.pending.note_context(found);
    return found;
  }

  address borrow(bound_lane& own, const placement::request& wanted) {
    const std::lock_guard lock(own.lock);
    own.merge_cache(parts_.shared.regions, true);
    return parts_.source.borrow(own, wanted);
  }

  address find_near(bound_lane& own, const placement::request& wanted) {
    delayed_.finish(own, delayed_frees::poll_all);
    if (const address block = borrow(own, wanted); block != nowhere) return block;
    parts_.misses.collect();
    if (const address block = borrow(own, wanted); block != nowhere) return block;
    address block = await_delayed(own, wanted);
    if (block == nowhere) block = stitch(own, wanted, stitcher::urgency::thrift);
    return block != nowhere ? block : parts_.source.grow(own, wanted);
  }

  address await_delayed(bound_lane& own, const placement::request& wanted) {
    const auto delayed_bytes = [&] {
      const std::lock_guard lock(own.lock);
      return own.is_held ? 0 : own.delayed_bytes;
    };
    address block = nowhere;
    if (delayed_bytes() == 0) return nowhere;
    parts_.misses.pace(wanted.size, delayed_bytes, [&] {
      delayed_.finish(own, delayed_frees::poll_all);
      return (block = borrow(own, wanted)) != nowhere;
    });
    return block;
  }

  // PyTorch restores a pool's blocks by their addresses, which a view would not keep free.
  address stitch(bound_lane& own, const placement::request& wanted, stitcher::urgency why) {
    return own.pool == no_pool ? parts_.source.stitch(own, wanted, why) : nowhere;
  }

  address take_unused(const request& asked, effort how) {
    const address block = parts_.misses.find({}, asked.wanted, how);
    const std::lock_guard lock(asked.own->lock);
    if (block != nowhere) asked.own->count_borrowed(asked.wanted.size);
    return block;
  }

  [[gnu::noinline]] bound_free delay(const delayed_free& freed, const found_block& found,
                                     std::unique_lock<spin_lock>& lock) {
    std::list<delayed_free> one{freed};
    bound_lane& own = *found.own;
    found.slot->store({});
    own.count_freed(freed.size);
    own.delayed_bytes += freed.size;
    lock.unlock();
    recorded_.fence_uses(one.front());
    lock.lock();
    own.delayed.splice(own.delayed.end(), one);
    return bound_free::delayed;
  }

  void finish_delayed(delayed_frees::patience how) {
    std::list<lane_user> users;
    const auto add = [&](bound_lane& each) {
      if (each.delayed.empty()) return;
      users.emplace_back(&each);
      ++each.users;
    };
    lanes_.for_each(add);
    for (const lane_user& each : users) delayed_.finish(*each, how);
  }

  static constexpr std::size_t unreported_bytes = 16 << 20;

  const driver::table& cuda_ = driver::api();
  const arena_parts parts_;
  bound_lane_table lanes_;
  recorded_streams recorded_;
  delayed_frees delayed_;
  std::atomic<std::size_t> shortages_{0};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
