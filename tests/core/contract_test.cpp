// The contract outside captures, for all six resources.
#include <cstring>
#include <optional>
#include <random>
#include <thread>

#include "support/resources.hpp"

namespace holdfast::test {

HOLDFAST_SUITE(Contract, all_resources);
HOLDFAST_SUITE(HostContract, host_resources);

TYPED_TEST(Contract, BlocksOfManySizesAreDistinctAndKeepTheirBytes) {
  const TypeParam resource;
  const stream s;
  std::vector<std::pair<void*, std::size_t>> blocks;
  for (std::size_t bytes = 1; bytes < 8 * mib; bytes = bytes * 3 + 1) {
    blocks.emplace_back(resource.allocate(s, bytes), bytes);
    fill(s, blocks.back().first, bytes, static_cast<std::uint8_t>(blocks.size()));
  }
  synchronize(s);
  std::uint8_t expected = 0;
  for (const auto& [block, bytes] : blocks) {
    EXPECT_EQ(device_pointer(block) % 256, 0U);
    EXPECT_TRUE(holds(block, bytes, ++expected));
    resource.deallocate(s, block, bytes);
  }
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(Contract, EveryAlignmentUpToTwoMebibytesIsHonoured) {
  const TypeParam resource;
  const stream s;
  void* const skew = resource.allocate(s, 300);
  for (std::size_t alignment = 1; alignment <= 2 * mib; alignment *= 2) {
    for (const std::size_t bytes : {std::size_t{100}, 3 * mib + 1}) {
      void* const ordered = resource.allocate(s, bytes, alignment);
      void* const anywhere = resource.allocate_sync(bytes, alignment);
      EXPECT_EQ(device_pointer(ordered) % alignment, 0U);
      EXPECT_EQ(device_pointer(anywhere) % alignment, 0U);
      EXPECT_FALSE(overlap(ordered, bytes, anywhere, bytes));
      fill(s, ordered, bytes, 1);
      resource.deallocate(s, ordered, bytes, alignment);
      resource.deallocate_sync(anywhere, bytes);
    }
  }
  resource.deallocate(s, skew, 300);
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(Contract, BadInputIsRefusedAndChangesNothing) {
  const TypeParam resource;
  const stream s;
  warm_up(resource, s);
  const statistics before = resource.stats();
  for (const std::size_t bytes : {unlimited, unlimited - 300, unlimited / 2 + 1, 4096 * gib}) {
    EXPECT_THROW((void)resource.allocate(s, bytes), out_of_memory);
    EXPECT_THROW((void)resource.allocate_sync(bytes, 2 * mib), std::bad_alloc);
  }
  for (const std::size_t alignment : {std::size_t{0}, std::size_t{3}, std::size_t{768}, 4 * mib}) {
    EXPECT_THROW((void)resource.allocate(s, 64, alignment), std::invalid_argument);
    EXPECT_THROW((void)resource.allocate_sync(64, alignment), std::invalid_argument);
  }
  EXPECT_EQ(resource.allocate(s, 0), nullptr);
  EXPECT_EQ(resource.allocate_sync(0), nullptr);
  resource.deallocate(s, nullptr, 0);
  resource.deallocate_sync(nullptr, 64);
  EXPECT_EQ(resource.stats().used_bytes, 0U);
  EXPECT_EQ(resource.stats().reserved_bytes, before.reserved_bytes);
  EXPECT_THROW(TypeParam({.device = 99}), error);
  EXPECT_THROW(TypeParam({.limit = mib, .initial_size = 2 * mib}), std::invalid_argument);
}

TYPED_TEST(Contract, AFailedFreeReachesTheDiagnosticHandler) {
  const TypeParam resource;
  const stream s;
  warm_up(resource, s);
  alignas(256) static char foreign;
  resource.deallocate(s, &foreign, 256);
  EXPECT_EQ(take_diagnostics().size(), 1U);
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(Contract, StatisticsFollowUse) {
  const TypeParam resource;
  const stream s;
  warm_up(resource, s);
  void* const a = resource.allocate(s, 3 * mib);
  void* const b = resource.allocate(s, 4 * kib);
  EXPECT_EQ(resource.stats().used_bytes, 3 * mib + 4 * kib);
  resource.deallocate(s, a, 3 * mib);
  resource.deallocate(s, b, 4 * kib);
  resource.deallocate(s, resource.allocate(s, mib), mib);
  EXPECT_TRUE(drains(resource));
  EXPECT_EQ(resource.stats().peak_used_bytes, 3 * mib + 4 * kib);
  EXPECT_GE(resource.stats().peak_reserved_bytes, 3 * mib + 4 * kib);
}

TYPED_TEST(Contract, InitialSizeIsReservedAndTrimKeepsWhatItIsAskedTo) {
  const TypeParam resource({.initial_size = 64 * mib});
  EXPECT_GE(resource.stats().reserved_bytes, 64 * mib);
  EXPECT_EQ(resource.stats().peak_used_bytes, 0U);
  resource.trim(32 * mib);
  EXPECT_GE(resource.stats().reserved_bytes, 32 * mib);
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(Contract, AHandleEqualsItsCopiesAndKeepsTheResourceAlive) {
  std::optional<TypeParam> first(std::in_place);
  const TypeParam second = *first;
  EXPECT_TRUE(second == *first);
  EXPECT_FALSE(second == TypeParam());
  void* const block = first->allocate_sync(kib);
  first.reset();
  const stream s;
  fill(s, block, kib, 7);
  synchronize(s);
  EXPECT_TRUE(holds(block, kib, 7));
  second.deallocate_sync(block, kib);
}

TYPED_TEST(Contract, WorksOnAThreadWithNoContextAndLeavesItNone) {
  const stream s;
  on_other_thread([&] {
    {
      const TypeParam resource;
      for (const stream_ref each :
           {stream_ref(s), stream_ref(CU_STREAM_LEGACY), stream_ref(CU_STREAM_PER_THREAD)}) {
        warm_up(resource, each);
        warm_up(resource, each, mib);
      }
      resource.deallocate_sync(resource.allocate_sync(kib), kib);
      EXPECT_TRUE(drains(resource));
    }
    EXPECT_EQ(driver::current_context(), nullptr);
  });
}

// A stalled stream frees a block, and `next_owner` then allocates on some other stream.
template <class Resource>
void expect_ordered_reuse(const Resource& resource, std::size_t bytes,
                          const std::function<void(const std::function<void(stream_ref)>&)>& first,
                          const std::function<void(const std::function<void(stream_ref)>&)>& next) {
  std::optional<gate> stall;
  first([&](stream_ref s) {
    warm_up(resource, s, bytes);
    void* const block = resource.allocate(s, bytes);
    stall.emplace(s);
    fill(s, block, bytes, 1);
    resource.deallocate(s, block, bytes);
  });
  std::vector<void*> blocks(40);
  next([&](stream_ref s) {
    for (void*& block : blocks) fill(s, block = resource.allocate(s, bytes), bytes, 2);
    synchronize(s);
  });
  stall->open();
  CU(cuCtxSynchronize());
  for (void* block : blocks) {
    EXPECT_TRUE(holds(block, bytes, 2));
    resource.deallocate_sync(block, bytes);
  }
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(Contract, ANewStreamWithADeadStreamsHandleDoesNotGetItsBlock) {
  const auto short_lived = [](const auto& work) { work(stream()); };
  for (const std::size_t bytes : {4 * kib, mib}) {
    expect_ordered_reuse(TypeParam(), bytes, short_lived, short_lived);
  }
}

TYPED_TEST(Contract, PerThreadStreamsAreToldApart) {
  const auto here = [](const auto& work) { work(CU_STREAM_PER_THREAD); };
  const auto elsewhere = [&](const auto& work) {
    on_other_thread([&] {
      use_device();
      here(work);
    });
  };
  expect_ordered_reuse(TypeParam(), 4 * kib, here, elsewhere);
}

TYPED_TEST(Contract, AFreeWaitsForARecordedUseOnAnotherStream) {
  const TypeParam resource;
  const stream owner;
  const stream reader;
  warm_up(resource, owner, mib);
  void* const block = resource.allocate(owner, mib);
  gate stall(reader);
  fill(reader, block, mib, 1);
  resource.record_use(reader, block, mib);
  resource.deallocate(owner, block, mib);
  std::vector<void*> later(40);
  for (void*& each : later)
    EXPECT_FALSE(overlap(each = resource.allocate(owner, mib), mib, block, mib));
  stall.open();
  for (void* each : later) resource.deallocate(owner, each, mib);
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(Contract, AStalledStreamHoldsUpNoOther) {
  const TypeParam resource;
  const stream stalled;
  const stream busy;
  warm_up(resource, stalled, mib);
  void* const block = resource.allocate(stalled, mib);
  const gate stall(stalled);
  resource.deallocate(stalled, block, mib);
  for (std::size_t bytes = kib; bytes <= 64 * mib; bytes *= 4) {
    resource.deallocate(busy, resource.allocate(busy, bytes), bytes);
    resource.deallocate_sync(resource.allocate_sync(bytes), bytes);
  }
  EXPECT_EQ(resource.stats().used_bytes, 0U);
  EXPECT_FALSE(stall.is_open());
}

TYPED_TEST(Contract, TrimAndDestructionWaitForWorkOnFreedBlocks) {
  for (const bool destroy : {false, true}) {
    std::optional<TypeParam> resource(std::in_place);
    const stream s;
    warm_up(*resource, s, 4 * mib);
    void* const block = resource->allocate(s, 4 * mib);
    gate stall(s);
    fill(s, block, 4 * mib, 1);  // faults if the memory is unmapped first
    resource->deallocate(s, block, 4 * mib);
    stall.open_after_ms(30);
    if (destroy) {
      resource.reset();
    } else {
      EXPECT_TRUE(drains(*resource));
    }
    EXPECT_TRUE(stall.is_open());
    EXPECT_EQ(cuStreamSynchronize(s.get()), CUDA_SUCCESS);
  }
}

TYPED_TEST(Contract, ThreadsShareOneResource) {
  const TypeParam resource;
  std::vector<std::jthread> threads;
  for (std::uint8_t stamp = 1; stamp <= 4; ++stamp) {
    threads.emplace_back([&resource, stamp] {
      use_device();
      const stream s;
      std::mt19937 random(stamp);
      std::vector<std::pair<void*, std::size_t>> live(16);
      for (int step = 0; step < 500; ++step) {
        auto& [block, bytes] = live[random() % live.size()];
        resource.deallocate(s, block, bytes);
        bytes = (std::size_t{64} << (random() % 12)) + random() % 64;
        fill(s, block = resource.allocate(s, bytes), bytes, stamp);
        if (step % 200 == 199) resource.trim();
      }
      synchronize(s);
      for (const auto& [block, bytes] : live) {
        EXPECT_TRUE(holds(block, bytes, stamp));
        resource.deallocate(s, block, bytes);
      }
    });
  }
  threads.clear();
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(HostContract, TheCpuNeverGetsABlockThatAQueuedUploadStillReads) {
  const TypeParam resource;
  const device_arena gpu;
  const stream s;
  for (const std::size_t bytes : {4 * kib, mib}) {
    void* const uploaded = gpu.allocate(s, bytes);
    warm_up(resource, s, bytes);
    void* const staging = resource.allocate(s, bytes);
    std::memset(staging, 1, bytes);
    gate stall(s);
    copy(s, uploaded, staging, bytes);
    resource.deallocate(s, staging, bytes);
    for (int i = 0; i < (bytes < mib ? 1000 : 20); ++i) {
      void* const next = resource.allocate(s, bytes);
      std::memset(next, 2, bytes);
      resource.deallocate(s, next, bytes);
    }
    stall.open();
    synchronize(s);
    EXPECT_TRUE(holds(uploaded, bytes, 1));
    gpu.deallocate(s, uploaded, bytes);
  }
}

TYPED_TEST(HostContract, FreedMemoryIsReusedOnceItsStreamHasCaughtUp) {
  const TypeParam resource;
  const stream s;
  for (int i = 0; i < 300; ++i) {
    void* const block = resource.allocate(s, mib);
    fill(s, block, kib, 1);
    resource.deallocate(s, block, mib);
    synchronize(s);
  }
  EXPECT_LE(resource.stats().reserved_bytes, 64 * mib);
}

}  // namespace holdfast::test
