// Device scratch is reused exactly where a graph's edges allow it.
#include <algorithm>
#include <bitset>
#include <map>
#include <random>

#include "core/helpers.hpp"

namespace holdfast::test {

HOLDFAST_SUITE(Scratch, device_resources);

TYPED_TEST(Scratch, ThreeTemporariesInARowCostOne) {
  const TypeParam resource;
  const stream s;
  const native_graph graph(s, [&] {
    for (const std::size_t bytes : {gib, gib / 2, gib}) temporary(resource, s, bytes);
  });
  EXPECT_EQ(resource.stats().used_bytes, gib);
}

TYPED_TEST(Scratch, InRandomForksAndJoinsItIsSharedIfAndOnlyIfOrdered) {
  constexpr std::size_t steps = 120;
  const TypeParam resource;
  const std::vector<stream> streams(4);
  for (unsigned seed = 1; seed <= 20; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<std::bitset<steps>> before(streams.size());  // the uses that each stream follows
    std::map<void*, std::size_t> last_use;
    const native_graph graph(streams[0], [&] {
      for (const stream& each : streams) order(streams[0], each);
      for (std::size_t step = 0; step < steps; ++step) {
        const std::size_t here = random() % streams.size();
        if (const std::size_t from = random() % 8; from < streams.size()) {
          order(streams[from], streams[here]);
          before[here] |= before[from];
        }
        const bool could_reuse = std::ranges::any_of(
            last_use, [&](const auto& use) { return before[here].test(use.second); });
        void* const block = temporary(resource, streams[here], mib);
        ASSERT_EQ(last_use.contains(block), could_reuse);
        ASSERT_TRUE(!could_reuse || before[here].test(last_use[block]));
        last_use[block] = step;
        before[here].set(step);
      }
      for (const stream& each : streams) order(each, streams[0]);
    });
  }
}

TYPED_TEST(Scratch, ABlockThatAnotherBranchUsesIsNotReused) {
  const TypeParam resource;
  const stream s;
  const stream side;
  const native_graph graph(s, [&] {
    void* const shared = resource.allocate(s, mib);
    order(s, side);
    fill(side, shared, 4, 1);
    resource.record_use(side, shared, mib);
    resource.deallocate(s, shared, mib);
    EXPECT_NE(temporary(resource, s, mib), shared);
    order(side, s);
  });
}

TYPED_TEST(Scratch, TenThousandNodesAreEachReadOnce) {
  const TypeParam resource;
  const stream s;
  const stream side;
  const std::uint64_t reads = sim::calls("cuGraphNodeGetDependencies");
  const native_graph graph(s, [&] {
    for (int i = 0; i < 5000; ++i) {
      order(s, side);
      temporary(resource, s, kib);
      temporary(resource, side, kib);
      order(side, s);
    }
  });
  EXPECT_EQ(resource.stats().used_bytes, 2 * kib);
  EXPECT_LE(sim::calls("cuGraphNodeGetDependencies") - reads, 20'000U);
}

TYPED_TEST(Scratch, ElevenGraphsThatNeverOverlapCostAsMuchAsTheLargest) {
  // A pool's blocks cannot grow in place, so there the largest graph has to come first.
  const bool ascending = std::is_same_v<TypeParam, device_arena>;
  const TypeParam resource;
  const stream s;
  const scratch_group group;
  std::vector<graph> graphs;
  for (std::size_t i = 1; i <= 11; ++i) {
    const std::size_t bytes = (ascending ? i : 12 - i) * 8 * mib;
    graphs.push_back(graph::capture(s, [&] {
      group.join(s);
      temporary(resource, s, bytes);
      temporary(resource, s, bytes / 2);
    }));
  }
  native_graph last(s, [&] {
    group.join(s);
    temporary(resource, s, 88 * mib);
    EXPECT_THROW(scratch_group().join(s), std::invalid_argument);
  });
  for (graph& each : graphs) each.launch(s);
  graphs.clear();
  EXPECT_EQ(resource.stats().used_bytes, 88 * mib);
  last.destroy();
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(Scratch, AnOutputThatReturnsToItsGroupDuringARequestServesIt) {
  const TypeParam resource({.limit = 64 * mib});
  const stream s;
  const stream other;
  const scratch_group group;
  const graph keeps_the_group = graph::capture(s, [&] { group.join(s); });
  void* output = nullptr;
  graph first = graph::capture(s, [&] {
    group.join(s);
    fill(s, output = resource.allocate(s, 40 * mib), 4, 1);
  });
  first.instantiate();
  gate stall(s);
  first.launch(s);
  resource.deallocate(s, output, 40 * mib);
  first = {};
  stall.open_after_ms(30);
  graph::capture(other, [&] {
    group.join(other);
    EXPECT_EQ(temporary(resource, other, 40 * mib), output);
  });
}

TYPED_TEST(Scratch, AGroupThatIsCapturedAgainAndAgainReusesItsFreedOutputs) {
  const TypeParam resource;
  const stream s;
  const scratch_group group;
  graph current;
  for (int round = 0; round < 100; ++round) {
    void* output = nullptr;
    current.update(graph::capture(s, [&] {
      group.join(s);
      temporary(resource, s, 8 * mib);
      fill(s, output = resource.allocate(s, 8 * mib), 4, 1);
    }));
    current.launch(s);
    resource.deallocate(s, output, 8 * mib);
    if (round < 99) synchronize(s);
  }
  EXPECT_LE(resource.stats().peak_used_bytes, 32 * mib);
  current = {};
  EXPECT_TRUE(drains(resource));
}

}  // namespace holdfast::test
