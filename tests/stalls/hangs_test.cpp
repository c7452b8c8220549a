// Particular ways in which an allocator can stall or hang a program that is itself correct.
#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "stalls/scene.hpp"

namespace holdfast::test {

using namespace std::chrono_literals;

HOLDFAST_STALL_SUITE(Hangs, all_resources);
HOLDFAST_STALL_SUITE(ArenaHangs, arenas);
HOLDFAST_STALL_SUITE(PoolHangs, pools);

template <class Resource>
void use_scratch(const Resource& resource, stream_ref on) {
  buffer<int> scratch(on, resource, 64);
  launch_add(on, scratch.data(), scratch.data(), 1, 64);
}

// Graphs of both kinds, each of which has freed an older block and has run.
class consuming_graphs {
 public:
  template <class Resource>
  consuming_graphs(const Resource& resource, stream_ref on, int pairs) {
    const auto consumer = [&] {
      return [&, older = resource.allocate(on, 4 * mib)] {
        use_scratch(resource, on);
        resource.deallocate(on, older, 4 * mib);
      };
    };
    for (int i = 0; i < pairs; ++i) {
      owned_.emplace_back(graph::capture(on, consumer())).launch(on);
      natives_.emplace_back(std::make_unique<native_graph>(on, consumer()))->launch(on);
    }
    synchronize(on);
  }

 private:
  std::vector<graph> owned_;
  std::vector<std::unique_ptr<native_graph>> natives_;
};

// A device-wide wait would block the launch for which a persistent kernel may be waiting.
TYPED_TEST(Hangs, DyingGraphsStartNoDeviceWideWait) {
  const sim::live_objects before = sim::live();
  for (const bool outlive_their_resource : {false, true}) {
    SCOPED_TRACE(outlive_their_resource ? "after their resource" : "before their resource");
    scene<TypeParam> here;
    std::optional<consuming_graphs> graphs;
    if (outlive_their_resource) {
      graphs.emplace(TypeParam(), here.own, 1);
    } else {
      graphs.emplace(here.resource, here.own, 10);
    }
    const std::uint64_t device_waits = sim::device_waits();
    here.obstruct(hindrance::persistent_kernel);
    ASSERT_TRUE(here.goes_on(here.caller, [&] { graphs.reset(); }));
    sim::settle();
    std::this_thread::sleep_for(50ms);
    EXPECT_TRUE(here.bystander_works());
    EXPECT_EQ(sim::device_waits(), device_waits);
  }
  // Any resource's destruction finishes what the background thread had to leave.
  EXPECT_TRUE(eventually([&] {
    TypeParam().trim();
    sim::live_objects now = sim::live();
    now.context_retains = before.context_retains;  // each worker keeps one
    return now == before;
  }));
}

class GraphHangs : public stall_fixture {};

// Each stream that waits for a launch would occupy one of the device's few hardware queues.
TEST_F(GraphHangs, ReplacingARunningGraphHoldsUpNoOtherStream) {
  for (const bool updates : {true, false}) {
    SCOPED_TRACE(updates ? "by updates" : "by destruction");
    scene<device_arena> here;
    const auto capture = [&] {
      return graph::capture(here.stalled, [&] { use_scratch(here.resource, here.stalled); });
    };
    graph current = capture();
    current.launch(here.stalled);
    current.update(capture());
    here.stalled.synchronize();
    const std::uint64_t streams = sim::calls("cuStreamCreate");
    here.obstruct(hindrance::persistent_kernel);
    EXPECT_TRUE(here.goes_on(here.caller, [&] {
      for (int i = 0; i < 40; ++i) {
        updates ? current.update(capture()) : void(current = capture());
        current.launch(here.stalled);
      }
    }));
    EXPECT_TRUE(here.bystander_works());
    EXPECT_EQ(sim::calls("cuStreamCreate"), streams);
    here.lift();
  }
}

// The driver hangs if such a thread ends before the work on its per-thread stream.
TYPED_TEST(PoolHangs, AThreadEndsWithWorkOnItsPerThreadStream) {
  const TypeParam pool;
  const pinned_arena host;
  auto* const count = static_cast<std::uint32_t*>(host.allocate_sync(4));
  *count = 0;
  worker parent;
  parent.start([&] {
    for (std::uint32_t ended = 1; ended <= 10; ++ended) {
      on_other_thread([&] {
        use_device();
        use_scratch(pool, CU_STREAM_PER_THREAD);
        launch_add(CU_STREAM_PER_THREAD, count, count, 1, 1);
      });
      EXPECT_EQ(*count, ended);
    }
  });
  parent.join();
  host.deallocate_sync(count, 4);
}

class PinnedGrowth : public stall_fixture {};

TEST_F(PinnedGrowth, GoesOnBesideAFullQueueAndBothSidesCanUseIt) {
  scene<pinned_arena> here;
  here.obstruct(hindrance::full_queue);
  for (const std::size_t count : {mib, 4 * mib}) {
    ASSERT_TRUE(here.goes_on(here.bystander, [&] {
      pinned_buffer<std::uint32_t> words(here.idle, here.resource, count);
      words[0] = 41;
      launch_add(here.idle, &words[count - 1], words.data(), 1, 1);
      here.await_idle_stream();
      EXPECT_EQ(words[count - 1], 42U);
    }));
  }
  here.lift();
  here.resource.trim();
  EXPECT_LE(here.resource.stats().reserved_bytes, 2 * mib);
}

TEST_F(PinnedGrowth, BlocksOnlyItsCallerWhereHostPagesCannotBeMapped) {
  SKIP_ON_GPU();
  const auto attribute = CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
  sim::set_attribute(0, attribute, 0);
  scene<pinned_arena> here;
  here.obstruct(hindrance::full_queue);
  here.caller.start([&] { pinned_buffer<char>(here.own, here.resource, 8 * mib); });
  EXPECT_TRUE(here.caller.blocks());
  EXPECT_TRUE(here.bystander_works());
  here.lift();
  sim::set_attribute(0, attribute, 1);
}

// The limit leaves the bystander no room but its own block.
TYPED_TEST(Hangs, ATrimThatWaitsLeavesOthersTheirFinishedBlocks) {
  SKIP_ON_GPU();
  sim::set_waits_block_launches(false);
  scene<TypeParam> here(TypeParam({.limit = 32 * mib}));
  const auto use_a_block = [&](stream_ref used_on) {
    buffer<char>(here.idle, here.resource, 12 * mib).record_use(used_on);
    here.await_idle_stream();
  };
  here.obstruct(hindrance::stalled_stream);
  use_a_block(here.stalled);
  use_a_block(here.idle);
  here.caller.start([&] { here.resource.trim(); });
  EXPECT_TRUE(here.caller.blocks());
  EXPECT_TRUE(here.goes_on(here.bystander, [&] {
    for (int i = 0; i < 3; ++i) use_a_block(here.idle);
  }));
  here.lift();
}

// Each of the caller's event records blocks in turn, while the bystander misses its cache.
TYPED_TEST(ArenaHangs, ABlockedEventRecordHoldsUpNoOtherStream) {
  SKIP_ON_GPU();
  std::uint64_t n = 1;
  for (bool blocked = true; blocked && !this->HasFailure(); ++n) {
    scene<TypeParam> here;
    std::atomic<bool> finished{false};
    sim::block_named("cuEventRecord", n);
    here.caller.start([&] {
      for (const std::size_t bytes : {kib, 5 * mib, kib}) {
        buffer<char>(here.own, here.resource, bytes);
      }
      buffer<char>(here.own, here.resource, kib).record_use(here.stalled);
      here.resource.flush(here.own);
      finished = true;
    });
    EXPECT_TRUE(eventually([&] { return finished || sim::blocked_calls() > 0; }));
    blocked = !finished;
    if (blocked) {
      here.bystander.start([&] {
        for (const std::size_t bytes : {3 * kib, 16 * mib, 32 * mib}) {
          buffer<char>(here.idle, here.resource, bytes);
        }
        EXPECT_GE(here.resource.stats().reserved_bytes, 32 * mib);
      });
      EXPECT_TRUE(here.bystander.finishes()) << "record number " << n;
    }
    sim::unblock();
    here.lift();
  }
  EXPECT_GT(n, 3U);
}

// Keeps the driver from delivering its callbacks, such as the news of a graph's end.
class callback_delay {
 public:
  callback_delay() {
    CU(cuLaunchHostFunc(stream_.get(), hold, this));
    EXPECT_TRUE(eventually([&] { return holding_.load(); }));
  }
  ~callback_delay() {
    over_ = true;
    stream_.synchronize();
  }

