// One device's private pools: who refers to each, and which allocations go to it.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "release.hpp"

namespace holdfast::torch {

/// Note [Native pools]
/// The users of a MemPool that has an allocator of its own, such as NCCL's, or that splits no
/// segment, rely on how PyTorch sizes and orders its segments. So such a pool stays with the native
/// allocator, as does one from before the backend was installed. Its blocks get the backend's
/// deleter, and count in its figures.
struct pool_choice {
  MempoolId_t id{0, 0};
  bool is_native = false;
};

/// Thread-safe.
class pool_table {
 public:
  /// The hot path's test.
  bool has_routes() const noexcept { return has_routes_.load(std::memory_order_relaxed); }

  /// The latest route that takes the stream wins.
  pool_choice choose(cudaStream_t stream) {
    if (!has_routes()) return {};
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(routes_.rbegin(), routes_.rend(),
                                    [&](const route& each) { return each.takes(stream); });
    return found != routes_.rend() ? found->pool : pool_choice{};
  }

  /// Whether the pool is open, and the arena's.
  bool has(MempoolId_t id) { return use_count(id) != 0; }

  int use_count(MempoolId_t id) {
    const std::lock_guard lock(mutex_);
    const auto found = use_counts_.find(id);
    return found != use_counts_.end() ? found->second : 0;
  }

  void add_reference(MempoolId_t id) {
    const std::lock_guard lock(mutex_);
    ++use_counts_[id];
  }

  /// Returns whether that was the last.
  bool drop_reference(MempoolId_t id) {
    const std::lock_guard lock(mutex_);
    if (--use_counts_.at(id) != 0) return false;
    use_counts_.erase(id);
    return true;
  }

  void begin_route(pool_choice pool, std::function<bool(cudaStream_t)> filter) {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(find_route(pool.id) == routes_.end(),
                "beginAllocateToPool: already recording to mempool_id");
    routes_.push_back({pool, std::move(filter)});
    has_routes_ = true;
  }

  /// Empty if there was no such route.
  std::optional<pool_choice> end_route(MempoolId_t id) {
    const std::lock_guard lock(mutex_);
    const auto found = find_route(id);
    if (found == routes_.end()) return {};
    const pool_choice pool = found->pool;
    routes_.erase(found);
    has_routes_ = !routes_.empty();
    return pool;
  }

  /// A spare pool's free memory serves requests that would otherwise fail.
  void set_spare(MempoolId_t id, bool is_spare) {
    const std::lock_guard lock(mutex_);
    std::erase(spares_, id);
    if (is_spare) spares_.push_back(id);
  }

  std::vector<MempoolId_t> spares() {
    const std::lock_guard lock(mutex_);
    return spares_;
  }

 private:
  struct route {
    pool_choice pool;
    std::function<bool(cudaStream_t)> takes;
  };

  std::vector<route>::iterator find_route(MempoolId_t id) {
    return std::ranges::find(routes_, id, [](const route& each) { return each.pool.id; });
  }

  std::atomic<bool> has_routes_{false};
  std::mutex mutex_;
  std::vector<route> routes_;
  std::map<MempoolId_t, int> use_counts_;
  std::vector<MempoolId_t> spares_;
};

}  // namespace holdfast::torch
