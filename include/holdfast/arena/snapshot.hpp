// A picture of an arena's addresses.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include <holdfast/placement/range.hpp>

namespace holdfast {

enum class range_state { in_use, cached, pending, held_by_graph, free, unmapped };

/// Neighbours in the same state are one entry, so an entry that is in use may be several blocks.
struct snapshot_entry {
  std::uintptr_t address = 0;
  std::size_t bytes = 0;
  range_state state = range_state::free;
};

namespace detail {

/// Builds a snapshot by painting: a later range covers the earlier ones.
class snapshot_builder {
 public:
  void paint(placement::range part, range_state state) {
    const auto after = std::prev(edges_.upper_bound(part.end()))->second;
    edges_.erase(edges_.lower_bound(part.begin), edges_.upper_bound(part.end()));
    edges_[part.begin] = {true, state};
    edges_[part.end()] = after;
  }

  void paint(const std::vector<placement::range>& parts, range_state state) {
    for (const placement::range part : parts) paint(part, state);
  }

  std::vector<snapshot_entry> finish() const {
    std::vector<snapshot_entry> entries;
    for (auto edge = edges_.begin(); edge != edges_.end(); ++edge) {
      if (!edge->second.painted) continue;
      const snapshot_entry next{edge->first, std::next(edge)->first - edge->first,
                                edge->second.state};
      if (!entries.empty() && entries.back().state == next.state &&
          entries.back().address + entries.back().bytes == next.address) {
        entries.back().bytes += next.bytes;
      } else {
        entries.push_back(next);
      }
    }
    return entries;
  }

 private:
  struct colour {
    bool painted = false;
    range_state state = range_state::unmapped;
  };
  std::map<placement::address, colour> edges_{{0, colour{}}};
};

}  // namespace detail
}  // namespace holdfast
