// What an arena keeps for one stream's bound blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <mutex>
#include <span>
#include <vector>

#include <holdfast/arena/heap.hpp>
#include <holdfast/arena/lane.hpp>
#include <holdfast/arena/usage.hpp>
#include <holdfast/core/statistics.hpp>
#include <holdfast/pages/region_map.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Names a private pool. The caller's numbers lie below `capture_pools`.
using pool_id = std::uint64_t;
inline constexpr pool_id no_pool = 0;
/// A capture for which the caller names no pool gets its own: this bit, and the capture's id.
inline constexpr pool_id capture_pools = pool_id{1} << 63;

struct bound_block {
  address begin = 0;
  std::size_t bytes = 0;  // as requested
  CUstream stream = nullptr;
  pool_id pool = no_pool;

  bool operator==(const bound_block&) const = default;
};

/// A freed block that other streams may still be using.
struct delayed_free {
  bound_block block;
  std::size_t size = 0;
  prior_work work{};
  bool in_capture = false;  // a branch of a capture that was under way at the free uses it
  /// The part of `work` that those streams had queued before they began to capture.
  std::vector<std::pair<stream_ref, std::shared_ptr<unfenced_work>>> before_capture{};
};

/// Note [Bound blocks]
/// PyTorch and CuPy reuse a freed block only on the stream that allocated it, until the host has
/// waited for the whole device. Correct programs rely on that: they use a block on other streams,
/// and order only its own stream behind those uses. So a bound block returns to the lane that it
/// came from, which needs no event and no stream handle. Lanes borrow ranges from the heap, and
/// give them back through the pending frees with no fence, which means after a device-wide wait.
///
/// A lane serves one stream, either eagerly or within one private pool. Graphs use a pool's memory
/// whether or not it is allocated, so an open pool's lanes give nothing back.
struct alignas(64) bound_lane {
  /// Large blocks come from addresses of the lane's own once it has borrowed this much. What it
  /// frees then merges, and grows in place, however other lanes grow meanwhile.
  static constexpr std::size_t most_shared_bytes = 8 << 20;

  std::size_t free_bytes() const noexcept { return cache.bytes() + ranges.bytes(); }

  std::vector<range> list_free() const {
    std::vector<range> all = ranges.list();
    cache.list(all);
    return all;
  }

  /// Merges what the cache holds into `ranges`.
  void merge_cache(const region_map& regions, bool bins_too) {
    const auto give = [&](std::span<const range> blocks) { ranges.give(blocks, regions); };
    cache.empty_unmerged(give);
    cache.has_ended_phase = false;
    if (bins_too) cache.empty_bins(give);
  }

  /// Makes a block of the lane's free again. If it throws, nothing has changed.
  [[gnu::always_inline]] void put(range block, const region_map& regions) {
    if (!cache.put(block)) [[unlikely]] {
      overflow(block, regions);
    }
  }

  [[gnu::noinline]] void overflow(range block, const region_map& regions) {
    ranges.give(block, placement::zone_of(block.size), regions);
    if (block.size > placement::largest_small_block) cache.has_ended_phase = true;
  }

  /// Likewise, for a block that may be stitched.
  void put_any(range block, heap& shared) {
    if (!shared.regions.views.contains(block.begin)) return put(block, shared.regions);
    shared.give_to(ranges, block, placement::zone::large);
  }

  // All that an open pool has borrowed counts as used.
  void count_allocated(std::size_t size) noexcept {
    if (!is_held) unreported.allocated(size);
  }
  void count_freed(std::size_t size) noexcept {
    if (!is_held) unreported.freed(size);
  }
  void count_borrowed(std::size_t size) noexcept {
    borrowed += size;
    if (is_held) unreported.allocated(size);
  }

  spin_lock lock;        // guards all the rest; no driver call is made under it
  bool is_held = false;  // by an open pool
  bool touched = false;
  bool is_interleaved = false;  // the heap has had ranges that lay between its blocks
  driver::stream_id stream = lane::no_stream;  // of an eager lane whose stream has not ended
  CUstream handle = nullptr;                   // only ever compared
  pool_id pool = no_pool;
  std::size_t users = 0;  // live blocks, delayed frees and calls under way
  std::size_t borrowed = 0;
  std::size_t delayed_bytes = 0;
  unreported_usage unreported;
  std::list<delayed_free> delayed;
  stream_cache cache{true, unlimited};
  placement::free_ranges ranges;
  driver::context context;
};

/// Takes over one of a lane's `users`, or none. While it lives, the lane stays with its stream.
class lane_user {
 public:
  explicit lane_user(bound_lane* counted) noexcept : lane_(counted) {}
  lane_user(const lane_user&) = delete;
  lane_user& operator=(const lane_user&) = delete;
  ~lane_user() {
    if (lane_ == nullptr) return;
    const std::lock_guard lock(lane_->lock);
    --lane_->users;
  }

  explicit operator bool() const noexcept { return lane_ != nullptr; }
  bound_lane* operator->() const noexcept { return lane_; }
  bound_lane& operator*() const noexcept { return *lane_; }

 private:
  bound_lane* lane_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
