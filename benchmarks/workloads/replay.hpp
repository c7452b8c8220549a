// Replay a recorded trace on one stream, for speed and for footprint.
#pragma once

#include <algorithm>
#include <cstddef>
#include <stdexcept>
#include <vector>

#include "harness/timing.hpp"
#include "harness/trace.hpp"
#include "workloads/allocator.hpp"

namespace bench {

template <allocator A, class Observer>
void replay(const trace& recorded, block_table<A>& blocks, const Observer& after_allocation) {
  for (const trace::operation& operation : recorded.operations) {
    if (operation.bytes == 0) {
      blocks.free(operation.slot);
    } else {
      blocks.allocate(operation.slot, operation.bytes);
      after_allocation();
    }
  }
}

template <allocator A>
void replay(const trace& recorded, block_table<A>& blocks) {
  replay(recorded, blocks, [] {});
}

inline double over_peak_live(const trace& recorded, std::size_t bytes) {
  return static_cast<double>(bytes) / static_cast<double>(recorded.peak_live_bytes);
}

/// The time is for one operation: an allocation or a free.
template <allocator A>
result warm_replay(const trace& recorded) {
  A source(room_for(recorded.peak_live_bytes));
  block_table blocks(source, shared_stream(0), recorded.slots);
  const auto take = [&](turn given) {
    for (std::size_t i = 0; i < given.steps; ++i) replay(recorded, blocks);
  };
  take(
      {.thread = 0, .round = 0, .steps = 6});  // An allocator may still be growing after the first.
  return summarize(time_rounds(1, take, 5), recorded.operations.size());
}

/// The time is for the whole trace, on an allocator that has just been constructed empty.
template <grows A>
result cold_replay(const trace& recorded) {
  std::vector<double> samples(3);
  for (double& sample : samples) {
    A source(sizing{});
    block_table blocks(source, shared_stream(0), recorded.slots);
    const stopwatch watch;
    replay(recorded, blocks);
    BENCH_CU(cuStreamSynchronize, shared_stream(0));
    sample = watch.seconds();
  }
  return summarize(samples);
}

/// Peak reserved over peak live bytes, from empty: "reserved" by the allocator's own count, and
/// "taken" by the fall in the device's free memory. Only the counters mean anything.
template <grows A>
result footprint(const trace& recorded) {
  const std::size_t free_before = free_device_bytes();
  std::size_t least_free = free_before;
  std::size_t reserved = 0;
  std::size_t allocations = 0;
  A source(sizing{});
  block_table blocks(source, shared_stream(0), recorded.slots);
  const stopwatch watch;
  // The device is slow to ask, so it is asked when the allocator admits to growing, and now and
  // then in case it does not.
  replay(recorded, blocks, [&] {
    const std::size_t now_reserved = source.peak_reserved_bytes();
    if (now_reserved != reserved || ++allocations % 256 == 0) {
      least_free = std::min(least_free, free_device_bytes());
    }
    reserved = now_reserved;
  });
  return {watch.seconds(),
          {{"reserved", over_peak_live(recorded, reserved)},
           {"taken", over_peak_live(recorded, free_before - least_free)}}};
}

/// One replay within `headroom` times the peak live bytes. An allocator that cannot do it throws.
template <allocator A>
result limited_replay(const trace& recorded, double headroom) {
  constexpr double patience_seconds = 10;
  const auto limit =
      static_cast<std::size_t>(headroom * static_cast<double>(recorded.peak_live_bytes));
  A source(sizing{.up_front = limit, .limit = limit});
  block_table blocks(source, shared_stream(0), recorded.slots);
  const stopwatch watch;
  replay(recorded, blocks, [&] {
    if (watch.seconds() > patience_seconds) throw std::runtime_error("too slow under the limit");
  });
  result measured{watch.seconds()};
  if constexpr (grows<A>) {
    measured.counters["reserved"] = over_peak_live(recorded, source.peak_reserved_bytes());
  }
  return measured;
}

}  // namespace bench
