// The default resources as C's handles. See Note [Nothing is destroyed at exit].
#pragma once

#include <holdfast/container/default_slot.hpp>

#include "resource.hpp"

namespace holdfast::c_api {

using detail::most_devices;

holdfast_resource& default_of(int device);
void replace_default(holdfast_resource& next);

/// The default, which can no longer be replaced: a framework's free names no resource, and may come
/// from any thread at any time.
holdfast_resource& fix_default(int device);

/// See `framework::library`.
void expect_plain_peer_copies() noexcept;
holdfast_resource& default_pinned(int device);

}  // namespace holdfast::c_api
