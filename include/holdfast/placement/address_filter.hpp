#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include <holdfast/placement/range.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::placement {

/// Stands in front of a locked set of addresses, so that a hot path can rule one out with no lock
/// and no write. Change it under that lock.
class address_filter {
 public:
  /// False is certain.
  bool may_contain(address at) const noexcept {
    return size_.load(std::memory_order_relaxed) != 0 &&
           counts_[bucket(at)].load(std::memory_order_relaxed) != 0;
  }

  void add(address at) noexcept { change(at, 1); }
  void remove(address at) noexcept { change(at, -1); }

 private:
  static std::size_t bucket(address at) noexcept { return hash(at, 12); }

  void change(address at, std::int32_t by) noexcept {
    for (std::atomic<std::int32_t>* count : {&size_, &counts_[bucket(at)]}) {
      count->store(count->load(std::memory_order_relaxed) + by, std::memory_order_relaxed);
    }
  }

  std::atomic<std::int32_t> size_{0};
  std::array<std::atomic<std::int32_t>, 4096> counts_{};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::placement
