// Maps and unmaps the pages of views. See Note [Views].
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include <holdfast/core/resource.hpp>
#include <holdfast/driver/scopes.hpp>
#include <holdfast/pages/map_page.hpp>
#include <holdfast/pages/region_map.hpp>
#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// The backing's mutex guards it. `grant(range)` gives access, or false if memory is short.
class page_views {
 public:
  using page_map = std::map<address, std::size_t>;

  page_views(const page_map& pages, region_map& regions) noexcept
      : pages_(pages), regions_(regions) {}

  /// How many pages are mapped a second time, or more.
  std::size_t count() const noexcept { return aliases_.size(); }

  /// `homes` are whole pages. False if memory or addresses are short.
  template <class Grant>
  bool add(std::span<const range> homes, std::size_t granule, const Grant& grant) {
    range span{};
    for (const range each : homes) span.size += each.size;
    CUdeviceptr begin = 0;
    if (!driver::api().address_reserve.unless(CUDA_ERROR_OUT_OF_MEMORY, &begin, span.size,
                                              std::max(granule, max_alignment), 0, 0)) {
      return false;
    }
    span.begin = begin;
    scope_guard free_addresses([&] { driver::clean_up([&] { release(span); }); });
    regions_.add(span, placement::zone::large);
    views_.emplace(span.begin, view{span.size});
    free_addresses.dismiss();
    scope_guard undo([&] {
      may_have_empty_view_ = true;
      driver::clean_up(
          [&] { remove_if([&](range page) { return page.begin - span.begin < span.size; }); });
    });
    address at = span.begin;
    for (const range home : homes) {
      for (auto page = pages_.find(home.begin); page != pages_.end() && page->first < home.end();
           ++page) {
        const auto made = aliases_.emplace(page->first, alias{{at, page->second}});
        ++views_.at(span.begin).pages;
        if (!map(*made)) return false;
        at += page->second;
      }
    }
    if (!grant(span)) return false;
    regions_.views.add(span.begin, homes);
    undo.dismiss();
    return true;
  }

  /// No work uses the page, at any address.
  void remove_page(address home) {
    for (auto at = aliases_.find(home); at != aliases_.end(); at = aliases_.find(home)) remove(at);
  }

  /// Removes the pages whose addresses in a view are chosen. No work uses those.
  template <class Chosen>
  void remove_if(const Chosen& chosen) {
    for (auto at = aliases_.begin(); at != aliases_.end();) {
      const auto each = at++;
      if (chosen(each->second.span)) remove(each);
    }
    release_addresses();
  }

  void release_addresses() {
    if (!may_have_empty_view_) return;
    for (auto at = views_.begin(); at != views_.end();) {
      const auto each = at++;
      if (each->second.pages == 0) release({each->first, each->second.size});
    }
    may_have_empty_view_ = false;
  }

  /// Calls `visitor(range)` for each page of a view that is mapped.
  template <class Visitor>
  void for_each_mapped(const Visitor& visitor) const {
    for (const auto& [home, each] : aliases_) {
      if (each.is_mapped) visitor(each.span);
    }
  }

  /// No work uses any view. What no block lies in goes for good, because it would slow a resume.
  void unmap_all() {
    remove_if([&](range page) { return !regions_.views.has_block_in(page); });
    for (auto& [home, each] : aliases_) unmap(each);
  }

  /// For the pages that are at home in `run`. False if memory is short.
  template <class Grant>
  bool map_again(range run, const Grant& grant) {
    for (auto at = aliases_.lower_bound(run.begin); at != aliases_.end() && at->first < run.end();
         ++at) {
      if (!map(*at) || !grant(at->second.span)) return false;
    }
    return true;
  }

  void release_after_a_reset() const noexcept {
    for_each_mapped([](range page) { driver::api().page_unmap.raw(page.begin, page.size); });
    for (const auto& [begin, each] : views_) driver::api().address_free.raw(begin, each.size);
  }

 private:
  struct view {
    std::size_t size;
    std::size_t pages = 0;
  };

  struct alias {
    range span;
    bool is_mapped = false;
  };

  using alias_map = std::multimap<address, alias>;  // by the page's home

  static bool map(alias_map::value_type& entry) {
    auto& [home, own] = entry;
    if (own.is_mapped) return true;
    const CUmemGenericAllocationHandle page = retain_page(home);
    const scope_guard let_go([&] { release_page(page); });
    own.is_mapped = driver::api().page_map.unless(CUDA_ERROR_OUT_OF_MEMORY, own.span.begin,
                                                  own.span.size, 0, page, 0);
    return own.is_mapped;
  }

  static void unmap(alias& own) {
    if (own.is_mapped) driver::api().page_unmap(own.span.begin, own.span.size);
    own.is_mapped = false;
  }

  void remove(alias_map::iterator at) {
    regions_.views.remove(at->second.span);
    unmap(at->second);
    view& holder = std::prev(views_.upper_bound(at->second.span.begin))->second;
    if (--holder.pages == 0) may_have_empty_view_ = true;
    aliases_.erase(at);
  }

  void release(range span) {
    regions_.remove(span.begin);
    driver::api().address_free(span.begin, span.size);
    views_.erase(span.begin);
  }

  const page_map& pages_;
  region_map& regions_;
  std::map<address, view> views_;
  alias_map aliases_;
  bool may_have_empty_view_ = false;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
