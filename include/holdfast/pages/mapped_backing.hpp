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
#include <holdfast/pages/backing.hpp>
#include <holdfast/pages/device_pages.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class mapped_backing final : public backing {
 public:
  mapped_backing(const driver::device& device, region_map& regions, std::size_t limit)
      : backing(device, regions, limit, device_pages(device).granule()),
        access_{driver::access_for(device.ordinal(), true)} {}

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

  range extend(range next) override {
    plan found;
    for (region& around : regions_) {
      for_each_gap(around, [&](range gap) {
        if (gap.begin == next.begin && gap.begin != around.span.begin && next.size <= gap.size) {
          found = {gap, placement::round_up(next.size, granule_), &around};
        }
      });
    }
    return map(found);
  }

  bool maps_pages() const noexcept override { return true; }

  void set_access(int ordinal, bool granted) override {
    const std::lock_guard lock(mutex);
    if (has_access(ordinal) == granted) return;
    access_.reserve(access_.size() + 1);
    const CUmemAccessDesc change = driver::access_for(ordinal, granted);
    scope_guard undo([&] {
      const CUmemAccessDesc back = driver::access_for(ordinal, !granted);
      for (const auto& [begin, size] : extents())
        driver::api().page_set_access.raw(begin, size, &back, 1);
    });
    for (const auto& [begin, size] : extents())
      driver::api().page_set_access(begin, size, &change, 1);
    undo.dismiss();
    std::erase_if(access_,
                  [&](const CUmemAccessDesc& each) { return each.location.id == ordinal; });
    if (granted) access_.push_back(change);
  }

  bool accessible_from(int ordinal) override {
    const std::lock_guard lock(mutex);
    return has_access(ordinal);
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
    const void* owner;
    address ever_mapped;  // the end of the highest page so far

    bool serves(const placement::request& wanted, const void* asker) const noexcept {
      return zone == wanted.zone && owner == asker;
    }
  };

  /// Map `needed` bytes at the start of `gap`.
  struct plan {
    range gap{};
    std::size_t needed = nowhere;
    region* within = nullptr;

    bool breaks_ground() const noexcept {
      return within == nullptr || gap.begin + needed > within->ever_mapped;
    }
  };

  static constexpr std::size_t max_page = 16 << 20;
  static constexpr std::size_t modest_region = 64 << 20;
  static inline std::atomic<int> regions_in_process_{0};

  bool has_access(int ordinal) const noexcept {
    return std::any_of(access_.begin(), access_.end(),
                       [&](const CUmemAccessDesc& each) { return each.location.id == ordinal; });
  }

  // A page costs the same to map at any size, but only whole pages can leave a hole.
  std::size_t largest_page(placement::zone where) const noexcept {
    if (where != placement::zone::large) return granule_;
    return std::max(granule_, std::bit_floor(std::min(limit() / 4096, max_page)));
  }

  template <class Visitor>
  void for_each_gap(const region& within, const Visitor& visitor) const {
    address at = within.span.begin;
    for (auto extent = extents().lower_bound(at);
         extent != extents().end() && extent->first < within.span.end(); ++extent) {
      if (extent->first != at) visitor(range{at, extent->first - at});
      at = extent->first + extent->second;
    }
    if (at != within.span.end()) visitor(range{at, within.span.end() - at});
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
        if (needed < best.needed) best = {gap, needed, &around};
      });
    }
    return best;
  }

  // A region that follows the limit lets everything merge. The smaller zones' grow by steps
  // instead, and so do all once the process has many, which keeps thousands within the address
  // space.
  std::size_t next_region_size(const placement::request& wanted, const void* owner) const {
    const std::size_t whole = limit() + limit() / 2;
    if (wanted.zone == placement::zone::large && regions_in_process_ <= 32) return whole;
    std::size_t needed = wanted.size;
    for (const region& each : regions_) needed += each.serves(wanted, owner) ? each.span.size : 0;
    return std::min(whole, std::max(modest_region, 16 * needed));
  }

  bool add_region(const placement::request& wanted, const void* owner) {
    const std::size_t least = placement::round_up(wanted.size, std::max(granule_, max_alignment));
    regions_.reserve(regions_.size() + 1);
    CUdeviceptr begin = 0;
    std::size_t size = next_region_size(wanted, owner);
    for (;; size /= 2) {
      size = std::max(least, placement::round_up(size, granule_));
      if (driver::api().address_reserve.unless(CUDA_ERROR_OUT_OF_MEMORY, &begin, size,
                                               std::max(granule_, max_alignment), 0, 0)) {
        break;
      }
      if (size <= std::max(least, granule_)) return false;
    }
    scope_guard undo([&] { driver::api().address_free.or_report(begin, size); });
    spans_.add({begin, size}, wanted.zone);
    undo.dismiss();
    regions_.push_back({{begin, size}, wanted.zone, owner, begin});
    ++regions_in_process_;
    return true;
  }

  range map(const plan& chosen) {
    if (chosen.needed > room() || pages_.are_hopeless(chosen.needed)) return {};
    // Mapping a little ahead keeps the number of pages logarithmic in the arena's size.
    const std::size_t page = largest_page(chosen.within->zone);
    const std::size_t ahead = std::min({reserved() / 1024, page, chosen.gap.size, room()});
    range target{chosen.gap.begin, std::max(chosen.needed, placement::round_down(ahead, granule_))};
    while (!map_pages(target, page)) {
      if (std::exchange(target.size, chosen.needed) == chosen.needed) return {};
    }
    chosen.within->ever_mapped = std::max(chosen.within->ever_mapped, target.end());
    return target;
  }

  bool map_pages(range target, std::size_t page_size) {
    // The next block will share the last page, and must not keep more than it needs of this one's.
    const address last = target.size > page_size ? target.end() - granule_ : target.end();
    std::map<address, std::size_t> pages;
    for (address at = target.begin; at < last; at += page_size)
      pages.emplace(at, std::min(page_size, last - at));
    if (last != target.end()) pages.emplace(last, granule_);
    if (!claim(target.size)) return false;
    auto next = pages.begin();
    scope_guard roll_back([&] {
      refund(target.size);
      for (auto page = pages.begin(); page != next; ++page) {
        driver::api().page_unmap.or_report(page->first, page->second);
      }
    });
    while (next != pages.end() && pages_.map({next->first, next->second})) ++next;
    if (next != pages.end() ||
        !driver::api().page_set_access.unless(CUDA_ERROR_OUT_OF_MEMORY, target.begin, target.size,
                                              access_.data(), access_.size())) {
      return false;
    }
    roll_back.dismiss();
    record(pages);
    return true;
  }

  void give_back(range extent) override { driver::api().page_unmap(extent.begin, extent.size); }

  void release_what_a_reset_leaves() noexcept override {
    for (const auto& [begin, size] : extents()) driver::api().page_unmap.raw(begin, size);
    for (const region& each : regions_)
      driver::api().address_free.raw(each.span.begin, each.span.size);
    regions_in_process_ -= static_cast<int>(regions_.size());
  }

  void release_addresses() override {
    for (std::size_t i = regions_.size(); i-- > 0;) {
      const range span = regions_[i].span;
      if (extents().lower_bound(span.begin) != extents().lower_bound(span.end())) continue;
      driver::api().address_free(span.begin, span.size);
      spans_.remove(span.begin);
      regions_.erase(regions_.begin() + static_cast<std::ptrdiff_t>(i));
      --regions_in_process_;
    }
  }

  device_pages pages_{device_};
  std::vector<CUmemAccessDesc> access_;
  std::vector<region> regions_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
