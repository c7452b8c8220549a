// Events, threads and driver calls grow no faster than the job needs.
#include <filesystem>
#include <iterator>
#include <optional>
#include <thread>

#include <holdfast/placement/free_space.hpp>

#include "core/helpers.hpp"

namespace holdfast::test {

HOLDFAST_SUITE(Scaling, device_resources);
using ArenaScaling = fixture;
using PoolScaling = fixture;

TYPED_TEST(Scaling, GraphsThatOnlyAttachLeaveNoEventsBehind) {
  SKIP_ON_GPU();
  const stream s;
  buffer<char> workspace(s, TypeParam(), kib);
  for (int round = 0; round < 300; ++round) {
    graph::capture(s, [&] {
      workspace.attach(s);
      workspace.fill(1);
    }).launch(s);
    CU(cuCtxSynchronize());
  }
  EXPECT_LE(sim::live().events, spare_events);
}

TEST(Handles, AResourceEndsWithItsLastCopyOnWhicheverThread) {
  for (int round = 0; round < 20; ++round) {
    const budget witness(gib);
    std::optional<device_arena> first(std::in_place,
                                      arena_options{.initial_size = mib, .budget = witness});
    std::vector<std::thread> threads;
    threads.reserve(4);
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([own = *first, witness] {
        for (int copies = 0; copies < 500; ++copies) {
          const device_arena copy = own;  // NOLINT(performance-unnecessary-copy-initialization)
          EXPECT_NE(witness.reserved_bytes(), 0U);
        }
      });
    }
    first.reset();
    for (std::thread& each : threads) each.join();
    EXPECT_EQ(witness.reserved_bytes(), 0U);
  }
}

TEST_F(ArenaScaling, OneThreadCleansUpAfterAllOfAResourcesGraphs) {
  SKIP_ON_GPU();
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const stream s;
  const sim::live_objects before = sim::live();
  {
    native_graph holder(s, [] {});
    std::optional<device_arena> resource(std::in_place);
    std::vector<void*> blocks(50);
    for (void*& block : blocks)
      resource->attach(holder.get(), block = resource->allocate_sync(mib), mib);
    const gate stall(s);
    for (void* block : blocks) resource->deallocate(s, block, mib);
    resource.reset();
    const auto few = threads();
    holder.destroy();
    sim::settle();
    EXPECT_LE(threads(), few + 2);
  }
  EXPECT_TRUE(eventually([&] { return sim::live() == before; }));
}

TEST_F(ArenaScaling, RefillingItsLimitFromPendingFreesAsksEachEventAFewTimes) {
  SKIP_ON_GPU();
  constexpr std::size_t bytes = 128 * kib;
  std::vector<void*> blocks(1024);
  const device_arena arena({.limit = blocks.size() * bytes});
  const stream s;
  const stream side;
  for (void*& block : blocks) block = arena.allocate(s, bytes);
  const gate stall(side);
  for (void* block : blocks) {
    arena.record_use(side, block, bytes);
    arena.deallocate(s, block, bytes);
  }
  const std::uint64_t queries = sim::calls("cuEventQuery");
  for (void*& block : blocks) block = arena.allocate(s, bytes);
  EXPECT_LE(sim::calls("cuEventQuery") - queries, 200 * blocks.size());
  for (void* block : blocks) arena.deallocate(s, block, bytes);
}

TEST_F(PoolScaling, AnOlderBlockFreedInACaptureDoesNotSlowLaterCalls) {
  SKIP_ON_GPU();
  const device_pool pool;
  const stream s;
  const auto calls_in_pairs = [&] {
    const std::uint64_t before = sim::calls();
    warm_up(pool, s);
    return sim::calls() - before;
  };
  const std::uint64_t usual = calls_in_pairs();
  void* const older = pool.allocate(s, kib);
  graph::capture(s, [&] { pool.deallocate(s, older, kib); });
  calls_in_pairs();  // the first of them takes the block back
  EXPECT_EQ(calls_in_pairs(), usual);
}

TEST(PlacementScaling, AnExhaustiveSearchWalksEachRunOnce) {
  using namespace placement;
  constexpr std::size_t count = 2000;
  std::size_t steps = 0;
  const auto joins = [&](address) { return ++steps != 0; };
  std::array<free_ranges, 2> sets;
  for (std::size_t i = 0; i < count; ++i)
    sets[i % 2].give({(i + 1) * unit, unit}, zone::small, joins);
  const free_space space({sets.data(), &sets[1]}, joins);
  EXPECT_EQ(space.take({(count + 1) * unit, unit, zone::small}, unlimited), nowhere);
  EXPECT_LE(steps, 4 * count);
  EXPECT_EQ(space.take({count * unit, unit, zone::small}, unlimited), unit);
}

}  // namespace holdfast::test
