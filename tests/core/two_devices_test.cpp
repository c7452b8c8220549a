// A second device, which the simulated driver always has.
#include "support/resources.hpp"

namespace holdfast::test {

template <class Resource>
class TwoDevices : public fixture {
  void SetUp() override {
    if (device_count() < 2) GTEST_SKIP() << "needs two devices";
  }
};
TYPED_TEST_SUITE(TwoDevices, all_resources, );

template <class Resource>
class OnlyDeviceOne : public ::testing::Test {};
TYPED_TEST_SUITE(OnlyDeviceOne, all_resources, );

TYPED_TEST(OnlyDeviceOne, LeavesDeviceZeroWithoutAContext) {
  if (device_count() < 2) GTEST_SKIP() << "needs two devices";
  in_fresh_process([] {
    {
      const TypeParam resource({.device = 1});
      const stream s(1);
      warm_up(resource, s, mib);
      warm_up(resource, CU_STREAM_LEGACY);
      EXPECT_TRUE(drains(resource));
      warm_up(resource, s);
    }
    unsigned flags = 0;
    int active = 1;
    CU(cuDevicePrimaryCtxGetState(0, &flags, &active));
    EXPECT_EQ(active, 0);
    EXPECT_EQ(sim::live(), sim::live_objects{});
  });
}

TYPED_TEST(TwoDevices, AResourceOfDeviceOneWorksWhileDeviceZeroIsCurrent) {
  const stream s(1);
  {
    const TypeParam resource({.device = 1});
    void* const block = resource.allocate(s, mib);
    fill(s, block, mib, 1);
    resource.deallocate(s, block, mib);
    synchronize(s);
    EXPECT_EQ(resource.device(), 1);
  }
  EXPECT_EQ(current_device(), 0);
}

TYPED_TEST(TwoDevices, AGrantCoversOldAndNewMemoryAndItsStreamsAreWaitedFor) {
  const TypeParam resource;
  const stream peer(1);
  void* const old = resource.allocate_sync(mib);
  resource.grant_access({0, 1});
  EXPECT_TRUE(resource.accessible_from(1));
  warm_up(resource, peer, 70 * mib);
  void* const grown = resource.allocate(peer, 70 * mib);
  gate stall(peer);
  fill(peer, old, mib, 1);
  fill(peer, grown, 70 * mib, 1);
  resource.deallocate(peer, old, mib);
  resource.deallocate(peer, grown, 70 * mib);
  stall.open_after_ms(30);
  resource.trim();
  EXPECT_EQ(cuStreamSynchronize(peer.get()), CUDA_SUCCESS);
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(TwoDevices, OtherDevicesHaveAccessOnlyWhenAskedFor) {
  const TypeParam resource;
  EXPECT_THROW(resource.revoke_access(0), std::invalid_argument);
  EXPECT_THROW(resource.grant_access({1, 99}), error);
  if (std::is_same_v<TypeParam, pinned_arena> || std::is_same_v<TypeParam, managed_arena>) {
    EXPECT_TRUE(resource.accessible_from(1));  // the driver opens these to all
    EXPECT_THROW(resource.revoke_access(1), error);
    return;
  }
  if (TypeParam::kind == memory_kind::managed) return;
  EXPECT_FALSE(resource.accessible_from(1));
  resource.grant_access(1);
  resource.revoke_access(1);
  EXPECT_FALSE(resource.accessible_from(1));
}

TYPED_TEST(TwoDevices, AFreeInAFailedCaptureWaitsForTheStreamsOwnDevice) {
  const TypeParam resource;
  const stream peer(1);
  void* const block = resource.allocate_sync(mib);
  gate stall(peer);
  CU(cuStreamBeginCapture(peer.get(), CU_STREAM_CAPTURE_MODE_RELAXED));
  EXPECT_NE(cuStreamQuery(peer.get()), CUDA_SUCCESS);
  resource.deallocate(peer, block, mib);
  CUgraph none = nullptr;
  EXPECT_NE(cuStreamEndCapture(peer.get(), &none), CUDA_SUCCESS);
  stall.open_after_ms(30);
  resource.trim();
  EXPECT_TRUE(stall.is_open());
}

}  // namespace holdfast::test
