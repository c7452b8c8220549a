// Near the limit, or the end of the device.
#include <optional>
#include <thread>

#include "support/resources.hpp"

namespace holdfast::test {

HOLDFAST_SUITE(Pressure, all_resources);
HOLDFAST_SUITE(ArenaPressure, arenas);
using DeviceArenaPressure = fixture;

TYPED_TEST(Pressure, AnEmptyResourceServesItsWholeLimitAsOneBlock) {
  for (const std::size_t limit : {512 * kib, 64 * mib}) {
    const TypeParam resource({.limit = limit});
    const stream s;
    for (std::size_t bytes = 256; bytes < limit / 8; bytes *= 5) warm_up(resource, s, bytes);
    void* const all = resource.allocate(s, limit);
    EXPECT_THROW((void)resource.allocate(s, 1), out_of_memory);
    resource.deallocate(s, all, limit);
    EXPECT_TRUE(drains(resource));
  }
}

TYPED_TEST(Pressure, PendingFreesIdleStreamsAndEndedThreadsAreAllTakenBack) {
  const TypeParam resource({.limit = 64 * mib});
  const stream idle;
  const stream stalled;
  const stream asking;
  warm_up(resource, idle, mib);
  on_other_thread([&] { warm_up(resource, CU_STREAM_PER_THREAD, 60 * kib); });
  void* const pending = resource.allocate(stalled, 30 * mib);
  gate stall(stalled);
  fill(stalled, pending, 30 * mib, 1);
  resource.deallocate(stalled, pending, 30 * mib);
  stall.open_after_ms(30);
  void* const all = resource.allocate(asking, 64 * mib);
  fill(asking, all, 64 * mib, 2);
  CU(cuCtxSynchronize());
  EXPECT_TRUE(holds(all, 64 * mib, 2));
  resource.deallocate(asking, all, 64 * mib);
}

TYPED_TEST(Pressure, TheCallbackMayFreeMemoryAndAskForARetry) {
  std::optional<TypeParam> resource;
  void* spare = nullptr;
  int calls = 0;
  const auto make_room = [&](const out_of_memory& failure) {
    ++calls;
    EXPECT_EQ(failure.details().stats.used_bytes, 6 * mib);
    if (spare == nullptr) return false;
    resource->deallocate_sync(std::exchange(spare, nullptr), 6 * mib);
    return true;
  };
  resource = TypeParam({.limit = 8 * mib, .on_out_of_memory = make_room});
  spare = resource->allocate_sync(6 * mib);
  void* const block = resource->allocate_sync(6 * mib);
  EXPECT_EQ(calls, 1);
  EXPECT_TRUE(throws_saying<out_of_memory>(
      [&] { (void)resource->allocate_sync(4 * mib); },
      "requested 4194304, in use 6291456, cached 0, pending 0, held by graphs 0, largest free"));
  EXPECT_EQ(calls, 2);
  resource->deallocate_sync(block, 6 * mib);
}

TYPED_TEST(Pressure, AHopelessRequestDoesNotWait) {
  const TypeParam resource({.limit = 16 * mib});
  const stream stalled;
  void* const block = resource.allocate(stalled, 4 * mib);
  const gate stall(stalled);
  resource.deallocate(stalled, block, 4 * mib);
  EXPECT_THROW((void)resource.allocate_sync(18 * mib), out_of_memory);
  EXPECT_FALSE(stall.is_open());
}

TYPED_TEST(Pressure, ThreadsThatFitTogetherNeverRunOut) {
  const TypeParam resource({.limit = 64 * mib});
  std::vector<std::jthread> threads;
  for (std::size_t thread = 1; thread <= 4; ++thread) {
    threads.emplace_back([&resource, thread] {
      use_device();
      const stream s;
      for (std::size_t step = 0; step < 100; ++step) {
        const std::size_t bytes = (1 + step * thread % 12) * mib;
        void* block = nullptr;
        EXPECT_NO_THROW(block = resource.allocate(s, bytes));
        if (block != nullptr) fill(s, block, kib, 1);
        resource.deallocate(s, block, bytes);
      }
    });
  }
}

TYPED_TEST(ArenaPressure, SmallAndLargeBlocksShareTheLastPage) {
  const TypeParam arena({.limit = 2 * mib});
  void* const small = arena.allocate_sync(256);
  void* const large = arena.allocate_sync(2 * mib - 256);
  EXPECT_EQ(arena.stats().peak_reserved_bytes, 2 * mib);
  arena.deallocate_sync(small, 256);
  arena.deallocate_sync(large, 2 * mib - 256);
  EXPECT_TRUE(drains(arena));
}

TEST_F(DeviceArenaPressure, AProducerFarAheadOfItsConsumerStaysWithinAFewBuffers) {
  constexpr std::size_t bytes = 4 * mib;
  constexpr std::size_t rounds = 1000;
  for (const bool freed_by_consumer : {true, false}) {
    const device_arena arena({.limit = 3 * bytes});
    const pinned_arena host;
    const stream producer;
    const stream consumer;
    auto* const seen = static_cast<std::uint8_t*>(host.allocate_sync(rounds));
    gate stall(consumer);
    for (std::size_t round = 0; round < rounds; ++round) {
      // The driver's queues are finite, so the consumer starts before they fill.
      if (round == 50) stall.open();
      void* const block = arena.allocate(producer, bytes);
      fill(producer, block, kib, static_cast<std::uint8_t>(round));
      order(producer, consumer);
      copy(consumer, seen + round, block, 1);
      if (!freed_by_consumer) arena.record_use(consumer, block, bytes);
      arena.deallocate(freed_by_consumer ? consumer : producer, block, bytes);
    }
    synchronize(consumer);
    for (std::size_t round = 0; round < rounds; ++round) ASSERT_EQ(seen[round], round % 256);
    host.deallocate_sync(seen, rounds);
  }
}

TEST_F(DeviceArenaPressure, PagesInHolesMoveAndLiveBlocksDoNot) {
  const device_arena arena({.limit = 64 * mib});
  const stream s;
  std::vector<void*> blocks(16);
  for (void*& block : blocks) fill(s, block = arena.allocate(s, 4 * mib), 4 * mib, 1);
  for (std::size_t i = 0; i < blocks.size(); i += 2) arena.deallocate(s, blocks[i], 4 * mib);
  void* const large = arena.allocate(s, 32 * mib);
  fill(s, large, 32 * mib, 2);
  synchronize(s);
  for (std::size_t i = 1; i < blocks.size(); i += 2) {
    EXPECT_TRUE(holds(blocks[i], 4 * mib, 1));
    arena.deallocate(s, blocks[i], 4 * mib);
  }
  EXPECT_EQ(arena.stats().peak_reserved_bytes, 64 * mib);
  arena.deallocate(s, large, 32 * mib);
  EXPECT_TRUE(drains(arena));
}

TEST_F(DeviceArenaPressure, TheDevicesEndIsLikeALimit) {
  const device_arena arena;
  const stream s;
  const std::size_t third = placement::round_down(driver::device(0).free_memory() / 10 * 3, gib);
  void* const first = arena.allocate(s, third);
  void* const pin = arena.allocate(s, mib);
  void* const second = arena.allocate(s, third);
  EXPECT_THROW((void)arena.allocate(s, 2 * third), out_of_memory);
  arena.deallocate(s, first, third);
  void* const larger = arena.allocate(s, 2 * third);
  for (const auto& [block, bytes] : {std::pair{larger, 2 * third}, {second, third}, {pin, mib}}) {
    arena.deallocate(s, block, bytes);
  }
  EXPECT_TRUE(drains(arena));
}

TEST_F(DeviceArenaPressure, TheDriversOwnShortageIsOutOfMemoryToo) {
  SKIP_ON_GPU();
  for (const char* call : {"cuMemSetAccess", "cuMemGetInfo"}) {
    const device_arena arena({.on_out_of_memory = [](const out_of_memory&) { return true; }});
    sim::fail_named(call, 1, CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT_NO_THROW(arena.deallocate_sync(arena.allocate_sync(2 * gib), 2 * gib));
    EXPECT_STREQ(sim::failed_call(), call);
  }
}

TEST_F(DeviceArenaPressure, NoMemoryForAnEventDoesNotFailARequestThatFits) {
  SKIP_ON_GPU();
  const stream s;
  for (const std::size_t alignment : {256U, 512U}) {
    const device_arena arena;
    warm_up(arena, s, 4 * mib);
    arena.flush(s);
    arena.deallocate(s, arena.allocate(s, 4 * mib), 4 * mib);
    sim::fail_named("cuEventRecord", 1, CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT_NO_THROW(arena.deallocate(s, arena.allocate(s, mib, alignment), mib));
    EXPECT_STREQ(sim::failed_call(), "cuEventRecord");
  }
}

TEST_F(DeviceArenaPressure, MemoryThatTheDriverTakesFromAPoolOnDemandIsNotRefused) {
  SKIP_WITHOUT_GPU();
  std::size_t free = 0;
  std::size_t total = 0;
  CU(cuMemGetInfo(&free, &total));
  const stream s;
  CUdeviceptr most = 0;  // not by way of the resource, which would give it up as a neighbour
  CUmemoryPool other = device_pool::default_pool().get();
  CU(cuMemAllocFromPoolAsync(&most, free - 512 * mib, other, s.get()));
  CU(cuMemFreeAsync(most, s.get()));
  synchronize(s);
  EXPECT_NO_THROW(buffer<char>(s, device_arena(), 2 * gib));
  CU(cuMemPoolTrimTo(other, 0));
}

/// Keeps the driver's callback thread busy for a while, as a loaded machine would.
void delay_callbacks() {
  CUuserObject object = nullptr;
  CU(cuUserObjectCreate(
      &object, nullptr, [](void*) { usleep(20'000); }, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  CU(cuUserObjectRelease(object, 1));
}

TYPED_TEST(Pressure, TheMemoryOfAGraphThatDiesWhileRunningIsTakenBack) {
  const TypeParam resource({.limit = 8 * mib});
  const stream s;
  native_graph dying(s, [&] { buffer<char>(s, resource, 6 * mib).fill(1); });
  dying.launch(s);
  delay_callbacks();
  dying.destroy();
  synchronize(s);
  EXPECT_NO_THROW(buffer<char>(s, resource, 6 * mib));
}

TYPED_TEST(Pressure, AnyLimitCanBeReservedAtOnce) {
  const TypeParam resource(
      {.limit = 10'000'000 / 256 * 256, .initial_size = 10'000'000 / 256 * 256});
  EXPECT_GE(resource.stats().reserved_bytes, 8 * mib);
}

TYPED_TEST(Pressure, AFreeThatAnotherThreadIsCollectingIsNotMissed) {
  const TypeParam resource({.limit = 8 * mib});
  const std::jthread collector([&](const std::stop_token& stop) {
    use_device();
    const stream own;
    while (!stop.stop_requested()) buffer<char>(own, resource, 1).record_use(own);
  });
  const stream s;
  for (int round = 0; round < 300; ++round) {
    buffer<char> most(s, resource, 6 * mib);
    fill(s, most.data(), kib, 1);
    most.record_use(s);
    if (round % 50 == 0) resource.trim();
  }
  EXPECT_LE(resource.stats().used_bytes, kib);
}

}  // namespace holdfast::test
