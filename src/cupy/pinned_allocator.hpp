// CuPy's pinned memory, from the process's pinned arena.
#pragma once

#include "python.hpp"

#include <cstddef>

namespace holdfast::cupy {

/// Finds what the allocator needs of CuPy. It must come before `allocate_pinned`.
void load_pinned_allocator();

/// Returns a `PinnedMemoryPointer`. CuPy keeps one alive until the copies that use it are done.
reference allocate_pinned(std::size_t size);

}  // namespace holdfast::cupy
