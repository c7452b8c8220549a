// Seeded random workloads whose memory is bounded by what they keep alive, in a capture too.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <holdfast/graph/graph.hpp>

#include "model/program.hpp"

namespace holdfast::test::model {
namespace {

/// Allocates and frees at random, among sizes that drift as a network's layers do. Some blocks are
/// also used on a branch, which soon joins. The seed alone decides the calls.
class workload {
 public:
  workload(subject& source, std::uint64_t seed, stream_ref trunk, stream_ref branch)
      : source_(source), random_(seed), trunk_(trunk), branch_(branch) {}

  /// Returns the peak of the live bytes.
  std::size_t run(bool uses_branch) {
    for (std::size_t step = 0; step < 1200; ++step) {
      if (step % 150 == 0) scale_ = (256 * kib) << random_.below(6);
      const bool shared = random_.one_in(4);
      while (live_ > 48 * mib || (!blocks_.empty() && random_.one_in(4)))
        free_one(shared && uses_branch);
      const std::size_t bytes = scale_ / 2 + random_.below(scale_);
      blocks_.emplace_back(source_.allocate(trunk_, bytes, 256), bytes);
      fill(trunk_, blocks_.back().first, 4, 1);
      peak_ = std::max(peak_, live_ += bytes);
    }
    while (!blocks_.empty()) free_one(false);
    return peak_;
  }

 private:
  void free_one(bool shared) {
    const auto [block, bytes] = random_.take(blocks_);
    if (shared) {
      order(trunk_, branch_);
      fill(branch_, block, 4, 2);
      source_.record_use(branch_, block, bytes);
    }
    source_.deallocate(trunk_, block, bytes);
    if (shared) order(branch_, trunk_);
    live_ -= bytes;
  }

  subject& source_;
  dice random_;
  stream_ref trunk_;
  stream_ref branch_;
  std::vector<std::pair<void*, std::size_t>> blocks_;
  std::size_t scale_ = 0;
  std::size_t live_ = 0;
  std::size_t peak_ = 0;
};

class Footprint : public fixture {
 protected:
  const stream trunk;
  const stream branch;
};

TEST_F(Footprint, ACaptureNeedsAboutAsMuchAsItKeepsAlive) {
  for (std::uint64_t seed = 1; seed <= (sim::active() ? 8 : 2); ++seed) {
    SCOPED_TRACE(seed);
    const auto eager = subject::make({species::device_arena});
    const std::size_t live = workload(*eager, seed, trunk, branch).run(false);
    const std::size_t eagerly = eager->stats().peak_reserved_bytes;
    EXPECT_LE(eagerly, 2 * live + 64 * mib);  // the sizes cross from one zone to another

    const auto captured = subject::make({species::device_arena});
    const graph made =
        graph::capture(trunk, [&] { workload(*captured, seed, trunk, branch).run(seed % 2 == 0); });
    captured->validate();
    EXPECT_LE(captured->stats().peak_reserved_bytes, 2 * live + 64 * mib);
  }
}

// Nothing here may wait for the device, so what no event covers would pile up.
TEST_F(Footprint, GraphsThatComeAndGoLeaveNothingBehind) {
  constexpr std::size_t bytes = 4 * mib;
  for (unsigned type = 0; type < species_count; ++type) {
    SCOPED_TRACE(type);
    const auto source = subject::make({static_cast<species>(type)});
    const std::uint64_t device_waits = sim::device_waits();
    dice random(type);
    for (int i = 0; i < 40; ++i) {
      void* const older = source->allocate(trunk, bytes, 256);
      const auto work = [&] {
        void* const scratch = source->allocate(trunk, bytes, 256);
        copy(trunk, scratch, older, 4);
        for (void* each : {older, scratch}) source->deallocate(trunk, each, bytes);
      };
      random.one_in(2) ? graph::capture(trunk, work).launch(trunk)
                       : native_graph(trunk, work).launch(trunk);
      synchronize(trunk);
      sim::settle();
    }
    // A pool reserves 32 MiB at a time, and a real driver is late to report a graph's end.
    const std::size_t slack = source->is_arena() && sim::active() ? 0 : 64 * mib;
    EXPECT_LE(source->stats().peak_reserved_bytes, 6 * bytes + slack);
    EXPECT_EQ(sim::device_waits(), device_waits);
  }
}

}  // namespace
}  // namespace holdfast::test::model
