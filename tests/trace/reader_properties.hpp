// What holds for the reader whatever it is given. The tests and the fuzzer both check it.
#pragma once

#include <algorithm>
#include <sstream>
#include <string>

#include "trace/address_map.hpp"
#include "trace/trace.hpp"

namespace holdfast::trace {

inline recording read_text(const std::string& text) {
  std::istringstream input(text);
  return read(input);
}

/// The first promise of trace.hpp or address_map.hpp that `trace` breaks, or nothing.
inline std::string broken_promise(const recording& trace) {
  for (const auto* series : {&trace.nanoseconds, &trace.reserved}) {
    if (!series->empty() && series->size() != trace.calls.size()) return "a series has gaps";
  }
  if (!std::ranges::is_sorted(trace.nanoseconds)) return "time runs backwards";

  std::uint64_t live = 0, peak = 0;
  for (std::size_t i = 0; i < trace.calls.size(); ++i) {
    const call& c = trace.calls[i];
    if (c.stream != none && c.stream >= trace.streams.size()) return "a stream has no name";
    if (c.op == operation::fail || c.op == operation::trim) continue;
    const block& b = trace.blocks.at(c.block);
    if (b.bytes == 0 || b.bytes != c.bytes) return "a block has the wrong size";
    if (b.label >= trace.labels.size()) return "a label has no text";
    if (b.freed <= b.allocated) return "a free precedes its allocation";
    if ((c.op == operation::allocate ? b.allocated : b.freed) != i) return "a call is unpaired";
    live = c.op == operation::allocate ? live + b.bytes : live - b.bytes;
    peak = std::max(peak, live);
  }
  if (peak != trace.peak_live_bytes) return "the peak is wrong";

  const address_map map = squeeze(trace.blocks);
  for (std::size_t i = 0; i < trace.blocks.size(); ++i) {
    if (map.offsets[i] + trace.blocks[i].bytes > map.extent) return "a block is off the map";
  }
  if (occupancy(trace, map, 4, 4).find_first_not_of("0123456789") != std::string::npos) {
    return "a cell is more than full";
  }
  return "";
}

}  // namespace holdfast::trace
