#pragma once

#include <cstddef>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// What one stream has allocated and freed since it last reported.
struct unreported_usage {
  std::ptrdiff_t net = 0;
  std::ptrdiff_t highest = 0;
  std::ptrdiff_t reported = 0;  // in all

  void allocated(std::size_t bytes) noexcept {
    net += static_cast<std::ptrdiff_t>(bytes);
    highest = net > highest ? net : highest;
  }
  void freed(std::size_t bytes) noexcept { net -= static_cast<std::ptrdiff_t>(bytes); }
  bool exceeds(std::size_t bytes) const noexcept {
    return static_cast<std::size_t>(net < 0 ? -net : net) > bytes;
  }
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
