// Blocks that lie on the pages of several holes. See Note [Views].
#include <vector>

#include "core/helpers.hpp"

namespace holdfast::test {
namespace {

constexpr std::size_t hole = 64 * mib;
constexpr std::size_t stitched = 3 * hole - 5 * mib;

/// The parameter says whether blocks are bound.
struct Stitching : fixture, ::testing::WithParamInterface<bool> {
  void* allocate(std::size_t bytes) const {
    return GetParam() ? gpu.allocate_bound(s, bytes) : gpu.allocate(s, bytes);
  }
  void free(void* block) const {
    GetParam() ? gpu.deallocate_bound(block) : gpu.deallocate(s, block);
  }

  /// Three blocks, each followed by a survivor that holds a 1.
  std::vector<void*> alternate() {
    std::vector<void*> between;
    for (int i = 0; i < 3; ++i) {
      between.push_back(allocate(hole));
      survivors.push_back(allocate(hole));
      fill(s, survivors.back(), hole, 1);
    }
    return between;
  }

  void make_holes() {
    for (void* each : alternate()) free(each);
  }

  void expect_intact(const void* block, std::uint8_t value) const {
    s.synchronize();
    EXPECT_TRUE(holds(block, stitched, value));
    for (const void* each : survivors) EXPECT_TRUE(holds(each, hole, 1));
    gpu.validate();
  }

