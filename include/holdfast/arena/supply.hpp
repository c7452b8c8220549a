// Makes room for a block: finds it among the free ranges, or changes what the backing holds.
#pragma once

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <type_traits>
#include <vector>

#include <holdfast/arena/bound/bound_lane.hpp>
#include <holdfast/arena/lanes.hpp>
#include <holdfast/arena/stitcher.hpp>
#include <holdfast/core/resource.hpp>
#include <holdfast/pages/backing.hpp>
#include <holdfast/resource/memory_source.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Each function takes the locks that it needs. One that finds no room gives `nowhere`.
class supply {
 public:
  supply(const driver::device& device, heap& shared, lanes& streams, backing& memory,
         const usage& used, std::size_t initial_size) noexcept
      : device_(device),
        heap_(shared),
        lanes_(streams),
        backing_(memory),
        usage_(used),
        initial_size_(initial_size),
        stitcher_(memory.as_mapped(), shared.regions, used) {}

  std::size_t initial_size() const noexcept { return initial_size_; }

  // Keeping sizes apart is worth growing for, or moving pages. A segment is slow to get and does
  // not move, so segments serve all sizes at the limit, and while there is only the initial one.
  bool shares_zones() const noexcept {
    return !backing_.maps_pages() &&
           (backing_.room() < max_alignment ||
            (initial_size_ != 0 && backing_.reserved() < initial_size_ + max_alignment));
  }

  /// A quick look at what is free for the stream.
  address search(maybe_stream stream, const placement::request& wanted) {
    return search(stream, wanted, some_runs, shares_zones());
  }

  address search_any_zone(maybe_stream stream, const placement::request& wanted) {
    return search(stream, wanted, some_runs, true);
  }

  address grow(maybe_stream stream, const placement::request& wanted) {
    return grow(wanted, nullptr, stream_space{*this, lane::id_of(stream)});
  }

  bool should_move_pages(maybe_stream stream, const placement::request& wanted) {
    const stream_space in_own_space{*this, lane::id_of(stream)};
    const std::lock_guard lock(backing_.mutex);
    return backing_.would_break_ground(wanted, widener_for(in_own_space), nullptr) ||
           (backing_.maps_pages() && moves_.spend(usage_, wanted.size, usage_.peak()));
  }

  /// A quick look at what is free in the lane, which is locked, and in the heap.
  address borrow(bound_lane& own, const placement::request& wanted) {
    const std::lock_guard held(heap_.lock);
    const std::size_t before = own.ranges.bytes();
    const address block = take(space_of(own), wanted, some_runs, shares_zones());
    if (block != nowhere) own.count_borrowed(own.ranges.bytes() + wanted.size - before);
    return block;
  }

  address grow(bound_lane& own, const placement::request& wanted) {
    const bound_space in_own_space{*this, own, wanted};
    return grow(wanted, in_own_space.owner(), in_own_space);
  }

  /// These grow only by what the holes lack. See Note [Views].
  address stitch(stream_ref stream, const placement::request& wanted, stitcher::urgency why) {
    return stitch(wanted, why, nullptr, stream_space{*this, lane::id_of(stream)}).block;
  }

  address stitch(bound_lane& own, const placement::request& wanted, stitcher::urgency why) {
    const bound_space in_own_space{*this, own, wanted};
    return stitch(wanted, why, in_own_space.owner(), in_own_space).block;
  }

  /// Looks everywhere, then gives up idle extents until a new one fits. Live blocks never move.
  address rearrange(maybe_stream stream, const placement::request& wanted, device_wait how) {
    address block = search(stream, wanted, all_runs, !backing_.maps_pages());
    if (block == nowhere) block = grow(stream, wanted);
    if (block != nowhere) return block;
    const stream_space in_own_space{*this, lane::id_of(stream)};
    const stitched tried =
        stream ? stitch(wanted, stitcher::urgency::shortage, nullptr, in_own_space) : stitched{};
    block = tried.block;
    while (block == nowhere && !tried.is_hopeless && shrink(wanted.size, 0, how))
      block = grow(stream, wanted);
    return block != nowhere ? block : search(stream, wanted, all_runs, true);
  }

  /// Takes exactly this range, which follows a live block, growing into it if need be.
  bool extend(range next) {
    if (!heap_.regions.joins(next.begin)) return false;
    const space shared = lanes_.space_of(nullptr);
    std::unique_lock growing(backing_.mutex);
    std::unique_lock lock(heap_.lock);
    if (const std::size_t free = shared.free_after(next.begin); free < next.size) {
      lock.unlock();
      const range fresh =
          add_memory([&] { return backing_.extend({next.begin + free, next.size - free}); });
      if (fresh.size == 0) return false;
      undo_on_failure(fresh, growing, [&] { heap_.give(fresh); });
      lock.lock();
    }
    return shared.take_from({next.begin, shared.free_after(next.begin)}, {next.size}) != nowhere;
  }

