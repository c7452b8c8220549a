#pragma once

#include "support/resources.hpp"

namespace holdfast::test {

/// How many events a context's resources make ahead of need.
inline constexpr std::size_t spare_events = 32;

template <class Resource>
void* temporary(const Resource& resource, stream_ref s, std::size_t bytes) {
  void* const block = resource.allocate(s, bytes);
  fill(s, block, 4, 1);
  resource.deallocate(s, block, bytes);
  return block;
}

}  // namespace holdfast::test
