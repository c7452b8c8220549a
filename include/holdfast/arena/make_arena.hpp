// See Note [Compiled].
#pragma once

#include <holdfast/arena/arena_growth.hpp>
#include <holdfast/arena/arena_pause.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

HOLDFAST_SLOW arena_front* make_arena(memory_kind kind, const arena_options& options) {
  return allocation_loop::make<arena_state>(kind, options);
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
