// The part of an arena that all streams share: the ranges that are free for everyone.
#pragma once

#include <mutex>
#include <vector>

#include <holdfast/pages/region_map.hpp>
#include <holdfast/placement/free_space.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

struct heap {
  region_map regions;
  alignas(64) spin_lock lock;
  placement::free_ranges ranges;

  void give(placement::range unused) {
    const std::lock_guard held(lock);
    give_to(ranges, unused, regions.zone_at(unused.begin));
  }

  /// A stitched block goes home. If it throws, nothing has changed.
  void give_to(placement::free_ranges& target, placement::range freed, placement::zone where) {
    if (!regions.views.contains(freed.begin)) return target.give(freed, where, regions);
    const std::vector<placement::range> homes = regions.views.homes_of(freed);
    target.reserve(homes.size());
    regions.views.end_block(freed.begin);
    for (const placement::range home : homes)
      target.give(home, regions.zone_at(home.begin), regions);
  }

  placement::address take(const placement::request& wanted) {
    const std::lock_guard held(lock);
    return ranges.take(wanted);
  }

  bool fits(const placement::request& wanted) {
    const std::lock_guard held(lock);
    return ranges.best_range_for(wanted).size != 0;
  }

  std::vector<placement::range> list() {
    const std::lock_guard held(lock);
    return ranges.list();
  }
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