  const stream s;
  const device_arena gpu;
  std::vector<void*> survivors;
};

INSTANTIATE_TEST_SUITE_P(OrdinaryAndBound, Stitching, ::testing::Bool());

TEST_P(Stitching, HolesServeALargerBlockWhileWorkStillUsesThem) {
  const std::vector<void*> between = alternate();
  const std::size_t reserved = gpu.stats().reserved_bytes;
  gate stalled(s);
  for (void* each : between) {
    fill(s, each, hole, 2);
    free(each);
  }
  void* const block = allocate(stitched);
  fill(s, block, stitched, 3);
  EXPECT_FALSE(stalled.is_open());
  EXPECT_EQ(gpu.stats().reserved_bytes, reserved);
  stalled.open();
  expect_intact(block, 3);
}

TEST_P(Stitching, ItsPagesServeNobodyElseUntilItIsFreed) {
  make_holes();
  void* const block = allocate(stitched);
  fill(s, block, stitched, 3);
  for (const std::size_t bytes : {stitched, hole, 4 * mib}) fill(s, allocate(bytes), bytes, 4);
  gpu.trim();
  expect_intact(block, 3);
}

TEST_P(Stitching, AnotherStreamDoesNotGetHolesThatWorkStillUses) {
  const std::vector<void*> between = alternate();
  const stream other;
  gate stalled(s);
  for (void* each : between) {
    fill(s, each, hole, 2);
    free(each);
  }
  gpu.flush(s);
  void* const block =
      GetParam() ? gpu.allocate_bound(other, stitched) : gpu.allocate(other, stitched);
  fill(other, block, stitched, 3);
  other.synchronize();
  stalled.open();
  expect_intact(block, 3);
}

TEST_P(Stitching, ALoopMapsNothingAfterItsFirstStep) {
  make_holes();
  std::uint64_t maps = 0;
  for (int step = 0; step < 20; ++step) {
    free(allocate(stitched));
    const std::vector<void*> again{allocate(hole), allocate(hole), allocate(hole)};
    for (void* each : again) free(each);
    if (step == 0) maps = sim::calls("cuMemMap");
  }
  EXPECT_EQ(sim::calls("cuMemMap"), maps);
  EXPECT_EQ(gpu.stats().peak_reserved_bytes, 6 * hole);
}

TEST_P(Stitching, ARecordedUseDelaysItsPages) {
  make_holes();
  void* const block = allocate(stitched);
  const stream reader;
  gate stalled(reader);
  fill(reader, block, stitched, 2);
  gpu.record_use(reader, block, stitched);
  free(block);
  gpu.validate();
  void* const next = allocate(stitched);
  fill(s, next, stitched, 3);
  s.synchronize();
  stalled.open();
  reader.synchronize();
  expect_intact(next, 3);
  gpu.trim();
  EXPECT_LT(gpu.stats().reserved_bytes, 6 * hole + 2 * mib);
}

TEST_P(Stitching, ItLastsThroughAPause) {
  make_holes();
  void* const block = allocate(stitched);
  fill(s, block, stitched, 3);
  gpu.pause();
  EXPECT_EQ(sim::live().mappings + sim::live().physical_handles, 0U);
  gpu.resume();
  expect_intact(block, 3);
}

TEST_P(Stitching, ATrimTakesItsViewWithItsPages) {
  const sim::live_objects before = sim::live();
  make_holes();
  free(allocate(stitched));
  for (void* each : survivors) free(each);
  gpu.trim();
  EXPECT_EQ(sim::live().physical_handles, before.physical_handles);
  EXPECT_EQ(sim::live().reserved_address_bytes, before.reserved_address_bytes);
}

TEST_P(Stitching, ALimitIsMetWithNoWait) {
  make_holes();
  gpu.set_limit(6 * hole);
  const std::uint64_t waits = sim::device_waits();
  gate stalled(s);
  free(allocate(stitched));
  EXPECT_FALSE(stalled.is_open());
  EXPECT_EQ(sim::device_waits(), waits);
}

TEST_P(Stitching, APageWithHolesAtBothEndsIsInAViewOnce) {
  gpu.set_limit(64 * mib);
  void* const before = allocate(20 * mib + 384 * kib);
  void* const survivor = allocate(1280 * kib);
  void* const after = allocate(20 * mib + 384 * kib);
  allocate(22 * mib);
  free(before);
  free(after);
  free(allocate(40 * mib + 256 * kib));
  EXPECT_THROW(allocate(40 * mib + 512 * kib), out_of_memory);
  free(survivor);
  EXPECT_THROW(allocate(43 * mib), out_of_memory);
  gpu.validate();
}

TEST_P(Stitching, HundredsOfHolesServeWhatTheyCanAndKeepTheirPagesOtherwise) {
  gpu.set_limit(6 * gib + 1820 * mib);
  allocate(6 * gib);  // so that the holes are no large share of the arena
  std::vector<void*> blocks(600);
  for (void*& each : blocks) each = allocate(3 * mib);
  for (std::size_t i = 0; i < blocks.size(); i += 2) free(blocks[i]);  // a page and a half each
  const std::uint64_t unmapped = sim::calls("cuMemUnmap");
  EXPECT_THROW(allocate(640 * mib), out_of_memory);
  if (!GetParam()) {
    EXPECT_EQ(sim::calls("cuMemUnmap"), unmapped);
  }
  void* const block = allocate(620 * mib);
  fill(s, block, 620 * mib, 1);
  gpu.validate();
}

TEST(StitchingOnABudget, HundredsOfHolesDoNotKeepANeighbourFromBeingAsked) {
  use_device();
  const stream s;
  const budget shared(8 * gib);
  const device_arena fragmented({.limit = 8 * gib, .budget = shared});
  const device_arena idle({.budget = shared});
  idle.deallocate_sync(idle.allocate_sync(2000 * mib));
  static_cast<void>(fragmented.allocate(s, 4944 * mib));
  std::vector<void*> blocks(600);
  for (void*& each : blocks) each = fragmented.allocate(s, 2 * mib);
  for (std::size_t i = 0; i < blocks.size(); i += 2) fragmented.deallocate(s, blocks[i]);
  EXPECT_NO_THROW(static_cast<void>(fragmented.allocate(s, 2304 * mib)));
}

TEST_P(Stitching, ASecondFreeIsReported) {
  make_holes();
  void* const block = allocate(stitched);
  free(block);
  free(block);
  EXPECT_EQ(take_diagnostics().size(), 1U);
  gpu.validate();
}

}  // namespace
}  // namespace holdfast::test
