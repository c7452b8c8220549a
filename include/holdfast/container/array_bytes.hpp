#pragma once

#include <cstddef>

#include <holdfast/core/resource.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

template <class T>
inline constexpr std::size_t array_alignment = alignof(T) > default_alignment ? alignof(T)
                                                                              : default_alignment;

/// The size of `count` elements. One that overflows is more memory than there is.
template <class T>
std::size_t array_bytes(std::size_t count) {
  if (count > unlimited / sizeof(T)) throw out_of_memory({.requested_bytes = unlimited});
  return count * sizeof(T);
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
