// Backings made of separate allocations. No block spans two of them.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <map>
#include <optional>
#include <string>

#include <holdfast/core/managed.hpp>
#include <holdfast/core/stream.hpp>
#include <holdfast/pages/backing.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class segment_backing : public backing {
 public:
  range grow(const placement::request& wanted, const widener&, const occasion& why,
             std::unique_lock<std::mutex>& lock) override {
    const std::size_t padding = wanted.alignment - std::min(wanted.alignment, alignment_.load());
    const std::size_t least = placement::round_up(wanted.size + padding, granule_);
    const std::size_t most = room();  // which another arena of the budget may change
    if (least > most) return {};
    // Segments grow with the arena, but a large request gets no more than it needs.
    std::size_t usual = std::min({reserved() / 8, planning_limit() / 64, std::size_t{64} << 20});
    // Requests that outgrow idle segments will go on growing. With each segment half as large as
    // all before it, the arena stays within 3.4 times what such a buffer needs as it moves.
    if (why.idle_bytes >= least / 2)
      usual = std::max(usual, std::min({reserved() / 2, least / 4 * 9, most / 2}));
    const std::size_t size = std::min(placement::round_up(std::max(least, usual), huge_page),
                                      placement::round_down(most, granule_));
    const range made = add(size, wanted.zone, lock);
    return made.size == 0 && size != least ? add(least, wanted.zone, lock) : made;
  }

  bool maps_pages() const noexcept override { return false; }

  // Pinned and managed segments are open to every device; the driver has no way to close them.
  void set_access(int, bool granted) override {
    if (granted) return;
    throw error(CUDA_ERROR_NOT_SUPPORTED,
                "access can be revoked only for pools and for arenas on mapped pages");
  }
  bool accessible_from(int) override { return true; }

 protected:
  static constexpr std::size_t huge_page = 2 << 20;

  segment_backing(const driver::device& device, region_map& regions, std::size_t limit,
                  observer* watcher, std::size_t granule = placement::unit,
                  std::size_t alignment = placement::unit)
      : backing(device, regions, limit, granule), alignment_(alignment), watcher_(watcher) {}

  /// Several threads may be in these two. It gives `nowhere` if memory is short.
  virtual address allocate(std::size_t size) = 0;
  virtual void free(range segment) { driver::api().memory_free(segment.begin); }

  std::atomic<std::size_t> alignment_;  // of what `allocate` gives
  observer* const watcher_;

 private:
  range add(std::size_t size, placement::zone where, std::unique_lock<std::mutex>& lock) {
    std::map<address, std::size_t> made{{0, size}};
    if (!claim(size)) return {};
    scope_guard unclaim([&] { refund(size); });
    const auto make = [&] {
      const address fresh = allocate(size);
      if (fresh == nowhere) return nowhere;
      scope_guard undo([&] { driver::guarded([&] { free({fresh, size}); }); });
      spans_.add({fresh, size}, where);
      undo.dismiss();
      return fresh;
    };
    const address begin = unlocked(lock, make);
    if (begin == nowhere) return {};
    unclaim.dismiss();
    auto entry = made.extract(0);
    entry.key() = begin;
    made.insert(std::move(entry));
    record(made);
    if (watcher_ != nullptr) watcher_->segment_added(reinterpret_cast<void*>(begin), size);
    return {begin, size};
  }

  // The region goes first: once the segment is freed, another thread may be given its address.
  void give_back(range segment) override {
    const placement::zone where = spans_.zone_at(segment.begin);
    spans_.remove(segment.begin);
    if (watcher_ != nullptr) watcher_->segment_removed(reinterpret_cast<void*>(segment.begin));
    scope_guard put_back([&] { driver::guarded([&] { spans_.add(segment, where); }); });
    free(segment);
    put_back.dismiss();
  }
};

/// cuMemAlloc segments, which legacy IPC, older MPI builds and Compute Sanitizer understand.
class classic_backing final : public segment_backing {
 public:
  classic_backing(const driver::device& device, region_map& regions, std::size_t limit,
                  observer* watcher)
      : segment_backing(device, regions, limit, watcher) {}

  // The driver's grant is between two contexts, so it covers all of the device's plain allocations.
  void set_access(int ordinal, bool granted) override {
    const std::lock_guard lock(peers_mutex_);
    if (peers_.contains(ordinal) == granted) return;
    segment_backing::set_access(ordinal, granted);
    const driver::device& peer = peers_.try_emplace(ordinal, ordinal).first->second;
    scope_guard undo([&] { peers_.erase(ordinal); });
    const auto active = peer.activate();
    driver::api().context_enable_peer.unless(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED,
                                             device_.primary().get(), 0);
    undo.dismiss();
  }

  bool accessible_from(int ordinal) override {
    const std::lock_guard lock(peers_mutex_);
    return ordinal == device_.ordinal() || peers_.contains(ordinal);
  }

 private:
  address allocate(std::size_t size) override {
    CUdeviceptr begin = 0;
    return driver::api().memory_allocate.unless(CUDA_ERROR_OUT_OF_MEMORY, &begin, size) ? begin
                                                                                        : nowhere;
  }

  std::mutex peers_mutex_;
  std::map<int, driver::device> peers_;
};

class managed_backing final : public segment_backing {
 public:
  managed_backing(const driver::device& device, region_map& regions, std::size_t limit,
                  observer* watcher, const arena_options& options)
      : segment_backing(device, regions, limit, watcher), preferred_(options.preferred_location) {
    if (options.prefetch) prefetcher_.emplace(device.primary());
  }

 private:
  address allocate(std::size_t size) override {
    CUdeviceptr begin = 0;
    if (!driver::api().managed_allocate.unless(CUDA_ERROR_OUT_OF_MEMORY, &begin, size,
                                               CU_MEM_ATTACH_GLOBAL)) {
      return nowhere;
    }
    const void* segment = reinterpret_cast<void*>(begin);
    const location home = preferred_.value_or(location::device(device_.ordinal()));
    scope_guard undo([&] { driver::api().memory_free.or_report(begin); });
    if (preferred_) advise(device_, segment, size, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, home);
    if (prefetcher_) prefetch(device_, *prefetcher_, segment, size, home);
    undo.dismiss();
    return begin;
  }

  const std::optional<location> preferred_;
  std::optional<stream> prefetcher_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
