// What the PyTorch backend and the CuPy module ask of libholdfast, without either framework.
#include <chrono>
#include <optional>
#include <thread>

#include "c_api/helpers.hpp"
#include "framework/memory.hpp"
#include "framework/segments.hpp"

namespace holdfast::test {
namespace {

using framework::free_result;
using framework::no_pool;

framework::library& library() { return *holdfast_framework_library(framework::interface_version); }

free_result drop(framework::device_memory& memory, void* begin) {
  framework::block freed;
  return memory.free(begin, freed);
}

class Framework : public fixture {
 protected:
  ~Framework() override {
    memory.set_limit(SIZE_MAX);
    memory.trim();
    EXPECT_EQ(memory.stats().reserved_bytes, 0U);
  }

  bool is_reused(stream_ref on, const void* block, framework::pool_id pool = no_pool) {
    std::vector<void*> others(8);
    bool reused = false;
    for (void*& each : others) {
      each = memory.allocate(on.get(), mib, pool);
      reused = reused || overlap(each, mib, block, mib);
    }
    for (void* each : others) drop(memory, each);
    return reused;
  }

  framework::device_memory& memory = library().open(0);
  const stream s;
  const stream side;
};

TEST_F(Framework, RecordStreamCoversWorkQueuedUntilTheFreeAndEndsWithItsBlock) {
  void* const block = memory.allocate(s.get(), mib, no_pool);
  memory.record_stream(block, side.get(), 0);
  gate later_work(side);
  EXPECT_EQ(drop(memory, block), free_result::delayed);
  void* const next = memory.allocate(s.get(), mib, no_pool);
  EXPECT_NE(next, block);
  later_work.open();
  synchronize(side);
  EXPECT_EQ(memory.reuse(s.get(), mib, no_pool), block);
  memory.record_stream(block, s.get(), 0);
  EXPECT_EQ(drop(memory, block), free_result::complete);
  EXPECT_EQ(drop(memory, block), free_result::unknown);
  drop(memory, next);
}

TEST_F(Framework, ABranchOfACaptureKeepsARecordedBlockUntilTheCaptureEnds) {
  constexpr framework::pool_id pool = 1;
  void* block = nullptr;
  const native_graph graph(s, [&] {
    block = memory.allocate(s.get(), mib, pool);
    order(s, side);
    memory.record_stream(block, side.get(), 0);
    fill(side, block, mib, 1);
    drop(memory, block);
    EXPECT_FALSE(is_reused(s, block, pool));
    memory.trim();
    order(side, s);
  });
  EXPECT_EQ(graph.node_count(), 1);
  memory.end_captures();
  EXPECT_TRUE(memory.restore({block, mib, s.get(), pool}));
  EXPECT_FALSE(memory.restore({block, mib, s.get(), pool}));
  drop(memory, block);
  memory.close_pool(pool);
}

TEST_F(Framework, AStreamThatBeginsToCaptureDuringAFreeKeepsItsCapture) {
  SKIP_ON_GPU();
  void* const block = memory.allocate(s.get(), mib, no_pool);
  memory.record_stream(block, side.get(), 0);
  sim::block_named("cuEventRecord");
  std::thread freeing([&] { drop(memory, block); });
  EXPECT_TRUE(eventually([] { return sim::blocked_calls() == 1; }));
  const native_graph unharmed(side, [&] {
    sim::unblock();
    freeing.join();
    EXPECT_FALSE(is_reused(s, block));
  });
  memory.end_captures();
  synchronize(side);
  EXPECT_TRUE(is_reused(s, block));
}

TEST_F(Framework, ARecordedBlockServesOneThreadWhileAnotherWaitsForIt) {
  memory.set_limit(64 * mib);
  void* const block = memory.allocate(s.get(), 48 * mib, no_pool);
  memory.record_stream(block, side.get(), 0);
  gate busy(side);
  drop(memory, block);
  std::thread trimming([&] { memory.trim(); });
  std::this_thread::sleep_for(std::chrono::milliseconds(30));
  busy.open_after_ms(100);
  EXPECT_NO_THROW(drop(memory, memory.allocate(s.get(), 48 * mib, no_pool)));
  trimming.join();
}

TEST_F(Framework, ABlocksSegmentIsWhatTheDriverAllocated) {
  void* const first = memory.allocate(s.get(), kib, no_pool);
  void* const second = memory.allocate(s.get(), kib, no_pool);
  const framework::block segment = memory.segment_around(memory.find(second));
  EXPECT_EQ(segment.bytes, 2 * mib);
  EXPECT_EQ(segment.begin, memory.segment_around(memory.find(first)).begin);
  drop(memory, first);
  drop(memory, second);
}

TEST_F(Framework, APoolKeepsItsFreeMemoryUntilItIsClosedAndTheDeviceHasFinished) {
  constexpr framework::pool_id pool = 2;
  void* const block = memory.allocate(s.get(), mib, pool);
  drop(memory, block);
  memory.trim();
  EXPECT_EQ(memory.stats().graph_bytes, mib);
  memory.close_pool(pool);
  EXPECT_FALSE(is_reused(s, block));
  gate replay(side);
  fill(side, block, mib, 1);
  replay.open_after_ms(30);
  memory.trim();
  EXPECT_TRUE(replay.is_open());
}

TEST_F(Framework, APoolAtTheLimitGrowsByWhatIsMissing) {
  constexpr framework::pool_id pool = 3;
  memory.set_limit(64 * mib);
  drop(memory, memory.allocate(s.get(), 40 * mib, pool));
  drop(memory, memory.allocate(side.get(), 20 * mib, no_pool));
  drop(memory, memory.allocate(s.get(), 60 * mib, pool));
  EXPECT_THROW(memory.allocate(s.get(), 10 * mib, no_pool), std::bad_alloc);
  memory.close_pool(pool);
}

TEST_F(Framework, AnEndedStreamsMemoryPassesToItsHandleOnceItsWorkHasFinished) {
  SKIP_ON_GPU();  // where the next stream may get another handle
  std::optional<stream> brief(std::in_place);
  void* const block = memory.allocate(brief->get(), mib, no_pool);
  gate stall(*brief);
  drop(memory, block);
  for (const bool has_finished : {false, true}) {
    if (has_finished) stall.open();
    if (has_finished) CU(cuCtxSynchronize());
    memory.end_stream(brief->get());
    brief.reset();
    brief.emplace();
    if (has_finished) continue;
    EXPECT_FALSE(is_reused(*brief, block));
  }
  const std::size_t reserved = memory.stats().reserved_bytes;
  for (int round = 0; round < 100; ++round) {
    drop(memory, memory.allocate(brief->get(), mib, no_pool));
    memory.end_stream(brief->get());
    CU(cuCtxSynchronize());
    brief.reset();
    brief.emplace();
  }
  EXPECT_EQ(memory.stats().reserved_bytes, reserved);
}

TEST_F(Framework, PiecesTileTheReservedBytes) {
  void* const tensor = memory.allocate(s.get(), 5000, no_pool);
  void* const native = allocate(default_of(0), s.get(), mib);
  drop(memory, memory.allocate(s.get(), 3 * mib, 4));
  std::size_t total = 0;
  std::size_t requested = 0;
  std::size_t in_pool = 0;
  for (const framework::piece& each : memory.pieces()) {
    total += each.size;
    requested += each.what.bytes;
    in_pool += each.what.pool == 4 ? each.size : 0;
  }
  EXPECT_EQ(total, memory.stats().reserved_bytes);
  EXPECT_EQ(requested, 5000 + mib);
  EXPECT_EQ(in_pool, 3 * mib);
  drop(memory, tensor);
  holdfast_free(default_of(0), s.get(), native);
  memory.close_pool(4);
}

TEST_F(Framework, AnotherContextsWorkIsWaitedFor) {
  SKIP_WITHOUT_GPU();
  CUcontext own = nullptr;
  CU(HARDWARE_ONLY(cuCtxCreate)(&own, nullptr, 0, 0));
  void* const block = memory.allocate(nullptr, mib, no_pool);
  {
    gate stall(CU_STREAM_LEGACY);
    fill(CU_STREAM_LEGACY, block, mib, 1);
    drop(memory, block);
    stall.open_after_ms(30);
    on_other_thread([&] { memory.trim(); });
    EXPECT_TRUE(stall.is_open());
  }
  drop(memory, memory.allocate(nullptr, mib, no_pool));
  CU(HARDWARE_ONLY(cuCtxDestroy)(own));
  use_device();
}

TEST_F(Framework, AMemPoolsSegmentCountsAndIsAWholeAllocationThatReachesTheDriver) {
  EXPECT_EQ(holdfast_set_default(create().get()), HOLDFAST_IN_USE);
  memory.set_limit(32 * mib);
  drop(memory, memory.allocate(s.get(), 20 * mib, no_pool));
  void* segment = nullptr;
  const native_graph graph(s,
                           [&] { segment = holdfast_hook_allocate_segment(20 * mib, 0, s.get()); });
  EXPECT_EQ(memory.stats().used_bytes, 20 * mib);
  EXPECT_EQ(holdfast_hook_allocate_segment(20 * mib, 0, s.get()), nullptr);
  CUipcMemHandle handle;
  CU(cuIpcGetMemHandle(&handle, device_pointer(segment)));
  gate pending(s);
  pending.open_after_ms(30);
  holdfast_hook_free_segment(segment, 20 * mib, 0, s.get());
  EXPECT_TRUE(pending.is_open());
  EXPECT_EQ(memory.stats().reserved_bytes, 0U);
}

TEST(FrameworkDefaults, ADriverPoolServesUnderTheSameRule) {
  in_fresh_process([] {
    succeed(holdfast_set_default(create(HOLDFAST_DEVICE, HOLDFAST_POOL).release()));
    framework::device_memory& memory = library().open(0);
    const stream s;
    void* const block = memory.allocate(s.get(), mib, no_pool);
    EXPECT_EQ(memory.stats().used_bytes, mib);
    drop(memory, block);
    EXPECT_NE(memory.allocate(stream().get(), mib, no_pool), block);
    EXPECT_EQ(memory.reuse(s.get(), mib, no_pool), block);
  });
}

TEST(FrameworkDefaults, PlainCopiesWorkBetweenDevicesWithoutPeerAccess) {
  SKIP_ON_GPU();
  in_fresh_process([] {
    sim::set_peer_access(false);
    library().expect_plain_peer_copies();
    library().open(1);
    framework::device_memory& memory = library().open(0);
    memory.allocate(nullptr, mib, no_pool);
    EXPECT_EQ(sim::calls("cuMemCreate"), 0U);
  });
}

}  // namespace
}  // namespace holdfast::test
