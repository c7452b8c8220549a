// See Note [Compiled].
#pragma once

#include <holdfast/pool/pool_state.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

HOLDFAST_SLOW pool_front* make_pool(memory_kind kind, const pool_options& options,
                                    pool_origin origin, CUmemoryPool given) {
  return allocation_loop::make<pool_state>(kind, options, origin, given);
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
