#include <holdfast/container/any_resource.hpp>

#include <array>
#include <memory>
#include <type_traits>

#include "support/resources.hpp"

namespace holdfast::test {
namespace {

static_assert(std::is_convertible_v<pinned_arena, any_pinned_resource>);
static_assert(!std::is_constructible_v<any_pinned_resource, device_arena>);
static_assert(!std::is_constructible_v<any_pinned_resource, any_device_resource>);
static_assert(!std::is_constructible_v<any_managed_resource, pinned_pool>);
static_assert(std::is_constructible_v<any_device_resource, managed_pool>);
static_assert(!std::is_convertible_v<managed_pool, any_device_resource>);
static_assert(!std::is_constructible_v<any_device_resource, int>);

/// Has only what the concept asks for, and hands out the last alignment that it was given.
template <std::size_t Padding>
struct minimal_resource {
  static constexpr memory_kind kind = memory_kind::device;

  void* allocate(stream_ref, std::size_t, std::size_t alignment) {
    return allocate_sync(0, alignment);
  }
  void* allocate_sync(std::size_t, std::size_t alignment) { return &(*last = alignment); }
  void deallocate(stream_ref, void*, std::size_t, std::size_t alignment) noexcept {
    *last = alignment;
  }
  void deallocate_sync(void*, std::size_t, std::size_t alignment) noexcept { *last = alignment; }
  bool operator==(const minimal_resource&) const = default;

  std::shared_ptr<std::size_t> last = std::make_shared<std::size_t>();
  std::array<char, Padding> padding{};
};

using AnyResource = fixture;

TEST_F(AnyResource, AllocatesFromWhatItHoldsAndKeepsItAlive) {
  const stream s;
  for (const any_device_resource& chosen :
       {any_device_resource(device_arena()), any_device_resource(device_pool()),
        any_device_resource(any_pinned_resource(pinned_arena()))}) {
    void* ordered = chosen.allocate(s, mib, 64 * kib);
    void* ready = chosen.allocate_sync(mib);
    EXPECT_EQ(device_pointer(ordered) % (64 * kib), 0U);
    EXPECT_GE(chosen.stats().used_bytes, 2 * mib);
    EXPECT_EQ(chosen.device(), 0);
    chosen.deallocate(s, ordered, mib, 64 * kib);
    chosen.deallocate_sync(ready, mib);
    EXPECT_TRUE(drains(chosen));
  }
}

TEST_F(AnyResource, IsEqualExactlyIfWhatItHoldsIs) {
  const pinned_arena arena;
  const any_pinned_resource erased = arena;
  EXPECT_TRUE(erased == arena);
  EXPECT_FALSE(erased == pinned_arena());
  EXPECT_TRUE(any_device_resource(erased) == any_device_resource(arena));
  EXPECT_TRUE(*erased.target<pinned_arena>() == arena);
  EXPECT_EQ(erased.target<pinned_pool>(), nullptr);
  const minimal_resource<1> one;
  EXPECT_FALSE(any_device_resource(one) == any_device_resource(minimal_resource<2>{one.last}));
}

template <class R>
void check_copies_and_calls() {
  const R original;
  {
    any_device_resource first = original;
    any_device_resource second = R();
    const any_device_resource& same = first;
    first = same;
    second = first;
    EXPECT_TRUE(second == original);
    EXPECT_EQ(second.allocate(CU_STREAM_LEGACY, 1, 2), original.last.get());
    EXPECT_EQ(*original.last, 2U);
    first.deallocate(CU_STREAM_LEGACY, nullptr, 1, 4);
    EXPECT_EQ(*original.last, 4U);
    first.deallocate_sync(first.allocate_sync(1), 1, 8);
    EXPECT_EQ(*original.last, 8U);
    EXPECT_TRUE(throws_saying<error>([&] { first.stats(); }, "no `stats`"));
  }
  EXPECT_EQ(original.last.use_count(), 1);
}

TEST_F(AnyResource, HoldsSmallAndLargeResourcesOfAUser) {
  static_assert(detail::erased<device_arena>::in_place);
  static_assert(!detail::erased<minimal_resource<100>>::in_place);
  check_copies_and_calls<minimal_resource<1>>();
  check_copies_and_calls<minimal_resource<100>>();
}

struct with_other_results : minimal_resource<1> {
  std::size_t trim(std::size_t keep) { return *last = keep; }
  std::size_t stats() { return *last; }
};

TEST_F(AnyResource, HoldsAResourceWhoseOptionalMembersReturnSomethingElse) {
  const with_other_results original;
  const any_device_resource erased = original;
  erased.trim(5);
  EXPECT_EQ(*original.last, 5U);
  EXPECT_TRUE(throws_saying<error>([&] { erased.stats(); }, "no `stats`"));
}

}  // namespace
}  // namespace holdfast::test
