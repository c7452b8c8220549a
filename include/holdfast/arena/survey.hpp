// Lists an arena's ranges with their states, for a snapshot and for a check of its records.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include <holdfast/arena/snapshot.hpp>
#include <holdfast/core/statistics.hpp>
#include <holdfast/pages/view_map.hpp>
#include <holdfast/placement/painter.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class survey {
 public:
  /// `addresses` may also cover what is not mapped.
  survey(std::vector<range> addresses, std::map<address, std::size_t> extents,
         const view_map& views)
      : addresses_(std::move(addresses)), extents_(std::move(extents)), views_(views) {}

  void add(range part, range_state state) {
    for (const range home : views_.homes_of(part)) parts_.push_back({home.begin, home.size, state});
  }
  void add(const std::vector<range>& parts, range_state state) {
    for (const range each : parts) add(each, state);
  }

  /// What has not been added is in use. Where parts overlap, the later one counts.
  std::vector<snapshot_entry> picture() const {
    placement::painter<range_state> painted;
    painted.paint(addresses_, range_state::unmapped);
    for (const auto& [begin, size] : extents_)
      painted.paint(range{begin, size}, range_state::in_use);
    for (const snapshot_entry& each : parts_)
      painted.paint(range{each.address, each.bytes}, each.state);
    std::vector<snapshot_entry> entries;
    painted.visit(
        [&](range part, range_state state) { entries.push_back({part.begin, part.size, state}); });
    return entries;
  }

  /// What is live or kept for graphs, in address order.
  std::vector<range> used_ranges() const {
    std::vector<range> used;
    for (const snapshot_entry& each : picture()) {
      if (each.state == range_state::in_use || each.state == range_state::held_by_graph)
        used.push_back({each.address, each.bytes});
    }
    return used;
  }

  /// With the live blocks added too, the parts must tile the extents and agree with the figures.
  void validate(const statistics& figures) {
    std::sort(parts_.begin(), parts_.end(),
              [](const auto& a, const auto& b) { return a.address < b.address; });
    std::map<range_state, std::size_t> sums;
    std::size_t total = 0;
    address end = 0;
    for (const snapshot_entry& each : parts_) {
      require(each.address >= end, "two ranges overlap");
      require(is_backed({each.address, each.bytes}), "a range has no memory behind it");
      end = each.address + each.bytes;
      sums[each.state] += each.bytes;
      total += each.bytes;
    }
    std::size_t backed = 0;
    for (const auto& [begin, size] : extents_) backed += size;
    require(total == backed, "reserved memory is in no block and in no free range");
    require(figures.cached_bytes == sums[range_state::cached], "cached_bytes is wrong");
    require(figures.pending_bytes == sums[range_state::pending], "pending_bytes is wrong");
    require(figures.graph_bytes == sums[range_state::held_by_graph], "graph_bytes is wrong");
    const std::size_t charged = figures.reserved_bytes - backed;  // see `arena_state::charge`
    require(figures.used_bytes == sums[range_state::in_use] + figures.graph_bytes + charged,
            "used_bytes is wrong");
  }

 private:
  static void require(bool holds, const char* fault) {
    if (!holds)
      throw std::logic_error(std::string("holdfast: the arena is inconsistent: ") + fault);
  }

  bool is_backed(range part) const {
    auto extent = extents_.upper_bound(part.begin);
    if (extent == extents_.begin()) return false;
    address reached = part.begin;
    for (--extent; extent != extents_.end() && extent->first <= reached; ++extent) {
      reached = std::max(reached, extent->first + extent->second);
      if (reached >= part.end()) return true;
    }
    return false;
  }

  std::vector<range> addresses_;
  std::map<address, std::size_t> extents_;
  const view_map& views_;
  std::vector<snapshot_entry> parts_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
