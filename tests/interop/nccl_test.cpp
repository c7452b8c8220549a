// One rank, which is all that one GPU allows: no transport between GPUs takes part.
#include <nccl.h>

#include <algorithm>
#include <memory>

#include "support/resources.hpp"

namespace holdfast::test {
namespace {

class Nccl : public fixture, public ::testing::WithParamInterface<arena_backing> {};

TEST_P(Nccl, ReducesRegisteredArenaMemoryEagerlyAndInAGraph) {
  SKIP_WITHOUT_GPU();
  constexpr std::size_t count = mib;
  const device_arena gpu({.backing = GetParam()});
  const stream s;
  buffer<float> sums(s, gpu, count);
  pinned_buffer<float> seen(s, pinned_arena(), count);

  ncclComm_t world = nullptr;
  const int device = gpu.device();
  ASSERT_EQ(ncclCommInitAll(&world, 1, &device), ncclSuccess);
  const std::unique_ptr<ncclComm, decltype(&ncclCommDestroy)> owner(world, ncclCommDestroy);
  void* registration = nullptr;
  ASSERT_EQ(ncclCommRegister(world, sums.data(), sums.size_bytes(), &registration), ncclSuccess);

  // A plain sum over one rank is only a copy. Scaling it makes NCCL launch a kernel.
  float factor = 3;
  ncclRedOp_t tripled{};
  ASSERT_EQ(ncclRedOpCreatePreMulSum(&tripled, &factor, ncclFloat, ncclScalarHostImmediate, world),
            ncclSuccess);
  const auto reduce = [&](float value) {
    buffer<float> parts(s, gpu, count);
    parts.fill(value);
    EXPECT_EQ(ncclAllReduce(parts.data(), sums.data(), count, ncclFloat, tripled, world, s.get()),
              ncclSuccess);
    EXPECT_EQ(gpu.stats().used_bytes, 2 * sums.size_bytes());
    sums.copy_to(seen);
  };
  const auto all_are = [&](float value) {
    s.synchronize();
    return std::ranges::all_of(seen, [&](float each) { return each == value; });
  };

  reduce(1);
  EXPECT_TRUE(all_are(3));
  {
    graph recorded = graph::capture(s, [&] { reduce(2); });
    EXPECT_EQ(gpu.stats().graph_bytes, sums.size_bytes());
    for (int launch = 0; launch < 3; ++launch) {
      sums.fill(0);
      recorded.launch(s);
      EXPECT_TRUE(all_are(6));
    }
  }
  EXPECT_EQ(ncclRedOpDestroy(tripled, world), ncclSuccess);
  EXPECT_EQ(ncclCommDeregister(world, registration), ncclSuccess);
}

INSTANTIATE_TEST_SUITE_P(Backings, Nccl,
                         ::testing::Values(arena_backing::mapped, arena_backing::classic),
                         [](const auto& given) {
                           return given.param == arena_backing::mapped ? "mapped" : "classic";
                         });

}  // namespace
}  // namespace holdfast::test
