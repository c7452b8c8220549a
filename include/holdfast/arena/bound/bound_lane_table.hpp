// Finds the lane for a stream's bound blocks, and follows it from its stream's first allocation to
// the return of its memory. See Note [Bound blocks].
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <deque>
#include <iterator>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include <holdfast/arena/bound/bound_lane.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Thread-safe. Lanes are used again but never destroyed, so a stale pointer to one is safe to
/// lock. No driver call is made under the table's mutex.
class bound_lane_table {
 public:
  /// A stream in a pool is known by its handle, because a capturing stream tells no id.
  struct key {
    pool_id pool = no_pool;
    std::uint64_t stream = 0;

    auto operator<=>(const key&) const = default;
  };

  static key key_in(pool_id pool, CUstream handle) noexcept {
    return {pool, reinterpret_cast<std::uintptr_t>(handle)};
  }

  bound_lane_table(const region_map& regions, pending_frees& pending, usage& used,
                   driver::context primary)
      : regions_(regions), pending_(pending), usage_(used), primary_(primary) {}

  /// A lane that may be the eager stream's. Check its `stream` under its lock.
  bound_lane* guess(driver::stream_id id) const noexcept {
    const guesses* const all = guesses_.load(std::memory_order_acquire);
    return all != nullptr ? (*all)[id % all->size()].load(std::memory_order_acquire) : nullptr;
  }

  /// The lane with one more user, or null.
  bound_lane* find(key wanted) {
    const std::lock_guard lock(mutex_);
    const auto found = lanes_.find(wanted);
    return found != lanes_.end() ? &use(*found) : nullptr;
  }

  /// Likewise, but it makes the lane if need be.
  bound_lane& claim(key wanted, CUstream handle, const driver::context& context) {
    const std::optional<key> earlier = find_finished_bequest(wanted.pool, handle, context);
    std::vector<fence> unneeded;  // outlives the lock, and with it the events
    const std::lock_guard lock(mutex_);
    if (const auto found = lanes_.find(wanted); found != lanes_.end()) return use(*found);
    if (lanes_.size() >= prune_at_) prune_idle(unneeded);
    if (auto left = earlier ? lanes_.extract(*earlier) : lane_map::node_type()) {
      left.key() = wanted;
      return use(*lanes_.insert(std::move(left)).position);
    }
    if (spare_.empty()) add_spare();
    const auto made = lanes_.emplace(wanted, spare_.back()).first;
    spare_.pop_back();
    const std::lock_guard held(made->second->lock);
    made->second->handle = handle;
    made->second->context = context;
    return use_locked(*made);
  }

  /// Note [Bequests]
  /// The frameworks know a stream by its handle, so the next stream to get a handle also gets the
  /// dead one's memory, and a loop of short-lived streams needs no more than one. That is safe once
  /// the dead stream's work has finished, which only `last_work` can tell. Likewise, the lanes of a
  /// dead graph pass to the next captures on the same handles.
  void bequeath(driver::stream_id id, fence last_work) {
    bequest_map made{{nullptr, {{no_pool, id}, std::move(last_work)}}};
    const std::lock_guard lock(mutex_);
    const auto found = lanes_.find({no_pool, id});
    if (found == lanes_.end()) return;
    auto left = made.extract(made.begin());
    left.key() = found->second->handle;
    bequests_.insert(std::move(left));
  }

  /// The pool's free memory is like any stream's from now on.
  void close_pool(pool_id pool, bool bequeaths) {
    const std::lock_guard lock(mutex_);
    for_each_in_locked(pool, [&](bound_lane& each) { set_held(each, false); });
    if (!bequeaths) return;
    for_each_in_locked(pool, [&](bound_lane& each) {
      bequests_.emplace(each.handle, bequest{key_in(pool, each.handle), nullptr});
    });
  }

  /// Moves what lanes have free to the pending frees, except in open pools. A device-wide wait must
  /// follow before anyone else gets it.
  void retire_all() {
    std::vector<fence> unneeded;
    const std::lock_guard lock(mutex_);
    retire_if([](const bound_lane&) { return true; }, unneeded);
  }

  /// These lock each lane in turn.
  template <class Visitor>
  void for_each(const Visitor& visitor) {
    const std::lock_guard lock(mutex_);
    for (const auto& [name, each] : lanes_) visit(*each, visitor);
  }
  template <class Visitor>
  void for_each_in(pool_id pool, const Visitor& visitor) {
    const std::lock_guard lock(mutex_);
    for_each_in_locked(pool, visitor);
  }

 private:
  struct bequest {
    key lane;
    fence last_work;  // null for a dead graph's lane
  };
  using lane_map = std::map<key, bound_lane*>;
  using bequest_map = std::multimap<CUstream, bequest>;
  using guesses = std::array<std::atomic<bound_lane*>, 1024>;

