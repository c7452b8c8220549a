// Where an arena's memory comes from: extents that the driver gives and takes back whole.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <iterator>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include <holdfast/core/budget.hpp>
#include <holdfast/core/observer.hpp>
#include <holdfast/driver/device.hpp>
#include <holdfast/pages/region_map.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class mapped_backing;

/// Every call needs the device's context and a relaxed-capture scope around it.
class backing {
 public:
  virtual ~backing() { refund(reserved()); }

  /// Guards the extents. Hold it around `grow`, `extend`, the releases and `extents`. Those that
  /// are given the lock let go of it around a driver call that may block.
  mutable std::mutex mutex;

  /// Whether such a call is under way. Its memory counts as reserved, and is in no range.
  bool is_changing() const noexcept {
    const std::lock_guard lock(mutex);
    return changes_ != 0;
  }

  /// What the caller knows of the arena as it asks for more.
  struct occasion {
    const void* owner = nullptr;  // gets addresses in which nobody else grows, where that can be
    std::size_t idle_bytes = 0;   // free, and yet no good for the request
  };

  /// Widens a range by the free neighbours that the caller may use.
  using widener = std::function<range(range)>;

  /// New memory that, with its usable free neighbours, fits the request. It is not yet in the
  /// heap. Empty if the limit or the driver refuses.
  virtual range grow(const placement::request& wanted, const widener& widen, const occasion& why,
                     std::unique_lock<std::mutex>& lock) = 0;
  /// Whether that would map addresses that have never had a page.
  virtual bool would_break_ground(const placement::request&, const widener&,
                                  const void* /*owner*/) {
    return false;
  }
  /// How many bytes that would map.
  virtual std::size_t growth_for(const placement::request& wanted, const widener&,
                                 const void* /*owner*/) {
    return wanted.size;
  }

  /// Like `grow`, but it must begin at `next.begin`.
  virtual range extend(range /*next*/) { return {}; }
  /// If not, extents are separate allocations, and giving one back waits for the device.
  virtual bool maps_pages() const noexcept = 0;
  virtual mapped_backing* as_mapped() noexcept { return nullptr; }
  virtual void set_access(int ordinal, bool granted) = 0;
  virtual bool accessible_from(int ordinal) = 0;

  std::size_t reserved() const noexcept { return reserved_.load(std::memory_order_relaxed); }
  std::size_t limit() const noexcept { return limit_.load(std::memory_order_relaxed); }
  /// Note [Planning limit]
  /// Regions, segments and caches are sized for the whole device until memory has once been short,
  /// so a limit does not disturb a layout that would fit in it. Pages cannot be split later, and
  /// follow the limit from the start.
  std::size_t planning_limit() const noexcept { return is_tight_ ? limit() : device_total_; }
  void note_shortage() noexcept { is_tight_ = true; }

  std::size_t room() const noexcept {
    const std::size_t most = limit();
    const std::size_t own = most - std::min(most, reserved());
    return budget_ ? std::min(own, budget_->room()) : own;
  }
  /// No extent is smaller.
  std::size_t granule() const noexcept { return granule_; }
  /// How much of the limit can be reserved.
  std::size_t usable_limit() const noexcept { return placement::round_down(limit(), granule_); }
  std::size_t peak_reserved() const noexcept { return peak_reserved_; }
  const std::map<address, std::size_t>& extents() const noexcept { return extents_; }
  /// The reserved addresses, mapped or not; empty where extents are all there is.
  virtual std::vector<range> address_ranges() const { return {}; }

  /// The extents that a live block lies in.
  range extents_around(range block) {
    const std::lock_guard lock(mutex);
    const std::vector<range> homes = spans_.views.homes_of(block);
    const auto first = std::prev(extents_.upper_bound(homes.front().begin));
    const auto last = std::prev(extents_.lower_bound(homes.back().end()));
    const std::size_t before = homes.front().begin - first->first;
    return {block.begin - before,
            before + block.size + last->first + last->second - homes.back().end()};
  }

  /// Before anything is reserved.
  void join(const std::optional<budget>& shared) noexcept { budget_ = shared; }

