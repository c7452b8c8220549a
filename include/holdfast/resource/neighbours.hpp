// The living resources of a process, which give one another their idle memory.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <list>
#include <mutex>
#include <optional>

#include <holdfast/core/budget.hpp>
#include <holdfast/core/stream.hpp>
#include <holdfast/resource/orphans.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class neighbour {
 public:
  /// What a resource's growth takes from.
  struct supplier {
    std::optional<int> device;  // none for pinned and managed memory
    std::optional<budget> shared;
  };

  virtual const supplier& draws_on() const noexcept = 0;
  /// Gives the driver about that many idle bytes, if it has them. Returns whether it gave any.
  virtual bool give_up(std::size_t bytes, device_wait how) = 0;
  /// Called at each `neighbours::tick` after `keep_watch`, until no neighbour returns true.
  virtual bool watch() { return false; }
  /// A `holdfast::stream` is about to be destroyed.
  virtual void end_stream(stream_ref) {}

 protected:
  ~neighbour() = default;
};

/// Thread-safe.
class neighbours {
 public:
  static constexpr std::chrono::milliseconds tick{100};

  /// Never destroyed.
  static neighbours& all() {
    static auto* const only = new neighbours;
    return *only;
  }

  void add(neighbour& one) {
    const std::lock_guard lock(mutex_);
    entries_.push_back({&one});
  }

  /// It waits for those who are visiting it.
  void remove(const neighbour& one) noexcept {
    std::unique_lock lock(mutex_);
    for (auto at = entries_.begin(); at != entries_.end(); ++at) {
      if (at->resource != &one) continue;
      at->resource = nullptr;
      left_.wait(lock, [&] { return at->visitors == 0; });
      entries_.erase(at);
      return;
    }
  }

  /// Calls `visitor` under no lock, until it returns true.
  template <class Visitor>
  bool any_of(const Visitor& visitor) {
    std::unique_lock lock(mutex_);
    for (entry& each : entries_) {
      neighbour* const visited = each.resource;
      if (visited == nullptr) continue;
      ++each.visitors;
      lock.unlock();
      const scope_guard leave([&] {
        lock.lock();
        if (--each.visitors == 0) left_.notify_all();
      });
      if (visitor(*visited)) return true;
    }
    return false;
  }

  void keep_watch() noexcept { watcher_.request(); }

 private:
  struct entry {
    neighbour* resource;  // null once it is leaving
    int visitors = 0;
  };

  neighbours() { before_stream_ends = end_stream_everywhere; }

  static void end_stream_everywhere(stream_ref dying) noexcept {
    all().any_of([&](neighbour& each) {
      driver::guarded([&] { each.end_stream(dying); });
      return false;
    });
  }

  static void watch_all() {
    for (bool goes_on = true; goes_on && all().watcher_.rest(tick);) {
      goes_on = false;
      all().any_of([&](neighbour& each) {
        bool wants_more = true;
        driver::guarded([&] { wants_more = each.watch(); });
        goes_on = goes_on || wants_more;
        return false;
      });
    }
  }

  std::mutex mutex_;
  std::condition_variable left_;
  std::list<entry> entries_;
  background_task watcher_{watch_all};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
