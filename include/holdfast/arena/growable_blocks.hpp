// Blocks that have addresses of their own, and pages for as much of them as is in use.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include <holdfast/arena/snapshot.hpp>
#include <holdfast/arena/usage.hpp>
#include <holdfast/graph/graph_blocks.hpp>
#include <holdfast/pages/mapped_backing.hpp>
#include <holdfast/resource/orphans.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Note [Surplus]
/// The pages that a block gives up stay mapped until its earlier work has finished and no graph
/// holds it. Nothing tells which bytes a graph uses, so it holds them all. A block that grows
/// meanwhile gets its surplus back as it is. Thread-safe; each call needs a relaxed-capture scope.
class growable_blocks {
 public:
  /// `memory` is null if the arena maps no pages, and then nothing may be added.
  growable_blocks(const driver::device& device, mapped_backing* memory, graph_blocks& graphs,
                  usage& used) noexcept
      : device_(device), memory_(memory), graphs_(graphs), usage_(used) {}

  /// `nowhere` if addresses are short.
  address add(std::size_t max_bytes) {
    std::map<address, block> made{{0, {max_bytes}}};
    auto entry = made.extract(0);
    const std::lock_guard alone(changing_);
    std::unique_lock pages(memory_->mutex);
    const address begin = entry.key() = memory_->reserve_private(max_bytes);
    pages.unlock();
    const std::lock_guard lock(mutex_);
    if (begin != nowhere) blocks_.insert(std::move(entry));
    count_ = blocks_.size();
    return begin;
  }

  bool contains(address begin) {
    if (count_ == 0) return false;
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(begin);
    return found != blocks_.end() && !found->second.is_freed;
  }

  struct change {
    std::size_t missing = 0;  // bytes that have no page
    bool gives_up = false;
    prior_work regained{};  // that may still use the surplus that the block takes back
    prior_work recorded{};  // the part of it that is recorded uses
  };

  change plan(address begin, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const block& own = live(begin);
    if (bytes > own.max_bytes) {
      throw std::length_error("holdfast: a growable block of at most " +
                              std::to_string(own.max_bytes) + " bytes cannot hold " +
                              std::to_string(bytes));
    }
    const std::size_t missing = bytes - std::min(bytes, own.mapped);
    const bool regains = bytes > own.kept && own.mapped > own.kept;
    return regains ? change{missing, false, own.work, own.recorded}
                   : change{missing, bytes < own.kept};
  }

  /// Returns the usable bytes, or `nowhere` if memory is short.
  std::size_t resize(address begin, std::size_t bytes) {
    const auto active = device_.activate();
    const std::lock_guard alone(changing_);
    std::unique_lock lock(mutex_);
    block& own = live(begin);
    const range mapped{begin, own.mapped};
    lock.unlock();
    std::size_t kept = 0;
    if (bytes > mapped.size) {
      const std::lock_guard pages(memory_->mutex);
      kept = mapped.size + memory_->map_private(mapped, bytes - mapped.size);
      if (kept < bytes) return nowhere;
      usage_.allocated(kept - mapped.size);
    } else if (bytes != 0) {
      kept = memory_->extents_around({begin, bytes}).size;
    }
    lock.lock();
    own.kept = kept;
    own.mapped = std::max(own.mapped, kept);
    if (own.kept != own.mapped) has_surplus_ = true;
    return std::min(kept, own.max_bytes);
  }

  void free(address begin) {
    const std::lock_guard lock(mutex_);
    block& own = live(begin);
    own.kept = 0;
    own.is_freed = has_surplus_ = true;
  }

  enum class user { own_stream, recorded_stream };

  /// No page of the block is unmapped before the work has finished.
  void outlast(address begin, const prior_work& work, user whose = user::own_stream) {
    const std::lock_guard lock(mutex_);
    block& own = live(begin);
    own.work.drop_finished();
    own.work.add(work);
    if (whose == user::own_stream) return;
    own.recorded.drop_finished();
    own.recorded.add(work);
  }

  /// Likewise, for the graph and its launches.
  void outlast(address begin, graph_lifetime& graph) {
    const std::lock_guard lock(mutex_);
    block& own = live(begin);
    const std::shared_ptr<graph_share> share = graphs_.follow(graph);
    if (!own.graphs.empty() && own.graphs.back() == share) return;
    if (own.graphs.size() == own.graphs.capacity()) forget_ended(own);
    own.graphs.push_back(share);
  }

