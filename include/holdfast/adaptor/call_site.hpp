#pragma once

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// nvcc thinks that `std::source_location::current()` may throw. As a default argument, it would
/// keep a free from being `noexcept`, and so an adaptor from being a resource.
struct call_site {
  const char* file = "";
  int line = 0;

  static constexpr call_site current(const char* in = __builtin_FILE(),
                                     int at = __builtin_LINE()) noexcept {
    return {in, at};
  }
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