 private:
  static void hold(void* self) {
    auto& delay = *static_cast<callback_delay*>(self);
    delay.holding_ = true;
    eventually([&] { return delay.over_.load(); });
  }

  const stream stream_;
  std::atomic<bool> holding_{false};
  std::atomic<bool> over_{false};
};

// The fixture fails the test if a call names the destroyed pool.
TYPED_TEST(PoolHangs, ABorrowedPoolMayGoRightAfterItsResourceAndItsGraphs) {
  SKIP_ON_GPU();
  const stream s;
  const sim::live_objects before = sim::live();
  CUmemPoolProps properties{};
  const bool managed = TypeParam::kind == memory_kind::managed;
  properties.allocType = managed ? CU_MEM_ALLOCATION_TYPE_MANAGED : CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location =
      (TypeParam::kind == memory_kind::pinned ? location::host() : location::device(0)).native;
  for (const bool resource_goes_first : {true, false}) {
    CUmemoryPool native = nullptr;
    CU(cuMemPoolCreate(&native, &properties));
    std::optional<TypeParam> borrower = TypeParam::borrow(native);
    std::optional<consuming_graphs> graphs(std::in_place, *borrower, s, 1);
    {
      const callback_delay delay;
      if (resource_goes_first) borrower.reset();
      graphs.reset();
      borrower.reset();
      CU(cuMemPoolDestroy(native));
    }
    EXPECT_TRUE(eventually([&] {
      device_arena().trim();
      return sim::live() == before;
    }));
  }
}

}  // namespace holdfast::test
