// A capture costs no more memory than the same calls would outside one.
#include <cmath>
#include <random>

#include "core/helpers.hpp"

namespace holdfast::test {

class CaptureFootprint : public fixture {
 protected:
  /// Blocks of 1 KiB to 8 MiB, most of which die young. Returns the peak of the live bytes.
  std::size_t churn(const device_arena& arena, unsigned seed, int steps) const {
    std::mt19937 random(seed);
    std::vector<std::pair<void*, std::size_t>> live;
    std::size_t now = 0;
    std::size_t peak = 0;
    for (int step = 0; step < steps; ++step) {
      const std::size_t bytes =
          kib *
          static_cast<std::size_t>(std::exp2(std::uniform_real_distribution(0.0, 13.0)(random)));
      fill(s, live.emplace_back(arena.allocate(s, bytes), bytes).first, 4, 1);
      peak = std::max(peak, now += bytes);
      if (live.size() < 600) continue;
      const std::size_t age = random() % (random() % 4 == 0 ? live.size() : 20);
      const auto dying = live.end() - 1 - static_cast<std::ptrdiff_t>(age);
      arena.deallocate(s, dying->first);
      now -= dying->second;
      live.erase(dying);
    }
    for (const auto& each : live) arena.deallocate(s, each.first);
    return peak;
  }

