// An arena's free ranges under their lock, with the count of what has been handed out.
#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <map>
#include <mutex>
#include <span>

#include <holdfast/arena/lane.hpp>
#include <holdfast/graph/limbo.hpp>

namespace holdfast::detail {

/// Note [Arena locks]
/// In the order in which they may be taken: the last step's, the backing's, the lane table's, a
/// lane's, the heap's, limbo's. No driver call is made under the last two, and only the first is
/// held while waiting for the device.
class alignas(64) heap {
 public:
  explicit heap(const limbo& waiting) : limbo_(waiting) {}

  /// Holds the lock. A visit from a lane also accounts for what its cache has done since the last
  /// one, which is how the peak is known without a shared counter on the hot path.
  class visit {
   public:
    explicit visit(heap& target, lane* from = nullptr) noexcept : heap_(target), lane_(from) {
      heap_.lock_.lock();
      if (lane_ != nullptr) heap_.account(*lane_, lane_->cache.restart_low_water());
    }
    ~visit() {
      if (lane_ != nullptr) {
        lane_->cache.restart_low_water();
        heap_.account(*lane_, lane_->cache.bytes());
      } else {
        heap_.note_peak(heap_.cached_);
      }
      heap_.lock_.unlock();
    }
    visit(const visit&) = delete;
    visit& operator=(const visit&) = delete;

    placement::free_ranges* operator->() const noexcept { return &heap_.ranges_; }

    /// Passes on the result of a take, having counted it.
    address taken(address block, std::size_t size) const noexcept {
      if (block != nowhere) heap_.handed_out_ += size;
      return block;
    }

    void give(std::span<const range> blocks, placement::owner to) const {
      heap_.ranges_.give(blocks, to);
      for (const range block : blocks) heap_.handed_out_ -= block.size;
    }

    /// For a range of any size, which need not be one block.
    void give(range part, placement::owner to) const {
      add(part, to);
      heap_.handed_out_ -= part.size;
    }

    /// For memory that was not handed out.
    void add(range fresh, placement::owner to = placement::everyone) const {
      heap_.ranges_.give(fresh, std::prev(heap_.regions_.upper_bound(fresh.begin))->second, to);
    }

    /// A region is a stretch of addresses within which blocks may merge.
    void add_region(address begin, placement::zone where) const {
      heap_.ranges_.reserve(1);
      heap_.regions_.emplace(begin, where);
      heap_.ranges_.add_wall(begin);
    }

    void remove_region(address begin) const noexcept {
      heap_.ranges_.remove_wall(begin);
      heap_.regions_.erase(begin);
    }

    /// In use, cached, or in limbo.
    std::size_t handed_out() const noexcept { return heap_.handed_out_; }
    std::size_t peak_used() const noexcept { return heap_.peak_used_; }
    void reset_peak() const noexcept { heap_.peak_used_ = 0; }

   private:
    heap& heap_;
    lane* lane_;
  };

 private:
  void account(lane& from, std::size_t lowest) noexcept {
    cached_ -= from.reported_bytes;
    note_peak(cached_ + lowest);
    from.reported_bytes = from.cache.bytes();
    cached_ += from.reported_bytes;
  }

  void note_peak(std::size_t cached) noexcept {
    const std::size_t idle = cached + limbo_.bytes();
    if (handed_out_ > idle + peak_used_) peak_used_ = handed_out_ - idle;
  }

  spin_lock lock_;
  std::size_t handed_out_ = 0;
  std::size_t cached_ = 0;
  std::size_t peak_used_ = 0;
  const limbo& limbo_;
  placement::free_ranges ranges_;
  std::map<address, placement::zone> regions_;
};

}  // namespace holdfast::detail
