// Takes every page from behind an arena's addresses, and later puts pages and contents back.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include <holdfast/pages/page_table.hpp>
#include <holdfast/pages/saved_contents.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Note [Pausing]
/// No page is released until every byte is on the host and every page is unmapped, so a pause that
/// fails can map the same pages again. A resume that fails releases what it has mapped, and keeps
/// the host copy. If undoing fails too, the arena stays paused with all of its data in one place or
/// the other, and either call can be made again.
///
/// Hold `mutex` around each call, with the device's context current. The backing stays locked
/// during the copies, so that no page that is freed meanwhile can go from under them.
class pausing {
 public:
  pausing(const driver::device& device, page_table* memory) noexcept
      : device_(device), memory_(memory) {}

  std::mutex mutex;

  /// Whether any page may be missing.
  bool has_begun() const noexcept { return has_begun_; }

  /// No work may use the arena. `kept` is in address order. False if host memory is short.
  bool pause(const std::vector<range>& kept) {
    scope_guard drop_copy([&] {
      if (!has_begun_) drop_host_copy();
    });
    const std::lock_guard lock(memory_->mutex);
    if (!has_begun_ && !save(kept)) return false;
    scope_guard undo([&, is_retry = std::exchange(has_begun_, true)] {
      if (!is_retry) driver::guarded([&] { has_begun_ = !map_all([](range) {}); });
    });
    memory_->unmap_all();
    undo.dismiss();
    memory_->release_unmapped();
    return true;
  }

  /// False if device memory is short.
  bool resume() {
    const std::lock_guard lock(memory_->mutex);
    if (!memory_->could_map_again()) return false;
    scope_guard undo([&] {
      driver::clean_up([&] {
        if (saved_) saved_->wait();
        memory_->unmap_all();
        memory_->release_unmapped();
      });
    });
    const auto restore = [&](range run) {
      if (saved_) saved_->restore(run);
    };
    if (!map_all(restore)) return false;
    if (saved_) saved_->wait();
    undo.dismiss();
    has_begun_ = false;
    return true;
  }

  /// It waits for the device, if there is a copy.
  void drop_host_copy() noexcept { saved_ = nullptr; }

 private:
  static constexpr std::size_t longest_run = 128 << 20;

  bool save(const std::vector<range>& kept) {
    if (saved_) saved_->forget();
    if (kept.empty()) return true;
    std::vector<range> parts;
    auto next = kept.begin();
    for (const range run : memory_->runs(unlimited)) {
      while (next != kept.end() && next->end() <= run.begin) ++next;
      for (auto at = next; at != kept.end() && at->begin < run.end(); ++at) {
        parts.push_back(placement::overlap(*at, run));
      }
    }
    if (!saved_) saved_ = std::make_unique<saved_contents>(device_);
    scope_guard end_copies([&] { driver::clean_up([&] { saved_->wait(); }); });
    if (!saved_->save(parts)) return false;
    saved_->wait();
    end_copies.dismiss();
    return true;
  }

  template <class AfterRun>
  bool map_all(const AfterRun& after_run) {
    for (const range run : memory_->runs(longest_run)) {
      if (!memory_->map_again(run)) return false;
      after_run(run);
    }
    return true;
  }

  const driver::device& device_;
  page_table* const memory_;
  bool has_begun_ = false;
  std::unique_ptr<saved_contents> saved_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
