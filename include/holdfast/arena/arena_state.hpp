// The three arenas' implementation, behind the hot path of arena_front.hpp.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <holdfast/arena/arena_front.hpp>
#include <holdfast/arena/bound/bound_blocks.hpp>
#include <holdfast/arena/growable_blocks.hpp>
#include <holdfast/arena/idle_watch.hpp>
#include <holdfast/arena/miss_path.hpp>
#include <holdfast/arena/misuse.hpp>
#include <holdfast/arena/survey.hpp>
#include <holdfast/pages/choose_backing.hpp>
#include <holdfast/pages/pausing.hpp>
#include <holdfast/resource/resource_state.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class arena_state final : public resource_state, public arena_front {
 public:
  void* allocate_sync(std::size_t bytes, std::size_t alignment) override {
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

  void deallocate_sync(void* pointer, std::size_t bytes) noexcept override {
    const address begin = address_of(pointer);
    const block_record record = end_block(live_.find(begin), begin, bytes);
    if (record) free_generally({}, {begin, live_.size_of(record)});
  }

  void* allocate_bound(stream_ref stream, std::size_t bytes) override {
    void* const block = bound_.reuse(stream, bytes, no_pool);
    return block != nullptr ? block : allocate_bound(stream, bytes, no_pool);
  }

  void deallocate_bound(void* block) noexcept override {
    bound_block freed;
    if (bound_.deallocate(block, freed) == bound_free::unknown)
      report_misuse(address_of(block), 0, {});
  }

  /// For what `bound().reuse` could not serve.
  [[gnu::noinline]] void* allocate_bound(stream_ref stream, std::size_t bytes, pool_id pool) {
    if (!accept(stream, bytes, placement::wide_unit)) return nullptr;
    refuse_if_paused();
    const auto active = driver::scope::current_or(device_.primary().get());
    graphs_.collect();  // a graph that has ended may have left a lane
    bound_blocks::request asked = bound_.prepare(stream, bytes, pool);
    const auto attempt = [&](effort how) {
      prepare_for(how);
      return bound_.find_room(asked, how);
    };
    const bool is_for_graph = asked.own->pool != no_pool;
    return bound_.hand_out(asked, obtain(stream, asked.wanted.size, is_for_graph, attempt), bytes);
  }

  // In arena_growth.hpp and arena_pause.hpp, as are the private ones without a body. They must be
  // inline here too, or every file that includes them would compile the whole arena.
  inline void* allocate_growable(stream_ref stream, std::size_t max_bytes) override;
  inline std::size_t resize_growable(stream_ref stream, void* block, std::size_t bytes) override;
  inline void deallocate_growable(stream_ref stream, void* block) noexcept override;
  inline void pause(contents what) override;
  inline void resume(host_copy copy) override;
  bool paused() const noexcept override { return is_paused_; }

  inline void trim(std::size_t keep) override;

  void record_use(stream_ref stream, const void* pointer, std::size_t bytes) override {
    if (pointer == nullptr) return;
    const auto active = driver::scope::current_or(device_.primary().get());
    const address begin = address_of(pointer);
    pending_.note_context(context_of(stream));
    if (growable_.contains(begin))
      return outlast_stream(stream, begin, growable_blocks::user::recorded_stream);
    if (misuse_.require(begin, bytes).is(block_record::bound))
      return bound_.record_use(stream, begin);
    resource_state::record_use(stream, pointer, bytes);
  }

  using backing_maker = std::unique_ptr<backing>(memory_kind, const driver::device&, region_map&,
                                                 std::size_t, observer*, const arena_options&);

  arena_state(memory_kind kind, const arena_options& options,
              const std::function<backing_maker>& make_backing = choose_backing)
      : resource_state(kind, options, block_watcher(), options.budget),
        arena_front(blocks_, pending_.awaited.hints(), kind == memory_kind::device,
                    watcher_ != nullptr),
        usage_(pending_),
        backing_(make_backing(kind, device_, heap_.regions, std::min(options.limit, capacity_),
                              watcher_, options)),
        lanes_(lane_table_, heap_, pending_, usage_, device_.primary(), kind == memory_kind::device,
               backing_->planning_limit()),
        supply_(device_, heap_, lanes_, *backing_, usage_, options.initial_size) {
    backing_->join(options.budget);
    set_paused(false);
    if (options.initial_size == 0) return;
    scope_guard undo([&] { tear_down(); });
    const std::size_t bytes = std::min(options.initial_size, backing_->usable_limit());
    deallocate_sync(allocate_sync(bytes, 1), bytes);
    undo.dismiss();
    usage_.reset_peak();
  }

  ~arena_state() override { tear_down(); }

  bool close() noexcept override {
    pausing_.drop_host_copy();  // nobody can resume it now, and an orphan may not wait
    return resource_state::close();
  }

  bound_blocks& bound() noexcept { return bound_; }
  const live_blocks& live() const noexcept { return live_; }
  backing& memory() noexcept { return *backing_; }

  placement::zone zone_at(address at) const noexcept { return heap_.regions.zone_at(at); }

  std::vector<range> homes_of(range block) const { return heap_.regions.views.homes_of(block); }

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

  void set_limit(std::size_t bytes) override {
    const auto active = device_.activate();
    const std::size_t most = std::min(bytes, capacity_);
    {
      const std::lock_guard lock(backing_->mutex);
      limit_ = bytes;
      backing_->set_limit(most);
      lanes_.set_limit(backing_->planning_limit());
    }
    const auto excess = [&] { return std::max(backing_->reserved(), most) - most; };
    if (excess() == 0) return;  // and so it does not wait behind another thread's trim
    const std::lock_guard alone(trimming_);
    if (excess() != 0) supply_.shrink(excess(), 0, device_wait::allowed);
    if (excess() == 0) return;
    recover_all(device_wait::allowed);
    collect_surplus(effort::waiting);
    supply_.shrink(excess(), 0, device_wait::allowed);
  }

  void reset_peaks() override {
    stats();  // makes every lane report
    usage_.reset_peak();
    backing_->reset_peak();
  }

  /// Fences all that the stream has freed.
  void flush(stream_ref stream) override {
    const auto active = driver::scope::current_or(device_.primary().get());
    if (driver::capture_of(stream.get()).state != eager) return;
    pending_.fence_earlier_work(stream);
    if (const locked_lane own = lanes_.find(lane::id_of(stream))) {
      lanes_.flush_all(*own, stream);
    }
  }

  statistics stats() override {
    graphs_.collect();
    statistics now{.graph_bytes = graphs_.bytes()};
    lanes_.for_each([&](lane& each) {
      usage_.report(each.unreported);
      now.cached_bytes += each.cache.bytes();
      now.pending_bytes += each.open->ranges.bytes() + each.sealed->ranges.bytes();
    });
    bound_.add_to(now);
    now.pending_bytes += pending_.bytes();
    now.used_bytes = usage_.used();
    growable_.visit([&](range pages, range_state state) {
      if (state == range_state::held_by_graph) now.graph_bytes += pages.size;
      if (state != range_state::pending) return;
      now.pending_bytes += pages.size;
      now.used_bytes -= std::min(now.used_bytes, pages.size);
    });
    now.peak_used_bytes = std::max(usage_.peak(), now.used_bytes);
    now.reserved_bytes = backing_->reserved();
    now.peak_reserved_bytes = std::max(backing_->peak_reserved(), now.reserved_bytes);
    return now;
  }

  std::vector<snapshot_entry> snapshot() override {
    driver::refuse_if_forked();
    graphs_.collect();
    return survey_unused().picture();
  }

  void validate() override {
    driver::refuse_if_forked();
    const std::lock_guard without_the_watcher(trimming_);
    statistics figures = stats();
    figures.reserved_bytes += paused_bytes();
    survey all = survey_unused();
    blocks_.for_each_live([&](address begin, block_record record, const block_table::slot&) {
      all.add({begin, live_.size_of(record)}, range_state::in_use);
    });
    all.validate(figures);
  }

  void set_access(int ordinal, bool granted) override { backing_->set_access(ordinal, granted); }
  bool accessible_from(int ordinal) override { return backing_->accessible_from(ordinal); }

 private:
  static observer* block_watcher() noexcept {
    observer* const installed = installed_observer.load();
    return installed != nullptr && installed->watches_blocks() ? installed : nullptr;
  }

  void require_pages(const char* feature) const {
    device_.require_alive();
    if (mapped_ != nullptr) return;
    throw error(CUDA_ERROR_NOT_SUPPORTED,
                std::string(feature) +
                    " needs an arena that maps pages, and this one has classic segments");
  }

  inline void refuse_if_paused() const;
  inline void set_paused(bool paused) noexcept;

  std::size_t paused_bytes() const noexcept {
    return mapped_ != nullptr ? mapped_->paused_bytes() : 0;
  }

  inline void give_back_all();
  inline void wait_for_every_user();
  inline void keep_for_capture(const driver::capture& capture, address growable);
  inline void outlast_stream(stream_ref stream, address growable, growable_blocks::user whose);
  inline void hold(graph_lifetime& graph, range block) override;
  inline void collect_surplus(effort how);

  void prepare_for(effort how) {
    collect_surplus(how);
    if (how == effort::usual) return;
    backing_->note_shortage();
    lanes_.set_limit(backing_->planning_limit());
  }

  /// Repeats a step that maps pages, which gives `nowhere` on failure, while idle pages can go.
  template <class Step>
  address with_room(std::size_t bytes, effort how, const Step& step) {
    prepare_for(how);
    address result = step();
    if (result != nowhere || how == effort::usual) return result;
    misses_.collect(pending_frees::all);
    while (result == nowhere && supply_.shrink(bytes, 0, device_wait::forbidden)) result = step();
    return result;
  }

  std::size_t block_size(std::size_t bytes, std::size_t alignment) const noexcept override {
    return live_.size_of(bytes, alignment == placement::wide_unit);
  }

  address refill(lane& own, stream_ref stream, std::size_t size, std::size_t step) override {
    return misses_.refill(own, stream, {size, step});
  }

  void* allocate_captured(stream_ref stream, std::size_t bytes, std::size_t alignment) override {
    const std::size_t size = block_size(bytes, alignment);
    const address block = reuse_in_capture(stream, {size, std::max(alignment, placement::unit)});
    return block != nowhere ? hand_out(stream, {block, size}, bytes, alignment)
                            : allocate_generally(stream, bytes, alignment);
  }

  void free_slowly(stream_ref stream, range block, block_record record) noexcept override {
    if (record.is(block_record::listed) && watcher_ == nullptr && free_in_capture(stream, block))
      return;
    free_generally(stream, block);
  }

  void report_misuse(address begin, std::size_t bytes, block_record found) const noexcept override {
    misuse_.report(begin, bytes, found);
  }

  void* allocate_generally(maybe_stream stream, std::size_t bytes, std::size_t alignment) override {
    if (!accept(stream, bytes, alignment)) return nullptr;
    refuse_if_paused();
    return hand_out(stream, find_block(stream, bytes, alignment), bytes, alignment);
  }

  void* hand_out(maybe_stream stream, range block, std::size_t bytes,
                 std::size_t alignment) override {
    scope_guard give_back([&] { free_generally(stream, block); });
    live_.open(block, bytes, alignment == placement::wide_unit,
               heap_.regions.views.contains(block.begin));
    give_back.dismiss();
    if (watcher_ != nullptr) watcher_->block_added(pointer_to(block.begin), bytes);
    return pointer_to(block.begin);
  }

  // A growable block has no one size, and gets 0.
  range live_block(const void* pointer, std::size_t bytes) override {
    driver::refuse_if_forked();
    if (growable_.contains(address_of(pointer))) return {address_of(pointer), 0};
    const block_record record = misuse_.require(address_of(pointer), bytes);
    if (record.is(block_record::bound)) {
      throw std::invalid_argument("holdfast: a bound block cannot be attached to a graph");
    }
    return {address_of(pointer), live_.size_of(record)};
  }

  bool try_overflow(lane& own, stream_ref stream, range block) noexcept override {
    return driver::guarded([&] { misses_.overflow(own, stream, block); });
  }

  address take(maybe_stream stream, const placement::request& wanted, effort how) override {
    const driver::stream_id id = lane::id_of(stream);
    // Pages need no wait to move, so this would only repeat the thorough search before it.
    if (how == effort::waiting && mapped_ != nullptr && !growable_.has_surplus()) return nowhere;
    prepare_for(how);
    const address block = misses_.find(stream, wanted, how);
    if (block == nowhere) return nowhere;
    if (const locked_lane own = stream ? lanes_.find_to_take(id) : locked_lane()) {
      own->unreported.allocated(wanted.size);
      usage_.report(own->unreported);
    } else {
      usage_.allocated(wanted.size);
    }
    keep_watch();
    return block;
  }

  void end_stream(stream_ref dying) override {
    if (lanes_.has_cached(dying.known_id()) && device_.primary().alive()) flush(dying);
  }

  void keep_watch() noexcept {
    if (is_worth_watching() && !is_watched_.exchange(true)) neighbours::all().keep_watch();
  }

  bool is_worth_watching() const noexcept {
    return backing_->reserved() >= supply_.initial_size() + idle_watch::least_idle &&
           backing_->maps_pages();
  }

  // A freed growable block with no page left may still have work that its addresses must outlast.
  bool wind_down(device_wait how) override {
    return resource_state::wind_down(how) &&
           (how == device_wait::allowed || !growable_.has_surplus());
  }

  // A pause or a resume keeps the backing locked while it copies.
  bool give_up(std::size_t bytes, device_wait how) override {
    return (!is_paused_ || how == device_wait::allowed) && resource_state::give_up(bytes, how);
  }

  bool watch() override {
    is_watched_ = false;
    if (is_paused_ || !is_worth_watching()) return false;
    is_watched_ = true;
    const std::unique_lock alone(trimming_, std::try_to_lock);
    if (!alone) return true;
    if (!device_.primary().alive()) return false;
    graphs_.collect();
    growable_.collect();
    const std::size_t reserved = stats().reserved_bytes;
    const std::optional<std::size_t> keep = idle_.tick(usage_.take_recent_peak(), reserved);
    if (!keep) return true;
    const auto active = device_.activate();
    if (device_.free_memory() >= std::max(device_.total_memory() / 8, reserved - *keep))
      return true;
    misses_.collect(pending_frees::all);
    shrink(std::max(*keep, supply_.initial_size()), device_wait::forbidden);
    idle_.note_shrink(reserved, backing_->reserved());
    return true;
  }

  bool extend(range next, effort how) override {
    const bool taken =
        with_room(next.size, how, [&] { return supply_.extend(next) ? 0 : nowhere; }) != nowhere;
    if (taken) usage_.allocated(next.size);
    return taken;
  }

  bool joins(address at) const noexcept override { return heap_.regions.joins(at); }
  bool checks_frees() const noexcept override { return true; }

  void free_on(stream_ref stream, range block) override {
    if (watcher_ != nullptr) watcher_->blocks_removed(pointer_to(block.begin), block.size);
    const locked_lane own = lanes_.claim(stream);
    if (!heap_.regions.views.contains(block.begin)) return misses_.overflow(*own, stream, block);
    lanes_.adopt(*own, stream, block);
    own->unreported.freed(block.size);
    usage_.report(own->unreported);
  }

  void release(range unused) override { misses_.release(unused); }
  void surrender_fenced() override { lanes_.retire_all_pending(); }

  std::size_t surrender_unfenced() override {
    bound_.retire_all();
    return lanes_.retire_all_caches();
  }

  void after_device_wait(std::size_t retired) noexcept override {
    lanes_.after_device_wait(retired);
  }
  bool is_changing() const noexcept override { return backing_->is_changing(); }
  // What is reserved above a lowered limit may still be used.
  std::size_t bytes_against_limit() override {
    const statistics now = stats();
    const std::size_t above = now.reserved_bytes - std::min(now.reserved_bytes, backing_->limit());
    return now.used_bytes - std::min(now.used_bytes, above + paused_bytes());
  }

  // Idle pages have gone by now, but a block may still begin and end in a partly used one.
  bool may_grow_by(std::size_t bytes) override {
    return backing_->reserved() + bytes <= backing_->limit() + 2 * max_alignment;
  }
  std::size_t reserved_bytes() override { return backing_->reserved(); }
  void shrink(std::size_t keep, device_wait how) override {
    collect_surplus(how == device_wait::allowed ? effort::waiting : effort::usual);
    if (supply_.shrink(unlimited, keep, how) && keep == 0) supply_.renew_allowances();
  }

  void shed(std::size_t bytes, device_wait how) override {
    lanes_.collect_all();
    collect_surplus(how == device_wait::allowed ? effort::waiting : effort::usual);
    supply_.shrink(bytes, 0, how);
  }

  survey survey_unused() {
    std::unique_lock lock(backing_->mutex);
    survey all(backing_->address_ranges(), backing_->extents(), heap_.regions.views);
    lock.unlock();
    lanes_.for_each([&](lane& each) {
      std::vector<range> cached;
      each.cache.list(cached);
      all.add(cached, range_state::cached);
      all.add(each.open->ranges.list(), range_state::pending);
      all.add(each.sealed->ranges.list(), range_state::pending);
    });
    bound_.for_each_lane([&](bound_lane& each) {
      all.add(each.list_free(), each.is_held ? range_state::held_by_graph : range_state::cached);
      for (const delayed_free& freed : each.delayed) {
        all.add({freed.block.begin, freed.size},
                each.is_held ? range_state::held_by_graph : range_state::pending);
      }
    });
    growable_.visit([&](range pages, range_state state) { all.add(pages, state); });
    all.add(pending_.list(), range_state::pending);
    all.add(graphs_.list(), range_state::held_by_graph);
    all.add(heap_.list(), range_state::free);
    return all;
  }

  // Unmapping does not wait, and work may still be using blocks that were never freed. If the wait
  // keeps failing, the context is lost or gone, and the memory is left to it.
  void tear_down() noexcept {
    if (!device_.primary().alive()) return backing_->release_what_a_reset_leaves();
    driver::clean_up([&] {
      const auto active = device_.activate();
      if (stats().used_bytes != 0 && !is_paused_) device_.primary().wait_for_all_work();
      recover_all(device_wait::allowed);
      collect_surplus(effort::waiting);
      backing_->release_all();
      growable_.release_addresses();
    });
  }

  usage usage_;
  heap heap_;
  const misuse misuse_{blocks_, live_, heap_.regions};
  const std::unique_ptr<backing> backing_;
  mapped_backing* const mapped_ = backing_->as_mapped();
  lanes lanes_;
  supply supply_;
  miss_path misses_{{kind_ == memory_kind::device, lanes_, supply_, heap_, *backing_, pending_,
                     usage_, watcher_}};
  std::atomic<bool> is_watched_{false};
  idle_watch idle_;
  bound_blocks bound_{{device_.primary(), graphs_, pending_, blocks_, live_, heap_, usage_, supply_,
                       misses_, watcher_}};
  growable_blocks growable_{device_, mapped_, graphs_, usage_};
  pausing pausing_{device_, mapped_};
  std::atomic<bool> is_paused_{false};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
