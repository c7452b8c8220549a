// Tensors in resources besides the default, and pauses.
#include <unordered_set>
#include <vector>

#include "c_api/helpers.hpp"
#include "helpers.hpp"

/// Stands in for PyTorch's function, and is exported as that is.
extern "C" [[gnu::noinline]] void getCurrentCUDABlasHandle(c10::DataPtr& workspace) {
  workspace = c10::cuda::CUDACachingAllocator::get()->allocate(holdfast::test::mib);
}

namespace holdfast::test {
namespace {

/// What `holdfast.torch.use` does.
class choosing {
 public:
  explicit choosing(holdfast_resource* resource) {
    dynamic_cast<torch::backend&>(*caching::get()).begin_choice(resource);
  }
  choosing(const choosing&) = delete;
  choosing& operator=(const choosing&) = delete;
  ~choosing() { torch::chosen_resources::end_choice(); }
};

DataPtr allocate_from(const owned_resource& resource, std::size_t bytes) {
  const choosing choice(resource.get());
  return allocate(bytes);
}

std::size_t used(holdfast_resource* resource) { return stats_of(resource).used_bytes; }

TORCH_TEST(a_choice_is_the_threads_and_the_devices_and_nests) {
  install();
  const owned_resource outer = create();
  const owned_resource inner = create();
  allocate(mib);  // the default's hot path could now serve this size
  std::vector<DataPtr> blocks;
  {
    const choosing choice(outer.get());
    blocks.push_back(allocate_from(inner, 2 * mib));
    blocks.push_back(allocate(mib));
    on_other_thread([&] { blocks.push_back(allocate(4 * mib)); });
    blocks.push_back(allocate_on(1, 16 * mib));
    const choosing back(default_of(0));
    blocks.push_back(allocate(8 * mib));
  }
  EXPECT_EQ(used(outer.get()), mib);
  EXPECT_EQ(used(inner.get()), 2 * mib);
  EXPECT_EQ(used(default_of(0)), 12 * mib);
  EXPECT_EQ(used(default_of(1)), 16 * mib);
  EXPECT_EQ(allocated(), 15 * mib);
  std::size_t in_snapshot = 0;
  for (const SegmentInfo& each : caching::snapshot({0, 0}).segments) {
    in_snapshot += each.allocated_size;
  }
  EXPECT_EQ(in_snapshot, 31 * mib);
  on_other_thread([&] { blocks.clear(); });
  EXPECT_EQ(used(outer.get()) + used(inner.get()) + active(), 0U);
  caching::emptyCache();
  EXPECT_EQ(reserved(), 0U);
}

TORCH_TEST(tensors_and_pools_keep_a_chosen_resource_and_no_longer) {
  install();
  owned_resource resource = create();
  DataPtr block = allocate_from(resource, mib);
  fill(legacy_stream(), block.get(), mib, 3);
  const CUDAStream stream = side_stream();
  const auto graph = capture(stream, graph_pool, [&] {
    fill(current_stream(), allocate_from(resource, mib).get(), mib, 4);
  });
  resource.reset();
  caching::emptyCache();
  EXPECT_TRUE(holds(block.get(), mib, 3));
  block.clear();
  caching::emptyCache();
  graph->launch(stream.stream());
  synchronize(stream.stream());
  EXPECT_GT(reserved(), 0U);
  const std::size_t addresses = sim::live().reserved_address_bytes;
  caching::releasePool(0, graph_pool);
  caching::emptyCache();
  EXPECT_EQ(reserved(), 0U);
  EXPECT_LT(sim::live().reserved_address_bytes, addresses);
}

TORCH_TEST(a_chosen_block_waits_for_its_recorded_streams) {
  install();
  const owned_resource resource = create();
  const choosing choice(resource.get());
  const CUDAStream reader = side_stream();
  DataPtr block = allocate(mib);
  const void* const begin = block.get();
  gate stalled(reader.stream());
  caching::recordStream(block, reader);
  block.clear();
  EXPECT_FALSE(is_reused(begin, mib));
  EXPECT_EQ(active(), mib);
  stalled.open();
  caching::emptyCache();
  EXPECT_EQ(active(), 0U);
}

TORCH_TEST(a_workspace_stays_in_the_default) {
  install();
  const owned_resource resource = create();
  const choosing choice(resource.get());
  std::array<DataPtr, 4> blocks;
  for (std::size_t i = 0; i < blocks.size(); i += 2) {
    getCurrentCUDABlasHandle(blocks[i]);
    blocks[i + 1] = allocate(4 * mib);
  }
  EXPECT_EQ(used(default_of(0)), 2 * mib);
  EXPECT_EQ(used(resource.get()), 8 * mib);
}

TORCH_TEST(a_checkpoint_spans_resources) {
  install();
  const owned_resource resource = create();
  const using_pool route(user_pool);
  std::array blocks{allocate(mib), allocate_from(resource, mib)};
  const std::unordered_set<void*> addresses{blocks[0].get(), blocks[1].get()};
  const auto state = caching::getCheckpointState(0, user_pool);
  blocks = {};
  const caching::CheckpointDelta delta = caching::setCheckpointPoolState(0, state);
  EXPECT_TRUE(caching::checkPoolLiveAllocations(0, user_pool, addresses));
  EXPECT_EQ(allocated(), 2 * mib);
}

TORCH_TEST(a_device_that_comes_later_reaches_a_chosen_block) {
  install();
  const owned_resource resource = create();
  const DataPtr block = allocate_from(resource, mib);
  caching::enablePeerAccess(1, 0);
  const CUDAGuard guard(1);
  fill(legacy_stream(), block.get(), mib, 5);
  synchronize(legacy_stream());
  EXPECT_TRUE(holds(block.get(), mib, 5));
}

TORCH_TEST(a_pause_covers_tensors_and_pools_and_hands_out_nothing) {
  install();
  const CUDAStream stream = side_stream();
  const DataPtr kept = allocate(3 * mib);
  DataPtr freed_meanwhile = allocate(mib);
  DataPtr result;
  fill(legacy_stream(), kept.get(), 3 * mib, 7);
  const auto graph = capture(stream, graph_pool, [&] {
    const DataPtr scratch = allocate(3 * mib);
    result = allocate(3 * mib);
    copy(current_stream(), scratch.get(), kept.get(), 3 * mib);
    copy(current_stream(), result.get(), scratch.get(), 3 * mib);
  });
  caching::createOrIncrefPool(0, user_pool);
  allocate_in(user_pool, mib);

  succeed(holdfast_pause(default_of(0), HOLDFAST_KEEP_CONTENTS));
  EXPECT_EQ(reserved(), 0U);
  freed_meanwhile.clear();
  EXPECT_TRUE(throws_saying<std::exception>([] { allocate(mib); }, "paused"));
  EXPECT_TRUE(throws_saying<std::exception>([] { allocate_in(user_pool, mib); }, "paused"));
  EXPECT_EQ(allocated(), 6 * mib);
  caching::emptyCache();
  caching::snapshot({0, 0});

  succeed(holdfast_resume(default_of(0), HOLDFAST_RELEASE_HOST_COPY));
  EXPECT_EQ(reserved(), stats_of(default_of(0)).reserved_bytes);
  fill(legacy_stream(), allocate_in(user_pool, mib).get(), mib, 1);
  graph->launch(stream.stream());
  synchronize(stream.stream());
  EXPECT_TRUE(holds(result.get(), 3 * mib, 7));
}

TORCH_TEST(a_retained_host_copy_outlasts_empty_cache) {
  install();
  const DataPtr kept = allocate(3 * mib);
  succeed(holdfast_pause(default_of(0), HOLDFAST_KEEP_CONTENTS));
  succeed(holdfast_resume(default_of(0), HOLDFAST_RETAIN_HOST_COPY));
  const auto pinned = [](const sim::live_objects& now) {
    return now.allocations + now.registrations + now.mappings;
  };
  const std::size_t with_copy = pinned(sim::live());
  caching::emptyCache();
  EXPECT_EQ(pinned(sim::live()), with_copy);
  succeed(holdfast_trim(default_of(0), 0));
  EXPECT_LT(pinned(sim::live()), with_copy);
}

TORCH_TEST(a_block_that_was_sent_prevents_a_pause) {
  install();
  DataPtr block = allocate(mib);
  caching::shareIpcHandle(block.get());
  EXPECT_EQ(holdfast_pause(default_of(0), HOLDFAST_KEEP_CONTENTS), HOLDFAST_IN_USE);
  block.clear();
  EXPECT_EQ(holdfast_pause(default_of(0), HOLDFAST_KEEP_CONTENTS), HOLDFAST_OK);
}

TORCH_TEST(record_stream_ignores_a_wrapped_block_but_not_a_sent_one) {
  install();
  const CUDAStream reader = side_stream();
  const gate stalled(reader.stream());
  for (const bool is_sent : {false, true}) {
    DataPtr block = allocate(mib);
    if (is_sent) caching::shareIpcHandle(block.get());
    caching::recordStream(DataPtr(block.get(), block.device()), reader);
    block.clear();
    EXPECT_EQ(active(), is_sent ? mib : 0);
  }
}

}  // namespace
}  // namespace holdfast::test
