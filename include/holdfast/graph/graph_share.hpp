// What one graph holds of one resource, and how the resource learns of the graph's end.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <holdfast/core/background.hpp>
#include <holdfast/graph/graph_heap.hpp>
#include <holdfast/graph/launches.hpp>
#include <holdfast/pending/pending_frees.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// The heap of one graph, or of a scratch group, with what it needs to outlast its graphs.
struct shared_heap {
  explicit shared_heap(const graph_heap::join_test& joins) : heap(joins) {}

  /// A block that outlived its capture may lie on the scratch of the group's other graphs, so it
  /// comes back here once its work has finished.
  struct returning_block {
    range block;
    cuuint64_t capture;
    prior_work work;
  };

  graph_heap heap;
  std::shared_ptr<const void> group;
  std::size_t living_graphs = 0;
  prior_work ended_launches;
  std::list<returning_block> returning;
};

class ended_graphs;

/// The graph's lifetime writes `launched` and `next`. The resource's `graph_blocks` owns the rest.
struct graph_share {
  ended_graphs* destination = nullptr;
  pending_frees* pending = nullptr;
  std::shared_ptr<capture_order> order;
  launches launched{};
  std::shared_ptr<graph_share> next{};  // among the ended ones

  bool is_awaited = false;  // its end frees memory that `graph_blocks` does not list
  bool has_ended = false;
  prior_work launch_work{};  // once it has ended
  std::shared_ptr<shared_heap> scratch{};
  std::vector<address> freed_blocks{};
  /// It hears of the end, and whether the launches have all finished.
  std::function<void(bool)> on_end{};
};

/// A graph may end in a driver callback, which may not call CUDA and has nobody to tell of a
/// failure. So an end only links the share in here, which allocates nothing, and the resource does
/// the work in its next call. Thread-safe.
class ended_graphs {
 public:
  bool has_any() const noexcept { return has_any_.load(std::memory_order_acquire); }
  /// How many have ended so far.
  std::size_t count() const noexcept { return count_; }

  void expect_one() noexcept {
    const std::lock_guard lock(mutex_);
    ++living_;
  }

  bool expects_any() noexcept {
    const std::lock_guard lock(mutex_);
    return living_ != 0;
  }

  /// The resource may be gone as soon as this has returned.
  void add(std::shared_ptr<graph_share> share) noexcept {
    const std::lock_guard lock(mutex_);
    share->next = std::exchange(first_, nullptr);
    first_ = std::move(share);
    has_any_ = true;
    --living_;
    ++count_;
    changed_.notify_all();
    if (cleaner_ != nullptr) cleaner_->request();
  }

  /// A list by `next`, or null.
  std::shared_ptr<graph_share> take_all() noexcept {
    const std::lock_guard lock(mutex_);
    has_any_ = false;
    return std::exchange(first_, nullptr);
  }

  /// Whether the count is past `earlier_count`, or gets there within that time.
  bool await(std::size_t earlier_count, std::chrono::milliseconds time) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, time, [&] { return count_ != earlier_count || living_ == 0; });
    return count_ != earlier_count;
  }

  /// For a resource that will get no next call.
  void request_at_each_end(background_task& cleaner) noexcept {
    const std::lock_guard lock(mutex_);
    cleaner_ = &cleaner;
  }

 private:
  std::atomic<bool> has_any_{false};
  std::atomic<std::size_t> count_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<graph_share> first_;
  std::size_t living_ = 0;
  background_task* cleaner_ = nullptr;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
