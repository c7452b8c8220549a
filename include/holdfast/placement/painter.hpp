#pragma once

#include <iterator>
#include <map>
#include <optional>
#include <vector>

#include <holdfast/placement/range.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::placement {

/// Builds a picture of addresses, in which a later range covers the earlier ones.
template <class Colour>
class painter {
 public:
  void paint(range part, const Colour& colour) {
    const auto after = std::prev(edges_.upper_bound(part.end()))->second;
    edges_.erase(edges_.lower_bound(part.begin), edges_.upper_bound(part.end()));
    edges_[part.begin] = colour;
    edges_[part.end()] = after;
  }

  void paint(const std::vector<range>& parts, const Colour& colour) {
    for (const range part : parts) paint(part, colour);
  }

  /// Calls `visitor(range, colour)` in address order. Neighbours of one colour are one range.
  template <class Visitor>
  void visit(const Visitor& visitor) const {
    for (auto edge = edges_.begin(), next = edge; edge != edges_.end(); edge = next) {
      while (next != edges_.end() && next->second == edge->second) ++next;
      if (edge->second) visitor(range{edge->first, next->first - edge->first}, *edge->second);
    }
  }

 private:
  std::map<address, std::optional<Colour>> edges_{{0, std::nullopt}};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::placement