  const stream s;
};

TEST_F(CaptureFootprint, AChurnReservesWhatItWouldOutsideACapture) {
  for (unsigned seed = 1; seed <= 3; ++seed) {
    const device_arena eager;
    const device_arena captured;
    const auto live = static_cast<double>(churn(eager, seed, 5000));
    const graph g = graph::capture(s, [&] { churn(captured, seed, 5000); });
    EXPECT_LE(static_cast<double>(captured.stats().peak_reserved_bytes) / live,
              static_cast<double>(eager.stats().peak_reserved_bytes) / live + 0.03);
    captured.validate();
  }
}

TEST_F(CaptureFootprint, AHundredThousandNodesOnOneStreamAreEachReadAtMostOnce) {
  const device_arena arena;
  const std::uint64_t reads = sim::calls("cuGraphNodeGetDependencies");
  std::size_t live = 0;
  const graph g = graph::capture(s, [&] { live = churn(arena, 4, 100'000); });
  EXPECT_LE(sim::calls("cuGraphNodeGetDependencies") - reads, 200'000U);
  EXPECT_LE(arena.stats().peak_reserved_bytes, live + live / 5);
}

TEST_F(CaptureFootprint, ManyFreedNeighboursServeOneRequestForTheirSum) {
  const device_arena arena({.limit = 64 * mib});
  const native_graph captured(s, [&] {
    std::vector<void*> parts(257);
    for (void*& each : parts) fill(s, each = arena.allocate(s, 128 * kib), 4, 1);
    for (void* each : parts) {
      fill(s, each, 4, 2);
      arena.deallocate(s, each);
    }
    EXPECT_EQ(temporary(arena, s, parts.size() * 128 * kib), parts.front());
  });
}

HOLDFAST_SUITE(CapturedFrees, device_resources);

TYPED_TEST(CapturedFrees, ABlockThatABranchUsedIsReusedOnceTheBranchHasJoined) {
  const TypeParam resource;
  const stream s;
  const stream side;
  const native_graph captured(s, [&] {
    for (int i = 0; i < 32; ++i) {
      void* const shared = resource.allocate(s, 8 * mib);
      order(s, side);
      fill(side, shared, 4, 1);
      resource.record_use(side, shared, 8 * mib);
      resource.deallocate(s, shared, 8 * mib);
      order(side, s);
    }
  });
  EXPECT_EQ(resource.stats().used_bytes, 8 * mib);
}

TYPED_TEST(CapturedFrees, OlderBlocksComeBackWithNoWaitForTheDevice) {
  const TypeParam resource;
  const stream s;
  const std::uint64_t device_waits = sim::device_waits();
  for (int round = 0; round < 15; ++round) {
    void* const older = resource.allocate(s, 64 * mib);
    const auto consume = [&] {
      fill(s, older, 4, 1);
      resource.deallocate(s, older, 64 * mib);
    };
    round % 2 == 0 ? graph::capture(s, consume).launch(s) : native_graph(s, consume).launch(s);
    synchronize(s);
    ASSERT_TRUE(eventually([&] { return resource.stats().graph_bytes == 0; }));
  }
  // A simulated pool never gets round to the frees on a stream for which nobody waits.
  const bool reuses = !sim::active() || std::is_same_v<TypeParam, device_arena>;
  const statistics now = resource.stats();
  EXPECT_LE(reuses ? now.peak_reserved_bytes : now.peak_used_bytes, 256 * mib);
  EXPECT_EQ(sim::device_waits(), device_waits);
}

TYPED_TEST(CapturedFrees, AnOlderBlockWaitsForTheWorkBeforeTheCapture) {
  const TypeParam resource;
  const stream s;
  const stream other;
  void* const older = resource.allocate(s, mib);
  const gate stall(s);
  fill(s, older, mib, 1);
  graph::capture(s, [&] { resource.deallocate(s, older, mib); });
  EXPECT_TRUE(is_kept(resource, other, older));
}

TYPED_TEST(CapturedFrees, OneOnABranchWaitsForTheEarlierWorkOfBothStreams) {
  for (const int variant : {0, 1, 2, 3, 4, 5}) {
    SCOPED_TRACE(variant);
    const TypeParam resource;
    const stream origin;
    const stream branch;
    const stream other;
    const stream_ref busy = variant % 2 == 0 ? origin : branch;
    const stream_ref idle = variant % 2 == 0 ? branch : origin;
    void* const older = resource.allocate(busy, mib);
    const gate stall(busy);
    fill(busy, older, mib, 1);
    const auto consume = [&] {
      const graph_memory owner = variant / 2 == 1 ? graph_memory(origin) : graph_memory();
      order(origin, branch);
      resource.deallocate(branch, older, mib);
      order(branch, origin);
    };
    variant / 2 == 0 ? void(graph::capture(origin, consume)) : void(native_graph(origin, consume));
    ASSERT_TRUE(eventually([&] { return resource.stats().graph_bytes == 0; }));
    warm_up(resource, idle);
    synchronize(idle);
    EXPECT_TRUE(is_kept(resource, other, older));
  }
}

TYPED_TEST(CapturedFrees, OneForWhichTheDriverHasNoStreamIsStillKeptForTheGraph) {
  SKIP_ON_GPU();
  const TypeParam resource;
  const stream s;
  void* const older = resource.allocate(s, mib);
  const graph holder = graph::capture(s, [&] {
    sim::fail_named("cuStreamCreate", 1, CUDA_ERROR_OUT_OF_MEMORY);
    resource.deallocate(s, older, mib);
  });
  EXPECT_STREQ(sim::failed_call(), "cuStreamCreate");
  resource.trim();
  EXPECT_EQ(resource.stats().graph_bytes, mib);
}

TYPED_TEST(CapturedFrees, AGroupGetsBackOutputsWhoseLaunchesLeftNoEvent) {
  const TypeParam resource({.limit = 64 * mib});
  const stream s;
  const scratch_group group;
  const graph keeps_the_group = graph::capture(s, [&] {
    group.join(s);
    temporary(resource, s, kib);
  });
  for (int round = 0; round < 10; ++round) {
    graph_memory owner;
    void* output = nullptr;
    const native_graph captured(s, [&] {
      owner = graph_memory(s);
      group.join(s);
      ASSERT_NO_THROW(output = resource.allocate(s, 16 * mib));
    });
    resource.deallocate(s, output, 16 * mib);
  }
}

TEST_F(CaptureFootprint, OutputsBehindARunningLaunchAreNotAllQueriedForEachRequest) {
  const device_arena arena;
  const scratch_group group;
  std::vector<void*> outputs(500);
  const auto capture = [&] {
    return graph::capture(s, [&] {
      group.join(s);
      for (void*& each : outputs) each = arena.allocate(s, kib);
      temporary(arena, s, kib);
    });
  };
  const graph keeps_the_group = capture();
  graph running = capture();
  running.instantiate();
  const gate stall(s);
  running.launch(s);
  for (void* each : outputs) arena.deallocate(s, each);
  running = {};
  const std::uint64_t queries = sim::calls("cuEventQuery");
  capture();
  EXPECT_LE(sim::calls("cuEventQuery") - queries, 20 * outputs.size());
}

TYPED_TEST(CapturedFrees, ThoseOfStreamsThatDieAtOnceComeBackWhenMemoryIsShort) {
  const TypeParam resource({.limit = 16 * mib});
  for (int round = 0; round < 100; ++round) {
    const stream s;
    void* const older = resource.allocate(s, mib);
    const native_graph captured(s, [&] { resource.deallocate(s, older, mib); });
  }
  EXPECT_TRUE(drains(resource));
}

// Note [Late fences] relies on this.
TEST_F(CaptureFootprint, StreamIdsOnlyIncrease) {
  driver::stream_id latest = driver::id_of_eager(s.get());
  std::vector<stream> some(8);
  for (std::size_t i = 0; i < 500; ++i) {
    stream& next = some[i * 5 % some.size()];
    const auto replace = [&] { next = stream(); };
    i % 3 == 0 ? on_other_thread(replace) : replace();
    const driver::stream_id id = driver::id_of_eager(next.get());
    EXPECT_LT(std::exchange(latest, id), id);
  }
}

}  // namespace holdfast::test
