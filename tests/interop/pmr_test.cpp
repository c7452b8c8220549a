#include <holdfast/interop/pmr.hpp>

#include <algorithm>
#include <future>
#include <list>
#include <memory_resource>
#include <optional>
#include <type_traits>
#include <vector>

#include "support/resources.hpp"

namespace holdfast::test {
namespace {

static_assert(!std::is_constructible_v<pmr_resource, device_arena>);
static_assert(!std::is_constructible_v<pmr_resource, stream&, any_device_resource>);
static_assert(!std::is_constructible_v<host_allocator<int>, device_pool>);

using bytes = std::pmr::vector<std::uint8_t>;

/// A vector dies behind its upload, and the CPU at once writes to new ones.
bool upload_survives(pmr_resource& memory, stream_ref s) {
  buffer<char> target(s, device_arena(), 4 * kib);
  for (int i = 0; i < 100; ++i) bytes(4 * kib, 0, &memory).clear();
  std::vector<bytes> later;
  gate stalled(s);
  {
    const bytes first(4 * kib, 1, &memory);
    copy(s, target.data(), first.data(), first.size());
  }
  later.reserve(200);
  for (int i = 0; i < 200; ++i) later.emplace_back(4 * kib, 2, &memory);
  stalled.open();
  synchronize(s);
  return holds(target.data(), target.size(), 1);
}

HOLDFAST_SUITE(PmrOn, host_resources);

TYPED_TEST(PmrOn, ContainersAllocateFromTheResource) {
  const TypeParam source;
  {
    pmr_resource memory(source);
    const bytes data(mib, 7, &memory);
    EXPECT_EQ(source.stats().used_bytes, mib);
    EXPECT_TRUE(holds(data.data(), mib, 7));
  }
  EXPECT_TRUE(drains(source));
}

TYPED_TEST(PmrOn, QueuedWorkKeepsItsBytesByDefault) {
  const stream s;
  pmr_resource memory(TypeParam({.initial_size = 4 * mib}));
  EXPECT_TRUE(upload_survives(memory, s));
}

TYPED_TEST(PmrOn, QueuedWorkOfTheBoundStreamKeepsItsBytes) {
  const stream s;
  pmr_resource memory(s, TypeParam({.initial_size = 4 * mib}));
  EXPECT_TRUE(upload_survives(memory, s));
}

class Pmr : public fixture {
 protected:
  const pinned_arena host;
  const stream s;
};

TEST_F(Pmr, HoldsBackABoundedAmountAndSparesACapture) {
  const stream capturing;
  pmr_resource memory(host, {.held_bytes = 4 * mib});
  const native_graph recorded(capturing, [&] {
    for (int i = 0; i < 50; ++i) {
      bytes data(&memory);
      data.reserve(mib);
      EXPECT_GE(host.stats().used_bytes, mib);
      EXPECT_LE(host.stats().used_bytes, 5 * mib);
    }
  });
  EXPECT_EQ(recorded.node_count(), 0U);
  memory.release();
  EXPECT_EQ(host.stats().used_bytes, 0U);
}

TEST_F(Pmr, WaitsForQueuedWorkRatherThanFail) {
  pmr_resource memory(pinned_arena({.limit = 2 * mib}));
  buffer<char> target(s, device_arena(), 2 * mib);
  void* first = memory.allocate(2 * mib);
  std::fill_n(static_cast<char*>(first), 2 * mib, 1);
  gate stalled(s);
  copy(s, target.data(), first, 2 * mib);
  memory.deallocate(first, 2 * mib);
  stalled.open_after_ms(50);
  const bytes second(2 * mib, 2, &memory);
  s.synchronize();
  EXPECT_TRUE(holds(target.data(), 2 * mib, 1));
  EXPECT_THROW(bytes(1, 0, &memory), out_of_memory);
}

TEST_F(Pmr, AGraphKeepsWhatWasFreedOnTheBoundStream) {
  pmr_resource memory(s, host);
  buffer<char> target(s, device_arena(), mib);
  std::optional<bytes> older(std::in_place, mib, 1, &memory);
  native_graph recorded(s, [&] {
    copy(s, target.data(), older->data(), mib);
    older.reset();
  });
  EXPECT_EQ(host.stats().graph_bytes, mib);
  const bytes later(mib, 2, &memory);
  recorded.launch(s);
  s.synchronize();
  EXPECT_TRUE(holds(target.data(), mib, 1));
}

TEST_F(Pmr, ServesNoBytesAndLargeAlignments) {
  pmr_resource memory(host);
  void* nothing = memory.allocate(0);
  void* aligned = memory.allocate(0, 64 * kib);
  EXPECT_NE(nothing, aligned);
  EXPECT_EQ(device_pointer(aligned) % (64 * kib), 0U);
  memory.deallocate(nothing, 0);
  memory.deallocate(aligned, 0, 64 * kib);
  memory.release();
  EXPECT_TRUE(drains(host));
}

TEST(PmrAfterReset, AContainerLeavesItsDeadStreamAlone) {
  in_fresh_process([] {
    const stream s;
    pmr_resource memory(s, pinned_arena());
    void* block = memory.allocate(kib);
    CU(cuDevicePrimaryCtxReset(0));
    set_diagnostic_handler([](severity, std::string_view text) { ADD_FAILURE() << text; });
    memory.deallocate(block, kib);
  });
}

TEST_F(Pmr, ThreadsShareOne) {
  pmr_resource memory(host, {.held_bytes = 64 * kib});
  const auto work = [&](std::uint8_t mark) {
    for (int i = 0; i < 200; ++i) {
      const bytes data(kib, mark, &memory);
      bytes(kib, 0, &memory).clear();
      ASSERT_EQ(std::ranges::count(data, mark), 1024);
    }
  };
  auto beside = std::async(std::launch::async, work, 1);
  work(2);
  beside.get();
  memory.release();
  EXPECT_TRUE(drains(host));
}

TEST_F(Pmr, TheStandardAllocatorRebindsAndSurvivesAMove) {
  {
    const host_allocator<int> allocator(host);
    std::vector<int, host_allocator<int>> first(mib, 3, allocator);
    const std::list<int, host_allocator<int>> nodes(4, 0, allocator);
    EXPECT_EQ(host.stats().used_bytes, 4 * mib + 4 * 256UL);
    EXPECT_TRUE(nodes.get_allocator() == allocator);
    EXPECT_FALSE(host_allocator<int>(s, host) == allocator);
    const auto second = std::move(first);
    first.assign(64, 1);
    EXPECT_EQ(host.stats().used_bytes, 4 * mib + 5 * 256UL);
    EXPECT_THROW(static_cast<void>(allocator.allocate(unlimited / 4 + 2)), out_of_memory);
  }
  EXPECT_TRUE(drains(host));
}

}  // namespace
}  // namespace holdfast::test
