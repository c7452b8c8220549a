// Follows the CCCL that it is built with: see HOLDFAST_CCCL_INCLUDE_DIR.
#include <holdfast/interop/cccl.hpp>

#include <cuda_fp16.h>

#include <cuda/std/span>

#include <holdfast/interop/cub.hpp>

#include "support/resources.hpp"

namespace holdfast::test {
namespace {

using cuda::mr::device_accessible;
using cuda::mr::host_accessible;

#if CCCL_VERSION < 3001000
template <class R, class... Properties>
concept fits = cuda::mr::async_resource_with<R, Properties...>;
using reference = cuda::mr::async_resource_ref<device_accessible>;

void* take(reference from, cuda::stream_ref s) { return from.allocate_async(mib, 16, s); }
void give(reference to, cuda::stream_ref s, void* block) { to.deallocate_async(block, mib, 16, s); }
void* take(reference from) { return from.allocate(mib, 16); }
void give(reference to, void* block) { to.deallocate(block, mib, 16); }
#else
template <class R, class... Properties>
concept fits = cuda::mr::resource_with<R, Properties...>;
using reference = cuda::mr::resource_ref<device_accessible>;

void* take(reference from, cuda::stream_ref s) { return from.allocate(s, mib, 16); }
void give(reference to, cuda::stream_ref s, void* block) { to.deallocate(s, block, mib, 16); }
void* take(reference from) { return from.allocate_sync(mib, 16); }
void give(reference to, void* block) { to.deallocate_sync(block, mib, 16); }

static_assert(fits<device_arena, device_accessible> && !fits<device_arena, host_accessible>);
static_assert(fits<any_pinned_resource, device_accessible, host_accessible>);
#endif

static_assert(fits<cccl_resource<any_device_resource>, device_accessible>);
static_assert(resource<cccl_resource<any_device_resource>>);

HOLDFAST_SUITE(Cccl, all_resources);

TYPED_TEST(Cccl, AReferenceAllocatesFromTheResourceEagerlyAndInACapture) {
  using wrapped = cccl_resource<TypeParam>;
  static_assert(resource<wrapped> && fits<wrapped, device_accessible>);
  static_assert(fits<wrapped, host_accessible> == host_accessible_resource<TypeParam>);

  const TypeParam source;
  const stream s;
  wrapped held(source);
  void* ordered = take(held, s.get());
  void* ready = take(held);
  EXPECT_EQ(source.stats().used_bytes, 2 * mib);
  give(held, s.get(), ordered);
  give(held, ready);
  {
    const native_graph recorded(s, [&] { give(held, s.get(), take(held, s.get())); });
    EXPECT_EQ(source.stats().graph_bytes, mib);
  }
  EXPECT_TRUE(held == wrapped(source));
  EXPECT_TRUE(drains(source));
}

/// Shows only CCCL's side of a resource.
template <class R, bool Copyable = true>
class theirs : cccl_resource<R> {
  using base = cccl_resource<R>;

 public:
  explicit theirs(const R& source) : base(source) {}
  theirs(const theirs&)
    requires Copyable
  = default;
  theirs& operator=(const theirs&) = default;
  using base::allocate, base::deallocate;
#if CCCL_VERSION < 3001000
  using base::allocate_async, base::deallocate_async;
#else
  using base::allocate_sync, base::deallocate_sync;
#endif
  bool operator==(const theirs& other) const { return this->upstream() == other.upstream(); }
  friend void get_property(const theirs&, device_accessible) noexcept {}
};

using one_of_a_kind = theirs<device_arena, false>;
static_assert(std::is_constructible_v<buffer<int>, stream&, one_of_a_kind&>);
static_assert(!std::is_constructible_v<buffer<int>, stream&, one_of_a_kind>);
static_assert(!std::is_constructible_v<pinned_buffer<int>, stream&, reference>);
static_assert(!std::is_convertible_v<const buffer<int>&, cuda::std::span<int>>);
static_assert(!std::is_convertible_v<buffer<int>, cuda::std::span<int>>);

class CcclTypes : public fixture {
 protected:
  const device_arena gpu;
  const stream s;
};

TEST_F(CcclTypes, ABufferTakesItsResourcesAndStreams) {
  one_of_a_kind only(gpu);
  theirs shared(gpu);
  {
    const buffer<char> copied(cuda::stream_ref(s.get()), theirs(gpu), mib);
    const buffer<char> erased(s, reference(shared), mib);
    buffer<char> referred(s, only, 1);
    referred.fill(3);
    referred.resize(mib);
    s.synchronize();
    EXPECT_TRUE(holds(referred.data(), 1, 3));
    EXPECT_EQ(gpu.stats().used_bytes, 3 * mib);
    EXPECT_TRUE(referred.resource() == any_device_resource(only));
    referred.resource().deallocate_sync(referred.resource().allocate_sync(mib), mib);
  }
  EXPECT_TRUE(drains(gpu));
}

#if CCCL_VERSION >= 3001000
TEST_F(CcclTypes, AReferenceTakesAResourceAsItStands) {
  const auto check = [&](auto source) {
    give(source, s.get(), take(source, s.get()));
    EXPECT_EQ(source.stats().peak_used_bytes, mib);
  };
  check(device_arena());
  check(any_device_resource(device_arena()));
  check(checking(device_arena()));
}
#endif

TEST_F(CcclTypes, ABufferIsASpanAndHoldsPairsOfHalves) {
  buffer<__half2> device(s, gpu, 3);
  pinned_buffer<__half2> host(s, pinned_arena(), 3);
  device.fill(__floats2half2_rn(1, 2));
  const cuda::std::span<__half2> to = host;
  const cuda::std::span<__half2> changeable = device;
  const cuda::std::span<const __half2> from = std::as_const(device);
  EXPECT_EQ(changeable.data(), device.data());
  copy(s, to.data(), from.data(), from.size_bytes());
  s.synchronize();
  EXPECT_EQ(__half2float(host[2].y), 2);
}

using CubScratch = fixture;

TEST_F(CubScratch, IsNeverNullAndPassesOnAFailure) {
  const device_arena gpu;
  const stream s;
  int calls = 0;
  const auto needs_none = [&](void* scratch, std::size_t& bytes) {
    EXPECT_EQ(scratch != nullptr, ++calls == 2);
    bytes = 0;
    return scratch == nullptr ? cudaSuccess : cudaErrorUnknown;
  };
  EXPECT_EQ(with_cub_scratch(s, gpu, needs_none), cudaErrorUnknown);
  EXPECT_EQ(calls, 2);
  EXPECT_TRUE(drains(gpu));
}

}  // namespace
}  // namespace holdfast::test
