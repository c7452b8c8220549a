// A picture of an arena's addresses.
#pragma once

#include <cstddef>
#include <cstdint>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

enum class range_state { in_use, cached, pending, held_by_graph, free, unmapped };

/// Neighbours in the same state are one entry, so an entry that is in use may be several blocks.
struct snapshot_entry {
  std::uintptr_t address = 0;
  std::size_t bytes = 0;
  range_state state = range_state::free;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
