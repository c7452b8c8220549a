// The default resource of each device, once in a process.
//
// Note [Nothing is destroyed at exit]
// Frees arrive from static destructors, from threads that outlive main and from an interpreter's
// shutdown, in any order with the driver's own end. So no default is ever destroyed, and no global
// in this library has a destructor. The operating system takes the memory back.
#pragma once

#include <cstddef>

#include "resource.hpp"

namespace holdfast::c_api {

inline constexpr std::size_t most_devices = 256;

holdfast_resource& default_of(int device);
void replace_default(holdfast_resource& next);

/// The default, which can no longer be replaced: a framework's free names no resource, and may come
/// from any thread at any time.
holdfast_resource& fix_default(int device);

/// See `framework::library`.
void expect_plain_peer_copies() noexcept;
holdfast_resource& default_pinned(int device);

}  // namespace holdfast::c_api
