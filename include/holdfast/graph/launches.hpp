#pragma once

#include <holdfast/core/fence.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// A graph's launches, in a form that can be passed on without allocating.
struct launches {
  fence last{};                   // they run in turn, so this covers them all
  driver::context unfenced_in{};  // set if some are known only to have been made

  bool empty() const noexcept { return !last && !unfenced_in; }
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
