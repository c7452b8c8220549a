// No call harms a capture.
#include <array>
#include <optional>

#include "support/resources.hpp"

namespace holdfast::test {

HOLDFAST_SUITE(CaptureSafety, all_resources);

template <class Resource>
class FirstTouch : public ::testing::Test {};
TYPED_TEST_SUITE(FirstTouch, all_resources, );

constexpr std::array strict_modes{CU_STREAM_CAPTURE_MODE_GLOBAL,
                                  CU_STREAM_CAPTURE_MODE_THREAD_LOCAL};

template <class Resource>
void use_everything_once(stream_ref uncaptured) {
  const CUstreamCaptureMode mode = thread_capture_mode();
  CUcontext context = driver::current_context();
  {
    const Resource plain;
    const Resource resource({.limit = 64 * mib, .initial_size = 2 * mib});
    warm_up(resource, uncaptured);
    resource.deallocate(uncaptured, resource.allocate(uncaptured, 40 * mib), 40 * mib);
    void* const block = resource.allocate_sync(48 * mib);
    EXPECT_THROW((void)resource.allocate(uncaptured, 32 * mib), out_of_memory);
    resource.record_use(uncaptured, block, 48 * mib);
    resource.deallocate_sync(block, 48 * mib);
    resource.grant_access(resource.device());
    EXPECT_TRUE(resource.accessible_from(resource.device()));
    if constexpr (requires { resource.get(); }) {
      resource.set_attribute(pool_attribute::release_threshold, mib);
      EXPECT_EQ(resource.attribute(pool_attribute::release_threshold), mib);
      EXPECT_TRUE(Resource::default_pool().accessible_from(resource.device()));
    }
    EXPECT_TRUE(drains(resource));
    warm_up(resource, uncaptured);  // leaves destruction something to wait for
  }
  EXPECT_EQ(thread_capture_mode(), mode);
  EXPECT_EQ(driver::current_context(), context);
}

TYPED_TEST(CaptureSafety, EveryCallIsLegalOnTheCapturingThreadAndBesideIt) {
  const stream captured;
  const stream idle;
  for (const CUstreamCaptureMode mode : strict_modes) {
    const native_graph graph(
        captured,
        [&] {
          use_everything_once<TypeParam>(idle);
          on_other_thread([&] { use_everything_once<TypeParam>(idle); });
        },
        mode);
    EXPECT_EQ(graph.node_count(), 0U);
  }
}

TYPED_TEST(CaptureSafety, TheLegacyStreamCanBeGivenWhileABlockingStreamCaptures) {
  const TypeParam resource;
  CUstream blocking = nullptr;
  CU(cuStreamCreate(&blocking, CU_STREAM_DEFAULT));
  warm_up(resource, CU_STREAM_LEGACY, mib);
  void* const older = resource.allocate(CU_STREAM_LEGACY, mib);
  gate stall(CU_STREAM_LEGACY);
  fill(CU_STREAM_LEGACY, older, mib, 1);
  const native_graph graph(blocking, [&] {
    resource.deallocate(CU_STREAM_LEGACY, older, mib);
    void* const newer = resource.allocate(CU_STREAM_LEGACY, mib);
    EXPECT_FALSE(overlap(newer, mib, older, mib));
    resource.deallocate(CU_STREAM_LEGACY, newer, mib);
  });
  stall.open();
  CU(cuStreamDestroy(blocking));
  EXPECT_TRUE(drains(resource));
}

// The process's first use of holdfast is inside a capture, whose graph then uses the memory.
template <class Make>
void touch_first_in_a_capture(const Make& make, CUstreamCaptureMode mode, bool by_bystander) {
  constexpr std::uint32_t words = 1024;
  constexpr std::size_t bytes = 4 * words;
  use_device();
  if (!sim::active()) load_kernels();
  CUstream s = nullptr;
  CU(cuStreamCreate(&s, CU_STREAM_NON_BLOCKING));
  std::optional<decltype(make())> resource;
  void* result = nullptr;
  const auto first_touch = [&] {
    resource.emplace(make());
    result = resource->allocate_sync(bytes);
  };
  native_graph graph(
      s,
      [&] {
        const CUstreamCaptureMode before = thread_capture_mode();
        by_bystander ? on_other_thread(first_touch) : first_touch();
        void* const scratch = resource->allocate(s, bytes);
        fill(s, scratch, bytes, 1);
        if (sim::active()) {
          fill(s, scratch, bytes, 3);
          copy(s, result, scratch, bytes);
        } else {
          launch_add(s, scratch, scratch, 0x01010101, words);
          launch_add(s, result, scratch, 0x01010101, words);
        }
        resource->deallocate(s, scratch, bytes);
        EXPECT_EQ(thread_capture_mode(), before);
      },
      mode);
  graph.launch(s);
  synchronize(s);
  EXPECT_TRUE(holds(result, bytes, 3));
  resource->deallocate_sync(result, bytes);
}

template <class Make>
void touch_first_in_each_way(const Make& make) {
  for (const CUstreamCaptureMode mode : strict_modes) {
    for (const bool by_bystander : {false, true}) {
      in_fresh_process([&] { touch_first_in_a_capture(make, mode, by_bystander); });
    }
  }
}

TYPED_TEST(FirstTouch, KernelsUseTheMemory) {
  SKIP_WITHOUT_GPU();
  touch_first_in_each_way([] { return TypeParam(); });
}

TYPED_TEST(FirstTouch, FillsAndCopiesUseTheMemory) {
  SKIP_ON_GPU();
  touch_first_in_each_way([] { return TypeParam(); });
}

TEST(FirstTouchOfADefaultPool, IsInsideACapture) {
  for (const CUstreamCaptureMode mode : strict_modes) {
    in_fresh_process([&] {
      touch_first_in_a_capture([] { return device_pool::default_pool(); }, mode, false);
      touch_first_in_a_capture([] { return managed_pool::default_pool(); }, mode, false);
    });
    in_fresh_process(
        [&] { touch_first_in_a_capture([] { return pinned_pool::default_pool(); }, mode, false); });
  }
}

using NegativeControl = fixture;

TEST_F(NegativeControl, TheBareDriverCallInvalidatesACapture) {
  const device_pool pool;
  const stream s;
  for (const CUstreamCaptureMode mode : strict_modes) {
    CU(cuStreamBeginCapture(s.get(), mode));
    EXPECT_EQ(cuMemPoolTrimTo(pool.get(), 0), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    CUgraph graph = nullptr;
    EXPECT_EQ(cuStreamEndCapture(s.get(), &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  }
}

TEST(NegativeControlWithAKernel, AnUngrantedPinnedPoolFaults) {
  SKIP_WITHOUT_GPU();
  in_fresh_process([] {
    use_device();
    CUmemPoolProps props{};
    props.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    props.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    CUmemoryPool pool = nullptr;
    CUdeviceptr block = 0;
    CU(cuMemPoolCreate(&pool, &props));
    CU(cuMemAllocFromPoolAsync(&block, 256, pool, CU_STREAM_LEGACY));
    launch_add(CU_STREAM_LEGACY, reinterpret_cast<void*>(block), reinterpret_cast<void*>(block), 1,
               1);
    EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
  });
}

}  // namespace holdfast::test
