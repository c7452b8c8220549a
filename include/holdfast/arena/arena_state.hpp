// The three arenas' implementation. `allocate` and `deallocate`, at the top, are the hot path.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include <holdfast/arena/choose_backing.hpp>
#include <holdfast/arena/lanes.hpp>
#include <holdfast/arena/snapshot.hpp>
#include <holdfast/resource/resource_state.hpp>

namespace holdfast::detail {

class arena_state final : public resource_state {
 public:
  void* allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) {
    driver::stream_id id;
    if (is_plain(bytes, alignment) && driver::is_eager(cuda_, stream.get(), id)) [[likely]] {
      if (const locked_lane own = lanes_.find(id)) [[likely]] {
        const std::size_t size = size_class::round(bytes);
        address block = own->cache.take(size);
        if (block == nowhere) block = refill(*own, stream, {size});
        if (block != nowhere) {
          own->drift.allocated(size);
          return pointer_to(block);
        }
      }
    } else if (is_plain(bytes, alignment)) {
      if (void* const block = reuse_in_capture(stream, size_class::round(bytes))) return block;
    }
    return allocate_generally(stream, bytes, alignment);
  }

  void deallocate(stream_ref stream, void* pointer, std::size_t bytes) noexcept {
    const range block{address_of(pointer), size_class::round(bytes)};
    driver::stream_id id;
    if (is_plain(bytes) && is_plain(block) && driver::is_eager(cuda_, stream.get(), id))
        [[likely]] {
      if (const locked_lane own = lanes_.find(id)) [[likely]] {
        if (own->cache.put(block)) return own->drift.freed(block.size);
        if (try_overflow(*own, stream, block)) return;
      }
    } else if (is_plain(bytes) && free_in_capture(stream, block)) {
      return;
    }
    deallocate_generally(stream, pointer, bytes);
  }

  void* allocate_sync(std::size_t bytes, std::size_t alignment) {
    if (is_plain(bytes, alignment) && device_.primary().alive()) {
      const placement::request wanted{size_class::round(bytes)};
      if (const address block = heap_.take(wanted); block != nowhere) {
        usage_.allocated(wanted.size);
        return pointer_to(block);
      }
    }
    return allocate_generally({}, bytes, alignment);
  }

  arena_state(memory_kind kind, const arena_options& options)
      : resource_state(kind, options, block_watcher()),
        most_reserved_(std::min(limit_, capacity_)),
        plain_sizes_(watcher_ == nullptr ? capacity_ : 0),
        preallocated_(options.initial_size != 0),
        usage_(limbo_),
        backing_(choose_backing(kind, device_, heap_, most_reserved_, watcher_, options)),
        lanes_(heap_, limbo_, usage_, device_.primary(), kind == memory_kind::device,
               most_reserved_) {
    if (!preallocated_) return;
    try {
      const std::size_t bytes = std::min(options.initial_size, backing_->whole_extents(limit_));
      deallocate_generally({}, allocate_sync(bytes, 1), bytes);
    } catch (...) {
      tear_down();
      throw;
    }
    usage_.reset_peak();
  }

  ~arena_state() override { tear_down(); }

  /// Fences all that the stream has freed.
  void flush(stream_ref stream) {
    const auto active = driver::scope::current_or(device_.primary().get());
    if (driver::capture_of(stream.get()).state != driver::stream_state::eager) return;
    if (const locked_lane own = lanes_.find(driver::id_of_eager(stream.get()))) {
      lanes_.flush_all(*own, stream);
    }
  }

  statistics stats() override {
    statistics now{.graph_bytes = ledger_.graph_bytes()};
    lanes_.for_each([&](lane& each) {
      usage_.report(each.drift);
      now.cached_bytes += each.cache.bytes();
      now.pending_bytes += each.open->ranges.bytes() + each.sealed->ranges.bytes();
    });
    now.pending_bytes += limbo_.bytes();
    now.used_bytes = usage_.used();
    now.peak_used_bytes = std::max(usage_.peak(), now.used_bytes);
    now.reserved_bytes = backing_->reserved();
    now.peak_reserved_bytes = std::max(backing_->peak_reserved(), now.reserved_bytes);
    return now;
  }

