// When an arena grows, and what becomes of its memory at the end.
#include <sys/mman.h>
#include <sys/wait.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include <holdfast/platform/host_memory.hpp>

#include "core/helpers.hpp"

namespace holdfast::test {

class Growth : public fixture {
 protected:
  const stream s;
  const stream other;
};

TEST_F(Growth, PacingGivesUpWhenNothingFinishes) {
  const device_arena arena;
  const gate stall(other);
  for (int i = 0; i < 48; ++i) arena.deallocate(other, arena.allocate(s, 128 * mib), 128 * mib);
  EXPECT_FALSE(stall.is_open());
  EXPECT_EQ(arena.stats().reserved_bytes, 48 * (128 * mib));
}

TEST_F(Growth, BoundBlocksThatASlowStreamUsesArePaced) {
  const device_arena arena;
  for (int i = 0; i < 24; ++i) {
    void* const block = arena.allocate_bound(s, 128 * mib);
    CU(cuLaunchHostFunc(other.get(), [](void*) { usleep(10'000); }, nullptr));
    arena.record_use(other, block, 128 * mib);
    arena.deallocate_bound(block);
  }
  EXPECT_LE(arena.stats().peak_reserved_bytes, gib);
}

TEST_F(Growth, AGrowableBlocksMappingHoldsUpNoOtherCall) {
  SKIP_ON_GPU();
  const device_arena arena;
  void* const plain = arena.allocate(s, kib);
  void* const growing = arena.allocate_growable(other, gib);
  sim::block_named("cuMemCreate");
  std::thread grower([&] { arena.resize_growable(other, growing, mib); });
  EXPECT_TRUE(eventually([] { return sim::blocked_calls() == 1; }));
  auto calls = std::async(std::launch::async, [&] {
    arena.record_use(s, plain, kib);
    return arena.stats();
  });
  EXPECT_EQ(calls.wait_for(std::chrono::seconds(5)), std::future_status::ready);
  sim::unblock();
  grower.join();
}

TEST_F(Growth, FabricHandlesWorkOrAreRefusedByName) {
  EXPECT_THROW(pinned_arena({.fabric_handles = true}), std::invalid_argument);
  EXPECT_THROW(device_arena({.backing = arena_backing::classic, .fabric_handles = true}),
               std::invalid_argument);
  try {
    const device_arena arena({.fabric_handles = true});
    CUmemGenericAllocationHandle page{};
    CU(cuMemRetainAllocationHandle(&page, arena.allocate(s, mib)));
    CUmemFabricHandle exported{};
    EXPECT_EQ(cuMemExportToShareableHandle(&exported, page, CU_MEM_HANDLE_TYPE_FABRIC, 0),
              CUDA_SUCCESS);
    CU(cuMemRelease(page));
  } catch (const error& failure) {
    EXPECT_NE(std::string(failure.what()).find("fabric handles"), std::string::npos)
        << failure.what();
    RecordProperty("refusal", failure.what());
  }
}

TEST_F(Growth, ALoopStopsMovingPages) {
  SKIP_ON_GPU();
  const device_arena arena;
  const auto step = [&] {
    for (const std::size_t bytes : {512 * kib, 8 * mib}) {
      std::vector<void*> blocks(256 * mib / bytes);
      for (void*& each : blocks) each = arena.allocate(s, bytes);
      for (void* each : blocks) arena.deallocate(s, each);
      arena.flush(s);
      synchronize(s);
    }
  };
  const std::uint64_t at_first = sim::calls("cuMemUnmap");
  step();
  EXPECT_GT(sim::calls("cuMemUnmap"), at_first);
  EXPECT_LE(arena.stats().peak_reserved_bytes, 330 * mib);
  step();
  step();
  const std::uint64_t settled = sim::calls("cuMemUnmap");
  for (int i = 0; i < 5; ++i) step();
  EXPECT_EQ(sim::calls("cuMemUnmap"), settled);
}

TEST_F(Growth, AnInitialSizeDoesNotPutSmallBlocksAmongLargeOnes) {
  const device_arena arena({.initial_size = 256 * mib});
  std::vector<void*> large(30);
  for (void*& each : large) {
    each = arena.allocate(s, 8 * mib);
    static_cast<void>(arena.allocate(s, kib));
  }
  for (void* each : large) arena.deallocate(s, each);
  arena.trim();
  EXPECT_EQ(arena.stats().reserved_bytes, 2 * mib);
}

TEST_F(Growth, AThousandArenasFitInTheAddressSpace) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer leaves a program only a small part of the address space";
#endif
  const std::vector<device_arena> all(1000);
  for (const device_arena& each : all)
    ASSERT_NO_THROW(static_cast<void>(each.allocate(s, 66 * mib)));
}

TEST_F(Growth, PagesDoWithoutRdmaWhereTheDriverRefusesIt) {
  SKIP_ON_GPU();
  constexpr auto rdma = CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
  sim::set_attribute(0, rdma, 1);
  const device_arena arena;
  sim::set_attribute(0, rdma, 0);
  sim::fail_named("cuMemCreate", 1, CUDA_ERROR_INVALID_DEVICE);
  EXPECT_NO_THROW(temporary(arena, s, mib));
  EXPECT_STREQ(sim::failed_call(), "cuMemCreate");
}

TEST_F(Growth, PinnedMemoryIsNotRegisteredWhereThatWouldNotLockIt) {
  SKIP_ON_GPU();
  constexpr auto as_on_grace = CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES;
  const std::uint64_t registrations = sim::calls("cuMemHostRegister");
  sim::set_attribute(0, as_on_grace, 1);
  temporary(pinned_arena(), s, mib);
  temporary(pinned_arena({.numa_node = 0}), s, mib);
  sim::set_attribute(0, as_on_grace, 0);
  EXPECT_EQ(sim::calls("cuMemHostRegister"), registrations);
}

TEST_F(Growth, AForkSharesPinnedMemoryOrLeavesItOutButNeverCopiesIt) {
  for (const bool shares : {false, true}) {
    const pinned_arena arena({.shared_with_forks = shares});
    auto* const block = static_cast<char*>(arena.allocate_sync(2 * mib));
    *block = 0;
    const pid_t child = fork();
    if (child == 0) _exit(msync(block, 2 * mib, MS_ASYNC) == 0 ? ++*block : 0);
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(WEXITSTATUS(status), shares ? 1 : 0);
    EXPECT_EQ(*block, shares ? 1 : 0);
  }
}

TEST_F(Growth, ThePinnedCapFollowsEveryControlGroupAndItsUsage) {
  const std::filesystem::path root =
      ::testing::TempDir() + "holdfast_groups_" + std::to_string(getpid());
  const auto write = [&](const std::string& name, const auto& content) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << content << '\n';
  };
  write("proc/meminfo", "MemTotal: 9000000 kB\nMemAvailable: 8000000 kB");
  write("proc/self/cgroup", "0::/job/step");
  write("sys/fs/cgroup/job/step/memory.max", "max");
  write("sys/fs/cgroup/job/memory.max", 160 * mib);
  write("sys/fs/cgroup/job/memory.current", 100 * mib);
  write("sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file " + std::to_string(30 * mib));
  EXPECT_EQ(detail::host_memory(root).total(), 160 * mib);
  EXPECT_EQ(detail::host_memory(root).available(), 80 * mib);

  write("proc/self/cgroup", "5:cpu:/other\n4:memory:/job");
  EXPECT_EQ(detail::host_memory(root).available(), 8'000'000 * kib);
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", 64 * mib);
  write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", 70 * mib);
  EXPECT_EQ(detail::host_memory(root).available(), 0U);
  std::filesystem::remove_all(root);
}

HOLDFAST_SUITE(Ending, all_resources);

TYPED_TEST(Ending, WithLiveBlocksLosesNothing) {
  const stream s;
  const sim::live_objects before = sim::live();
  void* block = nullptr;
  {
    const TypeParam resource;
    for (const std::size_t alignment : {4096U, 256U})
      fill(s, block = resource.allocate(s, kib, alignment), kib, 1);
  }
  EXPECT_TRUE(sim::live() == before);
  unsigned type = 0;
  EXPECT_NE(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, device_pointer(block)),
            CUDA_SUCCESS);
}

TEST(AfterAReset, MappedAndPinnedMemoryIsReturned) {
  in_fresh_process([] {
    void* pinned = nullptr;
    CUdeviceptr mapped = 0;
    {
      const device_arena gpu;
      const pinned_arena host;
      mapped = device_pointer(gpu.allocate_sync(4 * mib));
      pinned = host.allocate_sync(4 * mib);
      CU(cuDevicePrimaryCtxReset(0));
    }
    EXPECT_NE(msync(pinned, 4 * mib, MS_ASYNC), 0);
    use_device();
    unsigned type = 0;
    EXPECT_NE(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, mapped), CUDA_SUCCESS);
    EXPECT_EQ(sim::live().reserved_address_bytes, 0U);
  });
}

}  // namespace holdfast::test
