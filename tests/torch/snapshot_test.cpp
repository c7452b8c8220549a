// Snapshots and history, held to what PyTorch's viewer assumes of them.
#include <map>
#include <random>
#include <vector>

#include "helpers.hpp"

namespace holdfast::test {
namespace {

/// The requested size of each allocated block, by address. Checks the tiling on the way.
std::map<std::size_t, std::size_t> allocated_blocks(const caching::SnapshotInfo& snapshot) {
  std::map<std::size_t, std::size_t> found;
  std::size_t end = 0;
  std::array<std::size_t, 3> sums{};
  for (const SegmentInfo& segment : snapshot.segments) {
    EXPECT_GE(segment.address, end);
    end = segment.address;
    for (const caching::BlockInfo& block : segment.blocks) {
      EXPECT_GT(block.size, 0U);
      if (block.allocated) found[end] = block.requested_size;
      end += block.size;
    }
    EXPECT_EQ(end, segment.address + segment.total_size);
    sums[0] += segment.total_size;
    sums[1] += segment.active_size;
    sums[2] += segment.allocated_size;
  }
  EXPECT_EQ(sums, (std::array{reserved(), active(), allocated()}));
  return found;
}

TORCH_TEST(snapshots_tile_and_add_up_to_the_figures) {
  install();
  caching::createOrIncrefPool(0, user_pool);
  const std::array streams{c10::cuda::getDefaultCUDAStream(), side_stream(), side_stream()};
  std::mt19937 random(1);
  std::array<DataPtr, 30> blocks;
  std::map<std::size_t, std::size_t> expected;
  for (int step = 0; step < 400 && !testing::Test::HasFailure(); ++step) {
    DataPtr& block = blocks[random() % blocks.size()];
    if (random() % 4 == 0) caching::recordStream(block, streams[random() % streams.size()]);
    expected.erase(device_pointer(block.get()));
    block.clear();
    if (random() % 40 == 0) caching::emptyCache();

    const CUDAStreamGuard guard(streams[random() % streams.size()]);
    const std::size_t bytes = 1 + random() % (kib << random() % 14);
    block = random() % 3 == 0 ? allocate_in(user_pool, bytes) : allocate(bytes);
    expected[device_pointer(block.get())] = bytes;
    EXPECT_EQ(device_pointer(block.get()) % 512, 0U);
    EXPECT_EQ(allocated_blocks(caching::snapshot()), expected) << "at step " << step;
  }
}

TORCH_TEST(a_snapshot_of_a_pool_has_only_that_pool) {
  install();
  caching::createOrIncrefPool(0, user_pool);
  const DataPtr outside = allocate(mib);
  const CUDAStreamGuard guard(side_stream());
  const DataPtr inside = allocate_in(user_pool, 3 * mib);
  std::size_t total = 0;
  for (const SegmentInfo& each : caching::snapshot(user_pool).segments) {
    EXPECT_EQ(each.owner_private_pool_id, user_pool);
    EXPECT_EQ(each.stream, current_stream());
    total += each.allocated_size;
  }
  EXPECT_EQ(total, 3 * mib);
}

TORCH_TEST(history_follows_a_block_on_its_own_device) {
  install();
  record_history();
  c10::cuda::set_device(1);
  DataPtr block = allocate(1000);
  const std::size_t address = device_pointer(block.get());
  const CUDAStream user = side_stream();
  gate busy(user.stream());
  caching::recordStream(block, user);
  block.clear();
  const auto actions = [&](std::size_t device) {
    const caching::SnapshotInfo snapshot = caching::snapshot();
    std::vector<TraceEntry::Action> found;
    for (const TraceEntry& each : snapshot.device_traces.at(device)) {
      if (each.addr_ == address && each.size_ == 1000 && each.context_) {
        found.push_back(each.action_);
      }
    }
    return found;
  };
  EXPECT_EQ(actions(1), (std::vector{TraceEntry::ALLOC, TraceEntry::FREE_REQUESTED}));
  busy.open();
  caching::emptyCache();
  EXPECT_EQ(actions(1), (std::vector{TraceEntry::ALLOC, TraceEntry::FREE_REQUESTED,
                                     TraceEntry::FREE_COMPLETED}));
  EXPECT_TRUE(actions(0).empty());
}

TORCH_TEST(each_mapping_in_the_history_lies_in_one_segment) {
  install();
  record_history();
  const std::array blocks{allocate(kib), allocate_on(side_stream(), kib), allocate(3 * mib),
                          allocate_in(user_pool, 3 * mib)};
  const caching::SnapshotInfo snapshot = caching::snapshot();
  std::size_t mapped = 0;
  for (const TraceEntry& entry : snapshot.device_traces.at(0)) {
    if (entry.action_ != TraceEntry::SEGMENT_MAP) continue;
    mapped += entry.size_;
    EXPECT_TRUE(std::ranges::any_of(snapshot.segments, [&](const SegmentInfo& each) {
      return each.address <= entry.addr_ &&
             entry.addr_ + entry.size_ <= each.address + each.total_size;
    }));
  }
  EXPECT_EQ(mapped, reserved());
}

}  // namespace
}  // namespace holdfast::test
