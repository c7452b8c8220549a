// Places a capture's blocks in the ranges that it has borrowed. It calls nobody back.
#pragma once

#include <array>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include <holdfast/graph/capture_order.hpp>
#include <holdfast/placement/free_ranges.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Note [Scratch]
/// What a capture frees merges at once, as it would outside one, and each piece remembers the point
/// of its free. A block may lie only on pieces whose points its stream follows. A search that meets
/// any other piece parks it under a node that the stream does not follow, and goes on. A search
/// that finds nothing brings back parked pieces whose nodes it follows, one by one. So a capture on
/// one stream never parks, and no search looks at a piece twice. Two branches could park and bring
/// back the same pieces in turn for ever, so each free earns a number of returns. Once those are
/// spent, the heap grows instead, until memory is short.
///
/// The graphs of a scratch group share a heap. They never run at once, so a piece serves any later
/// capture. It serves no earlier one that is still under way, where it would lose its place.
class graph_heap {
 public:
  /// Whether a block may span an address.
  using join_test = std::function<bool(address)>;

  explicit graph_heap(const join_test& joins) : joins_(joins) {}

  std::size_t bytes() const noexcept { return bytes_; }

  /// The end of the range that was borrowed last, in each zone, is where the heap may grow.
  void note_borrowed(range fresh, placement::zone where) noexcept {
    tops_[static_cast<std::size_t>(where)] = fresh.end();
  }

  /// If it throws, nothing has changed.
  void give(range freed, placement::zone where, free_point when) {
    merge_latest();
    latest_ = piece{freed, where, std::move(when)};
    bytes_ += freed.size;
    unparks_left_ += unparks_per_free;
  }

  /// Finds room that the stream's next node may use, or gives `nowhere`. It calls `accept(block)`
  /// first, and takes nothing if that throws. `everywhere` makes the search exhaustive.
  template <class Accept>
  address take(const driver::capture& now, capture_order& order, const placement::request& wanted,
               bool everywhere, const Accept& accept) {
    range block{nowhere, wanted.size};
    if (latest_ && latest_->span.size == wanted.size && latest_->when.is(now) &&
        latest_->span.begin % wanted.alignment == 0) {
      accept(block = latest_->span);
      latest_.reset();
    } else if (bytes_ >= wanted.size) {
      merge_latest();
      capture_order::position next(order, now);
      const range within = search_and_unpark(next, wanted, everywhere);
      if (within.size == 0) return nowhere;
      block.begin = placement::round_up(within.begin, wanted.alignment);
      split_points(block);
      accept(block);
      cut(within.begin, block);
    } else {
      return nowhere;
    }
    bytes_ -= block.size;
    return block.begin;
  }

  /// What would make the free range at the heap's top long enough. Empty if there is no such range.
  range missing_for(const driver::capture& now, capture_order& order,
                    const placement::request& wanted) {
    merge_latest();
    const address top = tops_[static_cast<std::size_t>(wanted.zone)];
    if (free_.ending_at(top) == 0) return {};
    capture_order::position next(order, now);
    range tail;
    do {
      tail = {top - free_.ending_at(top), free_.ending_at(top)};
    } while (park_first_unfollowed(next, tail, tail));
    const address end = placement::round_up(tail.begin, wanted.alignment) + wanted.size;
    return tail.size != 0 && end > top ? range{top, end - top} : range{};
  }

  std::vector<range> list() const {
    std::vector<range> all = free_.list();
    for (const auto& [key, each] : parked_) all.push_back(each.span);
    if (latest_) all.push_back(latest_->span);
    return all;
  }

 private:
  struct piece {
    range span;
    placement::zone where;
    free_point when;
  };
  using parking_key = std::tuple<cuuint64_t, std::uint32_t, std::uint32_t>;  // capture, chain, step

  static constexpr std::uint32_t no_chain = ~std::uint32_t{0};

  static constexpr std::size_t unparks_per_free = 32;

