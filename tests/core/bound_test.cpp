// The frameworks' rule: a freed block stays with its stream until a device-wide wait.
#include <optional>
#include <random>
#include <thread>

#include "support/resources.hpp"

namespace holdfast::test {

class Bound : public fixture {
 protected:
  /// Whether any of the stream's next few blocks, of either kind, gets that memory.
  bool is_reused(stream_ref on, const void* block, std::size_t bytes = mib) const {
    bool reused = false;
    std::vector<std::pair<void*, void*>> others(8);
    for (auto& [bound, plain] : others) {
      bound = arena.allocate_bound(on, bytes);
      plain = arena.allocate(on, bytes);
      reused = reused || overlap(bound, bytes, block, bytes) || overlap(plain, bytes, block, bytes);
    }
    for (const auto& [bound, plain] : others) {
      arena.deallocate_bound(bound);
      arena.deallocate(on, plain);
    }
    return reused;
  }

  const device_arena arena;
  const stream s;
  const stream other;
};

TEST_F(Bound, AFreedBlockGoesOnlyToItsStreamEvenIfThatIsIdle) {
  for (const std::size_t bytes : {kib, mib, 40 * mib}) {
    void* const block = arena.allocate_bound(s, bytes);
    EXPECT_EQ(device_pointer(block) % 512, 0U);
    arena.deallocate_bound(block);
    synchronize(s);
    EXPECT_FALSE(is_reused(other, block, bytes));
    EXPECT_EQ(arena.allocate_bound(s, bytes), block);
    arena.deallocate_bound(block);
  }
  EXPECT_TRUE(drains(arena));
}

TEST_F(Bound, AFreeMakesNoDriverCallSoItsStreamMayBeGone) {
  void* const block = arena.allocate_bound(stream(), mib);
  const std::uint64_t calls = sim::calls();
  arena.deallocate_bound(block);
  EXPECT_EQ(sim::calls(), calls);
  EXPECT_FALSE(is_reused(stream(), block));  // which gets the dead stream's handle
  EXPECT_TRUE(drains(arena));
}

TEST_F(Bound, OthersGetItOnlyAfterAWaitForEveryStream) {
  for (const bool trims : {true, false}) {
    arena.set_limit(32 * mib);
    void* const block = arena.allocate_bound(s, 24 * mib);
    gate stall(other);
    fill(other, block, 24 * mib, 1);
    arena.deallocate_bound(block);
    stall.open_after_ms(30);
    trims ? arena.trim() : arena.deallocate_bound(arena.allocate_bound(stream(), 24 * mib));
    EXPECT_TRUE(stall.is_open());
    EXPECT_TRUE(drains(arena));
  }
}

TEST_F(Bound, MisuseIsReportedAndChangesNothing) {
  auto* const bound = static_cast<char*>(arena.allocate_bound(s, mib));
  void* const plain = arena.allocate(s, mib);
  arena.deallocate(s, bound);
  arena.deallocate_bound(plain);
  arena.deallocate_bound(bound + 512);
  EXPECT_EQ(take_diagnostics().size(), 3U);
  EXPECT_EQ(arena.stats().used_bytes, 2 * mib);
  arena.deallocate_bound(bound);
  arena.deallocate_bound(bound);
  EXPECT_EQ(take_diagnostics().size(), 1U);
  arena.deallocate(s, plain);
  arena.deallocate_bound(arena.allocate_bound(s, 0));
  EXPECT_THROW((void)arena.allocate_bound(s, unlimited), out_of_memory);
  EXPECT_TRUE(drains(arena));
}

TEST_F(Bound, ARecordedUseDelaysReuseOnItsOwnStream) {
  void* const block = arena.allocate_bound(s, mib);
  gate stall(other);
  arena.record_use(other, block, mib);
  arena.deallocate_bound(block);
  EXPECT_EQ(arena.stats().pending_bytes, mib);
  EXPECT_FALSE(is_reused(s, block));
  stall.open();
  synchronize(other);
  EXPECT_TRUE(drains(arena));
}

TEST_F(Bound, ACaptureReusesItsOwnBlocksAndItsGraphKeepsThem) {
  void* const older = arena.allocate_bound(s, mib);
  arena.deallocate_bound(older);
  void* scratch = nullptr;
  native_graph graph(s, [&] {
    for (std::uint8_t value = 1; value <= 10; ++value) {
      fill(s, scratch = arena.allocate_bound(s, mib), mib, value);
      arena.deallocate_bound(scratch);
    }
  });
  EXPECT_NE(scratch, older);
  EXPECT_EQ(arena.stats().graph_bytes, mib);
  arena.trim();
  EXPECT_FALSE(is_reused(s, scratch));
  graph.launch(s);
  synchronize(s);
  EXPECT_TRUE(holds(scratch, mib, 10));
  graph.destroy();
  EXPECT_TRUE(drains(arena));
}

TEST_F(Bound, ALoopOfCapturesNeedsTheMemoryOfAFew) {
  for (int round = 0; round < 100; ++round) {
    native_graph(s, [&] { arena.deallocate_bound(arena.allocate_bound(s, 16 * mib)); }).destroy();
    ASSERT_TRUE(eventually([&] { return arena.stats().graph_bytes == 0; }));
  }
  EXPECT_LE(arena.stats().peak_reserved_bytes, 18 * mib);
}

TEST_F(Bound, AStreamsMemoryGrowsInPlaceWhileOthersGrowToo) {
  std::vector<void*> kept;
  for (std::size_t bytes = 10 * mib; bytes <= 100 * mib; bytes += 10 * mib) {
    arena.deallocate_bound(arena.allocate_bound(s, bytes));
    kept.push_back(arena.allocate_bound(other, 2 * mib));
  }
  EXPECT_LE(arena.stats().peak_reserved_bytes, 122 * mib);
  for (void* each : kept) arena.deallocate_bound(each);
}

TEST_F(Bound, ThreadsPassBlocksAroundUnderALimit) {
  arena.set_limit(64 * mib);
  std::array<std::atomic<void*>, 8> shared{};
  std::vector<std::jthread> threads;
  for (unsigned seed = 1; seed <= 4; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      std::optional<stream> own;
      for (int step = 0; step < 1500; ++step) {
        if (step % 2 == 0) own.emplace();
        void* const block = arena.allocate_bound(*own, std::size_t{300} << random() % 13);
        arena.deallocate_bound(shared[random() % shared.size()].exchange(block));
      }
    });
  }
  threads.clear();
  for (const std::atomic<void*>& each : shared) arena.deallocate_bound(each);
  EXPECT_TRUE(drains(arena));
}

}  // namespace holdfast::test
