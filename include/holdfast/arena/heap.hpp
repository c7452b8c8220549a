// The part of an arena that all streams share: the ranges that are free for everyone.
#pragma once

#include <cstddef>
#include <iterator>
#include <map>
#include <mutex>
#include <vector>

#include <holdfast/arena/spin_lock.hpp>
#include <holdfast/placement/address_filter.hpp>
#include <holdfast/placement/free_space.hpp>

namespace holdfast::detail {

/// The stretches of addresses within which blocks may merge. Thread-safe.
class regions {
  using address = placement::address;

 public:
  void add(address begin, placement::zone where) {
    const std::lock_guard lock(lock_);
    zones_.emplace(begin, where);
    beginnings_.add(begin);
  }

  void remove(address begin) noexcept {
    const std::lock_guard lock(lock_);
    zones_.erase(begin);
    beginnings_.remove(begin);
  }

  /// Whether a block may span `at`.
  bool operator()(address at) const noexcept { return !beginnings_.may_contain(at) || !begins(at); }

  placement::zone zone_at(address at) const noexcept {
    const std::lock_guard lock(lock_);
    return std::prev(zones_.upper_bound(at))->second;
  }

 private:
  [[gnu::noinline]] bool begins(address at) const noexcept {
    const std::lock_guard lock(lock_);
    return zones_.contains(at);
  }

  placement::address_filter beginnings_;
  mutable spin_lock lock_;
  std::map<address, placement::zone> zones_;
};

/// Note [Arena locks]
/// In the order in which they may be taken: the last step's, the backing's, the lane table's, a
/// lane's, the heap's, and then that of the regions or of limbo. No driver call is made under the
/// heap's or a later one, and only the first is held while waiting for the device.
struct heap {
  regions joins;
  alignas(64) spin_lock lock;
  placement::free_ranges ranges;

  void give(placement::range unused) {
    const placement::zone where = joins.zone_at(unused.begin);
    const std::lock_guard held(lock);
    ranges.give(unused, where, joins);
  }

  placement::address take(const placement::request& wanted) {
    const std::lock_guard held(lock);
    return ranges.take(wanted);
  }

  std::vector<placement::range> list() {
    const std::lock_guard held(lock);
    return ranges.list();
  }
};

}  // namespace holdfast::detail
