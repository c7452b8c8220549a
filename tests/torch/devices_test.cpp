// Streams and devices: who may have a freed block, and who can reach a live one.
#include <cstdlib>

#include "helpers.hpp"

namespace holdfast::test {
namespace {

void write_from(DeviceIndex writer, const DataPtr& block, std::uint8_t value) {
  const CUDAGuard guard(writer);
  fill(legacy_stream(), block.get(), mib, value);
  CU(cuCtxSynchronize());
}

void expect_copies_both_ways(bool has_peer_access) {
  const std::array blocks{allocate_on(0, mib), allocate_on(1, mib)};
  for (const DeviceIndex from : {DeviceIndex{0}, DeviceIndex{1}}) {
    const DataPtr& source = from == 0 ? blocks[0] : blocks[1];
    const DataPtr& target = from == 0 ? blocks[1] : blocks[0];
    const auto value = static_cast<std::uint8_t>(7 + from);
    write_from(from, source, value);
    const CUDAGuard guard(from);
    ASSERT_EQ(caching::get()->memcpyAsync(target.get(), 1 - from, source.get(), from, mib, nullptr,
                                          has_peer_access),
              cudaSuccess);
    EXPECT_TRUE(holds(target.get(), mib, value));
  }
}

/// Device 1's default stream has the same handle as device 0's, but is another stream.
void expect_wait_for_other_default_stream(DeviceIndex recording, DeviceIndex freeing) {
  DataPtr block = allocate_on(0, mib);
  const void* const begin = block.get();
  c10::cuda::set_device(1);
  gate other_device(legacy_stream());
  c10::cuda::set_device(recording);
  caching::recordStream(block, c10::cuda::getDefaultCUDAStream(1));
  c10::cuda::set_device(freeing);
  block.clear();
  EXPECT_EQ(c10::cuda::current_device(), freeing);

  c10::cuda::set_device(0);
  EXPECT_FALSE(is_reused(begin, mib));
  EXPECT_EQ(allocated(), 0U);
  EXPECT_EQ(active(), mib);
  other_device.open();
  caching::emptyCache();
  EXPECT_EQ(active(), 0U);
  EXPECT_EQ(reserved(), 0U);
}

void expect_waits_with_any_device_current() {
  for (const int recording : {0, 1}) {
    for (const int freeing : {0, 1}) {
      SCOPED_TRACE(testing::Message() << "recorded on " << recording << ", freed on " << freeing);
      expect_wait_for_other_default_stream(static_cast<DeviceIndex>(recording),
                                           static_cast<DeviceIndex>(freeing));
    }
  }
}

TORCH_TEST(a_freed_block_goes_only_to_its_own_stream) {
  install();
  const CUDAStream own = side_stream();
  const void* const begin = allocate_on(own, mib).get();
  CU(cuCtxSynchronize());
  EXPECT_FALSE(is_reused(begin, mib));
  EXPECT_EQ(allocate_on(own, mib).get(), begin);
}

TORCH_TEST(one_device_needs_no_current_context) {
  setenv("HOLDFAST_SIM_DEVICES", "1", 1);
  install();
  on_other_thread([] {
    const DataPtr block = allocate(100);
    EXPECT_EQ(block.device(), c10::Device(c10::kCUDA, 0));
    EXPECT_EQ(allocated(), 512U);
  });
  on_other_thread([] { EXPECT_NE(allocate(100).get(), nullptr); });
  EXPECT_EQ(allocated(), 0U);
}

// Programs make a tensor to get a context for calls to the driver.
TORCH_TEST(the_first_block_makes_a_context_current) {
  install();
  const DataPtr block = allocate(1);
  CUcontext context = nullptr;
  CU(cuCtxGetCurrent(&context));
  EXPECT_NE(context, nullptr);
}

TORCH_TEST(each_device_has_its_own_blocks_and_figures) {
  install();
  const std::array blocks{allocate_on(0, mib), allocate_on(1, 3 * mib)};
  for (std::size_t device = 0; device < blocks.size(); ++device) {
    int owner = -1;
    CU(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                             device_pointer(blocks[device].get())));
    EXPECT_EQ(owner, device);
    EXPECT_EQ(blocks[device].device().index(), device);
  }
  EXPECT_EQ(allocated(0), mib);
  EXPECT_EQ(allocated(1), 3 * mib);
}

TORCH_TEST(an_unused_device_gets_no_context) {
  install();
  c10::cuda::set_device(1);
  allocate(mib);
  EXPECT_FALSE(caching::snapshot().segments.empty());
  EXPECT_EQ(reserved(0), 0U);
  caching::resetPeakStats(0);
  caching::emptyCache();
  EXPECT_EQ(reserved(1), 0U);
  EXPECT_FALSE(has_context(0));
}

TORCH_TEST(devices_write_to_one_another_with_no_call) {
  install();
  const DataPtr early = allocate_on(0, mib);
  const DataPtr other = allocate_on(1, mib);
  const DataPtr late = allocate_on(0, 256 * mib);
  write_from(1, early, 1);
  write_from(0, other, 2);
  write_from(1, late, 3);
  EXPECT_TRUE(holds(early.get(), mib, 1));
  EXPECT_TRUE(holds(other.get(), mib, 2));
  EXPECT_TRUE(holds(late.get(), mib, 3));
}

TORCH_TEST(a_device_with_no_blocks_gets_access_by_asking) {
  install();
  const DataPtr block = allocate_on(0, mib);
  caching::enablePeerAccess(1, 0);
  write_from(1, block, 5);
  EXPECT_TRUE(holds(block.get(), mib, 5));
}

TORCH_TEST(copies_cross_devices_with_peer_access) {
  install();
  expect_copies_both_ways(true);
}

TORCH_TEST(copies_cross_devices_without_peer_access) {
  sim::set_peer_access(false);
  install();
  expect_copies_both_ways(false);
}

TORCH_TEST(a_free_waits_for_the_other_device_with_peer_access) {
  install();
  expect_waits_with_any_device_current();
}

TORCH_TEST(a_free_waits_for_the_other_device_without_peer_access) {
  sim::set_peer_access(false);
  install();
  expect_waits_with_any_device_current();
}

TORCH_TEST(a_block_returns_to_its_device_whichever_is_current) {
  install();
  const std::array<std::function<void(DataPtr&)>, 2> ways_to_free{
      [](DataPtr& block) {
        const CUDAGuard guard(static_cast<DeviceIndex>(1 - block.device().index()));
        block.clear();
      },
      [](DataPtr& block) { on_other_thread([&] { block.clear(); }); }};
  for (const auto& free : ways_to_free) {
    for (const DeviceIndex device : {DeviceIndex{0}, DeviceIndex{1}}) {
      DataPtr block = allocate_on(device, mib);
      const void* const begin = block.get();
      free(block);
      EXPECT_EQ(active(device), 0U);
      EXPECT_NE(allocate_on(static_cast<DeviceIndex>(1 - device), mib).get(), begin);
      EXPECT_EQ(allocate_on(device, mib).get(), begin);
    }
  }
}

TORCH_TEST(the_fraction_limits_one_device_and_it_recovers) {
  sim::set_device_memory(0, gib);
  install();
  caching::setMemoryFraction(0.25, 0);
  EXPECT_EQ(caching::getMemoryFraction(0), 0.25);
  int observed = 0;
  caching::attachOutOfMemoryObserver([&](auto...) { ++observed; });
  DataPtr held = allocate_on(side_stream(), 200 * mib);
  EXPECT_TRUE(throws_saying<c10::OutOfMemoryError>([] { allocate(100 * mib); },
                                                   "CUDA out of memory. Tried to allocate 100"));
  EXPECT_EQ(observed, 1);
  EXPECT_EQ(stats().num_ooms, 1);
  EXPECT_NE(allocate_on(1, 500 * mib).get(), nullptr);
  held.clear();
  EXPECT_NE(allocate(100 * mib).get(), nullptr);
}

}  // namespace
}  // namespace holdfast::test