  /// After a trim the arena has a layout to find again.
  void renew_allowances() {
    const std::lock_guard lock(backing_.mutex);
    moves_ = {};
    stitcher_.renew_allowance();
  }

  /// Gives back extents that are free for everyone, from the top down, until `enough` bytes are
  /// gone. Keeps at least `keep` reserved. Returns whether any went.
  bool shrink(std::size_t enough, std::size_t keep, device_wait how) {
    if (how == device_wait::forbidden && !backing_.maps_pages()) return false;
    const auto active = device_.activate();
    std::unique_lock lock(backing_.mutex);
    std::vector<range> idle = take_idle_extents(enough, keep);
    const bool any = !idle.empty();
    const scope_guard keep_the_rest([&] {
      for (const range extent : idle) driver::guarded([&] { heap_.give(extent); });
    });
    for (; !idle.empty(); idle.pop_back()) backing_.release(idle.back(), lock);
    backing_.release_addresses();
    return any;
  }

 private:
  // How many ranges a search may try to join across owners, before growth and before failure.
  static constexpr std::size_t some_runs = 16;
  static constexpr std::size_t all_runs = placement::free_space<region_map>::every_run;

  using space = placement::free_space<region_map>;

  space space_of(bound_lane& own) const noexcept {
    return {{&own.ranges, &heap_.ranges}, heap_.regions};
  }

  address search(maybe_stream stream, const placement::request& wanted, std::size_t runs,
                 bool any_zone) {
    const locked_lane own = lanes_.claim(stream);
    if (own) lanes_.flush(*own, *stream);
    const std::lock_guard lock(heap_.lock);
    return take(lanes_.space_of(own.get()), wanted, runs, any_zone);
  }

  static address take(const space& free, const placement::request& wanted, std::size_t runs,
                      bool any_zone) {
    const auto take_one = [&](const placement::request& each) { return free.take(each, runs); };
    return any_zone ? placement::in_any_zone(wanted, take_one) : take_one(wanted);
  }

  struct stream_space {
    supply& of;
    driver::stream_id id;

    template <class Step>
    std::invoke_result_t<Step, space, placement::free_ranges&> operator()(const Step& step) const {
      const locked_lane own = id != lane::no_stream ? of.lanes_.find_to_take(id) : locked_lane();
      const std::lock_guard held(of.heap_.lock);
      return step(of.lanes_.space_of(own.get()), of.heap_.ranges);
    }
  };

  class bound_space {
   public:
    bound_space(supply& of, bound_lane& own, const placement::request& wanted)
        : of_(of), own_(own), size_(wanted.size) {
      const std::lock_guard lock(own.lock);
      is_apart_ = wanted.zone == placement::zone::large &&
                  own.borrowed + size_ > bound_lane::most_shared_bytes;
    }

    const void* owner() const noexcept { return is_apart_ ? &own_ : nullptr; }

    template <class Step>
    std::invoke_result_t<Step, space, placement::free_ranges&> operator()(const Step& step) const {
      const std::lock_guard lane_held(own_.lock);
      const std::lock_guard heap_held(of_.heap_.lock);
      const std::size_t before = own_.ranges.bytes();
      const auto result = step(of_.space_of(own_), is_apart_ ? own_.ranges : of_.heap_.ranges);
      if constexpr (std::is_same_v<decltype(result), const address>) {
        own_.count_borrowed(own_.ranges.bytes() + (result != nowhere ? size_ : 0) - before);
      }
      return result;
    }

   private:
    supply& of_;
    bound_lane& own_;
    std::size_t size_;
    bool is_apart_ = false;
  };

  struct stitched {
    address block = nowhere;
    bool is_hopeless = false;  // moving pages would not make room either
  };

