// Device memory that was freed in a capture, and may be used again where edges order the two uses.
#pragma once

#include <cstddef>
#include <iterator>
#include <map>
#include <utility>
#include <vector>

#include <holdfast/graph/capture_order.hpp>
#include <holdfast/graph/spare_node_allocator.hpp>
#include <holdfast/placement/range.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Neighbouring pieces stay apart, because a branch may be ordered after only one of them.
class scratch {
 public:
  struct match {
    address begin = placement::nowhere;
    range last_run{};  // failing a fit, the highest usable run, which its source may extend
  };

  bool empty() const noexcept { return pieces_.empty(); }

  void add(range freed, free_point when) {
    pieces_.emplace(freed.begin, piece{freed.size, std::move(when)});
    cursor_ = freed.begin;
  }

  /// The piece that was freed last, if it fits exactly and nothing has been captured since.
  address just_freed(const placement::request& wanted, const driver::capture& now) const noexcept {
    const auto last = pieces_.find(cursor_);
    const bool suits = last != pieces_.end() && last->second.size == wanted.size &&
                       cursor_ % wanted.alignment == 0 && last->second.when.is(now);
    return suits ? cursor_ : placement::nowhere;
  }

  /// Prefers the smallest single piece, then the first run of pieces. `joins(at)` says whether a
  /// block may span `at`.
  template <class Follows, class Joins>
  match find(std::size_t size, std::size_t alignment, cuuint64_t capture, const Follows& follows,
             const Joins& joins) {
    match found;
    std::size_t best_size = ~std::size_t{0};
    range run{};
    auto at = first_to_try();
    for (std::size_t seen = 0; seen < window && seen < pieces_.size(); ++seen, ++at) {
      if (at == pieces_.end()) at = pieces_.begin();
      absorb_earlier_captures(at, capture, joins);
      // Pieces of another capture are here because the two graphs never overlap. They pass only to
      // later captures: one that came back would have lost its place in its first graph.
      const free_point& when = at->second.when;
      if (when.capture == capture ? !follows(when) : when.capture > capture) continue;
      const range here{at->first, at->second.size};
      if (const address begin = placement::fit(here, size, alignment);
          begin != placement::nowhere && here.size < best_size) {
        found.begin = begin;
        best_size = here.size;
        if (best_size == size) break;
      }
      if (found.begin != placement::nowhere) continue;
      const bool continues = run.end() == here.begin && joins(here.begin);
      run = continues ? range{run.begin, run.size + here.size} : here;
      found.begin = placement::fit(run, size, alignment);
      if (run.end() > found.last_run.end()) found.last_run = run;
    }
    return found;
  }

  /// Splits pieces so that `remove(block)` cannot fail.
  void isolate(range block) {
    split(block.begin);
    split(block.end());
  }

  void remove(range block) noexcept {
    for (auto at = pieces_.find(block.begin); at != pieces_.end() && at->first < block.end();) {
      at = pieces_.erase(at);
    }
  }

  void list(std::vector<range>& out) const {
    for (const auto& [begin, each] : pieces_) out.push_back({begin, each.size});
  }

 private:
  struct piece {
    std::size_t size;
    free_point when;
  };
  using piece_map =
      std::map<address, piece, std::less<>, spare_node_allocator<std::pair<const address, piece>>>;
  using iterator = piece_map::iterator;

  // Bounds the search, so that capture time stays linear however many branches there are.
  static constexpr std::size_t window = 256;

  iterator first_to_try() {
    if (pieces_.size() <= window) return pieces_.begin();
    auto at = pieces_.lower_bound(cursor_);
    for (std::size_t back = 0; back < window / 2 && at != pieces_.begin(); ++back) --at;
    return at;
  }

  template <class Joins>
  void absorb_earlier_captures(iterator at, cuuint64_t capture, const Joins& joins) {
    if (at->second.when.capture >= capture) return;
    for (auto next = std::next(at);
         next != pieces_.end() && next->second.when.capture < capture &&
         next->first == at->first + at->second.size && joins(next->first);
         next = pieces_.erase(next)) {
      at->second = {at->second.size + next->second.size, {capture, nullptr, {}}};
    }
  }

  void split(address at) {
    auto& [begin, whole] = *std::prev(pieces_.upper_bound(at));
    if (begin == at || begin + whole.size == at) return;
    pieces_.emplace(at, piece{begin + whole.size - at, whole.when});
    whole.size = at - begin;
  }

  piece_map pieces_;
  address cursor_ = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