  std::vector<snapshot_entry> snapshot() {
    driver::refuse_if_forked();
    snapshot_builder picture;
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
    picture.paint(limbo_.list(), range_state::pending);
    picture.paint(ledger_.list_kept(), range_state::held_by_graph);
    picture.paint(heap_.list(), range_state::free);
    return picture.finish();
  }

  void set_access(int ordinal, bool granted) override { backing_->set_access(ordinal, granted); }
  bool accessible_from(int ordinal) override { return backing_->accessible_from(ordinal); }

 private:
  // How many ranges a search may try to join across owners, before growth and before failure.
  static constexpr std::size_t some_effort = 16;
  static constexpr std::size_t all_effort = unlimited;

  static observer* block_watcher() noexcept {
    observer* const installed = installed_observer.load();
    return installed != nullptr && installed->watches_blocks() ? installed : nullptr;
  }

  bool is_plain(std::size_t bytes, std::size_t alignment = default_alignment) const noexcept {
    return bytes - 1 < plain_sizes_ && alignment - 1 < placement::unit &&
           (alignment & (alignment - 1)) == 0;
  }

  bool is_plain(range block) const noexcept {
    return block.begin % placement::unit == 0 && backing_->may_contain(block) &&
           !ledger_.may_list(block.begin);
  }

  // A watched block gets a margin, so that an overrun does not land in its neighbour.
  std::size_t block_size(std::size_t bytes) const noexcept override {
    return size_class::round(bytes + (watcher_ != nullptr ? placement::unit : 0));
  }

  bool may_own(range block) const noexcept override { return heap_.joins.contain(block); }

  [[gnu::noinline]] void* reuse_in_capture(stream_ref stream, std::size_t size) {
    driver::capture now;
    if (!driver::is_capturing(cuda_, stream.get(), now)) return nullptr;
    const address block = ledger_.reuse_just_freed(now, {size});
    return block != nowhere ? pointer_to(block) : nullptr;
  }

  [[gnu::noinline]] bool free_in_capture(stream_ref stream, range block) noexcept try {
    driver::capture now;
    return driver::is_capturing(cuda_, stream.get(), now) && ledger_.free_newborn(now, block);
  } catch (...) {
    return false;  // the general path tries again, and reports
  }

  /// What a stream may leave unmerged, or unreported.
  std::size_t slack() const noexcept {
    return std::max<std::size_t>(1 << 20, backing_->reserved() / 128);
  }

  [[gnu::noinline]] address refill(lane& own, stream_ref stream, placement::request wanted) {
    // Blocks in the outbox cannot merge, so too many of them would spread the arena.
    if (own.cache.outbox_bytes() > slack()) lanes_.flush(own, stream, false);
    if (own.drift.exceeds(slack())) usage_.report(own.drift);
    address block = lanes_.refill(own, wanted);
    if (block == nowhere && kind_ != memory_kind::device) {
      lanes_.flush(own, stream, false);
      lanes_.sweep(own);
      block = lanes_.refill(own, wanted);
    }
    if (block == nowhere && shares_zones()) {
      wanted.zone = other(wanted.zone);
      block = lanes_.refill(own, wanted);
    }
    return block;
  }

  [[gnu::noinline]] bool try_overflow(lane& own, stream_ref stream, range block) noexcept {
    return driver::guarded([&] { overflow(own, stream, block); });
  }

  void overflow(lane& own, stream_ref stream, range block) {
    lanes_.overflow(own, stream, block);
    own.drift.freed(block.size);
    if (own.drift.exceeds(slack())) usage_.report(own.drift);
  }

