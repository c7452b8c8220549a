// Resources for code that is given none. They last as long as the process, and are the same ones
// that libholdfast, PyTorch and CuPy use.
#pragma once

#include <optional>
#include <utility>

#include <holdfast/arena/arena.hpp>
#include <holdfast/container/default_slot.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {
namespace detail {

inline auto& default_entry(int device, arena_backing (*choose_backing)(int)) {
  return default_slot_of(device).get(
      [&] { return device_arena({.device = device, .backing = choose_backing(device)}); });
}

// A data loader's forked workers may read what was pinned before, as with the driver's own memory.
inline auto& default_pinned_entry(std::optional<int> device) {
  return pinned_default.get(
      [&] { return pinned_arena({.device = device, .shared_with_forks = true}); });
}

}  // namespace detail

/// A `device_arena` that is made at first use, unless another resource has been set.
inline const any_device_resource& default_resource(int device = current_device()) {
  return detail::default_entry(device, [](int) { return arena_backing::automatic; }).resource;
}

/// Makes `source` the default of its device, and trims the one before. Throws `error` if that one
/// has live blocks, or serves PyTorch or CuPy.
template <detail::erasable<memory_kind::device> R>
void set_default_resource(R&& source) {
  const any_device_resource next(std::forward<R>(source));
  detail::default_slot_of(next.device()).replace(next);
}

/// One `pinned_arena` for all devices.
inline const any_pinned_resource& default_pinned_resource() {
  return detail::default_pinned_entry(std::nullopt).resource;
}

}  // namespace holdfast::inline HOLDFAST_RELEASE
