// An arena that has seen many streams come and go, or that many use at once, does as little as a
// fresh one.
#include <vector>

#include "core/helpers.hpp"

namespace holdfast::test {
namespace {

struct Ageing : fixture {
  void serve_request(stream_ref s) const {
    for (std::size_t i = 0; i < 100; ++i) gpu.deallocate(s, gpu.allocate(s, 256U << i % 13));
  }

  /// The events that a thousand pairs record, after as many to warm up.
  std::uint64_t events_of_pairs(stream_ref s, std::size_t bytes) const {
    std::uint64_t before = 0;
    for (int i = 0; i < 2000; ++i) {
      if (i == 1000) before = sim::calls("cuEventRecord");
      gpu.deallocate(s, gpu.allocate(s, bytes));
    }
    return sim::calls("cuEventRecord") - before;
  }

  const device_arena gpu;
};

TEST_F(Ageing, AnOwnedStreamStrandsNothing) {
  stream reassigned;
  for (int request = 0; request < 50; ++request) {
    const stream brief;
    serve_request(brief);
    serve_request(reassigned);
    reassigned = stream();
  }
  const std::uint64_t waits = sim::device_waits();
  EXPECT_EQ(gpu.stats().cached_bytes, 0U);
  gpu.trim();
  EXPECT_EQ(gpu.stats().reserved_bytes, 0U);
  EXPECT_EQ(sim::device_waits(), waits);
}

TEST_F(Ageing, ALastingStreamCachesAfterShortLivedOnesHaveStrandedTheirShares) {
  for (int request = 0; request < 600; ++request) {
    CUstream brief = nullptr;
    CU(cuStreamCreate(&brief, CU_STREAM_NON_BLOCKING));
    serve_request(brief);
    CU(cuStreamSynchronize(brief));
    CU(cuStreamDestroy(brief));
  }
  EXPECT_LE(gpu.stats().reserved_bytes, 224 * mib);
  const stream lasting;
  EXPECT_EQ(events_of_pairs(lasting, 32 * kib), 0U);
  EXPECT_EQ(events_of_pairs(lasting, 64 * mib), 0U);
}

TEST_F(Ageing, ABusyStreamsHolesGoToOthersOnceItRests) {
  const stream busy;
  std::vector<void*> blocks(400);
  for (void*& each : blocks) each = gpu.allocate(busy, 512 * kib);
  for (std::size_t i = 0; i < 20; ++i) gpu.deallocate(busy, blocks[2 * i]);
  gpu.flush(busy);
  busy.synchronize();
  const stream other;
  for (int i = 0; i < 8; ++i) static_cast<void>(gpu.allocate(other, 512 * kib));
  EXPECT_EQ(gpu.stats().pending_bytes, 10 * mib);
  for (int i = 0; i < 300; ++i) static_cast<void>(gpu.allocate(other, 512 * kib));
  EXPECT_EQ(gpu.stats().pending_bytes, 0U);
  gpu.validate();
}

}  // namespace
}  // namespace holdfast::test
