#include <holdfast/interop/rmm.hpp>

#include <optional>
#include <rmm/device_buffer.hpp>
#include <rmm/device_uvector.hpp>
#include <type_traits>

#include "support/resources.hpp"

namespace holdfast::test {
namespace {

static_assert(std::is_constructible_v<rmm::host_device_async_resource_ref, pinned_arena&>);
static_assert(!std::is_constructible_v<rmm::host_async_resource_ref, device_arena&>);

class Rmm : public fixture {
 protected:
  const device_arena gpu;
  const stream owned;
  const cuda::stream_ref s{owned.get()};
};

TEST_F(Rmm, ItsErasedResourceHoldsAnArena) {
  cuda::mr::any_resource<cuda::mr::device_accessible> erased = gpu;
  rmm::device_async_resource_ref reference = erased;
  void* block = reference.allocate(s, mib, default_alignment);
  EXPECT_EQ(gpu.stats().used_bytes, mib);
  reference.deallocate(s, block, mib, default_alignment);
  EXPECT_TRUE(drains(gpu));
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
