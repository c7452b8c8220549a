// The private pools that the arena serves: those of graphs and MemPools, and their checkpoints.
#include <unordered_set>
#include <vector>

#include "helpers.hpp"

namespace holdfast::test {
namespace {

TORCH_TEST(a_pool_counts_its_users) {
  install();
  caching::createOrIncrefPool(0, user_pool);
  EXPECT_EQ(caching::getPoolUseCount(0, user_pool), 1);
  {
    const using_pool route(user_pool);
    EXPECT_EQ(caching::getPoolUseCount(0, user_pool), 2);
    EXPECT_TRUE(throws_saying<c10::Error>([] { using_pool{user_pool}; }, "already recording"));
    EXPECT_EQ(caching::getPoolUseCount(0, user_pool), 2);
  }
  EXPECT_EQ(caching::getPoolUseCount(0, user_pool), 1);
  EXPECT_EQ(caching::getPoolUseCount(1, user_pool), 0);
  caching::releasePool(0, user_pool);
  EXPECT_EQ(caching::getPoolUseCount(0, user_pool), 0);
  EXPECT_THROW(caching::endAllocateToPool(0, user_pool), c10::Error);
}

TORCH_TEST(a_pool_and_the_rest_share_no_freed_block) {
  install();
  caching::createOrIncrefPool(0, user_pool);
  const void* const outside = allocate(mib).get();
  const void* const inside = allocate_in(user_pool, mib).get();
  EXPECT_NE(inside, outside);
  EXPECT_FALSE(is_reused(inside, mib));
  EXPECT_EQ(allocate_in(user_pool, mib).get(), inside);
}

TORCH_TEST(the_latest_route_that_takes_the_stream_wins) {
  install();
  const CUDAStream chosen = side_stream();
  const using_pool outer(user_pool);
  caching::beginAllocateToPool(0, graph_pool, [&](cudaStream_t each) { return each == chosen; });
  const DataPtr in_inner = allocate_on(chosen, mib);
  const DataPtr in_outer = allocate(mib);
  caching::endAllocateToPool(0, graph_pool);
  EXPECT_TRUE(caching::checkPoolLiveAllocations(0, graph_pool, {in_inner.get()}));
  EXPECT_TRUE(caching::checkPoolLiveAllocations(0, user_pool, {in_outer.get()}));
  EXPECT_FALSE(caching::checkPoolLiveAllocations(0, user_pool, {in_inner.get()}));
  EXPECT_FALSE(caching::checkPoolLiveAllocations(0, user_pool, {}));
}

TORCH_TEST(graphs_share_a_pool_until_the_last_is_gone) {
  install();
  const CUDAStream stream = side_stream();
  std::vector<void*> scratch;
  const auto work = [&] {
    const DataPtr temporary = allocate(4 * mib);
    fill(current_stream(), temporary.get(), 4 * mib, 9);
    scratch.push_back(temporary.get());
  };
  capture(stream, graph_pool, work);
  const auto last = capture(stream, graph_pool, work);
  EXPECT_EQ(scratch[0], scratch[1]);

  caching::releasePool(0, graph_pool);
  caching::emptyCache();
  DataPtr bystander = allocate_on(stream, 4 * mib);
  fill(stream.stream(), bystander.get(), 4 * mib, 1);
  last->launch(stream.stream());
  synchronize(stream.stream());
  EXPECT_TRUE(holds(bystander.get(), 4 * mib, 1));
  EXPECT_TRUE(holds(scratch[1], 4 * mib, 9));

  bystander.clear();
  caching::releasePool(0, graph_pool);
  caching::emptyCache();
  EXPECT_EQ(reserved(), 0U);
}

TORCH_TEST(a_block_outlives_its_pool) {
  install();
  DataPtr block = allocate_in(user_pool, mib);
  fill(legacy_stream(), block.get(), mib, 3);
  caching::emptyCache();
  EXPECT_TRUE(holds(block.get(), mib, 3));
  block.clear();
  caching::emptyCache();
  EXPECT_EQ(reserved(), 0U);
}

TORCH_TEST(a_dying_pool_gives_its_memory_back) {
  install();
  allocate_in(user_pool, 64 * mib);
  caching::emptyCache(user_pool);
  EXPECT_EQ(reserved(), 0U);
}

TORCH_TEST(a_block_that_a_branch_used_is_free_once_the_capture_ends) {
  install();
  const CUDAStream stream = side_stream();
  const CUDAStream branch = side_stream();
  capture(stream, graph_pool, [&] {
    DataPtr block = allocate(mib);
    void* const begin = block.get();
    order(stream.stream(), branch.stream());
    fill(branch.stream(), begin, mib, 1);
    caching::recordStream(block, branch);
    block.clear();
    EXPECT_FALSE(is_reused(begin, mib));
    order(branch.stream(), stream.stream());
  });
  EXPECT_EQ(active(), 0U);
}

TORCH_TEST(a_spare_pool_serves_what_would_fail) {
  sim::set_device_memory(0, 256 * mib);
  install();
  caching::createOrIncrefPool(0, user_pool);
  const void* const begin = allocate_in(user_pool, 200 * mib).get();
  EXPECT_THROW(allocate(200 * mib), c10::OutOfMemoryError);
  caching::setUseOnOOM(0, user_pool, true);
  EXPECT_EQ(allocate(200 * mib).get(), begin);
  EXPECT_EQ(allocated(), 0U);
}

TORCH_TEST(a_checkpoint_brings_back_the_blocks_that_were_live) {
  install();
  caching::createOrIncrefPool(0, graph_pool);
  DataPtr small = allocate_in(graph_pool, 1000);
  DataPtr large = allocate_in(graph_pool, 3 * mib);
  const std::unordered_set<void*> saved{small.get(), large.get()};
  const void* const large_begin = large.get();
  const auto state = caching::getCheckpointState(0, graph_pool);
  small.clear();
  large.clear();
  void* const later = allocate_in(graph_pool, 2 * mib).release_context();

  caching::CheckpointDelta delta = caching::setCheckpointPoolState(0, state);
  EXPECT_EQ(delta.ptrs_freed, std::vector{later});
  EXPECT_TRUE(caching::checkPoolLiveAllocations(0, graph_pool, saved));
  EXPECT_EQ(allocated(), 1024 + 3 * mib);
  for (const DataPtr& each : delta.dataptrs_allocd) {
    EXPECT_EQ(each.get_deleter(), caching::get()->raw_deleter());
  }
  {
    const using_pool route(graph_pool);
    EXPECT_FALSE(is_reused(large_begin, 3 * mib));
  }
  delta.dataptrs_allocd.clear();
  EXPECT_EQ(allocated(), 0U);

  caching::releasePool(0, graph_pool);
  EXPECT_TRUE(throws_saying<c10::Error>([&] { caching::setCheckpointPoolState(0, state); },
                                        "pool is gone"));
}

}  // namespace
}  // namespace holdfast::test
