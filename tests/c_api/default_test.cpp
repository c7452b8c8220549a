// Defaults last as long as their process, so each test has its own.
#include <array>
#include <cstdlib>
#include <thread>
#include <vector>

#include "helpers.hpp"

namespace holdfast::test {
namespace {

TEST(CDefaults, RacingThreadsGetTheSameOne) {
  in_fresh_process([] {
    std::array<holdfast_resource*, 8> found{};
    {
      std::vector<std::jthread> threads;
      threads.reserve(found.size());
      for (auto*& each : found) threads.emplace_back([&each] { each = default_of(0); });
    }
    for (holdfast_resource* each : found) EXPECT_EQ(each, default_of(HOLDFAST_CURRENT_DEVICE));
  });
}

TEST(CDefaults, EachDeviceHasItsOwn) {
  SKIP_ON_GPU();
  in_fresh_process([] {
    use_device(1);
    EXPECT_EQ(default_of(HOLDFAST_CURRENT_DEVICE), default_of(1));
    holdfast_resource* made = nullptr;
    succeed(holdfast_create(nullptr, &made));
    succeed(holdfast_set_default(made));
    EXPECT_EQ(default_of(1), made);
    EXPECT_NE(default_of(0), made);
  });
}

TEST(CDefaults, LiveBlocksPreventAReplacement) {
  in_fresh_process([] {
    for (const int strategy : {HOLDFAST_POOL, HOLDFAST_ARENA}) {
      holdfast_resource* const before = default_of(0);
      const auto next = create(HOLDFAST_DEVICE, strategy);
      void* const block = allocate(before, nullptr, kib);
      EXPECT_EQ(holdfast_set_default(next.get()), HOLDFAST_IN_USE);
      EXPECT_EQ(holdfast_set_default(before), HOLDFAST_OK);
      holdfast_deallocate(default_of(0), nullptr, block, kib);
      EXPECT_EQ(holdfast_set_default(next.get()), HOLDFAST_OK);
      EXPECT_EQ(default_of(0), next.get());
      EXPECT_EQ(stats_of(before).reserved_bytes, 0);
    }
    EXPECT_EQ(holdfast_set_default(create(HOLDFAST_PINNED).get()), HOLDFAST_INVALID_ARGUMENT);
  });
}

TEST(CDefaults, AGraphKeepsTheMemoryOfAFormerOne) {
  in_fresh_process([] {
    use_device();
    const stream s;
    void* scratch = nullptr;
    native_graph graph(s, [&] {
      scratch = allocate(default_of(0), s.get(), mib);  // the default's first use
      fill(s, scratch, mib, 3);
      holdfast_deallocate(default_of(0), s.get(), scratch, mib);
    });
    succeed(holdfast_set_default(create().get()));
    graph.launch(s);
    synchronize(s);
    EXPECT_TRUE(holds(scratch, mib, 3));
  });
}

TEST(CDefaults, DestroySparesPresentAndFormerOnes) {
  in_fresh_process([] {
    holdfast_resource* const former = default_of(0);
    succeed(holdfast_set_default(create().get()));
    for (holdfast_resource* each : {former, default_of(0)}) {
      allocate(each, nullptr, mib);
      const sim::live_objects before = sim::live();
      holdfast_destroy(each);
      ASSERT_EQ(sim::live(), before);
      EXPECT_EQ(stats_of(each).used_bytes, mib);
    }
  });
}

TEST(CDefaults, CallsAfterTheDriversExitHandlersAreSilent) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [] {
    static void* block = nullptr;
    std::atexit([] {  // registered before the driver's own, so it runs after them
      holdfast_resource* found = nullptr;
      if (holdfast_default(0, &found) != HOLDFAST_OK) std::_Exit(1);
      holdfast_deallocate(found, nullptr, block, mib);
      holdfast_allocate(found, nullptr, gib, 0, &block);
    });
    block = allocate(default_of(0), nullptr, mib);
    std::exit(0);
  };
  EXPECT_EXIT(run(), ::testing::ExitedWithCode(0), "^$");
}

}  // namespace
}  // namespace holdfast::test
