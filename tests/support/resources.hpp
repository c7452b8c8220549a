// The resources that typed suites run on. A resource joins a suite by joining its list.
#pragma once

#include <holdfast/holdfast.hpp>

#include "support/support.hpp"

namespace holdfast::test {

using all_resources = ::testing::Types<device_arena, pinned_arena, managed_arena, device_pool,
                                       pinned_pool, managed_pool>;
using arenas = ::testing::Types<device_arena, pinned_arena, managed_arena>;
using pools = ::testing::Types<device_pool, pinned_pool, managed_pool>;
using device_resources = ::testing::Types<device_arena, device_pool>;
using host_resources = ::testing::Types<pinned_arena, managed_arena, pinned_pool, managed_pool>;

/// Gives a stream enough traffic that an arena caches its frees.
template <class Resource>
void warm_up(const Resource& resource, stream_ref stream, std::size_t bytes = 256) {
  for (int i = 0; i < 100; ++i)
    resource.deallocate(stream, resource.allocate(stream, bytes), bytes);
}

/// Whether a block of `mib` bytes goes to nobody else, on its own stream or any other.
template <class Resource>
bool is_kept(const Resource& resource, stream_ref s, const void* block) {
  bool kept = true;
  std::vector<void*> others(24);
  for (std::size_t i = 0; i < others.size(); ++i) {
    others[i] = i % 2 == 0 ? resource.allocate(s, mib) : resource.allocate_sync(mib);
    kept = kept && !overlap(others[i], mib, block, mib);
  }
  for (void* each : others) resource.deallocate(s, each, mib);
  return kept;
}

/// Whether all memory comes back: nothing in use, and nothing reserved after a trim.
template <class Resource>
::testing::AssertionResult drains(const Resource& resource) {
  if (!eventually([&] { return resource.stats().used_bytes == 0; })) {
    return ::testing::AssertionFailure() << resource.stats().used_bytes << " bytes stay in use";
  }
  resource.trim();
  if (resource.stats().reserved_bytes == 0) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << resource.stats().reserved_bytes << " bytes stay reserved";
}

}  // namespace holdfast::test

/// Declares a typed suite with device 0 current.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define HOLDFAST_SUITE(name, types)                 \
  template <class Resource>                         \
  class name : public ::holdfast::test::fixture {}; \
  TYPED_TEST_SUITE(name, ::holdfast::test::types, )
// NOLINTEND(bugprone-macro-parentheses)
