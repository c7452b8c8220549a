// When a stream should gather more pinned or managed blocks before it fences them.
#pragma once

#include <algorithm>
#include <cstddef>

#include <holdfast/arena/supply.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Note [Host batches]
/// A pinned or managed block comes back only through an event, which costs as much as several
/// allocations. So a stream that keeps asking gathers a batch before each event. The
/// arena finds room for that while it has less than two batches a stream to spare.
struct host_batches {
  const bool enabled;
  const lanes& streams;
  const backing& memory;
  const usage& used;
  const supply& source;

  bool is_filling(const lane& own, std::size_t size) const noexcept {
    return enabled && own.refills > refills_to_earn_batches &&
           own.cache.unmerged_bytes() + size <= batch_bytes(size);
  }

  bool needs_room(const lane& own, std::size_t size) const noexcept {
    if (!is_filling(own, size) || own.cache.unmerged_bytes() == 0) return false;
    const std::size_t spare =
        std::min(2 * batch_bytes(size) * std::max<std::size_t>(streams.count(), 2), most_spare);
    return memory.room() > spare &&
           (source.shares_zones() || memory.reserved() < used.used() + spare);
  }

  static constexpr std::size_t refills_to_earn_batches = 256;
  static constexpr std::size_t most_spare = 64 << 20;

  static std::size_t batch_bytes(std::size_t size) noexcept {
    return 16 * std::clamp<std::size_t>(size, 32 << 10, 1 << 20);
  }
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