  void free_on(stream_ref stream, range block) override {
    if (watcher_ != nullptr) watcher_->blocks_removed(pointer_to(block.begin), block.size);
    overflow(*lane_of(stream), stream, block);
  }

  void release(range unused) override {
    if (watcher_ != nullptr) watcher_->blocks_removed(pointer_to(unused.begin), unused.size);
    heap_.give(unused);
    usage_.freed(unused.size);
  }

  static driver::stream_id id_of(maybe_stream stream) {
    return stream ? driver::id_of_eager(stream->get()) : lane::no_stream;
  }

  locked_lane lane_of(maybe_stream stream) {
    return stream ? lanes_.claim(*stream, driver::id_of_eager(stream->get())) : locked_lane();
  }

  static placement::zone other(placement::zone one) noexcept {
    return one == placement::zone::small ? placement::zone::large : placement::zone::small;
  }

  // Keeping small blocks apart is worth growing for, unless the user has asked not to grow.
  bool shares_zones() const noexcept {
    return preallocated_ || most_reserved_ - backing_->reserved() < max_alignment;
  }

  address try_allocate(maybe_stream stream, const placement::request& wanted) override {
    const driver::stream_id id = id_of(stream);
    const address block = find_block(stream, wanted);
    if (block == nowhere) return nowhere;
    if (const locked_lane own = stream ? lanes_.find(id) : locked_lane()) usage_.report(own->drift);
    usage_.allocated(wanted.size);
    return block;
  }

  /// The miss path, from the cheapest remedy to the dearest.
  address find_block(maybe_stream stream, const placement::request& wanted) {
    if (stream && wanted.alignment == placement::unit) {
      if (const address block = lane_of(stream)->cache.take(wanted.size); block != nowhere) {
        return block;
      }
    }
    if (const address block = search(stream, wanted, some_effort); block != nowhere) return block;
    collect(stream, 64);
    // A device stream can use its own ranges as they are.
    const bool ordered = stream && kind_ == memory_kind::device;
    lanes_.sweep_all(id_of(ordered ? stream : std::nullopt));
    if (const address block = search(stream, wanted, some_effort); block != nowhere) return block;
    if (const address block = grow(stream, wanted); block != nowhere) return block;

    if (const locked_lane own = lane_of(stream)) lanes_.flush_all(*own, *stream);
    collect(stream, unlimited);
    lanes_.sweep_all();
    if (const address block = rearrange(stream, wanted, false); block != nowhere) return block;
    if (wanted.size > most_reserved_ - std::min(most_reserved_, stats().used_bytes)) return nowhere;
    lanes_.retire_all_pending();
    if (ordered) {
      const auto adopt = [&](range part) { lanes_.adopt(*lane_of(stream), *stream, part); };
      while (limbo_.hand_next_to(*stream, adopt)) {
        const address block = search(stream, wanted, some_effort, true);
        if (block != nowhere) return block;
      }
    }
    return wait_for_memory(stream, wanted);
  }

  /// The last step. Other threads go on freeing into their caches meanwhile, hence the rounds.
  address wait_for_memory(maybe_stream stream, const placement::request& wanted) {
    const std::lock_guard alone(last_step_);
    for (int round = 0; round < 32; ++round) {
      if (round > 0) lanes_.recover_unfenced();
      lanes_.retire_all_pending();
      address block = nowhere;
      const auto found = [&] {
        return (block = search(stream, wanted, some_effort, true)) != nowhere;
      };
      if (!wait_for_limbo(found)) block = rearrange(stream, wanted, true);
      if (block != nowhere) return block;
      const statistics now = stats();
      if (now.cached_bytes + now.pending_bytes == 0) break;
    }
    return rearrange(stream, wanted, true);
  }

  /// Looks everywhere, then gives up idle extents until a new one fits. Live blocks never move.
  address rearrange(maybe_stream stream, const placement::request& wanted, bool may_wait) {
    address block = search(stream, wanted, all_effort, true);
    if (block == nowhere && may_wait) block = grow(stream, wanted);
    while (block == nowhere && (may_wait || !backing_->release_waits()) &&
           shrink_backing(wanted.size, 0)) {
      block = grow(stream, wanted);
    }
    return block;
  }

