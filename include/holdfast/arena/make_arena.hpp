// See Note [Compiled].
#pragma once

#include <memory>

#include <holdfast/arena/arena_growth.hpp>
#include <holdfast/arena/arena_pause.hpp>
#include <holdfast/resource/share.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

// NOLINTNEXTLINE(misc-definitions-in-headers): where it is not inline, one file includes this
HOLDFAST_MAKER std::shared_ptr<arena_front> make_arena(memory_kind kind,
                                                       const arena_options& options) {
  return share(std::make_shared<arena_state>(kind, options));
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
