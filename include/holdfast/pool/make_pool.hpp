// See Note [Compiled].
#pragma once

#include <memory>

#include <holdfast/pool/pool_state.hpp>
#include <holdfast/resource/share.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

// NOLINTNEXTLINE(misc-definitions-in-headers): where it is not inline, one file includes this
HOLDFAST_MAKER std::shared_ptr<pool_front> make_pool(memory_kind kind, const pool_options& options,
                                                     pool_origin origin, CUmemoryPool given) {
  return share(std::make_shared<pool_state>(kind, options, origin, given));
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