  template <class InOwnSpace>
  stitched stitch(const placement::request& wanted, stitcher::urgency why, const void* owner,
                  const InOwnSpace& in_own_space) {
    if (!stitcher_.suits(wanted, why)) return {};
    std::unique_lock lock(backing_.mutex);
    holes seen;
    const auto look = [&](const space& free, auto&) {
      const address block = free.take_from_shortest_run(wanted);
      return block != nowhere ? block : stitcher_.take(free, wanted, seen);
    };
    if (const address block = in_own_space(look); block != nowhere) return {block};
    if (why == stitcher::urgency::shortage) {
      const auto active = device_.activate();
      if (stitcher_.is_hopeless(seen, wanted.size)) return {nowhere, true};
    }
    stitcher::plan plan = stitcher_.plan_view(seen, wanted, why);
    if (plan.homes.empty()) return {};
    if (why == stitcher::urgency::thrift &&
        !stitcher_.pays(wanted.size, plan.missing,
                        backing_.growth_for(wanted, widener_for(in_own_space), owner))) {
      return {};
    }
    if (plan.missing != 0) {
      const placement::request rest{plan.missing, placement::unit, wanted.zone};
      const range fresh =
          add_memory([&] { return backing_.grow(rest, std::identity(), {owner}, lock); });
      if (fresh.size == 0) return {};
      undo_on_failure(fresh, lock, [&] {
        in_own_space([&](const space&, placement::free_ranges& gainer) {
          gainer.give(fresh, wanted.zone, heap_.regions);
          return nowhere;
        });
      });
      plan.homes.push_back(fresh);
    }
    if (plan.last_page.size != 0) plan.homes.push_back(plan.last_page);
    const auto active = device_.activate();
    const activity growing("holdfast: grow");
    return {backing_.as_mapped()->add_view(plan.homes) ? in_own_space(look) : nowhere};
  }

  template <class InOwnSpace>
  static backing::widener widener_for(const InOwnSpace& in_own_space) {
    return [&](range gap) {
      return in_own_space([&](const space& free, auto&) { return free.run_around(gap); });
    };
  }

  /// `in_own_space(step)` calls `step` under the locks, with the caller's free space and the part
  /// of it that gets new memory.
  template <class InOwnSpace>
  address grow(const placement::request& wanted, const void* owner,
               const InOwnSpace& in_own_space) {
    const backing::widener widen = widener_for(in_own_space);
    std::unique_lock lock(backing_.mutex);
    // Another thread may have grown the arena already, or may take the planned neighbours.
    backing::occasion why{owner};
    address block = in_own_space([&](const space& free, auto&) {
      why.idle_bytes = free.bytes();
      return take(free, wanted, some_runs, shares_zones());
    });
    while (block == nowhere) {
      const range fresh = add_memory([&] { return backing_.grow(wanted, widen, why, lock); });
      if (fresh.size == 0) break;
      undo_on_failure(fresh, lock, [&] {
        block = in_own_space([&](const space& free, placement::free_ranges& gainer) {
          const range run = free.run_around(fresh);
          free.reserve(1);
          gainer.give(fresh, wanted.zone, heap_.regions);
          return free.take_from(run, wanted);
        });
      });
    }
    return block;
  }

  template <class Step>
  void undo_on_failure(range fresh, std::unique_lock<std::mutex>& lock, const Step& step) {
    scope_guard undo([&] {
      driver::guarded([&] {
        const auto active = device_.activate();
        backing_.release(fresh, lock);
      });
    });
    step();
    undo.dismiss();
  }

  /// Needs the backing locked.
  std::vector<range> take_idle_extents(std::size_t enough, std::size_t keep) {
    const auto& extents = backing_.extents();
    const std::lock_guard lock(heap_.lock);
    std::vector<range> free = heap_.ranges.list(backing_.granule());
    std::sort(free.begin(), free.end(), [](range a, range b) { return a.begin > b.begin; });
    std::vector<range> idle;
    std::vector<range> hole_of;
    std::size_t total = 0;
    for (const range hole : free) {
      for (auto at = extents.lower_bound(hole.end()); at != extents.begin() && total < enough;) {
        --at;
        const range extent{at->first, at->second};
        if (extent.begin < hole.begin) break;
        if (extent.end() > hole.end() || backing_.reserved() - total - extent.size < keep) continue;
        idle.push_back(extent);
        hole_of.push_back(hole);
        total += extent.size;
      }
    }
    heap_.ranges.reserve(idle.size() + 1);
    for (std::size_t i = 0; i < idle.size(); ++i) heap_.ranges.cut(hole_of[i].begin, idle[i]);
    return idle;
  }

  template <class Step>
  range add_memory(const Step& step) {
    const auto active = device_.activate();
    const activity growing("holdfast: grow");
    return step();
  }

  const driver::device& device_;
  heap& heap_;
  lanes& lanes_;
  backing& backing_;
  const usage& usage_;
  const std::size_t initial_size_;
  remap_allowance moves_;
  stitcher stitcher_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
