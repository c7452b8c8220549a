// Several sets of free ranges seen as one, for the fits that span their borders.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include <holdfast/placement/free_ranges.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::placement {

template <class Joins>
class free_space {
 public:
  static constexpr std::size_t every_run = ~std::size_t{0};

  /// In order of preference, between equal fits. Null ones are left out.
  free_space(const std::array<free_ranges*, 3>& sets, const Joins& joins) noexcept : joins_(joins) {
    for (free_ranges* set : sets) {
      if (set != nullptr) sets_[count_++] = set;
    }
  }

  std::size_t bytes() const noexcept {
    std::size_t total = 0;
    for (const free_ranges* set : sets()) total += set->bytes();
    return total;
  }

  /// After this, that many calls that take, and as many gives to each set, cannot throw.
  void reserve(std::size_t operations) const {
    for (free_ranges* set : sets()) set->reserve(2 * operations);
  }

  /// The best fit around a single range, or else a fit in a run of ranges. Runs are tried around
  /// the `effort` largest ranges of each set. With `every_run`, each is tried once. A run of
  /// several ranges has one outside the last set, so that set, which is the longest, needs no walk.
  address take(const request& wanted, std::size_t effort) const {
    if (const address begin = take_from_shortest_run(wanted); begin != nowhere) return begin;
    for (const free_ranges* set : sets()) {
      range run{};
      std::size_t tries = effort;
      if (effort == every_run && set == sets().back()) {
        run = set->any_range_for(wanted);
      } else {
        set->visit(wanted.zone, [&](range each) {
          if (effort == every_run && continues_a_run(each.begin)) return true;
          run = run_around(each);
          return fit(run, wanted.size, wanted.alignment) == nowhere && --tries > 0;
        });
      }
      if (const address begin = take_from(run, wanted); begin != nowhere) return begin;
    }
    return nowhere;
  }

  /// Compares each set's best fit by the whole run that it lies in. A range that looks like a snug
  /// fit may be the middle of a long hole, and splitting those can nearly double what is needed.
  address take_from_shortest_run(const request& wanted) const {
    range shortest{};
    free_ranges* sole_holder = nullptr;
    for (free_ranges* set : sets()) {
      const range best = set->bytes() >= wanted.size ? set->best_range_for(wanted) : range{};
      if (best.size == 0 || (shortest.size != 0 && best.size >= shortest.size)) continue;
      const bool is_alone = !adjoins_another(*set, best);
      const range run = is_alone ? best : run_around(best);
      if (shortest.size != 0 && run.size >= shortest.size) continue;
      shortest = run;
      sole_holder = is_alone ? set : nullptr;
    }
    if (sole_holder == nullptr) return take_from(shortest, wanted);
    const address block = round_up(shortest.begin, wanted.alignment);
    sole_holder->cut(shortest.begin, {block, wanted.size});
    return block;
  }

  /// Takes from the start of a run of free ranges, or gives `nowhere`.
  address take_from(range run, const request& wanted) const {
    const range block{fit(run, wanted.size, wanted.alignment), wanted.size};
    if (block.begin == nowhere) return nowhere;
    take_part(run, block);
    return block.begin;
  }

  /// The free ranges from the start of `run` to the end of `block` must be as they were.
  void take_part(range run, range block) const {
    for (free_ranges* set : sets()) set->reserve(1);
    for (address at = run.begin; at < block.end();) {
      for (free_ranges* set : sets()) {
        const range each{at, set->beginning_at(at)};
        const address from = std::max(each.begin, block.begin);
        const address to = std::min(each.end(), block.end());
        if (from < to) set->cut(each.begin, {from, to - from});
        at = each.end();
      }
    }
  }

  /// The runs of free ranges, in address order. Most ranges below `least` bytes are left out.
  std::vector<range> runs(std::size_t least) const {
    std::vector<range> all;
    for (const free_ranges* set : sets()) {
      const std::vector<range> own = set->list(least);
      all.insert(all.end(), own.begin(), own.end());
    }
    std::sort(all.begin(), all.end(), [](range a, range b) { return a.begin < b.begin; });
    std::size_t count = 0;
    for (const range each : all) {
      if (count != 0 && all[count - 1].end() == each.begin && joins_(each.begin)) {
        all[count - 1].size += each.size;
      } else {
        all[count++] = each;
      }
    }
    all.resize(count);
    return all;
  }

  /// `middle` and the free ranges that adjoin it.
  range run_around(range middle) const noexcept {
    const std::size_t before = free_before(middle.begin);
    return {middle.begin - before, before + middle.size + free_after(middle.end())};
  }

  /// How many free bytes a block could span on that side of `at`, and across it.
  std::size_t free_before(address at) const noexcept {
    return reach([&](const free_ranges& set, std::size_t far) {
      const std::size_t size = set.ending_at(at - far);
      return size != 0 && joins_(at - far) ? size : 0;
    });
  }

  std::size_t free_after(address at) const noexcept {
    return reach([&](const free_ranges& set, std::size_t far) {
      const std::size_t size = set.beginning_at(at + far);
      return size != 0 && joins_(at + far) ? size : 0;
    });
  }

 private:
  std::span<free_ranges* const> sets() const noexcept { return {sets_.data(), count_}; }

  bool adjoins_another(const free_ranges& holder, range one) const noexcept {
    return std::any_of(sets().begin(), sets().end(), [&](const free_ranges* set) {
      return set != &holder && set->bytes() != 0 &&
             (set->ending_at(one.begin) | set->beginning_at(one.end())) != 0;
    });
  }

  /// Whether the run has a range before `at` that is outside the last set.
  bool continues_a_run(address at) const noexcept {
    if (!joins_(at)) return false;
    at -= sets().back()->ending_at(at);
    const auto ends_here = [&](const free_ranges* set) { return set->ending_at(at) != 0; };
    return std::any_of(sets().begin(), std::prev(sets().end()), ends_here) && joins_(at);
  }

  template <class Next>
  std::size_t reach(const Next& next) const noexcept {
    std::size_t total = 0;
    for (std::size_t before = nowhere; total != before;) {
      before = total;
      for (const free_ranges* set : sets()) total += next(*set, total);
    }
    return total;
  }

  std::array<free_ranges*, 3> sets_{};
  std::size_t count_ = 0;
  const Joins& joins_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::placement
