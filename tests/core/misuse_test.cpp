// An arena knows its live blocks: it frees by address, and misuse is reported and corrupts nothing.
#include <atomic>
#include <barrier>
#include <set>
#include <thread>

#include "support/resources.hpp"

namespace holdfast::test {

HOLDFAST_SUITE(Misuse, arenas);

constexpr std::array telling_sizes{std::size_t{1}, 700 * std::size_t{1}, 64 * kib, 64 * kib + 1,
                                   3 * mib};

::testing::AssertionResult reported_once(const char* words) {
  const std::vector<std::string> all = take_diagnostics();
  if (all.size() == 1 && all[0].find(words) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << ::testing::PrintToString(all);
}

TYPED_TEST(Misuse, AFreeNeedsNoSize) {
  const TypeParam arena;
  const stream s;
  warm_up(arena, s);
  for (const std::size_t bytes : telling_sizes) {
    for (const std::size_t alignment : {256U, 512U, 4096U}) {
      arena.deallocate(s, arena.allocate(s, bytes, alignment));
      arena.deallocate_sync(arena.allocate_sync(bytes, alignment));
      graph::capture(s, [&] { arena.deallocate(s, arena.allocate(s, bytes, alignment)); });
    }
  }
  arena.deallocate(s, nullptr);
  EXPECT_TRUE(drains(arena));
}

TYPED_TEST(Misuse, ADoubleFreeGivesNoAddressToTwoBlocks) {
  const TypeParam arena;
  const stream s;
  for (const std::size_t bytes : telling_sizes) {
    warm_up(arena, s, bytes);
    void* const block = arena.allocate(s, bytes);
    arena.deallocate(s, block, bytes);
    arena.deallocate(s, block, bytes);
    EXPECT_TRUE(reported_once("double free"));
    arena.deallocate_sync(block);
    EXPECT_TRUE(reported_once("double free"));
    EXPECT_THROW(arena.record_use(s, block, bytes), std::invalid_argument);
    synchronize(s);
    std::set<void*> later;
    for (int i = 0; i < 40; ++i) later.insert(arena.allocate(s, bytes));
    EXPECT_EQ(later.size(), 40U);
    for (void* each : later) arena.deallocate(s, each);
  }
  EXPECT_TRUE(drains(arena));
}

TYPED_TEST(Misuse, ADoubleFreeOfAGraphsBlockLeavesItWithTheGraph) {
  const TypeParam arena;
  const stream s;
  void* block = nullptr;
  const graph holder =
      graph::capture(s, [&] { arena.deallocate(s, block = arena.allocate(s, mib)); });
  arena.deallocate(s, block, mib);
  EXPECT_TRUE(reported_once("double free"));
  EXPECT_TRUE(is_kept(arena, s, block));
}

TYPED_TEST(Misuse, OfTwoFreesAtOnceOneIsReported) {
  const TypeParam arena;
  constexpr std::size_t rounds = 2000;
  void* block = nullptr;
  std::barrier turn(2, [&]() noexcept { block = arena.allocate_sync(kib); });
  std::barrier done(2);
  const auto race = [&] {
    for (std::size_t round = 0; round < rounds; ++round) {
      turn.arrive_and_wait();
      arena.deallocate_sync(block);
      done.arrive_and_wait();
    }
  };
  std::jthread other(race);
  race();
  other.join();
  EXPECT_EQ(take_diagnostics().size(), rounds);
  EXPECT_TRUE(drains(arena));
}

TYPED_TEST(Misuse, AWrongSizeIsReportedAndLeaksNothing) {
  const TypeParam arena;
  const stream s;
  void* const neighbour = arena.allocate(s, 4 * mib);
  for (const std::size_t given : {std::size_t{0}, kib, mib, 4 * mib - 1, 8 * mib}) {
    arena.deallocate(s, arena.allocate(s, 4 * mib), given);
    EXPECT_TRUE(reported_once("wrong size"));
    EXPECT_EQ(arena.stats().used_bytes, 4 * mib);
  }
  EXPECT_THROW(arena.record_use(s, neighbour, mib), std::invalid_argument);
  arena.deallocate(s, neighbour);
}

TYPED_TEST(Misuse, AnInteriorPointerChangesNothing) {
  const TypeParam arena;
  const stream s;
  for (const std::size_t bytes : {4 * kib, 4 * mib}) {
    auto* const block = static_cast<char*>(arena.allocate(s, bytes));
    for (const std::size_t offset : {std::size_t{1}, std::size_t{256}, bytes / 2}) {
      arena.deallocate(s, block + offset, bytes - offset);
      EXPECT_TRUE(reported_once("interior pointer"));
    }
    EXPECT_EQ(arena.stats().used_bytes, bytes);
    arena.deallocate(s, block);
  }
}

TYPED_TEST(Misuse, AnotherArenasBlockIsNeverHandedOut) {
  const TypeParam arena;
  const TypeParam other;
  const stream s;
  warm_up(arena, s);
  void* const theirs = other.allocate(s, 256);
  warm_up(arena, s, mib);  // the arena now has memory on both sides of it
  arena.deallocate(s, theirs, 256);
  EXPECT_TRUE(reported_once("foreign pointer"));
  for (int i = 0; i < 100; ++i) EXPECT_NE(arena.allocate(s, 256), theirs);
  other.deallocate(s, theirs, 256);
}

}  // namespace holdfast::test
