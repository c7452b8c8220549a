// Idle memory goes to other resources on demand, and to a device that is short.
#include <atomic>
#include <chrono>
#include <optional>
#include <random>
#include <thread>

#include "core/helpers.hpp"

namespace holdfast::test {

HOLDFAST_SUITE(Budget, arenas);

TYPED_TEST(Budget, BoundsTheSumAndEachArenaKeepsItsOwnLimit) {
  const budget shared(64 * mib);
  const stream s;
  {
    const TypeParam one({.limit = 48 * mib, .budget = shared});
    const TypeParam two({.budget = shared});
    EXPECT_THROW(temporary(one, s, 50 * mib), out_of_memory);
    EXPECT_THROW(temporary(two, s, 66 * mib), out_of_memory);
    void* const kept = one.allocate(s, 40 * mib);
    EXPECT_THROW(temporary(two, s, 26 * mib), out_of_memory);
    temporary(two, s, 24 * mib);
    EXPECT_EQ(shared.reserved_bytes(), one.stats().reserved_bytes + two.stats().reserved_bytes);
    EXPECT_EQ(two.stats().peak_used_bytes, 24 * mib);
    static_cast<void>(kept);
  }
  EXPECT_EQ(shared.reserved_bytes(), 0U);
}

TYPED_TEST(Budget, TenantsTakeTurnsWithAllOfItAndLeaveOutsidersAlone) {
  const budget shared(64 * mib);
  const std::vector<TypeParam> tenants{TypeParam({.budget = shared}), TypeParam({.budget = shared}),
                                       TypeParam({.budget = shared})};
  const TypeParam outsider;
  const std::vector<stream> streams(tenants.size());
  temporary(outsider, streams[0], 8 * mib);
  for (std::size_t turn = 0; turn < 9; ++turn) {
    warm_up(tenants[turn % 3], streams[turn % 3]);
    ASSERT_NO_THROW(temporary(tenants[turn % 3], streams[turn % 3], 60 * mib));
  }
  EXPECT_GE(outsider.stats().reserved_bytes, 8 * mib);
}

TYPED_TEST(Budget, HoldsWhileThreadsCompeteAndArenasComeAndGo) {
  const budget shared(32 * mib);
  std::atomic<int> served{0};
  const auto compete = [&](unsigned seed) {
    std::mt19937 random(seed);
    const stream s;
    for (int life = 0; life < 4; ++life) {
      const TypeParam own({.budget = shared});
      for (int i = 0; i < 10; ++i) {
        const std::size_t bytes = 1 + random() % (6 * mib);
        own.deallocate(s, own.allocate(s, bytes), bytes);
        served += shared.reserved_bytes() <= shared.limit() ? 1 : 0;
      }
    }
  };
  {
    std::vector<std::jthread> threads(4);
    for (unsigned seed = 0; seed < threads.size(); ++seed) {
      threads[seed] = std::jthread([&, seed] { EXPECT_NO_THROW(compete(seed)); });
    }
  }
  EXPECT_EQ(served, 160);
  EXPECT_EQ(shared.reserved_bytes(), 0U);
}

class Neighbours : public fixture {
 protected:
  const budget shared{64 * mib};
  const device_arena asker{{.budget = shared}};
  std::optional<device_arena> giver{device_arena({.budget = shared})};
  const stream s;
  const stream slow;
};

TEST_F(Neighbours, OnlyTheWorkThatFreesEnoughIsWaitedFor) {
  const stream stalled;
  gate soon(slow);
  const gate never(stalled);
  temporary(*giver, stalled, 4 * mib);
  temporary(*giver, slow, 56 * mib);
  soon.open_after_ms(50);
  EXPECT_NO_THROW(temporary(asker, s, 20 * mib));
  EXPECT_FALSE(never.is_open());
}

TEST_F(Neighbours, OneThatIsBeingDestroyedIsWaitedFor) {
  gate soon(slow);
  temporary(*giver, slow, 60 * mib);
  const std::jthread destroying([&] { giver.reset(); });
  std::this_thread::sleep_for(std::chrono::milliseconds(30));
  soon.open_after_ms(100);
  EXPECT_NO_THROW(temporary(asker, s, 60 * mib));
}

TEST_F(Neighbours, AreLeftAloneByAnArenaThatItsOwnLimitHoldsBack) {
  temporary(*giver, s, 60 * mib);
  const device_arena limited({.limit = 100 * mib});
  for (const stream* on : {&s, &slow, &s})
    limited.deallocate_bound(limited.allocate_bound(*on, 60 * mib));
  EXPECT_EQ(giver->stats().reserved_bytes, 60 * mib);
}

/// Leaves the device 1 GiB.
class FullDevice : public fixture {
 protected:
  FullDevice() { CU(cuMemAlloc(&ballast, free_bytes() - gib)); }
  ~FullDevice() override { EXPECT_EQ(cuMemFree(ballast), CUDA_SUCCESS); }

  static std::size_t free_bytes() {
    std::size_t free = 0;
    std::size_t total = 0;
    CU(cuMemGetInfo(&free, &total));
    return free;
  }

  const stream s;
  const device_arena arena;
  CUdeviceptr ballast = 0;
};

TEST_F(FullDevice, ArenasAndPoolsGiveOneAnotherTheirIdleMemory) {
  const device_arena classic({.backing = arena_backing::classic});
  const device_arena bound;
  const device_pool pool;
  for (int round = 0; round < 2; ++round) {
    EXPECT_NO_THROW(temporary(arena, s, 700 * mib));
    EXPECT_NO_THROW(temporary(classic, s, 700 * mib));
    EXPECT_NO_THROW(bound.deallocate_bound(bound.allocate_bound(s, 700 * mib)));
    EXPECT_NO_THROW(temporary(pool, s, 700 * mib));
  }
}

TEST_F(FullDevice, IdlePagesReturnWithNoCallAndNoWaitForTheDevice) {
  const stream stalled;
  const gate stall(stalled);
  const std::uint64_t device_waits = sim::device_waits();
  void* const kept = arena.allocate(s, 8 * mib);
  fill(s, kept, 8 * mib, 3);
  temporary(arena, s, 700 * mib);
  synchronize(s);
  EXPECT_TRUE(eventually([] { return free_bytes() > 900 * mib; }));
  EXPECT_EQ(sim::device_waits(), device_waits);
  EXPECT_TRUE(holds(kept, 8 * mib, 3));
}

TEST_F(FullDevice, ALoopWithSlowStepsSoonKeepsItsPages) {
  SKIP_ON_GPU();
  std::uint64_t unmaps = 0;
  for (int step = 0; step < 4; ++step) {
    if (step == 2) unmaps = sim::calls("cuMemUnmap");
    temporary(arena, s, 700 * mib);
    synchronize(s);
    std::this_thread::sleep_for(std::chrono::milliseconds(800));
  }
  EXPECT_EQ(sim::calls("cuMemUnmap"), unmaps);
}

class RoomyDevice : public fixture {};

TEST_F(RoomyDevice, LeavesAnArenaItsIdlePages) {
  const stream s;
  const device_arena arena;
  temporary(arena, s, 700 * mib);
  synchronize(s);
  std::this_thread::sleep_for(std::chrono::milliseconds(900));
  EXPECT_EQ(arena.stats().reserved_bytes, 700 * mib);
}

}  // namespace holdfast::test
