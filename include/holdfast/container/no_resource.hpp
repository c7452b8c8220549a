#pragma once

#include <cstddef>
#include <stdexcept>

#include <holdfast/core/resource.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// What a default-constructed buffer holds, so that no other buffer has to check for it.
template <memory_kind Kind>
struct no_resource {
  static constexpr memory_kind kind = Kind;

  static void* allocate(stream_ref, std::size_t, std::size_t) { return allocate_sync(0, 0); }
  static void* allocate_sync(std::size_t, std::size_t) {
    throw std::logic_error("holdfast: this buffer has no resource; assign one that has");
  }
  static void deallocate(stream_ref, void*, std::size_t, std::size_t) noexcept {}
  static void deallocate_sync(void*, std::size_t, std::size_t) noexcept {}
  static void record_use(stream_ref, const void*, std::size_t) {}
  static void attach(const auto& /*owner*/, const void*, std::size_t) {}
  bool operator==(const no_resource&) const = default;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
