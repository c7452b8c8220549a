// The pages behind an arena's addresses: making them, granting access, and taking them away for a
// pause. `mapped_backing` decides where they go.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include <holdfast/pages/backing.hpp>
#include <holdfast/pages/device_pages.hpp>
#include <holdfast/pages/page_views.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// An extent is one page. Functions that do not take `mutex` themselves need it held.
class page_table : public backing {
 public:
  bool maps_pages() const noexcept final { return true; }

  void set_access(int ordinal, bool granted) final {
    const std::lock_guard lock(mutex);
    if (has_access(ordinal) == granted) return;
    access_.reserve(access_.size() + 1);
    const auto change_all = [&](bool to) {
      const CUmemAccessDesc change = driver::access_for(ordinal, to);
      for (const auto& [begin, size] : extents()) {
        if (!unmapped_.contains(begin)) driver::api().page_set_access(begin, size, &change, 1);
      }
      views_.for_each_mapped(
          [&](range page) { driver::api().page_set_access(page.begin, page.size, &change, 1); });
    };
    scope_guard undo([&] { driver::guarded([&] { change_all(!granted); }); });
    change_all(granted);
    undo.dismiss();
    std::erase_if(access_,
                  [&](const CUmemAccessDesc& each) { return each.location.id == ordinal; });
    if (granted) access_.push_back(driver::access_for(ordinal, true));
  }

  bool accessible_from(int ordinal) final {
    const std::lock_guard lock(mutex);
    return has_access(ordinal);
  }

  /// See Note [Views]. `homes` are whole pages. False if memory or addresses are short.
  bool add_view(std::span<const range> homes) {
    return views_.add(homes, granule_, [&](range mapped) { return grant_access(mapped); });
  }

  page_views& views() noexcept { return views_; }

  /// The extents, joined into runs of about `longest` bytes that one driver call can cover.
  std::vector<range> runs(std::size_t longest) const {
    std::vector<range> all;
    for (const auto& [begin, size] : extents()) {
      if (!all.empty() && all.back().end() == begin && all.back().size < longest &&
          spans_.joins(begin)) {
        all.back().size += size;
      } else {
        all.push_back({begin, size});
      }
    }
    return all;
  }

  /// The first half of a pause. The pages live on, so `map_again` can undo it, even if it throws.
  void unmap_all() {
    const driver::table& cuda = driver::api();
    views_.unmap_all();
    for (const auto& [begin, size] : extents()) {
      const auto [entry, is_new] = unmapped_.try_emplace(begin);
      if (!is_new) continue;
      scope_guard undo([&, at = entry] {
        if (at->second) release_page(*at->second);
        unmapped_.erase(at);
      });
      entry->second = retain_page(begin);
      cuda.page_unmap(begin, size);
      undo.dismiss();
    }
  }

  /// The second half.
  void release_unmapped() noexcept {
    for (auto& [begin, page] : unmapped_) {
      if (!page) continue;
      release_page(*std::exchange(page, std::nullopt));
      const std::size_t size = extents().find(begin)->second;
      refund(size);
      announce({begin, size}, false);
      paused_bytes_ += size;
    }
  }

  /// The extents that have no page. It needs no lock.
  std::size_t paused_bytes() const noexcept { return paused_bytes_; }
  bool could_map(std::size_t bytes) const { return bytes <= room() && !pages_.are_hopeless(bytes); }
  bool could_map_again() const { return could_map(paused_bytes()); }

  /// False if memory is short. The run may then be partly mapped.
  bool map_again(range run) {
    for (auto at = unmapped_.lower_bound(run.begin); at != unmapped_.end() && at->first < run.end();
         at = unmapped_.erase(at)) {
      const range extent{at->first, extents().at(at->first)};
      if (at->second) {
        driver::api().page_map(extent.begin, extent.size, 0, *at->second, 0);
        release_page(*at->second);
        continue;
      }
      if (!claim(extent.size)) return false;
      scope_guard unclaim([&] { refund(extent.size); });
      if (!pages_.map(extent)) return false;
      unclaim.dismiss();
      paused_bytes_ -= extent.size;
      announce(extent, true);
    }
    note_peak();
    const auto grant = [&](range mapped) { return grant_access(mapped); };
    return grant(run) && views_.map_again(run, grant);
  }

 protected:
  page_table(const driver::device& device, region_map& regions, std::size_t limit,
             bool fabric_handles)
      : backing(device, regions, limit, device_pages(device).granule()),
        access_{driver::access_for(device.ordinal(), true)} {
    if (fabric_handles) pages_.allow_fabric_handles();
  }

  /// If the next block will share the last page, that page is small, so that it keeps little alive.
  bool map_pages(range target, std::size_t page_size, bool shares_last_page) {
    const address last =
        shares_last_page && target.size > page_size ? target.end() - granule_ : target.end();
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
    if (next != pages.end() || !grant_access(target)) return false;
    roll_back.dismiss();
    record(pages);
    return true;
  }

  void unmap_after_a_reset() noexcept {
    views_.release_after_a_reset();
    for (const auto& [begin, size] : extents()) driver::api().page_unmap.raw(begin, size);
  }

 private:
  bool has_access(int ordinal) const noexcept {
    return std::any_of(access_.begin(), access_.end(),
                       [&](const CUmemAccessDesc& each) { return each.location.id == ordinal; });
  }

  bool grant_access(range mapped) const {
    return driver::api().page_set_access.unless(CUDA_ERROR_OUT_OF_MEMORY, mapped.begin, mapped.size,
                                                access_.data(), access_.size());
  }

  bool has_page(address extent) const noexcept final {
    const auto found = unmapped_.find(extent);
    return found == unmapped_.end() || found->second.has_value();
  }

  void give_back(range extent) final {
    views_.remove_page(extent.begin);
    const auto paused = unmapped_.extract(extent.begin);
    if (!paused) return driver::api().page_unmap(extent.begin, extent.size);
    if (paused.mapped()) return release_page(*paused.mapped());
    paused_bytes_ -= extent.size;
  }

  device_pages pages_{device_};
  page_views views_{extents(), spans_};
  std::vector<CUmemAccessDesc> access_;
  std::map<address, std::optional<CUmemGenericAllocationHandle>> unmapped_;
  std::atomic<std::size_t> paused_bytes_{0};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
