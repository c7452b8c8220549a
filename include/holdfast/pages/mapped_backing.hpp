// Device pages mapped into reserved addresses. Neighbours always merge, and the pages inside a
// free hole can be given up and mapped again where they are needed.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <map>
#include <vector>

#include <holdfast/core/resource.hpp>
#include <holdfast/pages/page_table.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class mapped_backing final : public page_table {
 public:
  mapped_backing(const driver::device& device, region_map& regions, std::size_t limit,
                 bool fabric_handles)
      : page_table(device, regions, limit, fabric_handles) {}

  range grow(const placement::request& wanted, const widener& widen, const occasion& why,
             std::unique_lock<std::mutex>&) override {
    if (room() < granule_) return {};
    plan best = cheapest(wanted, widen, why.owner);
    if (best.needed == nowhere && wanted.size <= room() && add_region(wanted, why.owner)) {
      best = cheapest(wanted, widen, why.owner);
    }
    return map(best);
  }

  bool would_break_ground(const placement::request& wanted, const widener& widen,
                          const void* owner) override {
    return cheapest(wanted, widen, owner).breaks_ground();
  }

  std::size_t growth_for(const placement::request& wanted, const widener& widen,
                         const void* owner) override {
    return std::min(cheapest(wanted, widen, owner).needed, wanted.size);
  }

  mapped_backing* as_mapped() noexcept override { return this; }

  range extend(range next) override {
    plan found;
    for (region& around : regions_) {
      if (around.owner == this) continue;
      for_each_gap(around, [&](range gap) {
        if (gap.begin == next.begin && gap.begin != around.span.begin && next.size <= gap.size) {
          found = {gap, placement::round_up(next.size, granule_), &around};
        }
      });
    }
    return map(found);
  }

  /// Addresses in which only `map_private` puts pages. `nowhere` if there are not enough.
  address reserve_private(std::size_t bytes) {
    const bool made =
        add_region(placement::round_up(bytes, granule_), placement::zone::large, this);
    return made ? regions_.back().span.begin : nowhere;
  }

  /// Maps at least `bytes` after the pages that are there, and returns how many. 0 if memory is
  /// short. A shrink keeps whole pages, so they grow only with the block.
  std::size_t map_private(range mapped, std::size_t bytes) {
    const std::size_t size = placement::round_up(bytes, granule_);
    const std::size_t page =
        std::max(largest_page(placement::zone::large), std::bit_floor(mapped.size / 8));
    return could_map(size) && map_pages({mapped.end(), size}, page, false) ? size : 0;
  }

  /// They have no page left.
  void release_private(address begin) {
    release_region(std::find_if(regions_.begin(), regions_.end(),
                                [&](const region& each) { return each.span.begin == begin; }));
  }

  std::vector<range> address_ranges() const override {
    std::vector<range> spans;
    spans.reserve(regions_.size());
    for (const region& each : regions_) spans.push_back(each.span);
    return spans;
  }

 private:
  struct region {
    range span;
    placement::zone zone;
    const void* owner;          // the backing itself, if it is private
    address ever_mapped;        // the end of the highest page so far
    std::vector<range> gaps{};  // as they were after that many releases
    std::size_t gaps_as_of = unlimited;

    bool serves(const placement::request& wanted, const void* asker) const noexcept {
      return zone == wanted.zone && owner == asker;
    }
  };

  /// Map `needed` bytes at the start of `gap`.
  struct plan {
    range gap{};
    std::size_t needed = nowhere;
    region* within = nullptr;
    bool ends_with_a_page = false;

    bool breaks_ground() const noexcept {
      return within == nullptr || gap.begin + needed > within->ever_mapped;
    }
  };

  static constexpr std::size_t max_page = 16 << 20;
  static constexpr std::size_t modest_region = 64 << 20;
  static inline std::atomic<int> regions_in_process_{0};

  // A page costs the same to map at any size, but only whole pages can leave a hole.
  std::size_t largest_page(placement::zone where) const noexcept {
    if (where != placement::zone::large) return granule_;
    return std::max(granule_, std::bit_floor(std::min(limit() / 4096, max_page)));
  }

  /// Growth keeps the list current, so an arena that only grows never walks its pages.
  template <class Visitor>
  void for_each_gap(region& within, const Visitor& visitor) const {
    if (within.gaps_as_of != releases_) {
      within.gaps.clear();
      address at = within.span.begin;
      for (auto extent = extents().lower_bound(at);
           extent != extents().end() && extent->first < within.span.end(); ++extent) {
        if (extent->first != at) within.gaps.push_back({at, extent->first - at});
        at = extent->first + extent->second;
      }
      within.gaps.push_back({at, within.span.end() - at});
      within.gaps_as_of = releases_;
    }
    for (const range gap : within.gaps) {
      if (gap.size != 0) visitor(gap);
    }
  }

  /// The gap in which the free neighbours leave the fewest bytes to map.
  plan cheapest(const placement::request& wanted, const widener& widen, const void* owner) {
    plan best;
    for (region& around : regions_) {
      if (!around.serves(wanted, owner)) continue;
      for_each_gap(around, [&](range gap) {
        const address begin = placement::fit(widen(gap), wanted.size, wanted.alignment);
        if (begin == nowhere) return;
        const address end = std::clamp(begin + wanted.size, gap.begin + 1, gap.end());
        const std::size_t needed = placement::round_up(end - gap.begin, granule_);
        if (needed < best.needed) best = {gap, needed, &around, end == gap.begin + needed};
      });
    }
    return best;
  }

  // A region that follows the limit lets everything merge. The smaller zones' grow by steps
  // instead, and so do all once the process has many, which keeps thousands within the address
  // space.
  std::size_t next_region_size(const placement::request& wanted, const void* owner) const {
    const std::size_t whole = planning_limit() + planning_limit() / 2;
    if (wanted.zone == placement::zone::large && regions_in_process_ <= 32) return whole;
    std::size_t needed = wanted.size;
    for (const region& each : regions_) needed += each.serves(wanted, owner) ? each.span.size : 0;
    return std::min(whole, std::max(modest_region, 16 * needed));
  }

  bool add_region(const placement::request& wanted, const void* owner) {
    const std::size_t least = placement::round_up(wanted.size, std::max(granule_, max_alignment));
    for (std::size_t size = next_region_size(wanted, owner);; size /= 2) {
      size = std::max(least, placement::round_up(size, granule_));
      if (add_region(size, wanted.zone, owner)) return true;
      if (size <= std::max(least, granule_)) return false;
    }
  }

  bool add_region(std::size_t size, placement::zone where, const void* owner) {
    if (regions_.size() == regions_.capacity()) regions_.reserve(2 * regions_.size() + 1);
    CUdeviceptr begin = 0;
    if (!driver::api().address_reserve.unless(CUDA_ERROR_OUT_OF_MEMORY, &begin, size,
                                              std::max(granule_, max_alignment), 0, 0)) {
      return false;
    }
    scope_guard undo([&] { driver::api().address_free.or_report(begin, size); });
    spans_.add({begin, size}, where);
    undo.dismiss();
    regions_.push_back({{begin, size}, where, owner, begin});
    ++regions_in_process_;
    return true;
  }

  void release_region(std::vector<region>::iterator empty) {
    driver::api().address_free(empty->span.begin, empty->span.size);
    spans_.remove(empty->span.begin);
    regions_.erase(empty);
    --regions_in_process_;
  }

  range map(const plan& chosen) {
    if (!could_map(chosen.needed)) return {};
    // Mapping a little ahead keeps the number of pages logarithmic in the arena's size.
    const std::size_t page = largest_page(chosen.within->zone);
    const std::size_t most_ahead = chosen.within->zone == placement::zone::large
                                       ? std::min(planning_limit() / 4096, max_page)
                                       : granule_;
    const std::size_t ahead = std::min({reserved() / 256, most_ahead, chosen.gap.size, room()});
    range target{chosen.gap.begin, std::max(chosen.needed, placement::round_down(ahead, granule_))};
    while (!map_pages(target, page, !chosen.ends_with_a_page)) {
      if (std::exchange(target.size, chosen.needed) == chosen.needed) return {};
    }
    std::vector<range>& gaps = chosen.within->gaps;
    *std::find(gaps.begin(), gaps.end(), chosen.gap) = {target.end(),
                                                        chosen.gap.end() - target.end()};
    chosen.within->ever_mapped = std::max(chosen.within->ever_mapped, target.end());
    return target;
  }

  void release_what_a_reset_leaves() noexcept override {
    unmap_after_a_reset();
    for (const region& each : regions_)
      driver::api().address_free.raw(each.span.begin, each.span.size);
    regions_in_process_ -= static_cast<int>(regions_.size());
  }

  void release_addresses() override {
    views().release_addresses();
    for (std::size_t i = regions_.size(); i-- > 0;) {
      const range span = regions_[i].span;
      const bool is_empty = extents().lower_bound(span.begin) == extents().lower_bound(span.end());
      if (is_empty && regions_[i].owner != this)
        release_region(regions_.begin() + static_cast<std::ptrdiff_t>(i));
    }
  }

  std::vector<region> regions_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
