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
#include <holdfast/pages/map_page.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class mapped_backing final : public backing {
 public:
  mapped_backing(const driver::device& device, region_map& regions, std::size_t limit)
      : backing(device, regions, limit, granule(device)),
        access_{driver::access_for(device.ordinal(), true)} {}

  static std::size_t granule(const driver::device& device) {
    const CUmemAllocationProp properties = page_properties(device);
    std::size_t size = 0;
    driver::api().page_size(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    return size;
  }

  range grow(const placement::request& wanted, const widener& widen, const void* owner,
             std::unique_lock<std::mutex>&) override {
    if (room() < granule_) return {};
    plan best = cheapest(wanted, widen, owner);
    if (best.needed == nowhere && wanted.size <= room() && add_region(wanted, owner)) {
      best = cheapest(wanted, widen, owner);
    }
    return map(best);
  }

  range extend(range next) override {
    plan found;
    for (const region& around : regions_) {
      for_each_gap(around, [&](range gap) {
        if (gap.begin == next.begin && gap.begin != around.span.begin && next.size <= gap.size) {
          found = {gap, placement::round_up(next.size, granule_)};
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

    bool serves(const placement::request& wanted, const void* asker) const noexcept {
      return zone == wanted.zone && owner == asker;
    }
  };

  /// Map `needed` bytes at the start of `gap`.
  struct plan {
    range gap{};
    std::size_t needed = nowhere;
  };

  static constexpr std::size_t max_page = 32 << 20;
  static constexpr std::size_t modest_region = 64 << 20;
  static inline std::atomic<int> regions_in_process_{0};

  // Pages are made so that NCCL and network adapters can register them.
  static CUmemAllocationProp page_properties(const driver::device& device) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device.ordinal()};
    if (device.has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) {
      properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    }
    properties.allocFlags.gpuDirectRDMACapable =
        device.has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ? 1 : 0;
    return properties;
  }

  bool has_access(int ordinal) const noexcept {
    return std::any_of(access_.begin(), access_.end(),
                       [&](const CUmemAccessDesc& each) { return each.location.id == ordinal; });
  }

  // A page costs the same to map at any size, but only whole pages can leave a hole.
  std::size_t largest_page() const noexcept {
    return std::max(granule_, std::bit_floor(std::min(limit() / 1024, max_page)));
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
  plan cheapest(const placement::request& wanted, const widener& widen, const void* owner) const {
    plan best;
    for (const region& around : regions_) {
      if (!around.serves(wanted, owner)) continue;
      for_each_gap(around, [&](range gap) {
        const address begin = placement::fit(widen(gap), wanted.size, wanted.alignment);
        if (begin == nowhere) return;
        const address end = std::clamp(begin + wanted.size, gap.begin + 1, gap.end());
        const std::size_t needed = placement::round_up(end - gap.begin, granule_);
        if (needed < best.needed) best = {gap, needed};
      });
    }
    return best;
  }

  // A region that follows the limit lets everything merge. The small zone's grow by steps instead,
  // and so do all once the process has many, which keeps thousands within the address space.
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
    regions_.push_back({{begin, size}, wanted.zone, owner});
    ++regions_in_process_;
    return true;
  }

  // Spares a large request the mapping and unmapping of all that is free. An integrated GPU's free
  // figure leaves out what the system would give up.
  bool is_hopeless(std::size_t bytes) const {
    return bytes > 32 * max_page && !device_.has(CU_DEVICE_ATTRIBUTE_INTEGRATED) &&
           bytes > device_.free_memory();
  }

  range map(const plan& chosen) {
    if (chosen.needed > room() || is_hopeless(chosen.needed)) return {};
    // Mapping a little ahead keeps the number of pages logarithmic in the arena's size.
    const std::size_t ahead = std::min({reserved() / 256, largest_page(), chosen.gap.size, room()});
    const std::size_t size = std::max(chosen.needed, placement::round_down(ahead, granule_));
    if (map_pages({chosen.gap.begin, size})) return {chosen.gap.begin, size};
    const range least{chosen.gap.begin, chosen.needed};
    return size != least.size && map_pages(least) ? least : range{};
  }

  bool map_pages(range target) {
    std::map<address, std::size_t> pages;
    for (address at = target.begin; at < target.end(); at += largest_page()) {
      pages.emplace(at, std::min(largest_page(), target.end() - at));
    }
    auto next = pages.begin();
    scope_guard roll_back([&] {
      for (auto page = pages.begin(); page != next; ++page) {
        driver::api().page_unmap.or_report(page->first, page->second);
      }
    });
    while (next != pages.end() && map_page({next->first, next->second}, properties_)) ++next;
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

  const CUmemAllocationProp properties_ = page_properties(device_);
  std::vector<CUmemAccessDesc> access_;
  std::vector<region> regions_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
