// A pool's allocations that come back in parts, or not by their own address.
#pragma once

#include <atomic>
#include <cstddef>
#include <iterator>
#include <map>
#include <mutex>

#include <holdfast/placement/range.hpp>
#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Thread-safe.
class chunk_table {
 public:
  /// `lent` of the allocation's bytes will come back; the rest is padding.
  void add(range whole, std::size_t lent) {
    const std::lock_guard lock(mutex_);
    chunks_.emplace(whole.begin, chunk{whole.size, lent});
    idle_bytes_ += whole.size - lent;
  }

  /// Takes back a part. If it is the last, or in no chunk, calls `free` with the allocation's
  /// address, under no lock. If that throws, nothing has changed.
  template <class Free>
  void take_back(range part, const Free& free) {
    std::unique_lock lock(mutex_);
    const auto after = chunks_.upper_bound(part.begin);
    const auto found = after == chunks_.begin() ? chunks_.end() : std::prev(after);
    if (found == chunks_.end() || part.begin >= found->first + found->second.size) {
      lock.unlock();
      return free(part.begin);
    }
    if (found->second.lent > part.size) {
      found->second.lent -= part.size;
      idle_bytes_ += part.size;
      return;
    }
    auto finished = chunks_.extract(found);
    lock.unlock();
    scope_guard put_back([&] {
      lock.lock();
      chunks_.insert(std::move(finished));
    });
    free(finished.key());
    put_back.dismiss();
    idle_bytes_ -= finished.mapped().size - part.size;
  }

  bool begins_at(address at) const noexcept {
    const std::lock_guard lock(mutex_);
    return chunks_.contains(at);
  }

  /// What the driver counts as used, and no block has.
  std::size_t idle_bytes() const noexcept { return idle_bytes_; }

 private:
  struct chunk {
    std::size_t size;
    std::size_t lent;
  };

  mutable std::mutex mutex_;
  std::map<address, chunk> chunks_;
  std::atomic<std::size_t> idle_bytes_{0};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
