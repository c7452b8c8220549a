// Second addresses for an arena's pages. No CUDA.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include <holdfast/placement/range.hpp>
#include <holdfast/platform/spin_lock.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Note [Views]
/// A view maps the pages of several holes side by side, so that one block can use them all. Such a
/// *stitched* block has its address in the view, but its bytes are taken from the free ranges, and
/// given back to them, at the pages' own addresses. Nothing is unmapped to make a view, so it needs
/// no wait, and whatever makes the holes safe for a stream makes the block safe. A view stays until
/// its pages go, and serves again with no driver call.
///
/// Thread-safe.
class view_map {
 public:
  /// Some of a view's addresses, and where the same bytes are at home.
  struct stretch {
    range span;
    address home;
    std::size_t birth;  // the same for all of a view

    range at_home() const noexcept { return {home, span.size}; }
  };

  std::size_t stretches() const noexcept { return count_.load(std::memory_order_relaxed); }

  /// `homes` are mapped one after another from `begin` on.
  void add(address begin, std::span<const range> homes) {
    std::vector<stretch> made;
    for (const range each : homes) {
      made.push_back({{begin, each.size}, each.begin, births_});
      begin += each.size;
    }
    const std::lock_guard lock(lock_);
    all_.insert(after(begin - 1), made.begin(), made.end());
    count_ = all_.size();
    ++births_;
  }

  /// No new block will lie there.
  void remove(range gone) {
    const std::lock_guard lock(lock_);
    auto at = after(gone.begin);
    if (!is_inside(at, gone.begin)) return;
    --at;
    const stretch rest{{gone.end(), at->span.end() - gone.end()},
                       at->home + (gone.end() - at->span.begin),
                       at->birth};
    if (rest.span.size != 0) at = std::prev(all_.insert(std::next(at), rest));
    at->span.size = gone.begin - at->span.begin;
    if (at->span.size == 0) all_.erase(at);
    count_ = all_.size();
  }

  bool contains(address at) const noexcept {
    if (stretches() == 0) return false;
    const std::lock_guard lock(lock_);
    return is_inside(after(at), at);
  }

  /// Where a block's bytes are at home, in the block's order. That is the block, unless it is
  /// stitched.
  std::vector<range> homes_of(range block) const {
    std::vector<range> homes;
    const std::lock_guard lock(lock_);
    if (!is_inside(after(block.begin), block.begin)) return {block};
    for (auto at = std::prev(after(block.begin)); at != all_.end() && at->span.begin < block.end();
         ++at) {
      const range part = placement::overlap(at->span, block);
      homes.push_back({at->home + (part.begin - at->span.begin), part.size});
    }
    return homes;
  }

  /// A place in a view whose bytes all lie in these holes, which are in address order. Or
  /// `nowhere`. The oldest view wins, so a loop makes the same choices in each pass, and needs no
  /// further views.
  address find(const std::vector<range>& holes, const placement::request& wanted) const {
    const std::lock_guard lock(lock_);
    address found = nowhere;
    std::size_t oldest = births_;
    range run{};
    std::size_t run_birth = births_;
    for (const stretch& each : all_) {
      if (each.birth >= oldest) continue;
      auto hole = std::partition_point(holes.begin(), holes.end(),
                                       [&](range one) { return one.end() <= each.home; });
      for (; hole != holes.end() && hole->begin < each.at_home().end(); ++hole) {
        const range part = placement::overlap(*hole, each.at_home());
        const address begin = each.span.begin + (part.begin - each.home);
        if (std::exchange(run_birth, each.birth) != each.birth || begin != run.end())
          run = {begin, 0};
        run.size += part.size;
        if (const address block = placement::fit(run, wanted.size, wanted.alignment);
            block != nowhere) {
          found = block;
          oldest = each.birth;
          break;
        }
      }
    }
    return found;
  }

  /// A stitched block lasts until its bytes are home again, which may be long after its free.
  void begin_block(range block) {
    const std::lock_guard lock(lock_);
    blocks_.emplace(block.begin, block.end());
  }

  void end_block(address begin) noexcept {
    const std::lock_guard lock(lock_);
    blocks_.erase(begin);
  }

  bool has_block_in(range part) const noexcept {
    const std::lock_guard lock(lock_);
    const auto next = blocks_.lower_bound(part.end());
    return next != blocks_.begin() && std::prev(next)->second > part.begin;
  }

 private:
  std::vector<stretch>::iterator after(address at) const noexcept {
    return std::partition_point(all_.begin(), all_.end(),
                                [&](const stretch& each) { return each.span.begin <= at; });
  }

  bool is_inside(std::vector<stretch>::iterator next, address at) const noexcept {
    return next != all_.begin() && at < std::prev(next)->span.end();
  }

  mutable spin_lock lock_;
  mutable std::vector<stretch> all_;  // in address order
  std::map<address, address> blocks_;
  std::size_t births_ = 0;  // only `add` changes it, for one thread at a time
  std::atomic<std::size_t> count_{0};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