  address search(maybe_stream stream, placement::request wanted, std::size_t effort,
                 bool both_zones = false) {
    const locked_lane own = lane_of(stream);
    if (own) lanes_.flush(*own, *stream, false);
    const std::lock_guard lock(heap_.lock);
    for (int zones = both_zones || shares_zones() ? 2 : 1; zones > 0; --zones) {
      const address block = lanes_.space_of(own.get()).take(wanted, effort);
      if (block != nowhere) return block;
      wanted.zone = other(wanted.zone);
    }
    return nowhere;
  }

  address grow(maybe_stream stream, const placement::request& wanted) {
    const driver::stream_id id = id_of(stream);
    const auto in_own_space = [&](const auto& step) {
      const locked_lane own = stream ? lanes_.find(id) : locked_lane();
      const std::lock_guard held(heap_.lock);
      return step(lanes_.space_of(own.get()));
    };
    const backing::widener widen = [&](range gap) {
      return in_own_space([&](const auto& space) { return space.run_around(gap); });
    };
    std::unique_lock lock(backing_->mutex);
    // Another thread may have grown the arena already, or may take the planned neighbours.
    address block = search(stream, wanted, some_effort);
    while (block == nowhere) {
      const range fresh = add_memory([&] { return backing_->grow(wanted, widen); });
      if (fresh.size == 0) break;
      try {
        block = in_own_space([&](const auto& space) {
          const range run = space.run_around(fresh);
          space.reserve(1);
          heap_.ranges.give(fresh, wanted.zone, heap_.joins);
          return space.take_from(run, wanted);
        });
      } catch (...) {
        const auto active = device_.activate();
        backing_->undo(fresh, lock);
        throw;
      }
    }
    return block;
  }

  template <class Step>
  range add_memory(const Step& step) {
    const auto active = device_.activate();
    const activity growing("holdfast: grow");
    return step();
  }

  bool shrink_backing(std::size_t enough, std::size_t keep) {
    const auto active = device_.activate();
    return backing_->shrink(enough, keep);
  }

  bool extend(range next) override {
    if (!joins(next.begin)) return false;
    const auto space = lanes_.space_of(nullptr);
    std::unique_lock growing(backing_->mutex);
    std::unique_lock lock(heap_.lock);
    if (const std::size_t free = space.free_after(next.begin); free < next.size) {
      lock.unlock();
      const range fresh =
          add_memory([&] { return backing_->extend({next.begin + free, next.size - free}); });
      if (fresh.size == 0) return false;
      try {
        heap_.give(fresh);
      } catch (...) {
        backing_->undo(fresh, growing);
        throw;
      }
      lock.lock();
    }
    if (space.take_from({next.begin, space.free_after(next.begin)}, {next.size}) == nowhere) {
      return false;
    }
    usage_.allocated(next.size);
    return true;
  }

  bool joins(address at) noexcept override { return heap_.joins(at); }

  std::size_t largest_free_block() override {
    std::size_t largest = 0;
    for (const range hole : heap_.list()) largest = std::max(largest, hole.size);
    return largest;
  }

  void shrink(std::size_t keep) override {
    const std::lock_guard alone(last_step_);
    if (backing_->reserved() <= keep) return;
    lanes_.retire_all_pending();
    lanes_.recover_unfenced();
    drain_limbo();
    shrink_backing(unlimited, keep);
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

  const driver::table& cuda_ = driver::api();
  const std::size_t most_reserved_;
  const std::size_t plain_sizes_;  // the hot path serves 1 to this many bytes
  const bool preallocated_;
  usage usage_;
  heap heap_;
  const std::unique_ptr<backing> backing_;
  lanes lanes_;
};

}  // namespace holdfast::detail
