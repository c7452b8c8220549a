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

  /// Returns whether any was destroyed.
  bool wind_down(device_wait how) noexcept {
    std::unique_lock lock(mutex_);
    list taken = std::exchange(waiting_, {});
    const std::size_t visit = ++visits_;
    lock.unlock();
    const std::size_t count = taken.remove_if([&](const std::shared_ptr<orphan>& each) {
      bool is_done = false;
      driver::guarded([&] { is_done = each->wind_down(how); });
      return is_done;
    });
    lock.lock();
    // A graph may have ended meanwhile, and the thread that came for it has found nothing.
    if (!taken.empty() && visits_ != visit) cleaner.request();
    waiting_.splice(waiting_.end(), taken);
    return count != 0;
  }

 private:
  std::mutex mutex_;
  list waiting_;
  std::size_t visits_ = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
