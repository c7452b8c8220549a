// Where each block is drawn: addresses with the unused stretches between them squeezed out.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "trace.hpp"

namespace holdfast::trace {

struct address_map {
  std::vector<std::uint64_t> offsets;  ///< One a block.
  std::uint64_t extent = 0;
};

/// Keeps the blocks' order and every gap of up to 2 MiB. Longer gaps that no block ever touches
/// separate the resource's segments, and would leave the picture almost empty.
inline address_map squeeze(std::span<const block> blocks) {
  constexpr std::uint64_t longest_gap = 2 << 20;
  const auto near = [](std::uint64_t end, std::uint64_t start) {
    return start <= end || start - end <= longest_gap;
  };
  struct stretch {
    std::uint64_t end = 0, offset = 0;
  };
  std::map<std::uint64_t, stretch> used;
  for (const block& b : blocks) {
    auto next = used.upper_bound(b.address);
    const bool joins = next != used.begin() && near(std::prev(next)->second.end, b.address);
    stretch& s = joins ? std::prev(next)->second : used[b.address];
    s.end = std::max(s.end, b.address + b.bytes);
    for (; next != used.end() && near(s.end, next->first); next = used.erase(next)) {
      s.end = std::max(s.end, next->second.end);
    }
  }

  address_map map;
  for (auto& [start, s] : used) {
    s.offset = map.extent;
    map.extent += s.end - start;
  }
  map.offsets.reserve(blocks.size());
  for (const block& b : blocks) {
    const auto& [start, s] = *std::prev(used.upper_bound(b.address));
    map.offsets.push_back(s.offset + (b.address - start));
  }
  return map;
}

/// How full each of `rows` equal slices of the map is, from '0' to '9', at each of `columns` evenly
/// spaced calls, column after column. A call costs the same however many rows its block spans.
inline std::string occupancy(const recording& trace, const address_map& map, std::size_t columns,
                             std::size_t rows) {
  const std::uint64_t row_bytes = map.extent / rows + 1;
  // The bytes below row r's top are those of [0, end) less those of [0, start), over all blocks.
  // Unsigned wrap-around makes a free the exact negative of its allocation.
  std::vector<std::uint64_t> partial(rows), edges(rows);
  const auto add_prefix = [&](std::uint64_t end, std::uint64_t sign) {
    partial[end / row_bytes] += sign * (end % row_bytes);
    edges[end / row_bytes] += sign;
  };

  std::string cells(columns * rows, '0');
  std::size_t done = 0;
  for (std::size_t column = 0; column < columns; ++column) {
    for (; done < trace.calls.size() * (2 * column + 1) / (2 * columns); ++done) {
      const call& c = trace.calls[done];
      if (c.block == none) continue;
      const std::uint64_t sign = c.op == operation::allocate ? 1 : ~std::uint64_t{0};
      add_prefix(map.offsets[c.block] + c.bytes, sign);
      add_prefix(map.offsets[c.block], -sign);
    }
    std::uint64_t covering = 0;
    for (std::size_t row = rows; row-- > 0;) {
      const std::uint64_t filled = std::min(partial[row] + covering * row_bytes, row_bytes);
      cells[column * rows + row] =
          static_cast<char>('0' + (filled * 9 + row_bytes - 1) / row_bytes);
      covering += edges[row];
    }
  }
  return cells;
}

}  // namespace holdfast::trace
