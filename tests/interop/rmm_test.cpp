#include <holdfast/interop/rmm.hpp>

#include <algorithm>
#include <cuda/memory_pool>
#include <exception>
#include <optional>
#include <rmm/cuda_stream.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/mr/cuda_async_memory_resource.hpp>
#include <rmm/mr/failure_callback_resource_adaptor.hpp>
#include <rmm/mr/limiting_resource_adaptor.hpp>
#include <rmm/mr/pinned_host_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>
#include <type_traits>
#include <vector>

#include "support/resources.hpp"

namespace holdfast::test {
namespace {

static_assert(std::is_constructible_v<rmm::host_device_async_resource_ref, pinned_arena&>);
static_assert(!std::is_constructible_v<rmm::host_async_resource_ref, device_arena&>);
static_assert(!std::is_constructible_v<buffer<int>, rmm::cuda_stream, device_arena>);
static_assert(
    std::is_constructible_v<pinned_buffer<int>, stream&, rmm::mr::pinned_host_memory_resource>);
static_assert(!std::is_constructible_v<pinned_buffer<int>, stream&, rmm::mr::pool_memory_resource>);

using erased_resource = cuda::mr::any_resource<cuda::mr::device_accessible>;

class Rmm : public fixture {
 protected:
  const device_arena gpu;
  const stream owned;
  const cuda::stream_ref s{owned.get()};
};

TEST_F(Rmm, ItsErasedResourceHoldsAnArena) {
  erased_resource erased = gpu;
  rmm::device_async_resource_ref reference = erased;
  void* block = reference.allocate(s, mib, default_alignment);
  EXPECT_EQ(gpu.stats().used_bytes, mib);
  reference.deallocate(s, block, mib, default_alignment);
  EXPECT_TRUE(drains(gpu));
}

TEST_F(Rmm, ItsCallbackSpillsAndItsExceptionIsThrown) {
  const device_arena small({.limit = 8 * mib});
  for (const erased_resource& upstream :
       {erased_resource(small), erased_resource(any_device_resource(small)),
        erased_resource(checking(small)), erased_resource(cccl_resource(small))}) {
    buffer<char> spillable(s, small, 6 * mib);
    const auto spill = [&](std::size_t, void*) { return !std::exchange(spillable, {}).empty(); };
    rmm::mr::failure_callback_resource_adaptor<> spilling(upstream, spill, nullptr);
    spilling.deallocate(s, spilling.allocate(s, 6 * mib, 256), 6 * mib, 256);
    EXPECT_TRUE(spillable.empty());
    try {
      (void)spilling.allocate(s, 10 * mib, 256);
      ADD_FAILURE();
    } catch (const rmm::out_of_memory& failure) {
      EXPECT_THROW(std::rethrow_if_nested(failure), out_of_memory);
    }
  }
  EXPECT_THROW((void)small.allocate(s, 10 * mib), out_of_memory);
  EXPECT_THROW(buffer<char>(s, small, 10 * mib), out_of_memory);
}

TEST_F(Rmm, ItsAdaptorsStackBetweenABufferAndAnArena) {
  rmm::mr::statistics_resource_adaptor counted(rmm::mr::limiting_resource_adaptor(gpu, 3 * mib));
  {
    buffer<char> data(s, counted, mib);
    data.resize(2 * mib);
    EXPECT_THROW(data.resize(3 * mib), rmm::out_of_memory);
    EXPECT_EQ(counted.get_bytes_counter().value, 2 * mib);
    EXPECT_EQ(gpu.stats().used_bytes, 2 * mib);
  }
  EXPECT_TRUE(drains(gpu));
}

/// Tells which device was current when it was last called.
struct device_witness {
  void* allocate(cuda::stream_ref, std::size_t, std::size_t) { return allocate_sync(0, 0); }
  void* allocate_sync(std::size_t, std::size_t) { return &(*seen = current_device()); }
  void deallocate(cuda::stream_ref, void*, std::size_t, std::size_t) { allocate_sync(0, 0); }
  void deallocate_sync(void*, std::size_t, std::size_t) {}
  bool operator==(const device_witness&) const = default;
  [[maybe_unused]] friend void get_property(const device_witness&,
                                            cuda::mr::device_accessible) noexcept {}
  [[maybe_unused]] friend void get_property(const device_witness&,
                                            cuda::mr::host_accessible) noexcept {}
  int* seen;
};

TEST_F(Rmm, ABufferCallsItsResourceOnTheDeviceWhereItBegan) {
  if (device_count() < 2) GTEST_SKIP() << "needs two devices";
  int seen = -1;
  {
    const buffer<int> data(s, device_witness{&seen}, 1);
    seen = -1;
    use_device(1);
  }
  EXPECT_EQ(seen, 0);
}

TEST_F(Rmm, TheCpuMayUseAHostBufferOnItsResourcesAtOnce) {
  int seen = 0;
  gate stalled(s);
  stalled.open_after_ms(30);
  const pinned_buffer<int> data(s, device_witness{&seen}, 1);
  EXPECT_TRUE(stalled.is_open());
}

// RMM's containers call the CUDA runtime, which the simulated driver cannot serve.
TEST_F(Rmm, AVectorAllocatesFromAGivenArena) {
  SKIP_WITHOUT_GPU();
  {
    rmm::device_uvector<char> data(mib, s, gpu);
    fill(s, data.data(), mib, 5);
    data.resize(2 * mib, s);
    EXPECT_EQ(gpu.stats().used_bytes, 2 * mib);
    EXPECT_EQ(data.element(mib - 1, s), 5);
  }
  EXPECT_TRUE(drains(gpu));
}

TEST_F(Rmm, ABufferLivesOnItsStreamsAndResources) {
  SKIP_WITHOUT_GPU();
  const rmm::cuda_stream theirs;
  pinned_buffer<int> seen(theirs, rmm::mr::pinned_host_memory_resource(), 100);
  int value = 0;
  const auto check = [&](auto&& source) {
    buffer<int> data(theirs, source, seen.size());
    data.fill(++value);
    data.copy_to(seen);
    theirs.synchronize();
    EXPECT_EQ(std::ranges::count(seen, value), 100);
  };
  check(rmm::mr::get_current_device_resource_ref());
  check(rmm::mr::cuda_async_memory_resource());
  check(rmm::mr::pool_memory_resource(gpu, 4 * mib));
  check(cuda::device_memory_pool(cuda::device_ref(0)));
  EXPECT_TRUE(drains(gpu));
}

TEST_F(Rmm, TheScopeSetsTheCurrentResourceAndPutsTheOldOneBack) {
  SKIP_WITHOUT_GPU();
  const device_pool inner;
  const rmm_resource_scope outer(gpu);
  std::optional<rmm::device_buffer> survivor;
  {
    const rmm_resource_scope scope(inner);
    survivor.emplace(mib, s);
  }
  const rmm::device_buffer later(2 * mib, s);
  EXPECT_EQ(inner.stats().used_bytes, mib);
  EXPECT_EQ(gpu.stats().used_bytes, 2 * mib);
  survivor.reset();
  EXPECT_TRUE(drains(inner));
}

TEST_F(Rmm, AGraphKeepsAVectorThatDiedInItsCapture) {
  SKIP_WITHOUT_GPU();
  const rmm_resource_scope scope(gpu);
  rmm::device_uvector<char> result(mib, s);
  const void* block = nullptr;
  native_graph recorded(s, [&] {
    rmm::device_uvector<char> scratch(mib, s);
    block = scratch.data();
    fill(s, scratch.data(), mib, 9);
    copy(s, result.data(), scratch.data(), mib);
  });
  EXPECT_EQ(gpu.stats().graph_bytes, mib);
  EXPECT_TRUE(is_kept(gpu, s, block));
  recorded.launch(s);
  owned.synchronize();
  EXPECT_TRUE(holds(result.data(), mib, 9));
}

}  // namespace
}  // namespace holdfast::test