  /// Unmaps the surplus that nothing uses any longer. Unless it `insists`, it leaves that to a
  /// later call while another thread is changing pages.
  void collect(bool insists = true) {
    if (!has_surplus_) return;
    std::unique_lock alone(changing_, std::defer_lock);
    if (insists) {
      alone.lock();
    } else if (!alone.try_lock()) {
      return;
    }
    const auto active = device_.activate();
    std::unique_lock lock(mutex_);
    for (auto at = blocks_.begin(); at != blocks_.end();) {
      auto& [begin, each] = *at;
      const bool is_gone = each.has_surplus() && try_to_unmap(begin, each, lock);
      at = is_gone ? blocks_.erase(at) : std::next(at);
      count_ = blocks_.size();
    }
    has_surplus_ = std::any_of(blocks_.begin(), blocks_.end(),
                               [](const auto& each) { return each.second.has_surplus(); });
  }

  bool has_surplus() const noexcept { return has_surplus_; }

  /// The work that alone keeps surplus mapped.
  prior_work work_on_surplus() {
    prior_work all;
    if (!has_surplus_) return all;
    const std::lock_guard lock(mutex_);
    for (auto& [begin, each] : blocks_) {
      if (!each.has_surplus()) continue;
      forget_ended(each);
      if (each.graphs.empty()) all.add(each.work);
    }
    return all;
  }

  /// Calls `visitor(range, state)` for the pages of each block. Surplus counts as used in `usage`.
  template <class Visitor>
  void visit(const Visitor& visitor) {
    if (count_ == 0) return;
    const std::lock_guard lock(mutex_);
    for (auto& [begin, each] : blocks_) {
      if (each.kept != 0) visitor(range{begin, each.kept}, range_state::in_use);
      if (each.mapped == each.kept) continue;
      forget_ended(each);
      visitor(range{begin + each.kept, each.mapped - each.kept},
              each.graphs.empty() ? range_state::pending : range_state::held_by_graph);
    }
  }

  /// For destruction, after the pages have gone.
  void release_addresses() {
    const std::lock_guard lock(mutex_);
    for (; !blocks_.empty(); blocks_.erase(blocks_.begin())) {
      const std::lock_guard pages(memory_->mutex);
      memory_->release_private(blocks_.begin()->first);
    }
  }

 private:
  struct block {
    std::size_t max_bytes = 0;
    std::size_t kept = 0;  // these two end where a page does
    std::size_t mapped = 0;
    bool is_freed = false;
    prior_work work{};
    prior_work recorded{};  // a part of `work`
    std::vector<std::shared_ptr<graph_share>> graphs{};

    bool has_surplus() const noexcept { return is_freed || mapped != kept; }
  };

  block& live(address begin) {
    const auto found = blocks_.find(begin);
    if (found != blocks_.end() && !found->second.is_freed) return found->second;
    throw std::invalid_argument("holdfast: no growable block of this arena begins there");
  }

  void forget_ended(block& own) {
    for (std::size_t i = own.graphs.size(); i-- > 0;) {
      const std::optional<prior_work> launches = graphs_.work_if_ended(*own.graphs[i]);
      if (!launches) continue;
      own.work.drop_finished();
      own.work.add(*launches);
      std::swap(own.graphs[i], own.graphs.back());
      own.graphs.pop_back();
    }
  }

  /// Returns whether the block has gone altogether.
  bool try_to_unmap(address begin, block& own, std::unique_lock<std::mutex>& lock) {
    forget_ended(own);
    if (!own.graphs.empty() || !own.work.has_finished()) return false;
    const bool is_freed = own.is_freed;  // a free from here on has work of its own to wait for
    const std::size_t kept = own.kept;
    std::size_t mapped = own.mapped;
    lock.unlock();
    const scope_guard relock([&] {
      lock.lock();
      own.mapped = mapped;
    });
    std::unique_lock pages(memory_->mutex);
    while (mapped != kept) {
      const auto [last, size] = *std::prev(memory_->extents().lower_bound(begin + mapped));
      memory_->release({last, size}, pages);
      usage_.freed(size);
      mapped -= size;
    }
    if (is_freed) memory_->release_private(begin);
    return is_freed;
  }

  const driver::device& device_;
  mapped_backing* const memory_;
  graph_blocks& graphs_;
  usage& usage_;
  std::atomic<std::size_t> count_{0};
  std::atomic<bool> has_surplus_{false};
  std::mutex changing_;  // held while pages come or go, and so before `mutex_`
  std::mutex mutex_;     // guards the records, and is not held then
  std::map<address, block> blocks_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
