// Makes room for a block: finds it among the free ranges, or changes what the backing holds.
#pragma once

#include <cstddef>
#include <mutex>
#include <type_traits>

#include <holdfast/arena/bound/bound_lane.hpp>
#include <holdfast/arena/lanes.hpp>
#include <holdfast/core/resource.hpp>
#include <holdfast/pages/backing.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Each function takes the locks that it needs. One that finds no room gives `nowhere`.
class supply {
 public:
  supply(const driver::device& device, heap& shared, lanes& streams, backing& memory,
         bool preallocated) noexcept
      : device_(device),
        heap_(shared),
        lanes_(streams),
        backing_(memory),
        preallocated_(preallocated) {}

  // Keeping small blocks apart is worth growing for, unless the user has asked not to grow.
  bool shares_zones() const noexcept { return preallocated_ || backing_.room() < max_alignment; }

  /// A quick look at what is free for the stream.
  address search(maybe_stream stream, const placement::request& wanted) {
    return search(stream, wanted, some_effort, shares_zones());
  }

  address search_both_zones(maybe_stream stream, const placement::request& wanted) {
    return search(stream, wanted, some_effort, true);
  }

  address grow(maybe_stream stream, const placement::request& wanted) {
    const driver::stream_id id = lane::id_of(stream);
    const auto in_own_space = [&](const auto& step) {
      const locked_lane own = stream ? lanes_.find(id) : locked_lane();
      const std::lock_guard held(heap_.lock);
      return step(lanes_.space_of(own.get()), heap_.ranges);
    };
    return grow(wanted, nullptr, in_own_space, [&] { return search(stream, wanted); });
  }

  /// A quick look at what is free in the lane and in the heap.
  address borrow(bound_lane& own, const placement::request& wanted) {
    const std::lock_guard lock(own.lock);
    own.merge_cache(heap_.regions, true);
    const std::lock_guard held(heap_.lock);
    const std::size_t before = own.ranges.bytes();
    const address block = take(space_of(own), wanted, some_effort, shares_zones());
    if (block != nowhere) own.count_borrowed(own.ranges.bytes() + wanted.size - before);
    return block;
  }

  address grow(bound_lane& own, const placement::request& wanted) {
    std::unique_lock lock(own.lock);
    const bool is_apart = wanted.zone == placement::zone::large &&
                          own.borrowed + wanted.size > bound_lane::most_shared_bytes;
    lock.unlock();
    const auto in_own_space = [&]<class Step>(const Step& step) {
      const std::lock_guard lane_held(own.lock);
      const std::lock_guard heap_held(heap_.lock);
      const std::size_t before = own.ranges.bytes();
      const auto result = step(space_of(own), is_apart ? own.ranges : heap_.ranges);
      if constexpr (std::is_same_v<decltype(result), const address>) {
        own.count_borrowed(own.ranges.bytes() + (result != nowhere ? wanted.size : 0) - before);
      }
      return result;
    };
    return grow(wanted, is_apart ? &own : nullptr, in_own_space,
                [&] { return borrow(own, wanted); });
  }

  /// Looks everywhere, then gives up idle extents until a new one fits. Live blocks never move.
  address rearrange(maybe_stream stream, const placement::request& wanted, bool may_wait) {
    address block = search(stream, wanted, all_effort, true);
    if (block == nowhere && may_wait) block = grow(stream, wanted);
    while (block == nowhere && (may_wait || backing_.maps_pages()) && shrink(wanted.size, 0)) {
      block = grow(stream, wanted);
    }
    return block;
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
      try {
        heap_.give(fresh);
      } catch (...) {
        backing_.undo(fresh, growing);
        throw;
      }
      lock.lock();
    }
    return shared.take_from({next.begin, shared.free_after(next.begin)}, {next.size}) != nowhere;
  }

  /// See `backing::shrink`.
  bool shrink(std::size_t enough, std::size_t keep) {
    const auto active = device_.activate();
    return backing_.shrink(enough, keep);
  }

 private:
  // How many ranges a search may try to join across owners, before growth and before failure.
  static constexpr std::size_t some_effort = 16;
  static constexpr std::size_t all_effort = placement::free_space<region_map>::every_run;

  using space = placement::free_space<region_map>;

  space space_of(bound_lane& own) const noexcept {
    return {{&own.ranges, &heap_.ranges}, heap_.regions};
  }

  address search(maybe_stream stream, const placement::request& wanted, std::size_t effort,
                 bool both_zones) {
    const locked_lane own = lanes_.claim(stream);
    if (own) lanes_.flush(*own, *stream, false);
    const std::lock_guard lock(heap_.lock);
    return take(lanes_.space_of(own.get()), wanted, effort, both_zones);
  }

  static address take(const space& free, placement::request wanted, std::size_t effort,
                      bool both_zones) {
    const address block = free.take(wanted, effort);
    if (block != nowhere || !both_zones) return block;
    wanted.zone = placement::other(wanted.zone);
    return free.take(wanted, effort);
  }

  /// `in_own_space(step)` calls `step` under the locks, with the caller's free space and the part
  /// of it that gets new memory.
  template <class InOwnSpace, class Search>
  address grow(const placement::request& wanted, const void* owner, const InOwnSpace& in_own_space,
               const Search& search_again) {
    const backing::widener widen = [&](range gap) {
      return in_own_space([&](const space& free, auto&) { return free.run_around(gap); });
    };
    std::unique_lock lock(backing_.mutex);
    // Another thread may have grown the arena already, or may take the planned neighbours.
    address block = search_again();
    while (block == nowhere) {
      const range fresh = add_memory([&] { return backing_.grow(wanted, widen, owner); });
      if (fresh.size == 0) break;
      try {
        block = in_own_space([&](const space& free, placement::free_ranges& gainer) {
          const range run = free.run_around(fresh);
          free.reserve(1);
          gainer.give(fresh, wanted.zone, heap_.regions);
          return free.take_from(run, wanted);
        });
      } catch (...) {
        const auto active = device_.activate();
        backing_.undo(fresh, lock);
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

  const driver::device& device_;
  heap& heap_;
  lanes& lanes_;
  backing& backing_;
  const bool preallocated_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