  /// Needs `mutex` held.
  void set_limit(std::size_t bytes) noexcept { limit_ = bytes; }

  void reset_peak() {
    const std::lock_guard lock(mutex);
    peak_reserved_ = reserved();
  }

  bool charge(std::size_t bytes) {
    const std::lock_guard lock(mutex);
    if (!claim(bytes)) return false;
    note_peak();
    return true;
  }
  void refund(std::size_t bytes) noexcept {
    reserved_ -= bytes;
    if (budget_) budget_->refund(bytes);
  }

  /// Hears under `mutex` of each extent that comes or goes, and first of those that are here.
  using listener = std::function<void(range extent, placement::zone, bool is_new)>;
  void listen(listener one) {
    const std::lock_guard lock(mutex);
    listener_ = std::move(one);
    announce(extents_);
  }

  /// Gives the driver whole extents that no work uses. One that fails is still there.
  void release(range whole_extents, std::unique_lock<std::mutex>& lock) {
    for (address at = whole_extents.begin; at != whole_extents.end();) {
      auto extent = extents_.extract(at);
      const range going{at, extent.mapped()};
      const bool is_reserved = has_page(at);
      // The listener hears first, because another thread may get the address as soon as it is free.
      if (is_reserved) announce(going, false);
      scope_guard put_back([&] {
        extents_.insert(std::move(extent));
        if (is_reserved) announce(going, true);
      });
      maps_pages() ? give_back(going) : unlocked(lock, [&] { give_back(going); });
      put_back.dismiss();
      ++releases_;
      if (is_reserved) refund(going.size);
      at = going.end();
    }
  }

  /// Gives back reserved addresses in which no extent is left.
  virtual void release_addresses() {}

  /// For after a device reset, which has freed the extents that belong to a context.
  virtual void release_what_a_reset_leaves() noexcept {}

  /// For destruction: live blocks go too. No work may be using any of it.
  void release_all() {
    std::unique_lock lock(mutex);
    while (!extents_.empty()) release({extents_.begin()->first, extents_.begin()->second}, lock);
    release_addresses();
  }

 protected:
  backing(const driver::device& device, region_map& regions, std::size_t limit, std::size_t granule)
      : device_(device), spans_(regions), granule_(granule), limit_(limit) {}

  /// If it throws, the extent is still there.
  virtual void give_back(range extent) = 0;

  /// False for an extent that is paused.
  virtual bool has_page(address) const noexcept { return true; }

  /// Counts bytes as reserved before the driver is asked for them. Needs `mutex` held.
  bool claim(std::size_t bytes) noexcept {
    if (bytes > room() || (budget_ && !budget_->charge(bytes))) return false;
    reserved_ += bytes;
    return true;
  }

  template <class Step>
  auto unlocked(std::unique_lock<std::mutex>& lock, const Step& step) -> decltype(step()) {
    ++changes_;
    lock.unlock();
    const scope_guard relock([&] {
      lock.lock();
      --changes_;
    });
    return step();
  }

  void announce(range extent, bool is_new) const noexcept {
    if (listener_) listener_(extent, spans_.zone_at(extent.begin), is_new);
  }

  void note_peak() noexcept { peak_reserved_ = std::max(peak_reserved(), reserved()); }

  /// Their bytes have been claimed.
  void record(std::map<address, std::size_t>& made) noexcept {
    announce(made);
    note_peak();
    extents_.merge(made);
  }

  std::size_t releases_ = 0;
  const driver::device& device_;
  region_map& spans_;
  const std::size_t granule_;  // every extent is a multiple of it

 private:
  void announce(const std::map<address, std::size_t>& made) const noexcept {
    for (const auto& [begin, size] : made) {
      if (has_page(begin)) announce({begin, size}, true);
    }
  }

  std::map<address, std::size_t> extents_;
  listener listener_;
  std::optional<budget> budget_;
  alignas(64) std::atomic<std::size_t> limit_;
  std::atomic<std::size_t> reserved_{0};
  std::atomic<std::size_t> peak_reserved_{0};
  const std::size_t device_total_ = device_.total_memory();
  std::atomic<bool> is_tight_{false};
  int changes_ = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
