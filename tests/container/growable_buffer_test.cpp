#include <holdfast/container/growable_buffer.hpp>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "support/resources.hpp"

namespace holdfast::test {
namespace {

static_assert(std::is_nothrow_default_constructible_v<growable_buffer<int>>);
static_assert(std::is_nothrow_move_assignable_v<growable_buffer<int>>);
static_assert(!std::is_copy_constructible_v<growable_buffer<int>>);
static_assert(!std::is_constructible_v<growable_buffer<int>, stream, device_arena, std::size_t>);

class Growable : public fixture {
 protected:
  using bytes = growable_buffer<std::uint8_t>;
  static constexpr std::size_t page = 2 * mib;

  bool is_all(const bytes& from, std::size_t count, std::uint8_t value) const {
    synchronize(from.stream());
    return holds(from.data(), count, value);
  }

  const device_arena gpu;
  const stream s;
  const stream other;
};

TEST_F(Growable, TakesPagesOnlyAsItGrowsAndNeverMoves) {
  {
    bytes cache(s, gpu, 16 * gib);
    const void* const first = cache.data();
    EXPECT_EQ(cache.max_size(), 16 * gib);
    EXPECT_EQ(gpu.stats().reserved_bytes, 0U);
    cache.resize(100);
    cache.fill(7);
    cache.reserve(5 * page);
    EXPECT_EQ(cache.size(), 100U);
    cache.resize(9 * page + 1);
    EXPECT_EQ(cache.data(), first);
    EXPECT_GE(gpu.stats().used_bytes, cache.size());
    EXPECT_TRUE(is_all(cache, 100, 7));
    cache.fill(8);
    cache.resize(page + 1);
    cache.shrink_to_fit();
    EXPECT_TRUE(is_all(cache, page + 1, 8));
    gpu.trim();
    EXPECT_LT(gpu.stats().reserved_bytes, 9 * page);
    gpu.validate();
  }
  EXPECT_TRUE(drains(gpu));
}

TEST_F(Growable, GrowsWithinItsCapacityWithNoCallOfTheDriver) {
  SKIP_ON_GPU();
  growable_buffer<int> cache(s, gpu, gib);
  cache.resize(1);
  ASSERT_GE(cache.capacity(), 1000U);
  const std::uint64_t before = sim::calls();
  for (std::size_t count = 0; count <= 1000; ++count) cache.resize(count);
  EXPECT_EQ(sim::calls(), before);
}

TEST_F(Growable, AFailedGrowthChangesNothing) {
  const device_arena small({.limit = 8 * page});
  bytes cache(s, small, 100 * page + 3);
  cache.resize(3 * page);
  cache.fill(5);
  const std::size_t capacity = cache.capacity();
  const std::size_t used = small.stats().used_bytes;
  EXPECT_THROW(cache.resize(9 * page), out_of_memory);
  EXPECT_THROW(cache.resize(cache.max_size() + 1), std::length_error);
  EXPECT_THROW(cache.reserve(unlimited), std::length_error);
  for (const char* call : {"cuMemCreate", "cuMemMap", "cuMemSetAccess"}) {
    if (!sim::active()) break;
    sim::fail_named(call, 1, CUDA_ERROR_UNKNOWN);
    EXPECT_THROW(cache.resize(8 * page), error) << call;
  }
  EXPECT_EQ(cache.size(), 3 * page);
  EXPECT_EQ(cache.capacity(), capacity);
  EXPECT_EQ(small.stats().used_bytes, used);
  cache.resize(8 * page);
  EXPECT_TRUE(is_all(cache, 3 * page, 5));

  growable_buffer<long> wide(s, small, 10);
  EXPECT_THROW(wide.resize(unlimited / sizeof(long) + 2), std::length_error);
  EXPECT_THROW(growable_buffer<long>(s, small, unlimited / 2), out_of_memory);
}

TEST_F(Growable, NeedsAResourceThatMapsPages) {
  const auto refuses = [&](const auto& source) {
    return throws_saying<error>([&] { bytes(s, source, mib); }, "map");
  };
  EXPECT_TRUE(refuses(device_pool()));
  EXPECT_TRUE(refuses(pinned_arena()));
  EXPECT_TRUE(refuses(device_arena({.backing = arena_backing::classic})));
  EXPECT_TRUE(refuses(checking(any_device_resource(device_pool()))));
  bytes adapted(s, checking(any_device_resource(gpu)), mib);
  adapted.resize(mib);
  EXPECT_GE(gpu.stats().used_bytes, mib);
}

TEST_F(Growable, MayBeEmptyMovedOrReleased) {
  bytes none;
  EXPECT_THROW(none.resize(1), std::length_error);
  EXPECT_THROW(bytes(s, gpu, 0).resize(1), std::length_error);
  bytes target(s, gpu, page);
  target.resize(1);
  {
    bytes first(other, device_arena(), 4 * page);
    first.resize(10);
    first.fill(3);
    none = bytes(std::move(first));
    target = std::move(none);
  }
  EXPECT_TRUE(drains(gpu));
  target.resize(4 * page);
  EXPECT_TRUE(is_all(target, 10, 3));
  target.resource().deallocate_growable(other, target.release());
  EXPECT_EQ(target.max_size(), 0U);
  EXPECT_TRUE(drains(target.resource()));
}

TEST_F(Growable, CopiesToAndFromOtherBuffers) {
  buffer<int> plain(other, gpu, 4);
  pinned_buffer<int> seen(s, pinned_arena(), 4);
  growable_buffer<int> cache(s, gpu, mib);
  plain.fill(6);
  cache.resize(8);
  cache.fill(1);
  cache.copy_from(plain, 4);
  cache.copy_to(plain, 2);
  plain.copy_to(seen);
  s.synchronize();
  EXPECT_TRUE(std::ranges::equal(seen, std::vector{1, 1, 6, 6}));
}

TEST_F(Growable, GrowsBesideARunningKernel) {
  load_kernels();
  bytes cache(s, gpu, gib);
  cache.resize(page);
  gate running(s, gate::kind::persistent_kernel);
  cache.fill(1);
  for (std::size_t pages = 2; pages <= 20; ++pages) cache.resize(pages * page);
  fill(other, cache.data() + page, 19 * page, 1);
  other.synchronize();
  EXPECT_FALSE(running.is_open());
  running.open();
  EXPECT_TRUE(is_all(cache, 20 * page, 1));
}

TEST_F(Growable, GrowsInACaptureAndEarlierGraphsStayValid) {
  load_kernels();
  growable_buffer<std::uint32_t> cache(s, gpu, gib);
  const auto grow_and_count = [&](std::uint32_t count) {
    const std::size_t old = cache.size();
    cache.resize(count);
    fill(other, cache.data() + old, (count - old) * 4, 0);
    launch_add(s, cache.data(), cache.data(), 1, count);
  };
  native_graph first(s, [&] { grow_and_count(1000); });
  native_graph second(s, [&] { grow_and_count(2 * mib); });
  EXPECT_EQ(second.node_count(), 1U);
  cache.resize(16 * mib);
  other.synchronize();
  for (native_graph* each : {&first, &second, &first}) each->launch(s);
  std::vector<std::uint32_t> seen(2);
  cache.copy_to(seen, 999);
  s.synchronize();
  EXPECT_EQ(seen, (std::vector{3U, 1U}));
}

TEST_F(Growable, ShrinksAndDiesBehindQueuedWork) {
  pinned_buffer<std::uint8_t> seen(s, pinned_arena(), page);
  for (const stream* user : {&s, &other}) {
    for (const bool dies : {false, true}) {
      std::optional<bytes> cache(std::in_place, s, gpu, gib);
      cache->resize(32 * page);
      cache->fill(4);
      s.synchronize();
      std::ranges::fill(seen, 0);
      gate stalled(*user);
      copy(*user, seen.data(), cache->data() + 31 * page, page);
      if (user != &s) cache->record_use(*user);
      cache->resize(1);
      dies ? cache.reset() : cache->shrink_to_fit();
      const stream third;
      bytes next(third, gpu, gib);
      next.resize(32 * page);
      next.fill(9);
      third.synchronize();
      stalled.open();
      user->synchronize();
      EXPECT_TRUE(holds(seen.data(), page, 4)) << (user == &s) << dies;
    }
  }
  EXPECT_TRUE(drains(gpu));
}

TEST_F(Growable, GrowsAgainWhileAShrinkIsStillQueued) {
  bytes cache(s, gpu, gib);
  cache.resize(32 * page);
  gate stalled(s);
  cache.fill(1);
  cache.resize(0);
  cache.shrink_to_fit();
  cache.resize(32 * page);
  cache.fill(2);
  stalled.open();
  s.synchronize();
  gpu.trim();
  EXPECT_TRUE(is_all(cache, 32 * page, 2));
}

TEST_F(Growable, GrowsAgainBehindRecordedUsesEvenInACapture) {
  for (const bool is_captured : {false, true}) {
    bytes cache(s, gpu, gib);
    cache.resize(4 * page);
    gate stalled(other);
    fill(other, cache.data(), 4 * page, 1);
    cache.record_use(other);
    cache.resize(0);
    cache.shrink_to_fit();
    stalled.open_after_ms(100);
    const auto grow_and_fill = [&] {
      cache.resize(4 * page);
      cache.fill(2);
    };
    is_captured ? graph::capture(s, grow_and_fill).launch(s) : grow_and_fill();
    s.synchronize();
    other.synchronize();
    EXPECT_TRUE(is_all(cache, 4 * page, 2)) << is_captured;
  }
}

TEST_F(Growable, GrowsAgainBehindAUseThatNoEventCouldFollow) {
  bytes cache(s, gpu, gib);
  cache.resize(4 * page);
  gate stalled(other);
  fill(other, cache.data(), 4 * page, 1);
  const native_graph captured(other, [&] { cache.record_use(other); });
  cache.resize(0);
  cache.shrink_to_fit();
  stalled.open_after_ms(100);
  cache.resize(4 * page);
  cache.fill(2);
  s.synchronize();
  other.synchronize();
  EXPECT_TRUE(is_all(cache, 4 * page, 2));
}

TEST_F(Growable, AGraphThatHoldsItKeepsItsPages) {
  for (const bool grows_inside : {false, true}) {
    std::optional<bytes> cache(std::in_place, s, gpu, gib);
    const std::uint8_t* const block = cache->data();
    if (!grows_inside) cache->resize(32 * page);
    graph recorded = graph::capture(s, [&] {
      grows_inside ? cache->resize(32 * page) : cache->attach(s);
      cache->fill(6);
    });
    cache->resize(1);
    cache->shrink_to_fit();
    for (int launch = 0; launch < 2; ++launch) {
      s.synchronize();
      gpu.trim();
      recorded.launch(s);
      s.synchronize();
      EXPECT_TRUE(holds(block, 32 * page, 6));
      cache.reset();
    }
    recorded = {};
    EXPECT_TRUE(drains(gpu));
  }
}

TEST_F(Growable, ReachesItsLimitBySmallSteps) {
  constexpr std::size_t limit = 512 * mib;
  const device_arena bounded({.limit = limit});
  bounded.deallocate(s, bounded.allocate(s, 100 * mib));  // idle memory is no obstacle
  bytes cache(s, bounded, gib);
  const auto grow = [&] {
    for (;;) cache.resize(cache.size() + 300 * kib);
  };
  EXPECT_THROW(grow(), out_of_memory);
  EXPECT_GE(cache.size(), limit / 100 * 99);
  EXPECT_LE(cache.capacity() - cache.size(), page);
  EXPECT_LE(bounded.stats().peak_reserved_bytes, limit);
}

TEST_F(Growable, TakesWhatAnotherArenaOfItsBudgetGivesUp) {
  const budget shared(32 * page);
  bytes first(s, device_arena({.budget = shared}), gib);
  bytes second(other, device_arena({.budget = shared}), gib);
  first.resize(24 * page);
  first.fill(1);
  EXPECT_THROW(second.resize(24 * page), out_of_memory);
  first.resize(page);
  first.shrink_to_fit();
  second.resize(24 * page);
  second.fill(2);
  EXPECT_LE(shared.reserved_bytes(), shared.limit());
  EXPECT_TRUE(is_all(first, page, 1));
  EXPECT_TRUE(is_all(second, 24 * page, 2));
}

TEST_F(Growable, SurvivesAPauseWithItsGraph) {
  bytes cache(s, gpu, gib);
  cache.resize(3 * page);
  graph recorded = graph::capture(s, [&] { cache.fill(2); });
  cache.fill(1);
  gpu.pause();
  EXPECT_EQ(gpu.stats().reserved_bytes, 0U);
  EXPECT_THROW(cache.resize(gib), error);
  gpu.resume();
  cache.resize(40 * page);
  EXPECT_TRUE(is_all(cache, 3 * page, 1));
  gpu.pause(contents::discard);
  gpu.resume();
  cache.fill(3);
  recorded.launch(s);
  EXPECT_TRUE(is_all(cache, 3 * page, 2));
  EXPECT_TRUE(holds(cache.data() + 3 * page, 37 * page, 3));
  gpu.pause();
  cache = {};
  gpu.resume();
  EXPECT_TRUE(drains(gpu));
}

}  // namespace
}  // namespace holdfast::test
