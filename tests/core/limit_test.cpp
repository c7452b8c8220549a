// Limits that change, peaks that start again, and the alignment that the frameworks need.
#include <random>

#include "support/resources.hpp"

namespace holdfast::test {

HOLDFAST_SUITE(Limit, arenas);
HOLDFAST_SUITE(Peaks, all_resources);
using WideBlocks = fixture;

TYPED_TEST(Limit, ALowerOneGivesIdleMemoryBackAndKeepsLiveBlocks) {
  const TypeParam arena;
  const stream s;
  void* const live = arena.allocate(s, 8 * mib);
  fill(s, live, 8 * mib, 5);
  warm_up(arena, s, 16 * mib);
  arena.set_limit(16 * mib);
  EXPECT_EQ(arena.limit(), 16 * mib);
  EXPECT_LE(arena.stats().reserved_bytes, 16 * mib);
  EXPECT_TRUE(
      throws_saying<out_of_memory>([&] { (void)arena.allocate(s, 10 * mib); }, "limit 16777216"));
  arena.set_limit(2 * mib);
  EXPECT_THROW((void)arena.allocate(s, kib), out_of_memory);
  synchronize(s);
  EXPECT_TRUE(holds(live, 8 * mib, 5));
  arena.deallocate(s, live);
  arena.deallocate(s, arena.allocate(s, kib));
  EXPECT_TRUE(drains(arena));
}

TYPED_TEST(Limit, AHigherOneCanBeUsedAsOneBlock) {
  const TypeParam arena({.limit = 4 * mib});
  const stream s;
  warm_up(arena, s, mib);
  arena.set_limit(200 * mib);
  arena.deallocate(s, arena.allocate(s, 200 * mib));
  EXPECT_EQ(arena.stats().peak_reserved_bytes, 200 * mib);
  arena.set_limit(unlimited);
  arena.deallocate(s, arena.allocate(s, 202 * mib));
}

TYPED_TEST(Peaks, StartAgainFromThePresent) {
  const TypeParam resource;
  const stream s;
  void* const live = resource.allocate(s, mib);
  resource.deallocate(s, resource.allocate(s, 200 * mib), 200 * mib);
  resource.trim();
  resource.reset_peaks();
  const statistics now = resource.stats();
  EXPECT_EQ(now.peak_used_bytes, mib);
  EXPECT_EQ(now.peak_reserved_bytes, now.reserved_bytes);
  resource.deallocate(s, resource.allocate(s, 2 * mib), 2 * mib);
  EXPECT_EQ(resource.stats().peak_used_bytes, 3 * mib);
  resource.deallocate(s, live, mib);
}

TEST_F(WideBlocks, StayAlignedAmongOthersAndOnTheHotPath) {
  const device_arena arena;
  const stream s;
  std::mt19937 random(1);
  std::vector<void*> live(200);
  for (int step = 0; step < 20'000; ++step) {
    void*& block = live[random() % live.size()];
    arena.deallocate(s, block);
    const std::size_t alignment = random() % 2 == 0 ? 256 : 512;
    const std::size_t bytes = 256 * (1 + random() % 6) + (random() % 4 == 0 ? 64 * kib : 0);
    ASSERT_EQ(device_pointer(block = arena.allocate(s, bytes, alignment)) % alignment, 0U);
  }
  const auto pairs = [&] {
    for (int i = 0; i < 100; ++i) arena.deallocate(s, arena.allocate(s, 300, 512));
  };
  pairs();
  const std::uint64_t calls = sim::calls();
  pairs();
  EXPECT_EQ(sim::calls() - calls, sim::active() ? 200U : 0U);
  for (void* block : live) arena.deallocate(s, block);
  EXPECT_TRUE(drains(arena));
}

}  // namespace holdfast::test
