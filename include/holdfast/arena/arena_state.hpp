// The three arenas' implementation. `allocate` and `deallocate`, at the top, are the hot path.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <holdfast/arena/bound/bound_blocks.hpp>
#include <holdfast/arena/host_batches.hpp>
#include <holdfast/arena/lanes.hpp>
#include <holdfast/arena/snapshot.hpp>
#include <holdfast/arena/supply.hpp>
#include <holdfast/pages/choose_backing.hpp>
#include <holdfast/placement/painter.hpp>
#include <holdfast/resource/resource_state.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class arena_state final : public resource_state {
 public:
  void* allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) {
    if (!is_plain(bytes, alignment)) return allocate_generally(stream, bytes, alignment);
    const bool wide = alignment == placement::wide_unit;
    const std::size_t size = size_class::round(bytes, wide);
    const std::size_t step = wide ? placement::wide_unit : placement::unit;
    address block = nowhere;
    driver::stream_id id;
    if (!driver::is_eager(cuda_, stream.get(), id)) [[unlikely]] {
      block = reuse_in_capture(stream, {size, step});
    } else if (const locked_lane own = lanes_.find(id)) [[likely]] {
      block = own->cache.take(size, step);
      if (block == nowhere) block = refill(*own, stream, {size, step});
      if (block != nowhere) {
        own->unreported.allocated(size);
        if (live_.try_open({block, size}, bytes, wide)) return pointer_to(block);
      }
    }
    return block != nowhere ? hand_out(stream, {block, size}, bytes, alignment)
                            : allocate_generally(stream, bytes, alignment);
  }

  /// `bytes` may be `unknown_size`.
  void deallocate(stream_ref stream, void* pointer, std::size_t bytes) noexcept {
    const block_record record = live_.close(address_of(pointer), bytes);
    if (!record) return;
    const range block{address_of(pointer), live_.size_of(record)};
    driver::stream_id id;
    if (record.is(block_record::listed) || watcher_ != nullptr) [[unlikely]] {
      if (watcher_ == nullptr && free_in_capture(stream, block)) return;
    } else if (driver::is_eager(cuda_, stream.get(), id)) [[likely]] {
      if (const locked_lane own = lanes_.find(id)) [[likely]] {
        if (own->cache.put(block)) return own->unreported.freed(block.size);
        if (try_overflow(*own, stream, block)) return;
      }
    }
    free_generally(stream, block);
  }

  void* allocate_sync(std::size_t bytes, std::size_t alignment) {
    if (is_plain(bytes, alignment) && device_.primary().alive()) {
      const placement::request wanted{block_size(bytes, alignment),
                                      std::max(alignment, placement::unit)};
      if (const address block = heap_.take(wanted); block != nowhere) {
        usage_.allocated(wanted.size);
        return hand_out({}, {block, wanted.size}, bytes, alignment);
      }
    }
    return allocate_generally({}, bytes, alignment);
  }

  void deallocate_sync(void* pointer, std::size_t bytes) noexcept {
    const block_record record = live_.close(address_of(pointer), bytes);
    if (record) free_generally({}, {address_of(pointer), live_.size_of(record)});
  }

  using backing_maker = std::unique_ptr<backing>(memory_kind, const driver::device&, heap&,
                                                 std::size_t, observer*, const arena_options&);

  arena_state(memory_kind kind, const arena_options& options,
              const std::function<backing_maker>& make_backing = choose_backing)
      : resource_state(kind, options, block_watcher()),
        plain_sizes_(watcher_ == nullptr ? capacity_ : 0),
        usage_(pending_),
        backing_(make_backing(kind, device_, heap_, std::min(options.limit, capacity_), watcher_,
                              options)),
        lanes_(heap_, pending_, usage_, device_.primary(), kind == memory_kind::device,
               backing_->limit()),
        supply_(device_, heap_, lanes_, *backing_, options.initial_size != 0) {
    if (options.initial_size == 0) return;
    try {
      const std::size_t bytes = std::min(options.initial_size, backing_->usable_limit());
      deallocate_sync(allocate_sync(bytes, 1), bytes);
    } catch (...) {
      tear_down();
      throw;
    }
    usage_.reset_peak();
  }

  ~arena_state() override { tear_down(); }

  bound_blocks& bound() noexcept { return bound_; }
  const live_blocks& live() const noexcept { return live_; }
  backing& memory() noexcept { return *backing_; }

  placement::zone zone_at(address at) const noexcept { return heap_.regions.zone_at(at); }

  std::size_t largest_free_block() override {
    std::size_t largest = 0;
    for (const range hole : heap_.list()) largest = std::max(largest, hole.size);
    return largest;
  }

  /// Counts memory that the caller takes from the driver itself as reserved and used, if it fits.
  bool charge(std::size_t bytes) {
    const bool fits = backing_->charge(bytes);
    if (fits) usage_.allocated(bytes);
    return fits;
  }

  void refund(std::size_t bytes) noexcept {
    usage_.freed(bytes);
    backing_->refund(bytes);
  }

  void set_limit(std::size_t bytes) {
    const auto active = device_.activate();
    const std::lock_guard alone(last_step_);
    const std::size_t most = std::min(bytes, capacity_);
    limit_ = bytes;
    backing_->set_limit(most);
    lanes_.set_limit(most);
    const auto excess = [&] { return std::max(backing_->reserved(), most) - most; };
    if (excess() != 0) supply_.shrink(excess(), 0);
    if (excess() == 0) return;
    recover_everything();
    supply_.shrink(excess(), 0);
  }

  void reset_peaks() override {
    stats();  // makes every lane report
    usage_.reset_peak();
    backing_->reset_peak();
  }

  /// Fences all that the stream has freed.
  void flush(stream_ref stream) {
    const auto active = driver::scope::current_or(device_.primary().get());
    if (driver::capture_of(stream.get()).state != driver::stream_state::eager) return;
    if (const locked_lane own = lanes_.find(lane::id_of(stream))) {
      lanes_.flush_all(*own, stream);
    }
  }

  statistics stats() override {
    statistics now{.graph_bytes = ledger_.graph_bytes()};
    lanes_.for_each([&](lane& each) {
      usage_.report(each.unreported);
      now.cached_bytes += each.cache.bytes();
      now.pending_bytes += each.open->ranges.bytes() + each.sealed->ranges.bytes();
    });
    bound_.add_to(now);
    now.pending_bytes += pending_.bytes();
    now.used_bytes = usage_.used();
    now.peak_used_bytes = std::max(usage_.peak(), now.used_bytes);
    now.reserved_bytes = backing_->reserved();
    now.peak_reserved_bytes = std::max(backing_->peak_reserved(), now.reserved_bytes);
    return now;
  }

  std::vector<snapshot_entry> snapshot() {
    driver::refuse_if_forked();
    placement::painter<range_state> picture;
    {
      const std::lock_guard lock(backing_->mutex);
      picture.paint(backing_->address_ranges(), range_state::unmapped);
      for (const auto& [begin, size] : backing_->extents()) {
        picture.paint(range{begin, size}, range_state::in_use);
      }
    }
    lanes_.for_each([&](lane& each) {
      std::vector<range> cached;
      each.cache.list(cached);
      picture.paint(cached, range_state::cached);
      picture.paint(each.open->ranges.list(), range_state::pending);
      picture.paint(each.sealed->ranges.list(), range_state::pending);
    });
    bound_.for_each_lane([&](bound_lane& each) {
      const auto unless_held = [&](range_state state) {
        return each.is_held ? range_state::held_by_graph : state;
      };
      picture.paint(each.list_free(), unless_held(range_state::cached));
      for (const delayed_free& freed : each.delayed) {
        picture.paint(range{freed.block.begin, freed.size}, unless_held(range_state::pending));
      }
    });
    picture.paint(pending_.list(), range_state::pending);
    picture.paint(ledger_.list_kept(), range_state::held_by_graph);
    picture.paint(heap_.list(), range_state::free);
    std::vector<snapshot_entry> entries;
    picture.visit(
        [&](range part, range_state state) { entries.push_back({part.begin, part.size, state}); });
    return entries;
  }

  void set_access(int ordinal, bool granted) override { backing_->set_access(ordinal, granted); }
  bool accessible_from(int ordinal) override { return backing_->accessible_from(ordinal); }

 private:
  static observer* block_watcher() noexcept {
    observer* const installed = installed_observer.load();
    return installed != nullptr && installed->watches_blocks() ? installed : nullptr;
  }

  bool is_plain(std::size_t bytes, std::size_t alignment) const noexcept {
    return bytes - 1 < plain_sizes_ && alignment - 1 < placement::wide_unit &&
           (alignment & (alignment - 1)) == 0;
  }

  std::size_t block_size(std::size_t bytes, std::size_t alignment) const noexcept override {
    return live_.size_of(bytes, alignment == placement::wide_unit);
  }

  [[gnu::noinline]] void* hand_out(maybe_stream stream, range block, std::size_t bytes,
                                   std::size_t alignment) override {
    scope_guard give_back([&] { free_generally(stream, block); });
    live_.open(block, bytes, alignment == placement::wide_unit);
    give_back.dismiss();
    if (watcher_ != nullptr) watcher_->block_added(pointer_to(block.begin), bytes);
    return pointer_to(block.begin);
  }

  range keepable_block(const void* pointer, std::size_t bytes) override {
    driver::refuse_if_forked();
    const block_record record = live_.require(address_of(pointer), bytes);
    if (record.is(block_record::bound)) {
      throw std::invalid_argument("holdfast: a bound block cannot be attached to a graph");
    }
    return {address_of(pointer), live_.size_of(record)};
  }

  bool record_bound_use(stream_ref stream, address block, std::size_t bytes) override {
    if (!live_.require(block, bytes).is(block_record::bound)) return false;
    bound_.record_use(stream, block);
    return true;
  }

  void collect_finished() override {
    collect({}, 64);
    lanes_.collect_all();
  }

  /// What a stream may leave unmerged, or unreported.
  std::size_t most_unmerged() const noexcept {
    return std::max<std::size_t>(1 << 20, backing_->reserved() / 128);
  }

  [[gnu::noinline]] address refill(lane& own, stream_ref stream, placement::request wanted) try {
    // Blocks in the outbox cannot merge, so too many of them would spread the arena.
    if (own.cache.unmerged_bytes() > most_unmerged() && !batches_.is_filling(own, wanted.size)) {
      lanes_.flush(own, stream, false);
    }
    if (own.unreported.exceeds(most_unmerged())) usage_.report(own.unreported);
    ++own.refills;
    address block = lanes_.refill(own, wanted);
    if (block == nowhere && kind_ != memory_kind::device) block = recycle(own, stream, wanted);
    if (block == nowhere && supply_.shares_zones()) {
      wanted.zone = placement::other(wanted.zone);
      block = lanes_.refill(own, wanted);
    }
    return block;
  } catch (const error&) {
    return nowhere;  // the general path tries again, and reports
  }

  /// Takes back the stream's own pinned or managed blocks: first those that are fenced already.
  address recycle(lane& own, stream_ref stream, const placement::request& wanted) {
    lanes_.collect(own);
    const address block = lanes_.refill(own, wanted);
    if (block != nowhere || batches_.needs_room(own, wanted.size)) return block;
    lanes_.flush(own, stream, false);
    lanes_.collect(own);
    return lanes_.refill(own, wanted);
  }

  [[gnu::noinline]] bool try_overflow(lane& own, stream_ref stream, range block) noexcept {
    return driver::guarded([&] { overflow(own, stream, block); });
  }

  void overflow(lane& own, stream_ref stream, range block) {
    lanes_.overflow(own, stream, block);
    own.unreported.freed(block.size);
    if (own.unreported.exceeds(most_unmerged())) usage_.report(own.unreported);
  }

  void free_on(stream_ref stream, range block) override {
    if (watcher_ != nullptr) watcher_->blocks_removed(pointer_to(block.begin), block.size);
    overflow(*lanes_.claim(stream), stream, block);
  }

  void release(range unused) override {
    if (watcher_ != nullptr) watcher_->blocks_removed(pointer_to(unused.begin), unused.size);
    heap_.give(unused);
    usage_.freed(unused.size);
  }

  address try_allocate(maybe_stream stream, const placement::request& wanted) override {
    const driver::stream_id id = lane::id_of(stream);
    const address block = find_block(stream, wanted);
    if (block == nowhere) return nowhere;
    if (const locked_lane own = stream ? lanes_.find(id) : locked_lane())
      usage_.report(own->unreported);
    usage_.allocated(wanted.size);
    return block;
  }

  // Where zones are shared, `refill` has looked for that room in the other one.
  bool grows_for_batch(const lane& own, std::size_t size) const noexcept {
    return batches_.needs_room(own, size) && !supply_.shares_zones();
  }

  /// The miss path, from the cheapest remedy to the dearest.
  address find_block(maybe_stream stream, const placement::request& wanted) {
    if (const locked_lane own = lanes_.claim(stream);
        own && wanted.alignment <= placement::wide_unit) {
      const address block = own->cache.take(wanted.size, wanted.alignment);
      if (block != nowhere) return block;
    }
    if (stream && grows_for_batch(*lanes_.claim(stream), wanted.size)) {
      if (const address block = supply_.grow(stream, wanted); block != nowhere) return block;
    }
    if (const address block = supply_.search(stream, wanted); block != nowhere) return block;
    collect(stream, 64);
    // A device stream can use its own ranges as they are.
    const bool ordered = stream && kind_ == memory_kind::device;
    lanes_.collect_all(lane::id_of(ordered ? stream : std::nullopt));
    if (const address block = supply_.search(stream, wanted); block != nowhere) return block;
    if (const address block = supply_.grow(stream, wanted); block != nowhere) return block;

    if (const locked_lane own = lanes_.claim(stream)) lanes_.flush_all(*own, *stream);
    collect(stream, ordered ? 64 : unlimited);  // an ordered stream can adopt the rest as it is
    lanes_.collect_all();
    if (const address block = supply_.rearrange(stream, wanted, false); block != nowhere) {
      return block;
    }
    const std::size_t most = backing_->limit();
    if (wanted.size > most - std::min(most, stats().used_bytes)) return nowhere;
    lanes_.retire_all_pending();
    if (ordered) {
      const auto adopt = [&](range part) { lanes_.adopt(*lanes_.claim(stream), *stream, part); };
      while (pending_.hand_next_to(*stream, adopt)) {
        const address block = supply_.search_both_zones(stream, wanted);
        if (block != nowhere) return block;
      }
    }
    return wait_for_memory(stream, wanted);
  }

  /// The last step. Other threads go on freeing into their caches meanwhile, hence the rounds.
  address wait_for_memory(maybe_stream stream, const placement::request& wanted) {
    const std::lock_guard alone(last_step_);
    for (int round = 0; round < 32; ++round) {
      if (round > 0) recover_unfenced();
      lanes_.retire_all_pending();
      address block = nowhere;
      const auto found = [&] {
        return (block = supply_.search_both_zones(stream, wanted)) != nowhere;
      };
      if (!wait_for_limbo(found)) block = supply_.rearrange(stream, wanted, true);
      if (block != nowhere) return block;
      const statistics now = stats();
      if (now.cached_bytes + now.pending_bytes == 0) break;
    }
    return supply_.rearrange(stream, wanted, true);
  }

  bool extend(range next) override {
    const bool taken = supply_.extend(next);
    if (taken) usage_.allocated(next.size);
    return taken;
  }

  bool joins(address at) noexcept override { return heap_.regions.joins(at); }

  void shrink(std::size_t keep) override {
    const std::lock_guard alone(last_step_);
    if (backing_->reserved() <= keep) return;
    recover_everything();
    supply_.shrink(unlimited, keep);
  }

  // These two need `last_step_` held.
  void recover_unfenced() {
    bound_.retire_all();
    lanes_.recover_unfenced();
  }

  void recover_everything() {
    lanes_.retire_all_pending();
    recover_unfenced();
    drain_limbo();
  }

  // Unmapping does not wait, and work may still be using blocks that were never freed. If the wait
  // keeps failing, the context is lost or gone, and the memory is left to it.
  void tear_down() noexcept {
    driver::clean_up([&] {
      const auto active = device_.activate();
      if (stats().used_bytes != 0) device_.primary().wait_for_all_work();
      shrink(0);
      backing_->release_all();
    });
  }

  const std::size_t plain_sizes_;  // the hot path serves 1 to this many bytes
  usage usage_;
  heap heap_;
  const live_blocks live_{blocks_, heap_.regions, watcher_ != nullptr};
  const std::unique_ptr<backing> backing_;
  lanes lanes_;
  supply supply_;
  const host_batches batches_{kind_ != memory_kind::device, lanes_, *backing_, usage_, supply_};
  bound_blocks bound_{
      {*this, ledger_, pending_, blocks_, live_, heap_, usage_, supply_, watcher_, capacity_}};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
