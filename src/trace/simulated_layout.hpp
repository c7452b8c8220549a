// Addresses and reserved bytes for a trace that records none.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include <holdfast/placement/free_ranges.hpp>

#include "address_map.hpp"
#include "trace.hpp"

namespace holdfast::trace {

struct simulated_layout {
  address_map map;
  std::vector<std::uint64_t> reserved;  ///< One a call.
};

/// Places the blocks with the arena's fit, in one range that grows at its top and never shrinks.
/// An arena also has streams, caches and pages, so `replay` gives its true footprint.
inline simulated_layout simulate_layout(const recording& trace) {
  using namespace placement;
  constexpr address base = unit;
  const auto anywhere = [](address) { return true; };
  free_ranges holes;
  simulated_layout layout;
  layout.map.offsets.resize(trace.blocks.size());
  layout.reserved.reserve(trace.calls.size());
  std::uint64_t& extent = layout.map.extent;
  for (const call& c : trace.calls) {
    const std::size_t size = round_up(c.bytes, unit);
    if (c.op == operation::allocate) {
      const request wanted{.size = size, .zone = zone::large};
      address begin = holes.take(wanted);
      if (begin == nowhere) {
        const std::size_t tail = holes.ending_at(base + extent);
        if (tail < size) holes.give({base + extent, size - tail}, zone::large, anywhere);
        begin = base + extent - tail;
        holes.cut(begin, {begin, size});
        extent = std::max<std::uint64_t>(extent, begin + size - base);
      }
      layout.map.offsets[c.block] = begin - base;
    } else if (c.op == operation::free) {
      holes.give({base + layout.map.offsets[c.block], size}, zone::large, anywhere);
    }
    layout.reserved.push_back(extent);
  }
  return layout;
}

}  // namespace holdfast::trace
