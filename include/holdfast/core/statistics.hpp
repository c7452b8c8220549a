#pragma once

#include <cstddef>
#include <limits>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

inline constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

/// Blocks count with their rounded size. Reserved bytes that are not used, cached or pending are
/// free for any stream.
struct statistics {
  std::size_t used_bytes = 0;      // in live blocks, or kept for graphs
  std::size_t reserved_bytes = 0;  // taken from the driver
  std::size_t peak_used_bytes = 0;
  std::size_t peak_reserved_bytes = 0;
  std::size_t cached_bytes = 0;   // freed, and in a stream's cache
  std::size_t pending_bytes = 0;  // freed, behind work that has not been seen to finish
  std::size_t graph_bytes = 0;    // the part of `used_bytes` that is freed, but kept for graphs
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
