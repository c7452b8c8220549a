// What only the arenas have, away from their limits.
#include <map>

#include "support/resources.hpp"

namespace holdfast::test {

HOLDFAST_SUITE(Arena, arenas);
using DeviceArena = fixture;

TYPED_TEST(Arena, ManyShortLivedStreamsLeaveEverythingBounded) {
  const TypeParam arena;
  const std::size_t events = sim::live().events;
  for (int i = 0; i < 100'000; ++i) {
    const stream s(driver::context::of(CU_STREAM_LEGACY));
    arena.deallocate(s, arena.allocate(s, 16 * kib), 16 * kib);
    if (i % 1000 == 0) warm_up(arena, s, 16 * kib);
  }
  EXPECT_LE(arena.stats().reserved_bytes, 128 * mib);
  EXPECT_LE(sim::live().events - events, 1024U);
  EXPECT_TRUE(drains(arena));
}

TYPED_TEST(Arena, ManyShortLivedThreadsLeaveEverythingBounded) {
  const TypeParam arena;
  for (int i = 0; i < 2000; ++i) {
    on_other_thread([&] {
      arena.deallocate(CU_STREAM_PER_THREAD, arena.allocate(CU_STREAM_PER_THREAD, mib), mib);
    });
  }
  EXPECT_LE(arena.stats().reserved_bytes, 16 * mib);
}

TYPED_TEST(Arena, DeadStreamsStrandNoMoreThanTheAllowance) {
  const TypeParam arena({.limit = 256 * mib});
  for (int i = 0; i < 400; ++i) warm_up(arena, stream(), mib);
  EXPECT_LE(arena.stats().reserved_bytes, 32 * mib);
}

TYPED_TEST(Arena, AConsumerThatIsNeverIdleStillHandsMemoryBack) {
  const TypeParam arena({.limit = 512 * mib});
  const stream producer;
  const stream consumer;
  auto behind = std::make_unique<gate>(consumer);
  event caught_up;
  for (int round = 0; round < 100; ++round) {
    arena.deallocate(consumer, arena.allocate(producer, 20 * mib), 20 * mib);
    caught_up.record(consumer);
    auto next = std::make_unique<gate>(consumer);
    arena.deallocate(consumer, arena.allocate(producer, 20 * mib), 20 * mib);
    behind = std::move(next);
    caught_up.synchronize();
  }
  EXPECT_LE(arena.stats().peak_reserved_bytes, 200 * mib);
}

TYPED_TEST(Arena, FlushLetsOthersHaveAStreamsCache) {
  const TypeParam arena;
  const stream s;
  warm_up(arena, s);
  EXPECT_GT(arena.stats().cached_bytes, 0U);
  arena.flush(s);
  EXPECT_EQ(arena.stats().cached_bytes, 0U);
}

TYPED_TEST(Arena, ASnapshotsSumsEqualTheStatistics) {
  const TypeParam arena;
  const stream s;
  const stream other;
  warm_up(arena, s);
  arena.deallocate_sync(arena.allocate_sync(20 * mib), 20 * mib);
  void* const live = arena.allocate(s, 3 * mib);
  const graph kept = graph::capture(s, [&] { arena.deallocate(s, arena.allocate(s, mib), mib); });
  arena.deallocate(other, arena.allocate(other, 2 * mib), 2 * mib);
  std::map<range_state, std::size_t> sums;
  std::uintptr_t end = 0;
  for (const snapshot_entry& entry : arena.snapshot()) {
    EXPECT_GE(entry.address, end);
    end = entry.address + entry.bytes;
    sums[entry.state] += entry.bytes;
  }
  const statistics stats = arena.stats();
  EXPECT_EQ(sums[range_state::in_use], 3 * mib);
  EXPECT_EQ(sums[range_state::held_by_graph], mib);
  EXPECT_EQ(stats.graph_bytes, mib);
  EXPECT_EQ(stats.used_bytes, 4 * mib);
  EXPECT_TRUE(stats.cached_bytes > 0 && stats.pending_bytes > 0);
  EXPECT_EQ(sums[range_state::cached], stats.cached_bytes);
  EXPECT_EQ(sums[range_state::pending], stats.pending_bytes);
  EXPECT_EQ(sums[range_state::free],
            stats.reserved_bytes - stats.used_bytes - stats.cached_bytes - stats.pending_bytes);
  arena.deallocate(s, live, 3 * mib);
}

TEST_F(DeviceArena, AStreamReusesItsOwnFreesWithoutWaitingOrFencing) {
  const device_arena arena;
  const stream s;
  const gate stall(s);
  for (const std::size_t bytes : {4 * kib, 64 * mib}) {
    warm_up(arena, s, bytes);
    const std::uint64_t calls = sim::calls();
    warm_up(arena, s, bytes);
    EXPECT_EQ(sim::calls() - calls, sim::active() ? 200U : 0U);
  }
  EXPECT_EQ(arena.stats().peak_reserved_bytes, 66 * mib);
}

TEST_F(DeviceArena, AGreenContextsStreamIsLikeAnyOther) {
  SKIP_WITHOUT_GPU();
  CUdevResource multiprocessors{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  CUstream s = nullptr;
  CU(HARDWARE_ONLY(cuDeviceGetDevResource)(0, &multiprocessors, CU_DEV_RESOURCE_TYPE_SM));
  CU(HARDWARE_ONLY(cuDevResourceGenerateDesc)(&description, &multiprocessors, 1));
  CU(HARDWARE_ONLY(cuGreenCtxCreate)(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
  CU(HARDWARE_ONLY(cuGreenCtxStreamCreate)(&s, green, CU_STREAM_NON_BLOCKING, 0));
  const device_arena arena;
  graph::capture(s, [&] { buffer<char>(s, arena, kib).fill(1); }).launch(s);
  buffer<char>(s, arena, kib).record_use(stream());
  warm_up(arena, s);
  EXPECT_GT(arena.stats().cached_bytes, 0U);
  {
    gate stall(s);
    buffer<char>(s, arena, 4 * kib).fill(1);
    stall.open_after_ms(30);
    arena.trim();
    EXPECT_TRUE(stall.is_open());
  }
  warm_up(arena, s, mib);
  CU(cuStreamDestroy(s));
  CU(HARDWARE_ONLY(cuGreenCtxDestroy)(green));
  EXPECT_TRUE(drains(arena));
}

TEST_F(DeviceArena, ReservedBytesAreWhatTheDeviceLoses) {
  const driver::device device(0);
  const device_arena arena;
  const std::size_t before = device.free_memory();
  void* const block = arena.allocate_sync(3 * gib + 1);
  const auto lost = static_cast<double>(before - device.free_memory());
  EXPECT_EQ(arena.stats().reserved_bytes, 3 * gib + 2 * mib);
  EXPECT_NEAR(lost, 3 * gib + 2 * mib, 16 * mib);
  arena.deallocate_sync(block, 3 * gib + 1);
  arena.trim();
  EXPECT_NEAR(static_cast<double>(device.free_memory()), static_cast<double>(before), 16 * mib);
}

TEST_F(DeviceArena, AfterAPeakTrimKeepsOnlyThePagesInUse) {
  const device_arena arena;
  const stream s;
  std::vector<void*> blocks(512);
  for (void*& block : blocks) block = arena.allocate(s, 2 * mib);
  fill(s, blocks[300], 2 * mib, 9);
  for (void* block : blocks) {
    if (block != blocks[300]) arena.deallocate(s, block, 2 * mib);
  }
  arena.trim();
  EXPECT_LE(arena.stats().reserved_bytes, 4 * mib);
  EXPECT_TRUE(holds(blocks[300], 2 * mib, 9));
  arena.deallocate(s, blocks[300], 2 * mib);
}

TEST_F(DeviceArena, AThousandSmallArenasFitInTheAddressSpace) {
  const std::size_t before = sim::live().reserved_address_bytes;
  const std::vector<device_arena> many(1000);
  for (const device_arena& arena : many) arena.deallocate_sync(arena.allocate_sync(mib), mib);
  EXPECT_LE(sim::live().reserved_address_bytes - before, 4096 * gib);
  EXPECT_EQ(many.back().stats().reserved_bytes, 2 * mib);
}

TEST_F(DeviceArena, ClassicBackingGivesMemoryThatLegacyIpcAccepts) {
  for (const arena_backing backing : {arena_backing::classic, arena_backing::mapped}) {
    const device_arena arena({.backing = backing});
    void* const block = arena.allocate_sync(mib);
    CUipcMemHandle handle;
    EXPECT_EQ(cuIpcGetMemHandle(&handle, device_pointer(block)) == CUDA_SUCCESS,
              backing == arena_backing::classic);
    arena.deallocate_sync(block, mib);
    EXPECT_TRUE(drains(arena));
  }
}

TEST_F(DeviceArena, UsesClassicBackingWhereTheDeviceCannotMapPages) {
  SKIP_ON_GPU();
  in_fresh_process([] {
    sim::set_attribute(0, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 0);
    const device_arena arena;
    warm_up(arena, stream(), mib);
    EXPECT_EQ(sim::calls("cuMemCreate"), 0U);
    arena.grant_access(1);
    EXPECT_TRUE(arena.accessible_from(1));
    EXPECT_TRUE(throws_saying<error>([] { device_arena({.backing = arena_backing::mapped}); },
                                     "does not support mapping pages"));
  });
}

using PinnedArena = fixture;

TEST_F(PinnedArena, PinsAboutWhatIsAskedFor) {
  const pinned_arena arena({.numa_node = 0});
  const std::size_t bytes = (sim::active() ? 128 * mib : gib) + 1;
  void* const block = arena.allocate_sync(bytes);
  EXPECT_LE(arena.stats().reserved_bytes, bytes + 2 * mib);
  const stream s;
  fill(s, block, bytes, 1);
  synchronize(s);
  EXPECT_EQ(static_cast<const char*>(block)[bytes - 1], 1);
  arena.deallocate_sync(block, bytes);
}

TEST_F(PinnedArena, RefusesOptionsThatCannotApply) {
  EXPECT_THROW(pinned_arena({.numa_node = 999}), std::invalid_argument);
  EXPECT_THROW(pinned_arena({.backing = arena_backing::mapped}), std::invalid_argument);
  EXPECT_THROW(pinned_arena({.prefetch = true}), std::invalid_argument);
}

TEST_F(PinnedArena, WorksWhereHostMemoryCannotBeRegistered) {
  SKIP_ON_GPU();
  in_fresh_process([] {
    sim::set_attribute(0, CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, 0);
    const pinned_arena arena;
    warm_up(arena, stream(), mib);
    EXPECT_TRUE(drains(arena));
  });
}

TEST_F(PinnedArena, WorksWhereTheSystemForbidsRegistration) {
  SKIP_ON_GPU();
  const pinned_arena arena;
  sim::fail_named("cuMemHostRegister", 1, CUDA_ERROR_NOT_PERMITTED);
  void* const block = arena.allocate_sync(2 * mib, 2 * mib);
  EXPECT_EQ(device_pointer(block) % (2 * mib), 0U);
  arena.deallocate_sync(block, 2 * mib);
  EXPECT_TRUE(drains(arena));
}

TEST_F(PinnedArena, ABusyStreamSharesAnEventAmongManyBlocksAtABoundedCost) {
  for (const std::size_t bytes : {256 * kib, mib}) {
    const pinned_arena arena;
    const stream s;
    const auto pairs = [&](int count) {
      for (int i = 0; i < count; ++i) {
        arena.deallocate(s, arena.allocate(s, bytes), bytes);
        synchronize(s);
      }
    };
    pairs(200);
    EXPECT_LE(arena.stats().reserved_bytes, 8 * mib);
    pairs(1000);
    const std::uint64_t events = sim::calls("cuEventRecord");
    pairs(1000);
    EXPECT_LE(sim::calls("cuEventRecord") - events, 100U);
    EXPECT_LE(arena.stats().reserved_bytes, 34 * bytes);
  }
}

TEST_F(PinnedArena, BatchesDoNotHideWhatOtherStreamsHaveFreed) {
  const pinned_arena arena({.limit = gib});
  const stream s;
  const stream consumer;
  for (int i = 0; i < 3000; ++i) {
    arena.deallocate(i % 2 == 0 ? s : consumer, arena.allocate(s, mib), mib);
    CU(cuCtxSynchronize());
    arena.flush(consumer);
  }
  EXPECT_LE(arena.stats().reserved_bytes, 80 * mib);
}

TYPED_TEST(Arena, RefusesABlockThatItNoLongerHas) {
  const TypeParam arena;
  void* const block = arena.allocate_sync(mib);
  arena.deallocate_sync(block, mib);
  arena.trim();
  arena.deallocate_sync(block, mib);
  EXPECT_EQ(take_diagnostics().size(), 1U);
}

}  // namespace holdfast::test