  // The latest piece stays apart, because the next request is often for the same size at the same
  // point, which then needs no look at the graph.
  void merge_latest() {
    if (latest_) merge(*latest_);
    latest_.reset();
  }

  void merge(const piece& one) {
    free_.reserve(1);
    pieces_.emplace(one.span.begin, one);
    free_.give(one.span, one.where, joins_);
  }

  range search_and_unpark(capture_order::position& next, const placement::request& wanted,
                          bool everywhere) {
    range found = search(next, wanted, false);
    const auto unpark_until_found = [&](const parking_key& first, const parking_key& last) {
      for (auto at = parked_.lower_bound(first);
           found.size == 0 && at != parked_.end() && at->first <= last &&
           (everywhere || unparks_left_ != 0);
           at = parked_.lower_bound(first)) {
        merge(at->second);
        parked_.erase(at);
        if (!everywhere) --unparks_left_;
        found = search(next, wanted, false);
      }
    };
    const cuuint64_t capture = next.capture();
    if (capture != 0) unpark_until_found({}, {capture - 1, no_chain, 0});
    unpark_until_found({capture, no_chain, 0}, {capture, no_chain, 0});
    next.for_each_chain([&](chain_step reached) {
      unpark_until_found({capture, reached.chain, 0}, {capture, reached.chain, reached.step});
    });
    if (found.size != 0 || !everywhere) return found;
    placement::in_any_zone(wanted, [&](const placement::request& each) {
      found = search(next, each, true);
      return found.size != 0 ? found.begin : nowhere;
    });
    return found;
  }

  /// A free range at whose start the block fits on pieces that the stream follows.
  range search(capture_order::position& next, const placement::request& wanted, bool everywhere) {
    while (true) {
      const range found = everywhere ? free_.any_range_for(wanted) : free_.best_range_for(wanted);
      const range block{placement::round_up(found.begin, wanted.alignment), wanted.size};
      if (found.size == 0 || !park_first_unfollowed(next, found, block)) return found;
    }
  }

  /// `part` lies in the free range `within`. False if the stream follows all of it.
  bool park_first_unfollowed(capture_order::position& next, range within, range part) {
    if (part.size == 0) return false;
    for (auto at = piece_at(part.begin); at != pieces_.end() && at->first < part.end(); ++at) {
      const free_point& when = at->second.when;
      if (when.capture < next.capture()) continue;
      const std::optional<chain_step> unfollowed =
          when.capture > next.capture() ? chain_step{no_chain, 0} : next.first_unfollowed(when);
      if (!unfollowed) continue;
      free_.reserve(1);
      parked_.emplace(parking_key{when.capture, unfollowed->chain, unfollowed->step}, at->second);
      cut(within.begin, at->second.span);
      return true;
    }
    return false;
  }

  using piece_map = std::map<address, piece>;

  piece_map::iterator piece_at(address at) noexcept {
    const auto after = pieces_.upper_bound(at);
    assert(after != pieces_.begin());
    return std::prev(after);
  }

  /// After this, `cut` cannot fail for the block.
  void split_points(range block) {
    free_.reserve(1);
    for (const address at : {block.begin, block.end()}) {
      piece& whole = piece_at(at)->second;
      if (whole.span.begin == at || whole.span.end() == at) continue;
      pieces_.emplace(at, piece{{at, whole.span.end() - at}, whole.where, whole.when});
      whole.span.size = at - whole.span.begin;
    }
  }

  void cut(address within, range whole_pieces) noexcept {
    free_.cut(within, whole_pieces);
    pieces_.erase(pieces_.find(whole_pieces.begin), pieces_.lower_bound(whole_pieces.end()));
  }

  const join_test& joins_;
  std::optional<piece> latest_;
  placement::free_ranges free_;
  piece_map pieces_;  // they tile `free_`
  std::multimap<parking_key, piece> parked_;
  std::array<address, placement::zones.size()> tops_{};
  std::size_t bytes_ = 0;
  std::size_t unparks_left_ = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
