// An arena's free runs at one moment, and the pages that they could put side by side.
#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

#include <holdfast/pages/backing.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// The backing must stay locked while it is in use.
class holes {
 public:
  struct partial_page {
    range page{};
    std::size_t free = 0;
  };

  struct idle_pages {
    std::vector<range> cores;  // the whole pages of each hole
    std::size_t bytes = 0;     // in those
    partial_page first;        // with the longest free end, where a block could begin
    partial_page last;         // with the longest free start

    /// No longer block could be made of the holes.
    std::size_t most() const noexcept { return first.free + bytes + last.free; }
  };

  holes() = default;
  holes(std::vector<range> in_order, const backing& memory) noexcept
      : all_(std::move(in_order)), memory_(&memory) {}

  const std::vector<range>& all() const noexcept { return all_; }

  const idle_pages& pages() {
    if (!pages_) pages_ = find_pages();
    return *pages_;
  }

 private:
  idle_pages find_pages() const {
    idle_pages found;
    for (const range hole : all_) {
      if (hole.size < memory_->granule() &&
          hole.size <= std::min(found.first.free, found.last.free))
        continue;
      const range low = page_at(hole.begin);
      const range high = hole.end() <= low.end() ? low : page_at(hole.end() - 1);
      const address begin = low.begin == hole.begin ? hole.begin : low.end();
      const address end = high.end() == hole.end() ? hole.end() : high.begin;
      if (begin > end) continue;
      if (begin - hole.begin > found.first.free) found.first = {low, begin - hole.begin};
      if (hole.end() - end > found.last.free) found.last = {high, hole.end() - end};
      if (begin != end) found.cores.push_back({begin, end - begin});
      found.bytes += end - begin;
    }
    return found;
  }

  range page_at(address at) const {
    const auto [begin, size] = *std::prev(memory_->extents().upper_bound(at));
    return {begin, size};
  }

  std::vector<range> all_;
  const backing* memory_ = nullptr;
  std::optional<idle_pages> pages_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
