// Blocks that were freed with no stream, and that any queued work may therefore still use.
#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <vector>

#include <holdfast/container/any_resource.hpp>
#include <holdfast/driver/device.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Only a wait for the whole device shows that such blocks are unused (Note [Device-wide wait]), so
/// they are gathered, and one wait pays for many. Thread-safe.
class quarantine {
 public:
  quarantine(const any_device_resource& source, std::size_t most_bytes)
      : source_(source), device_(source.device()), most_bytes_(most_bytes) {}
  ~quarantine() {
    driver::guarded([&] { release(); });
  }

  void* allocate(std::size_t bytes, std::size_t alignment) {
    if (bytes_ > most_bytes_) release();
    try {
      return source_.allocate_sync(bytes, alignment);
    } catch (const out_of_memory&) {
      release();
    }
    return source_.allocate_sync(bytes, alignment);
  }

  void deallocate(void* pointer, std::size_t bytes, std::size_t alignment) noexcept {
    const block freed{pointer, bytes, alignment};
    driver::guarded([&] {
      try {
        const std::lock_guard lock(mutex_);
        blocks_.push_back(freed);
        bytes_ += freed.footprint();
      } catch (const std::bad_alloc&) {
        device_.primary().wait_for_all_work();
        source_.deallocate_sync(pointer, bytes, alignment);
      }
    });
  }

  /// Frees all that was gathered before the call. If the wait fails, the blocks stay.
  void release() {
    driver::refuse_if_forked();
    const std::lock_guard alone(releasing_);
    std::unique_lock lock(mutex_);
    const std::size_t count = blocks_.size();
    lock.unlock();
    if (count == 0) return;
    device_.primary().wait_for_all_work();
    lock.lock();
    for (std::size_t i = 0; i < count; ++i) {
      source_.deallocate_sync(blocks_[i].pointer, blocks_[i].bytes, blocks_[i].alignment);
      bytes_ -= blocks_[i].footprint();
    }
    blocks_.erase(blocks_.begin(), blocks_.begin() + static_cast<std::ptrdiff_t>(count));
  }

 private:
  struct block {
    void* pointer;
    std::size_t bytes;
    std::size_t alignment;

    std::size_t footprint() const noexcept {
      return bytes > default_alignment ? bytes : default_alignment;
    }
  };

  const any_device_resource source_;
  const driver::device device_;
  const std::size_t most_bytes_;
  std::atomic<std::size_t> bytes_{0};
  std::mutex releasing_;  // held through the wait, which frees do not queue behind
  std::mutex mutex_;
  std::vector<block> blocks_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
