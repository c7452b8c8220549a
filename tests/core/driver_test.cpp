// Loading, errors, scopes, streams, and the driver behaviour that holdfast relies on.
#include <type_traits>

#include "support/resources.hpp"

namespace holdfast::test {

stream_ref null_stream_of_a_per_thread_file();

static_assert(std::is_convertible_v<CUstream, stream_ref>);
static_assert(std::is_convertible_v<const stream&, stream_ref>);
static_assert(!std::is_constructible_v<stream_ref, int>);
static_assert(!std::is_constructible_v<stream_ref, std::nullptr_t>);

using Driver = fixture;

using Stream = fixture;

TEST_F(Stream, TakesAPriority) {
  SKIP_WITHOUT_GPU();
  int value = 0;
  CU(HARDWARE_ONLY(cuStreamGetPriority)(stream(priority{-1}).get(), &value));
  EXPECT_EQ(value, -1);
}

TEST_F(Driver, ANullStreamMeansWhatItMeansInTheCallersFile) {
#ifndef CUDA_API_PER_THREAD_DEFAULT_STREAM
  EXPECT_EQ(stream_ref(CUstream{}).get(), CU_STREAM_LEGACY);
#endif
  EXPECT_EQ(null_stream_of_a_per_thread_file().get(), CU_STREAM_PER_THREAD);
}

TEST_F(Driver, TheRelaxedScopeRestoresTheExactModeOnExceptionsToo) {
  for (const CUstreamCaptureMode before :
       {CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CU_STREAM_CAPTURE_MODE_RELAXED,
        CU_STREAM_CAPTURE_MODE_GLOBAL}) {
    CUstreamCaptureMode exchanged = before;
    CU(cuThreadExchangeStreamCaptureMode(&exchanged));
    const auto throw_inside = [] {
      const relaxed_capture_scope relaxed;
      EXPECT_EQ(thread_capture_mode(), CU_STREAM_CAPTURE_MODE_RELAXED);
      throw std::domain_error("inside");
    };
    EXPECT_THROW(throw_inside(), std::domain_error);
    EXPECT_EQ(thread_capture_mode(), before);
  }
}

TEST_F(Driver, AnErrorNamesTheOperationTheDeviceAndTheCode) {
  SKIP_ON_GPU();
  sim::fail_named("cuMemPoolCreate", 1, CUDA_ERROR_UNKNOWN);
  EXPECT_TRUE(throws_saying<error>([] { device_pool({.device = 1}); },
                                   "cuMemPoolCreate on device 1 failed with code 999"));
}

TEST(DriverGaps, AreNamed) {
  SKIP_ON_GPU();
  in_fresh_process([] {
    sim::set_driver_version(12040);
    EXPECT_TRUE(throws_saying<error>([] { device_arena(); }, "CUDA 12.6"));
    sim::set_driver_version(12060);
    EXPECT_TRUE(throws_saying<error>([] { managed_pool(); }, "managed pools need CUDA 13"));
    EXPECT_TRUE(pinned_pool().accessible_from(0));
    sim::set_attribute(0, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 0);
    EXPECT_TRUE(throws_saying<error>([] { device_pool(); }, "does not support memory pools"));
  });
}

TEST_F(Driver, TheDeviceWideWaitCoversDestroyedStreamsAndSparesCaptures) {
  const driver::device device(0);
  const stream captured;
  std::optional<stream> dying(std::in_place);
  gate stall(*dying);
  dying.reset();
  const native_graph graph(captured, [&] {
    stall.open_after_ms(50);
    device.primary().wait_for_all_work();
    EXPECT_TRUE(stall.is_open());
  });
}

TEST_F(Driver, TheDeviceWideWaitWorksOnAFullDevice) {
  const driver::device device(0);
  const stream s;
  std::vector<CUdeviceptr> ballast;
  for (std::size_t bytes = 64 * gib; bytes >= 256; bytes /= 2) {
    for (CUdeviceptr block = 0; cuMemAlloc(&block, bytes) == CUDA_SUCCESS;)
      ballast.push_back(block);
  }
  gate stall(s);
  stall.open_after_ms(50);
  EXPECT_NO_THROW(device.primary().wait_for_all_work());
  EXPECT_TRUE(stall.is_open());
  for (const CUdeviceptr block : ballast) CU(cuMemFree(block));
}

TEST_F(Driver, EventsOrderStreams) {
  const stream first;
  const stream second;
  event done;
  gate stall(first);
  done.record(first);
  second.wait(done);
  EXPECT_FALSE(done.ready());
  stall.open_after_ms(20);
  second.synchronize();
  EXPECT_TRUE(done.ready());
  const native_graph graph(first, [&] { EXPECT_THROW(first.synchronize(), error); });
}

}  // namespace holdfast::test
