// What stays with PyTorch's own allocator: older blocks, and pools with an allocator of their own.
#include <memory>
#include <vector>

#include "helpers.hpp"

namespace holdfast::test {
namespace {

/// A user's source of segments. PyTorch only allocates and frees with it.
class segment_source final : public torch::native_front {
 public:
  explicit segment_source(caching::CUDAAllocator& native)
      : native_front(*holdfast_framework_library(framework::interface_version), native) {}

  void* raw_alloc(std::size_t bytes) override {
    void* begin = nullptr;
    if (cudaMalloc(&begin, bytes) != cudaSuccess) return nullptr;
    segments.push_back(begin);
    return begin;
  }

  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t) override { return raw_alloc(bytes); }

  void raw_delete(void* begin) override {
    EXPECT_EQ(std::erase(segments, begin), 1U);
    EXPECT_EQ(cudaFree(begin), cudaSuccess);
  }

  std::vector<void*> segments;
};

std::shared_ptr<segment_source> install_with_native_pool() {
  auto source = std::make_shared<segment_source>(install());
  caching::createOrIncrefPool(0, user_pool, source);
  return source;
}

TORCH_TEST(older_blocks_count_and_return_to_the_native_allocator) {
  start_cuda();
  DataPtr older = allocate_on(0, 1000);
  void* const raw = caching::raw_alloc(2 * mib);
  DataPtr elsewhere = allocate_on(1, mib);
  caching::CUDAAllocator& native = install();
  DataPtr newer = allocate(512);
  EXPECT_EQ(allocated(0), 1024 + 2 * mib + 512);
  EXPECT_EQ(allocated(1), mib);
  EXPECT_EQ(now(native.getDeviceStats(0).allocation), 2U);

  older.clear();
  caching::raw_delete(raw);
  elsewhere.clear();
  EXPECT_EQ(now(native.getDeviceStats(0).allocation), 0U);
  EXPECT_EQ(active(0), 512U);
  newer.clear();
  caching::emptyCache();
  EXPECT_EQ(reserved(0) + reserved(1), 0U);
  EXPECT_EQ(now(native.getDeviceStats(0).reserved_bytes), 0U);
}

TORCH_TEST(older_blocks_of_any_size_leave_the_figures_at_zero) {
  start_cuda();
  std::vector<DataPtr> older;
  for (const std::size_t bytes : {std::size_t{1}, mib, mib + 1, 11 * mib + 1, 19 * mib + 512}) {
    older.push_back(allocate(bytes));
  }
  caching::recordStream(older.back(), side_stream());
  older.pop_back();
  install();
  older.clear();
  caching::emptyCache();
  const DeviceStats found = stats();
  for (const auto& figure : {found.allocated_bytes, found.active_bytes, found.reserved_bytes}) {
    for (const c10::CachingAllocator::Stat& each : figure) EXPECT_EQ(each.current, 0);
  }
}

TORCH_TEST(an_earlier_fraction_still_holds) {
  sim::set_device_memory(0, gib);
  start_cuda();
  caching::setMemoryFraction(0.25, 0);
  install();
  EXPECT_EQ(caching::getMemoryFraction(0), 0.25);
  EXPECT_THROW(allocate(300 * mib), c10::OutOfMemoryError);
}

TORCH_TEST(an_older_block_can_be_freed_in_a_capture) {
  start_cuda();
  DataPtr older = allocate(mib);
  install();
  const CUDAStream stream = side_stream();
  caching::recordStream(older, stream);
  capture(stream, graph_pool, [&] {
    const std::uint64_t before = sim::calls("cuEventRecord");
    older.clear();
    EXPECT_EQ(sim::calls("cuEventRecord"), before);
  });
  caching::emptyCache();
  EXPECT_EQ(active(), 0U);
}

TORCH_TEST(emptying_the_cache_leaves_a_capture_valid) {
  const auto source = install_with_native_pool();
  allocate_in(user_pool, mib);
  caching::releasePool(0, user_pool);
  const auto graph = capture(side_stream(), graph_pool, [] {
    fill(current_stream(), allocate(mib).get(), mib, 1);
    caching::emptyCache();
  });
  EXPECT_EQ(source->segments.size(), 1U);
  EXPECT_EQ(graph->node_count(), 1U);
}

TORCH_TEST(the_native_cache_makes_room_for_the_arena) {
  sim::set_device_memory(0, 256 * mib);
  start_cuda();
  DataPtr older = allocate(200 * mib);
  install();
  EXPECT_THROW(allocate(200 * mib), c10::OutOfMemoryError);
  older.clear();
  EXPECT_NE(allocate(200 * mib).get(), nullptr);
}

TORCH_TEST(the_arena_makes_room_for_a_native_pool) {
  sim::set_device_memory(0, 256 * mib);
  const auto source = install_with_native_pool();
  DataPtr ordinary = allocate(200 * mib);
  EXPECT_THROW(allocate_in(user_pool, 200 * mib), c10::OutOfMemoryError);
  EXPECT_EQ(stats().num_ooms, 1);
  ordinary.clear();
  const DataPtr block = allocate_in(user_pool, 200 * mib);
  EXPECT_EQ(source->segments, std::vector{block.get()});
}

TORCH_TEST(a_native_pool_draws_on_its_own_allocator) {
  const auto source = install_with_native_pool();
  DataPtr block = allocate_in(user_pool, 20 * mib);
  EXPECT_EQ(source->segments, std::vector{block.get()});
  EXPECT_EQ(block.get_deleter(), allocate(0).get_deleter());
  EXPECT_EQ(caching::getPoolUseCount(0, user_pool), 1);
  EXPECT_EQ(allocated(), 20 * mib);
  EXPECT_EQ(reserved(), 20 * mib);
  EXPECT_EQ(caching::snapshot(user_pool).segments.size(), 1U);

  block.clear();
  caching::releasePool(0, user_pool);
  caching::emptyCache(user_pool);
  EXPECT_TRUE(source->segments.empty());
  EXPECT_EQ(active() + reserved(), 0U);
}

TORCH_TEST(a_native_block_waits_for_a_recorded_stream) {
  install_with_native_pool();
  const using_pool route(user_pool);
  DataPtr block = allocate(mib);
  const void* const begin = block.get();
  const CUDAStream user = side_stream();
  const gate busy(user.stream());
  caching::recordStream(block, user);
  block.clear();
  EXPECT_FALSE(is_reused(begin, mib));
  EXPECT_EQ(active(), mib);
}

TORCH_TEST(a_native_checkpoint_gives_blocks_the_one_deleter) {
  install_with_native_pool();
  DataPtr block = allocate_in(user_pool, mib);
  const void* const begin = block.get();
  const auto state = caching::getCheckpointState(0, user_pool);
  block.clear();
  caching::CheckpointDelta delta = caching::setCheckpointPoolState(0, state);
  ASSERT_EQ(delta.dataptrs_allocd.size(), 1U);
  EXPECT_EQ(delta.dataptrs_allocd[0].get(), begin);
  EXPECT_EQ(delta.dataptrs_allocd[0].get_deleter(), caching::get()->raw_deleter());
  EXPECT_EQ(allocated(), mib);
  delta.dataptrs_allocd.clear();
  EXPECT_EQ(active(), 0U);
}

TORCH_TEST(a_pool_that_splits_no_segment_becomes_native) {
  caching::CUDAAllocator& native = install();
  caching::createOrIncrefPool(0, user_pool);
  caching::setNoSplit(0, user_pool);
  const std::array blocks{allocate_in(user_pool, 2 * mib), allocate_in(user_pool, 2 * mib)};
  EXPECT_EQ(native.snapshot(user_pool).segments.size(), blocks.size());
  EXPECT_EQ(caching::getPoolUseCount(0, user_pool), 1);
}

}  // namespace
}  // namespace holdfast::test
