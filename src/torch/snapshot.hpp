// Turns the arena's pieces into the segments and entries that PyTorch's viewer takes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <set>
#include <utility>
#include <vector>

#include "history.hpp"

namespace holdfast::torch {

inline void append_block(SegmentInfo& segment, caching::BlockInfo block) {
  if (block.size == 0) return;
  segment.total_size += block.size;
  segment.allocated_size += block.allocated ? block.size : 0;
  segment.active_size += block.active ? block.size : 0;
  segment.requested_size += block.requested_size;
  if (!block.active && !segment.blocks.empty() && !segment.blocks.back().active) {
    segment.blocks.back().size += block.size;
  } else {
    segment.blocks.push_back(std::move(block));
  }
}

/// Neighbours with one stream and one pool make a segment, which its blocks tile.
inline std::vector<SegmentInfo> segments_of(const std::vector<framework::piece>& pieces,
                                            DeviceIndex device, history& events) {
  using use = framework::piece::use;
  std::vector<SegmentInfo> segments;
  for (const framework::piece& each : pieces) {
    SegmentInfo next;
    next.device = device;
    next.address = reinterpret_cast<std::size_t>(each.what.begin);
    next.stream = each.what.stream;
    next.is_large = !each.is_small;
    next.is_expandable = true;
    // The pools of captures that PyTorch did not begin have no id of its kind.
    next.owner_private_pool_id = id_of(each.what.pool >> 63 == 0 ? each.what.pool : 0);
    const auto continues = [&](const SegmentInfo& last) {
      return last.address + last.total_size == next.address && last.stream == next.stream &&
             last.is_large == next.is_large &&
             last.owner_private_pool_id == next.owner_private_pool_id;
    };
    if (segments.empty() || !continues(segments.back())) segments.push_back(std::move(next));

    // What a size class adds to a block shows as free.
    const std::size_t used = std::min(counted_size(each.what.bytes), each.size);
    append_block(segments.back(), {.size = used,
                                   .requested_size = std::min(each.what.bytes, used),
                                   .allocated = each.state == use::live,
                                   .active = true,
                                   .context_when_allocated =
                                       used != 0 ? events.origin_of(each.what.begin) : nullptr});
    append_block(segments.back(), {.size = each.size - used, .context_when_allocated = nullptr});
  }
  return segments;
}

/// The viewer undoes the entries from the last to the first, and needs each mapped range to lie in
/// one segment. The arena's pages are shared by streams and pools, so this cuts them to fit.
inline std::vector<TraceEntry> cut_to_segments(const std::vector<TraceEntry>& entries,
                                               const std::vector<SegmentInfo>& segments) {
  std::set<std::size_t> borders;
  for (const SegmentInfo& each : segments)
    borders.insert({each.address, each.address + each.total_size});
  for (const TraceEntry& each : entries) {
    if (each.action_ == TraceEntry::SEGMENT_UNMAP)
      borders.insert({each.addr_, each.addr_ + each.size_});
  }
  std::vector<TraceEntry> cut;
  for (TraceEntry rest : entries) {
    for (auto border = borders.upper_bound(rest.addr_);
         rest.action_ == TraceEntry::SEGMENT_MAP && border != borders.end() &&
         *border < rest.addr_ + rest.size_;
         ++border) {
      cut.push_back(rest);
      cut.back().size_ = *border - rest.addr_;
      rest.size_ -= cut.back().size_;
      rest.addr_ = *border;
    }
    cut.push_back(std::move(rest));
  }
  return cut;
}

}  // namespace holdfast::torch
