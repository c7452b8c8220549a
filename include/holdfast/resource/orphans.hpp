// Resources whose last handle has gone while graphs still hold their memory.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <utility>

#include <holdfast/core/background.hpp>
#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

enum class device_wait { forbidden, allowed };

class orphan {
 public:
  virtual ~orphan() = default;

  /// Gives back what ended graphs have left. True if it can now be destroyed on the same terms.
  virtual bool wind_down(device_wait how) = 0;
};

/// As an orphan's graphs end, a background thread gives back what needs no wait for the device. It
/// may not make that wait, which would block the program's launches at a moment that nobody chose.
/// The rest is left to the next call, on any resource, that may wait. Thread-safe.
class orphans {
 public:
  using list = std::list<std::shared_ptr<orphan>>;

  /// Never destroyed. Call it before anything that must not fail needs it.
  static orphans& all() {
    static auto* const only = new orphans;
    return *only;
  }

  background_task cleaner{[] { all().wind_down(device_wait::forbidden); }};

  void adopt(list& one) noexcept {
    const std::lock_guard lock(mutex_);
    waiting_.splice(waiting_.end(), one);
  }

  /// Returns whether there were any. Several threads may visit one orphan at a time.
  bool wind_down(device_wait how) noexcept {
    list finished;  // destroyed after the lock has gone
    std::unique_lock lock(mutex_);
    const bool had_any = !waiting_.empty();
    for (auto at = waiting_.begin(); at != waiting_.end();) {
      const std::shared_ptr<orphan> visited = *at;  // which keeps it in the list
      lock.unlock();
      bool is_done = false;
      driver::guarded([&] { is_done = visited->wind_down(how); });
      lock.lock();
      const auto each = at++;
      if (is_done && visited.use_count() == 2) finished.splice(finished.end(), waiting_, each);
    }
    return had_any;
  }

 private:
  std::mutex mutex_;
  list waiting_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
