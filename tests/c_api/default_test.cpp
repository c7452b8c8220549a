// Defaults last as long as their process, so each test has its own.
#include <array>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <vector>

#include <holdfast/holdfast.hpp>

#include "helpers.hpp"

namespace holdfast::test {
namespace {

TEST(CDefaults, RacingThreadsGetTheSameOne) {
  in_fresh_process([] {
    // The warning about this file comes while the default is being made, and holds the race open.
    setenv("HOLDFAST_TRACE", (::testing::TempDir() + "no-such-folder/run.csv").c_str(), 1);
    holdfast_set_diagnostic_handler([](int, const char*, size_t) {
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
    });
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

TEST(CDefaults, OneThatAResetHasEndedCanBeReplaced) {
  in_fresh_process([] {
    holdfast_set_diagnostic_handler([](int, const char*, size_t) { ADD_FAILURE(); });
    for (const int strategy : {HOLDFAST_POOL, HOLDFAST_ARENA}) {
      allocate(default_of(0), nullptr, mib);
      CU(cuDevicePrimaryCtxReset(0));
      EXPECT_EQ(holdfast_set_default(create(HOLDFAST_DEVICE, strategy).get()), HOLDFAST_OK);
    }
    EXPECT_NE(allocate(default_of(0), nullptr, mib), nullptr);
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

TEST(CDefaults, TheLibrarysFirstUseSparesACapture) {
  in_fresh_process([] {
    use_device();
    const stream s;
    const native_graph graph(s, [&] {
      allocate(default_of(0), s.get(), mib);
      allocate(create(HOLDFAST_DEVICE, HOLDFAST_POOL).get(), s.get(), mib);
    });
    EXPECT_EQ(graph.node_count(), 0);
    EXPECT_EQ(thread_capture_mode(), CU_STREAM_CAPTURE_MODE_GLOBAL);
  });
}

TEST(CDefaults, CppHasTheSameOnesWhoeverAsksFirst) {
  for (const bool c_is_first : {false, true}) {
    in_fresh_process([&] {
      if (c_is_first) succeed(holdfast_set_default(create(HOLDFAST_DEVICE, HOLDFAST_POOL).get()));
      const buffer<char> device(CU_STREAM_LEGACY, default_resource(), mib);
      const pinned_buffer<char> host(CU_STREAM_LEGACY, default_pinned_resource(), 2 * mib);
      holdfast_resource* pinned = nullptr;
      succeed(holdfast_default_pinned(&pinned));
      EXPECT_EQ(stats_of(default_of(0)).used_bytes, mib);
      EXPECT_EQ(stats_of(pinned).used_bytes, 2 * mib);
      EXPECT_EQ(default_resource().target<device_pool>() != nullptr, c_is_first);
      EXPECT_TRUE(throws_saying<error>([] { set_default_resource(device_arena()); }, "live"));
    });
  }
}

TEST(CDefaults, CppMaySetAnyResourceAndCUsesThePlainOnes) {
  in_fresh_process([] {
    holdfast_resource* found = nullptr;
    set_default_resource(checking(device_arena()));
    EXPECT_EQ(holdfast_default(0, &found), HOLDFAST_INVALID_ARGUMENT);
    const managed_arena chosen;
    set_default_resource(chosen);
    allocate(default_of(0), nullptr, mib);
    EXPECT_EQ(chosen.stats().used_bytes, mib);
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

}  // namespace
}  // namespace holdfast::test
