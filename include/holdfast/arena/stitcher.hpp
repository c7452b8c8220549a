// Serves a large request from several holes, where growth would leave them idle. See Note [Views].
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include <holdfast/arena/holes.hpp>
#include <holdfast/arena/remap_allowance.hpp>
#include <holdfast/pages/mapped_backing.hpp>
#include <holdfast/placement/free_space.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Every call needs the backing locked.
class stitcher {
 public:
  using space = placement::free_space<region_map>;
  /// A view costs about as much as the growth that it saves, but may be needed only once.
  enum class urgency { thrift, shortage };

  stitcher(mapped_backing* memory, region_map& regions, const usage& used) noexcept
      : memory_(memory), regions_(regions), usage_(used) {}

  bool suits(const placement::request& wanted, urgency why) const noexcept {
    return memory_ != nullptr && wanted.zone == placement::zone::large &&
           (why == urgency::shortage || wanted.size > least_worth_stitching);
  }

  /// A block in a view that there is already, or `nowhere`. The space is locked.
  address take(const space& free, const placement::request& wanted, holes& seen) const {
    seen = holes(free.runs(least_hole), *memory_);
    // Among many views, it is quicker to learn first whether any could serve.
    if (regions_.views.stretches() > few_stretches && seen.pages().most() < wanted.size)
      return nowhere;
    const address block = regions_.views.find(seen.all(), wanted);
    if (block == nowhere) return nowhere;
    std::vector<range> homes = regions_.views.homes_of({block, wanted.size});
    std::sort(homes.begin(), homes.end(), [](range a, range b) { return a.begin > b.begin; });
    free.reserve(homes.size());
    regions_.views.begin_block({block, wanted.size});
    for (const range home : homes) {
      free.take_part(*std::partition_point(seen.all().begin(), seen.all().end(),
                                           [&](range hole) { return hole.end() <= home.begin; }),
                     home);
    }
    return block;
  }

  /// Whether the holes and growth together fall short. That is worth knowing where holes are so
  /// many that each search is slow. A block might also use a hole too small to list at each end.
  bool is_hopeless(holes& seen, std::size_t size) const {
    if (seen.all().size() <= few_holes) return false;
    const std::size_t most = seen.pages().most() + 2 * least_hole;
    if (most >= size) return false;
    // Neighbours are asked only once the idle pages that stand in the way of the limit have gone.
    const std::size_t below_limit =
        memory_->limit() - std::min(memory_->limit(), memory_->reserved());
    if (size > below_limit && size - most <= below_limit) return false;
    return !memory_->could_map(placement::round_up(size - most, memory_->granule()));
  }

  struct plan {
    std::vector<range> homes;  // whole pages
    std::size_t missing = 0;   // bytes that the arena must grow by first
    range last_page{};         // comes after those, because only its start is free
  };

  /// Has no homes if a new view is not worth making.
  plan plan_view(holes& seen, const placement::request& wanted, urgency why) const {
    const std::size_t scale = why == urgency::shortage ? 2 : 1;
    if (regions_.views.stretches() > scale * most_stretches ||
        memory_->views().count() > scale * most_pages)
      return {};
    auto [cores, idle, first, last] = seen.pages();
    if (why == urgency::thrift && idle < std::max(least_worth_stitching, memory_->reserved() / 128))
      return {};
    // The longest holes come last, because they can serve other requests as they are.
    std::sort(cores.begin(), cores.end(), [](range a, range b) { return a.size < b.size; });
    plan made{{}, wanted.size};
    // A block may begin and end in partly used pages. Such a view seldom fits again.
    if (why == urgency::shortage && idle < wanted.size) {
      // No page may be in a view twice, or one block could come to cover it twice.
      if (last.page == first.page) (first.free < last.free ? first : last) = {};
      if (first.free != 0) made.homes.push_back(first.page);
      made.last_page = last.page;
      made.missing -=
          std::min(made.missing, placement::round_down(first.free, wanted.alignment) + last.free);
    }
    for (const range core : cores) {
      if (made.missing == 0) break;
      made.homes.push_back(core);
      made.missing -= std::min(made.missing, core.size);
    }
    return made;
  }

  /// Whether to make a view rather than grow by `plain` bytes. Views may cover as many times the
  /// arena's size as the square of the waste that growth would cause, in sixteenths, up to four.
  bool pays(std::size_t size, std::size_t missing, std::size_t plain) noexcept {
    if (plain < missing + least_worth_stitching / 2) return false;
    const auto needed = static_cast<double>(std::max(usage_.peak(), usage_.used() + size));
    const auto grown = static_cast<double>(memory_->reserved() + plain);
    const double sixteenths = 16 * (grown / needed - 1);
    const double most = std::min(sixteenths * sixteenths, 4.0) * grown;
    return allowance_.spend(usage_, size, static_cast<std::size_t>(most));
  }

  void renew_allowance() noexcept { allowance_ = {}; }

 private:
  static constexpr std::size_t least_worth_stitching = 16 << 20;
  // These bound the time of a search, and what the driver has to keep.
  static constexpr std::size_t most_stretches = 4 << 10;
  static constexpr std::size_t most_pages = 32 << 10;
  static constexpr std::size_t few_holes = 256;
  static constexpr std::size_t few_stretches = 256;
  static constexpr std::size_t least_hole = 1 << 20;

  mapped_backing* const memory_;
  region_map& regions_;
  const usage& usage_;
  remap_allowance allowance_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
