// Where an arena's memory comes from: extents that the driver gives and takes back whole.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <iterator>
#include <map>
#include <mutex>
#include <vector>

#include <holdfast/arena/heap.hpp>
#include <holdfast/core/observer.hpp>
#include <holdfast/driver/device.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Every call needs the device's context and a relaxed-capture scope around it.
class backing {
 public:
  virtual ~backing() = default;

  /// Guards the extents. Hold it around `grow`, `extend`, `undo` and `extents`.
  std::mutex mutex;

  /// Widens a range by the free neighbours that the caller may use.
  using widener = std::function<range(range)>;

  /// New memory that, with its usable free neighbours, fits the request. It is not yet in the
  /// heap. Empty if the limit or the driver refuses. Where the backing can, an `owner` gets it in
  /// addresses in which nobody else grows.
  virtual range grow(const placement::request& wanted, const widener& widen, const void* owner) = 0;
  /// Likewise, but it must begin at `next.begin`.
  virtual range extend(range /*next*/) { return {}; }
  /// If not, extents are separate allocations, and giving one back waits for the device.
  virtual bool maps_pages() const noexcept = 0;
  virtual void set_access(int ordinal, bool granted) = 0;
  virtual bool accessible_from(int ordinal) = 0;

  std::size_t reserved() const noexcept { return reserved_.load(std::memory_order_relaxed); }
  std::size_t limit() const noexcept { return limit_.load(std::memory_order_relaxed); }
  std::size_t room() const noexcept {
    const std::size_t most = limit();
    return most - std::min(most, reserved());
  }
  /// How much of the limit can be reserved.
  std::size_t usable_limit() const noexcept { return placement::round_down(limit(), granule_); }
  std::size_t peak_reserved() const noexcept { return peak_reserved_; }
  const std::map<address, std::size_t>& extents() const noexcept { return extents_; }
  /// The reserved addresses, mapped or not; empty where extents are all there is.
  virtual std::vector<range> address_ranges() const { return {}; }

  /// The extents that a live block lies in.
  range extents_around(range block) {
    const std::lock_guard lock(mutex);
    const auto first = std::prev(extents_.upper_bound(block.begin));
    const auto last = std::prev(extents_.lower_bound(block.end()));
    return {first->first, last->first + last->second - first->first};
  }

  void set_limit(std::size_t bytes) {
    const std::lock_guard lock(mutex);
    limit_ = bytes;
  }

  void reset_peak() {
    const std::lock_guard lock(mutex);
    peak_reserved_ = reserved();
  }

  bool charge(std::size_t bytes) {
    const std::lock_guard lock(mutex);
    if (bytes > room()) return false;
    peak_reserved_ = std::max(peak_reserved(), reserved_ += bytes);
    return true;
  }
  void refund(std::size_t bytes) noexcept { reserved_ -= bytes; }

  /// Hears under `mutex` of each extent that comes or goes, and first of those that are here.
  using listener = std::function<void(range extent, placement::zone, bool is_new)>;
  void listen(listener one) {
    const std::lock_guard lock(mutex);
    listener_ = std::move(one);
    announce(extents_);
  }

  /// Gives back extents that are free for everyone, from the top down, until `enough` bytes are
  /// gone. Keeps at least `keep` reserved. Returns whether any went.
  bool shrink(std::size_t enough, std::size_t keep) {
    std::unique_lock lock(mutex);
    std::vector<range> idle = take_idle_extents(enough, keep);
    const bool any = !idle.empty();
    try {
      for (; !idle.empty(); idle.pop_back()) release(idle.back().begin, lock);
    } catch (...) {
      for (const range extent : idle) heap_.give(extent);
      throw;
    }
    after_shrink();
    return any;
  }

  /// Gives back fresh memory that the heap could not take.
  void undo(range fresh, std::unique_lock<std::mutex>& lock) {
    for (address at = fresh.begin; at != fresh.end();) {
      const std::size_t size = extents_.at(at);
      release(at, lock);
      at += size;
    }
  }

  /// For destruction: live blocks go too. No work may be using any of it.
  void release_all() {
    std::unique_lock lock(mutex);
    while (!extents_.empty()) release(extents_.begin()->first, lock);
    after_shrink();
  }

 protected:
  backing(const driver::device& device, heap& ranges, std::size_t limit, std::size_t granule)
      : device_(device), heap_(ranges), granule_(granule), limit_(limit) {}

  /// If it throws, the extent is still there.
  virtual void give_back(range extent) = 0;
  virtual void after_shrink() {}

  void record(std::map<address, std::size_t>& made) noexcept {
    for (const auto& [begin, size] : made) reserved_ += size;
    announce(made);
    peak_reserved_ = std::max(peak_reserved(), reserved());
    extents_.merge(made);
  }

  const driver::device& device_;
  heap& heap_;
  const std::size_t granule_;  // every extent is a multiple of it

 private:
  void announce(const std::map<address, std::size_t>& made) const noexcept {
    if (!listener_) return;
    for (const auto& [begin, size] : made) {
      listener_({begin, size}, heap_.regions.zone_at(begin), true);
    }
  }

  std::vector<range> take_idle_extents(std::size_t enough, std::size_t keep) {
    const std::lock_guard lock(heap_.lock);
    std::vector<range> holes = heap_.ranges.list();
    std::sort(holes.begin(), holes.end(), [](range a, range b) { return a.begin > b.begin; });
    std::vector<range> idle;
    std::vector<range> hole_of;
    std::size_t total = 0;
    for (const range hole : holes) {
      for (auto at = extents_.lower_bound(hole.end()); at != extents_.begin() && total < enough;) {
        --at;
        const range extent{at->first, at->second};
        if (extent.begin < hole.begin) break;
        if (extent.end() > hole.end() || reserved() - total - extent.size < keep) continue;
        idle.push_back(extent);
        hole_of.push_back(hole);
        total += extent.size;
      }
    }
    heap_.ranges.reserve(idle.size() + 1);
    for (std::size_t i = 0; i < idle.size(); ++i) heap_.ranges.cut(hole_of[i].begin, idle[i]);
    return idle;
  }

  void release(address begin, std::unique_lock<std::mutex>& lock) {
    auto extent = extents_.extract(begin);
    const placement::zone where = heap_.regions.zone_at(begin);
    if (!maps_pages()) lock.unlock();
    try {
      give_back({begin, extent.mapped()});
    } catch (...) {
      if (!lock) lock.lock();
      extents_.insert(std::move(extent));
      throw;
    }
    if (!lock) lock.lock();
    reserved_ -= extent.mapped();
    if (listener_) listener_({begin, extent.mapped()}, where, false);
  }

  std::map<address, std::size_t> extents_;
  listener listener_;
  alignas(64) std::atomic<std::size_t> limit_;
  std::atomic<std::size_t> reserved_{0};
  std::atomic<std::size_t> peak_reserved_{0};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
