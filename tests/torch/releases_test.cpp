// The calls that only newer releases of PyTorch have.
#include <string>
#include <vector>

#include "helpers.hpp"

namespace holdfast::test {
namespace {

#if HOLDFAST_TORCH_SINCE(12)
TORCH_TEST(a_live_block_has_the_stack_that_allocated_it) {
  start_cuda();
  record_history();
  const DataPtr older = allocate(kib);
  install();
  record_history();
  DataPtr first = allocate(kib);
  const DataPtr second = allocate_on(1, kib);
  const auto stack_of = [](const void* begin) {
    return caching::get()->getContextForPointer(begin);
  };
  EXPECT_NE(stack_of(older.get()), nullptr);
  EXPECT_NE(stack_of(first.get()), nullptr);
  EXPECT_NE(stack_of(second.get()), nullptr);
  EXPECT_NE(stack_of(first.get()), stack_of(second.get()));
  const void* const begin = first.get();
  first.clear();
  EXPECT_EQ(stack_of(begin), nullptr);
}
#endif

#if HOLDFAST_TORCH_SINCE(13)
// Unless it hears of the capture, the native allocator polls its events there, which is illegal.
TORCH_TEST(a_native_pool_learns_of_a_capture) {
  install();
  caching::createOrIncrefPool(0, user_pool);
  caching::setNoSplit(0, user_pool);
  const CUDAStream stream = side_stream();
  caching::recordStream(allocate_in(user_pool, mib), stream);
  const auto graph = capture(stream, user_pool, [] {
    const std::uint64_t before = sim::calls("cuEventQuery");
    fill(current_stream(), allocate(mib).get(), mib, 1);
    EXPECT_EQ(sim::calls("cuEventQuery"), before);
  });
  EXPECT_EQ(graph->node_count(), 1U);
  synchronize(stream.stream());
  allocate_in(user_pool, mib);
  EXPECT_EQ(active(), 0U);
}

TORCH_TEST(an_address_can_be_had_again_only_while_it_is_free) {
  install();
  const using_pool route(user_pool);
  auto* const begin = static_cast<std::byte*>(allocate(8 * mib).get());
  const DataPtr inner = caching::get()->allocateWithAddress(mib, begin + 2 * mib);
  EXPECT_EQ(inner.get(), begin + 2 * mib);
  EXPECT_EQ(allocated(), mib);
  EXPECT_FALSE(is_reused(inner.get(), mib));

  const auto is_refused = [](std::size_t bytes, void* address) {
    return throws_saying<c10::Error>([&] { caching::get()->allocateWithAddress(bytes, address); },
                                     "not free memory");
  };
  EXPECT_TRUE(is_refused(3 * mib, begin));
  EXPECT_TRUE(is_refused(kib, begin + 1));
  const CUDAStreamGuard other(side_stream());
  EXPECT_TRUE(is_refused(mib, begin));
  EXPECT_EQ(allocated(), mib);
}

TORCH_TEST(each_pool_has_its_own_reserved_bytes) {
  install();
  const auto reserved_by = [](MempoolId_t pool) {
    return now(stats().reserved_bytes_by_private_pools[pool]);
  };
  const auto in_snapshot = [](MempoolId_t pool) {
    std::size_t total = 0;
    for (const SegmentInfo& each : caching::snapshot(pool).segments) total += each.total_size;
    return total;
  };
  constexpr MempoolId_t native_pool{0, 2};
  std::size_t bytes = 0;
  for (const MempoolId_t& pool : {user_pool, graph_pool, native_pool}) {
    caching::createOrIncrefPool(0, pool);
    if (pool == native_pool) caching::setNoSplit(0, pool);
    allocate_in(pool, bytes += 30 * mib);
    EXPECT_GE(reserved_by(pool), bytes);
  }
  for (const MempoolId_t& pool : {user_pool, graph_pool, native_pool}) {
    EXPECT_EQ(reserved_by(pool), in_snapshot(pool));
    caching::releasePool(0, pool);
    caching::emptyCache();
    EXPECT_EQ(reserved_by(pool), 0U);
  }
}
#endif

#if HOLDFAST_TORCH_SINCE(14)
TORCH_TEST(an_annotation_joins_the_history) {
  start_cuda();
  const DataPtr older = allocate(kib);
  install();
  record_history();
  const DataPtr newer = allocate(kib);
  caching::get()->annotateMemory(older.get(), "older");
  caching::get()->annotateMemory(newer.get(), "newer");
  const caching::SnapshotInfo snapshot = caching::snapshot();
  std::vector<std::pair<CUdeviceptr, std::string>> found;
  for (const TraceEntry& each : snapshot.device_traces.at(0)) {
    if (each.action_ == TraceEntry::ANNOTATE) found.emplace_back(each.addr_, each.user_metadata_);
  }
  EXPECT_EQ(found, (decltype(found){{device_pointer(older.get()), "older"},
                                    {device_pointer(newer.get()), "newer"}}));
}
#endif

}  // namespace
}  // namespace holdfast::test
