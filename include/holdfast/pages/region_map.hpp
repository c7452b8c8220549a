#pragma once

#include <iterator>
#include <map>
#include <mutex>

#include <holdfast/pages/view_map.hpp>
#include <holdfast/placement/address_filter.hpp>
#include <holdfast/platform/spin_lock.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// The stretches of addresses within which blocks may merge. Thread-safe.
class region_map {
 public:
  view_map views;  // each is a region too

  void add(range span, placement::zone where) {
    const std::lock_guard lock(lock_);
    regions_.emplace(span.begin, region{span.end(), where});
    beginnings_.add(span.begin);
  }

  void remove(address begin) noexcept {
    const std::lock_guard lock(lock_);
    if (regions_.erase(begin) != 0) beginnings_.remove(begin);
  }

  /// Whether a block may span `at`.
  bool joins(address at) const noexcept { return !beginnings_.may_contain(at) || !begins(at); }
  /// The same, in the form that the placement layer takes.
  bool operator()(address at) const noexcept { return joins(at); }

  bool contains(range block) const noexcept { return region_at(block.begin).end >= block.end(); }
  placement::zone zone_at(address at) const noexcept { return region_at(at).zone; }

 private:
  struct region {
    address end = 0;
    placement::zone zone{};
  };

  region region_at(address at) const noexcept {
    const std::lock_guard lock(lock_);
    const auto after = regions_.upper_bound(at);
    return after != regions_.begin() ? std::prev(after)->second : region{};
  }
  [[gnu::noinline]] bool begins(address at) const noexcept {
    const std::lock_guard lock(lock_);
    return regions_.contains(at);
  }

  placement::address_filter beginnings_;
  mutable spin_lock lock_;
  std::map<address, region> regions_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
