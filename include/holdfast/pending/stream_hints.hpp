#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include <holdfast/core/stream_ref.hpp>
#include <holdfast/placement/range.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// A set of handles that a hot path can test with one load. One may push another out.
class stream_hints {
 public:
  bool contains(stream_ref stream) const noexcept {
    return slots_[index_of(stream)].load(std::memory_order_relaxed) == stream.get();
  }
  void add(stream_ref stream) noexcept { slots_[index_of(stream)] = stream.get(); }
  void remove(stream_ref stream) noexcept {
    if (contains(stream)) slots_[index_of(stream)] = nullptr;
  }

 private:
  static std::size_t index_of(stream_ref stream) noexcept {
    return placement::hash(reinterpret_cast<std::uintptr_t>(stream.get()), 4);
  }

  std::array<std::atomic<CUstream>, 16> slots_{};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
