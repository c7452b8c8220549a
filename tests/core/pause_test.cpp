// Pausing an arena. The tests of `growable_buffer` and the fault injection have their share too.
#include <algorithm>
#include <vector>

#include "core/helpers.hpp"

namespace holdfast::test {
namespace {

struct Pause : fixture {
  struct filled {
    void* block;
    std::size_t bytes;
    std::uint8_t value;
  };

  /// Blocks of every zone, with holes between them.
  std::vector<filled> populate(const device_arena& arena) {
    std::vector<filled> all;
    std::vector<filled> holes;
    for (std::uint8_t i = 1; i <= 36; ++i) {
      const std::size_t bytes = (std::size_t{300} << i % 18) + i;
      (i % 5 != 0 ? all : holes).push_back({arena.allocate(s, bytes), bytes, i});
    }
    for (const filled& each : holes) arena.deallocate(s, each.block);
    for (const filled& each : all) fill(s, each.block, each.bytes, each.value);
    return all;
  }

  static bool are_intact(const std::vector<filled>& all) {
    return std::ranges::all_of(
        all, [](const filled& each) { return holds(each.block, each.bytes, each.value); });
  }

  const stream s;
  const device_arena gpu;
};

TEST_F(Pause, ReleasesEveryPageAndKeepsEveryByte) {
  const std::vector<filled> all = populate(gpu);
  const std::size_t used = gpu.stats().used_bytes;
  for (const host_copy copy : {host_copy::retain, host_copy::retain, host_copy::release}) {
    gpu.pause();
    gpu.pause(contents::discard);  // a repeat changes nothing
    EXPECT_TRUE(gpu.paused());
    EXPECT_EQ(gpu.stats().reserved_bytes, 0U);
    EXPECT_EQ(gpu.stats().used_bytes, used);
    EXPECT_EQ(sim::live().physical_handles + sim::live().mappings, 0U);
    gpu.validate();
    gpu.resume(copy);
    gpu.resume(copy);
    EXPECT_TRUE(are_intact(all));
    gpu.validate();
    EXPECT_EQ(sim::live().registrations != 0, sim::active() && copy == host_copy::retain);
  }
  gpu.deallocate(s, gpu.allocate(s, 100 * mib));
}

TEST_F(Pause, ATrimDropsARetainedHostCopyButNotOneInUse) {
  const std::vector<filled> all = populate(gpu);
  gpu.pause();
  gpu.trim();
  gpu.resume(host_copy::retain);
  EXPECT_TRUE(are_intact(all));
  gpu.trim();
  EXPECT_EQ(sim::live().registrations, 0U);
}

TEST_F(Pause, ATrimDropsTheHostCopyOnceEveryBlockIsFreed) {
  const std::vector<filled> all = populate(gpu);
  gpu.pause();
  for (const filled& each : all) gpu.deallocate(s, each.block);
  gpu.trim();
  EXPECT_EQ(sim::live().registrations, 0U);
  gpu.resume();
}

TEST_F(Pause, DiscardingAfterARetainedCopyRestoresNoStaleBytes) {
  populate(gpu);
  gpu.pause();
  gpu.resume(host_copy::retain);
  const std::uint64_t copies = sim::calls("cuMemcpyAsync");
  gpu.pause(contents::discard);
  gpu.resume();
  EXPECT_EQ(sim::calls("cuMemcpyAsync"), copies);
}

TEST_F(Pause, WaitsForQueuedWork) {
  void* const block = gpu.allocate(s, mib);
  fill(s, block, mib, 1);
  gate stalled(s);
  fill(s, block, mib, 2);
  stalled.open_after_ms(50);
  gpu.pause();
  EXPECT_TRUE(stalled.is_open());
  gpu.resume();
  EXPECT_TRUE(holds(block, mib, 2));
}

TEST_F(Pause, RefusesEveryAllocationAndTakesEveryFree) {
  for (int i = 0; i < 100; ++i) temporary(gpu, s, kib);
  void* const large = gpu.allocate(s, 64 * mib);
  void* const bound = gpu.allocate_bound(s, 8 * mib);
  void* const small = gpu.allocate(s, kib);
  void* const kept = gpu.allocate(s, kib);
  void* const growing = gpu.allocate_growable(s, gib);
  gpu.resize_growable(s, growing, 32 * mib);
  fill(s, kept, kib, 9);
  gpu.pause();
  gpu.deallocate(s, large);
  gpu.deallocate(s, small);
  gpu.deallocate_bound(bound);
  gpu.resize_growable(s, growing, 0);
  EXPECT_TRUE(throws_saying<error>([&] { (void)gpu.allocate(s, kib); }, "paused"));
  EXPECT_TRUE(throws_saying<error>([&] { (void)gpu.allocate_sync(kib); }, "paused"));
  EXPECT_TRUE(throws_saying<error>([&] { (void)gpu.allocate_bound(s, 8 * mib); }, "paused"));
  EXPECT_TRUE(throws_saying<error>([&] { gpu.resize_growable(s, growing, 1); }, "paused"));
  gpu.resume();
  EXPECT_TRUE(holds(kept, kib, 9));
  EXPECT_EQ(gpu.stats().reserved_bytes, 2 * mib);
  gpu.validate();
}

TEST_F(Pause, OldGraphsReplayWithTheirScratchAndTheBlocksThatTheyKeep) {
  load_kernels();
  void* const weights = gpu.allocate(s, mib);
  void* const result = gpu.allocate(s, mib);
  fill(s, weights, mib, 3);
  graph model = graph::capture(s, [&] {
    gpu.attach(s, weights, mib);
    void* const scratch = gpu.allocate(s, 8 * mib);
    launch_add(s, scratch, weights, 0x01010101, mib / 4);
    launch_add(s, result, scratch, 0x01010101, mib / 4);
    gpu.deallocate(s, scratch);
  });
  gpu.deallocate(s, weights);
  model.launch(s);
  fill(s, result, mib, 0);
  gpu.pause();
  EXPECT_EQ(gpu.stats().reserved_bytes, 0U);
  gpu.resume();
  model.launch(s);
  s.synchronize();
  EXPECT_TRUE(holds(result, mib, 5));
}

TEST_F(Pause, HarmsNoCapture) {
  const std::vector<filled> all = populate(gpu);
  const stream other;
  const device_arena second;
  const native_graph captured(other, [&] {
    temporary(second, other, mib);
    gpu.pause();
    on_other_thread([&] { gpu.resume(); });
  });
  EXPECT_EQ(captured.node_count(), 1U);
  EXPECT_TRUE(are_intact(all));
}

TEST_F(Pause, AResumeTakesIdleMemoryFromItsBudgetOrChangesNothing) {
  const budget shared(160 * mib);
  const device_arena first({.budget = shared});
  const device_arena second({.budget = shared});
  void* const block = first.allocate(s, 100 * mib);
  fill(s, block, 100 * mib, 7);
  first.pause();
  void* const rival = second.allocate(s, 100 * mib);
  EXPECT_THROW(first.resume(), out_of_memory);
  EXPECT_TRUE(first.paused());
  EXPECT_EQ(shared.reserved_bytes(), second.stats().reserved_bytes);
  second.deallocate(s, rival);
  first.resume();
  EXPECT_TRUE(holds(block, 100 * mib, 7));
}

TEST_F(Pause, AResumeThatRunsShortHalfwayLeavesNothingMapped) {
  SKIP_ON_GPU();
  const std::vector<filled> all = populate(gpu);
  gpu.pause();
  sim::set_device_memory(0, 40 * mib);
  EXPECT_THROW(gpu.resume(), out_of_memory);
  sim::set_device_memory(0, 80 * gib);
  EXPECT_EQ(sim::live().mappings + gpu.stats().reserved_bytes, 0U);
  gpu.resume();
  EXPECT_TRUE(are_intact(all));
}

TEST_F(Pause, AFailedUnmappingLosesNothingEvenIfContentsAreDiscarded) {
  SKIP_ON_GPU();
  const std::vector<filled> all = populate(gpu);
  gpu.trim();
  sim::fail_named("cuMemUnmap", 4, CUDA_ERROR_UNKNOWN);
  EXPECT_THROW(gpu.pause(contents::discard), error);
  EXPECT_FALSE(gpu.paused());
  EXPECT_TRUE(are_intact(all));
  gpu.validate();
}

TEST_F(Pause, AnArenaThatDiesPausedLeavesNothing) {
  const sim::live_objects before = sim::live();
  {
    const device_arena brief;
    populate(brief);
    brief.resize_growable(s, brief.allocate_growable(s, gib), mib);
    brief.pause();
  }
  EXPECT_EQ(sim::live(), before);
}

TEST_F(Pause, ClassicSegmentsSayThatTheyCannot) {
  const device_arena classic({.backing = arena_backing::classic});
  EXPECT_TRUE(throws_saying<error>([&] { classic.pause(); }, "maps pages"));
  EXPECT_TRUE(throws_saying<error>([&] { (void)classic.allocate_growable(s, mib); }, "maps pages"));
  classic.resume();
  temporary(classic, s, kib);
}

}  // namespace
}  // namespace holdfast::test
