// The seam through which debugging tools watch arenas. interop/nvtx.hpp has the implementation.
#pragma once

#include <atomic>
#include <cstddef>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class observer {
 public:
  /// Whether the calls for segments and blocks are wanted. They cost an arena its fast path.
  virtual bool watches_blocks() const noexcept = 0;
  virtual void segment_added(const void* begin, std::size_t bytes) noexcept = 0;
  virtual void segment_removed(const void* begin) noexcept = 0;
  virtual void block_added(const void* begin, std::size_t bytes) noexcept = 0;
  /// Covers every block that begins in the range, which may be none.
  virtual void blocks_removed(const void* begin, std::size_t bytes) noexcept = 0;

  virtual void activity_began(const char* name) noexcept = 0;
  virtual void activity_ended() noexcept = 0;

 protected:
  ~observer() = default;
};

[[gnu::visibility("default")]] inline std::atomic<observer*> installed_observer{nullptr};

/// Marks a slow step for a profiler.
class activity {
 public:
  explicit activity(const char* name) noexcept : observer_(installed_observer.load()) {
    if (observer_ != nullptr) observer_->activity_began(name);
  }
  ~activity() {
    if (observer_ != nullptr) observer_->activity_ended();
  }
  activity(const activity&) = delete;
  activity& operator=(const activity&) = delete;

 private:
  observer* observer_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
