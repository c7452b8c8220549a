// The attributes of a driver pool, each with its type and whether it can be set.
#pragma once

#include <cuda.h>

#include <cstddef>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::pool_attribute {

enum class access { read, reset, write };

template <CUmemPool_attribute Id, class Value, class Native, access Access>
struct tag {};

inline constexpr tag<CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, std::size_t, cuuint64_t, access::write>
    release_threshold{};
inline constexpr tag<CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, bool, int, access::write>
    reuse_follow_event_dependencies{};
inline constexpr tag<CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, bool, int, access::write>
    reuse_allow_opportunistic{};
inline constexpr tag<CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, bool, int, access::write>
    reuse_allow_internal_dependencies{};
inline constexpr tag<CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, std::size_t, cuuint64_t, access::read>
    reserved_current{};
inline constexpr tag<CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, std::size_t, cuuint64_t, access::reset>
    reserved_high{};
inline constexpr tag<CU_MEMPOOL_ATTR_USED_MEM_CURRENT, std::size_t, cuuint64_t, access::read>
    used_current{};
inline constexpr tag<CU_MEMPOOL_ATTR_USED_MEM_HIGH, std::size_t, cuuint64_t, access::reset>
    used_high{};

}  // namespace holdfast::inline HOLDFAST_RELEASE::pool_attribute