  static constexpr std::size_t lanes_before_pruning = 512;

  template <class Visitor>
  static void visit(bound_lane& one, const Visitor& visitor) {
    const std::lock_guard held(one.lock);
    visitor(one);
  }

  template <class Visitor>
  void for_each_in_locked(pool_id pool, const Visitor& visitor) {
    for (auto at = lanes_.lower_bound({pool, 0}); at != lanes_.end() && at->first.pool == pool;
         ++at) {
      visit(*at->second, visitor);
    }
  }

  bound_lane& use(const lane_map::value_type& found) noexcept {
    const std::lock_guard held(found.second->lock);
    return use_locked(found);
  }

  bound_lane& use_locked(const lane_map::value_type& found) noexcept {
    const auto& [name, own] = found;
    ++own->users;
    own->touched = true;
    own->pool = name.pool;
    set_held(*own, name.pool != no_pool);
    if (name.pool == no_pool) {
      own->stream = name.stream;
      (*own_guesses_)[name.stream % own_guesses_->size()].store(own, std::memory_order_release);
    }
    return *own;
  }

  void set_held(bound_lane& one, bool held) noexcept {
    if (one.is_held == held) return;
    const std::size_t unallocated = one.free_bytes() + one.delayed_bytes;
    held ? one.unreported.allocated(unallocated) : one.unreported.freed(unallocated);
    usage_.report(one.unreported);
    one.is_held = held;
  }

  // An arena that has no bound blocks pays for none of this.
  void add_spare() {
    if (!own_guesses_) guesses_ = (own_guesses_ = std::make_unique<guesses>()).get();
    spare_.reserve(storage_.size() + 1);
    spare_.push_back(&storage_.emplace_back());
  }

  /// Takes the oldest bequest that suits the stream, if the work before it has finished.
  std::optional<key> find_finished_bequest(pool_id pool, CUstream handle,
                                           const driver::context& context) {
    if (pool != no_pool && pool < capture_pools) return {};
    bequest_map::node_type taken;
    std::unique_lock lock(mutex_);
    for (auto [at, end] = bequests_.equal_range(handle); at != end && !taken; ++at) {
      const key name = at->second.lane;
      const auto left = lanes_.find(name);
      if ((name.pool == no_pool) == (pool == no_pool) && left != lanes_.end() &&
          left->second->context == context) {
        taken = bequests_.extract(at);
        break;
      }
    }
    lock.unlock();
    if (!taken) return {};
    const bequest& found = taken.mapped();
    if (!found.last_work || found.last_work->ready()) return found.lane;
    lock.lock();
    bequests_.insert(std::move(taken));
    return {};
  }

  // Streams end without notice, so lanes that have fallen idle must not pile up.
  void prune_idle(std::vector<fence>& unneeded) {
    retire_if([](bound_lane& each) { return !std::exchange(each.touched, false); }, unneeded);
    prune_at_ = lanes_.size() + std::max(lanes_.size() / 4, lanes_before_pruning);
  }

  template <class Chosen>
  void retire_if(const Chosen& chosen, std::vector<fence>& unneeded) {
    for (auto at = lanes_.begin(); at != lanes_.end();) {
      bound_lane& each = *at->second;
      const std::lock_guard held(each.lock);
      const bool retires = !each.is_held && chosen(each);
      if (retires) retire(each);
      if (retires && each.users == 0) {
        each.stream = lane::no_stream;
        spare_.push_back(&each);
        at = lanes_.erase(at);
      } else {
        ++at;
      }
    }
    std::erase_if(bequests_, [&](const bequest_map::value_type& each) {
      if (lanes_.contains(each.second.lane)) return false;
      unneeded.push_back(each.second.last_work);
      return true;
    });
  }

  void retire(bound_lane& one) {
    usage_.report(one.unreported);
    const std::size_t bytes = one.free_bytes();
    if (bytes == 0) return;
    one.merge_cache(regions_, true);
    pending_frees::queue batch =
        pending_frees::prepare(one.ranges.list(), prior_work::all_of(primary_));
    if (one.context != primary_) batch.front().work.add(prior_work::all_of(one.context));
    one.ranges.clear();
    one.is_interleaved = one.users != 0;
    one.borrowed -= bytes;
    pending_.add(std::move(batch));
    usage_.allocated(bytes);
  }

  std::atomic<const guesses*> guesses_{nullptr};
  const region_map& regions_;
  pending_frees& pending_;
  usage& usage_;
  const driver::context primary_;
  alignas(64) std::mutex mutex_;
  std::unique_ptr<guesses> own_guesses_;
  lane_map lanes_;
  bequest_map bequests_;
  std::deque<bound_lane> storage_;
  std::vector<bound_lane*> spare_;
  std::size_t prune_at_ = lanes_before_pruning;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
