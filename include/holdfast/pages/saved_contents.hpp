// A copy of device ranges in pinned host memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <vector>

#include <holdfast/core/stream.hpp>
#include <holdfast/pages/pinned_backing.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// For one thread at a time, with the device's context current. Copies are queued on a stream of
/// its own, so host memory is pinned, and device pages are mapped, while earlier copies run.
class saved_contents {
 public:
  explicit saved_contents(const driver::device& device)
      : device_(device),
        memory_(device, regions_, unlimited, nullptr, {}, false),
        stream_(device.primary()) {}
  saved_contents(const saved_contents&) = delete;
  saved_contents& operator=(const saved_contents&) = delete;

  ~saved_contents() {
    backing& memory = memory_;
    driver::clean_up([&] {
      if (!device_.primary().alive()) return memory.release_what_a_reset_leaves();
      const auto active = device_.activate();
      memory.release_all();
    });
  }

  /// Replaces what it holds by these ranges, which are in address order. False if memory is short.
  bool save(const std::vector<range>& parts) {
    forget();
    std::size_t left = 0;
    for (const range part : parts) left += part.size;
    if (left > memory_.reserved() + host_memory().available()) return false;
    std::size_t next_segment = 0;
    range room{};
    for (range part : parts) {
      while (part.size != 0) {
        if (room.size == 0 && next_segment == segments_.size() && !grow(left)) return false;
        if (room.size == 0) room = segments_[next_segment++];
        const std::size_t size = std::min(part.size, room.size);
        pieces_.push_back({{part.begin, size}, room.begin});
        driver::api().memory_copy(room.begin, part.begin, size, stream_.get());
        part = {part.begin + size, part.size - size};
        room = {room.begin + size, room.size - size};
        left -= size;
      }
    }
    return true;
  }

  /// Copies back what it holds of that range.
  void restore(range run) const {
    auto at = std::partition_point(pieces_.begin(), pieces_.end(), [&](const piece& each) {
      return each.device.end() <= run.begin;
    });
    for (; at != pieces_.end() && at->device.begin < run.end(); ++at) {
      const range part = placement::overlap(at->device, run);
      driver::api().memory_copy(part.begin, at->host + (part.begin - at->device.begin), part.size,
                                stream_.get());
    }
  }

  void wait() const { driver::api().stream_synchronize(stream_.get()); }
  /// It keeps the host memory.
  void forget() noexcept { pieces_.clear(); }

 private:
  struct piece {
    range device;
    address host;
  };

  static constexpr std::size_t largest_segment = 512 << 20;

  bool grow(std::size_t wanted) {
    segments_.reserve(segments_.size() + 1);
    std::unique_lock lock(memory_.mutex);
    const range made = memory_.grow({std::min(wanted, largest_segment)}, {}, {}, lock);
    if (made.size != 0) segments_.push_back(made);
    return made.size != 0;
  }

  const driver::device& device_;
  region_map regions_;
  pinned_backing memory_;
  const stream stream_;
  std::vector<range> segments_;
  std::vector<piece> pieces_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
