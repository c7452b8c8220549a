// How soon a new allocator has a large block of pinned memory ready, and how fast it copies.
#pragma once

#include <cstddef>
#include <vector>

#include "harness/timing.hpp"
#include "workloads/allocator.hpp"

namespace bench {

/// The time covers construction and the allocation. "h2d_gb_per_s" is for copying the whole block.
template <allocator A>
result first_pinned_block(std::size_t bytes) {
  CUstream stream = shared_stream(0);
  const device_buffer destination(bytes);
  std::vector<double> samples(3);
  std::vector<double> bandwidths;
  for (double& sample : samples) {
    const stopwatch start_up;
    A source(sizing{});
    block_table blocks(source, stream, 1);
    const void* host = blocks.allocate(0, bytes);
    BENCH_CU(cuStreamSynchronize, stream);
    sample = start_up.seconds();

    for (int i = 0; i < 3; ++i) {
      const stopwatch copy;
      BENCH_CU(cuMemcpyAsync, address_of(destination.at(0)), address_of(host), bytes, stream);
      BENCH_CU(cuStreamSynchronize, stream);
      bandwidths.push_back(static_cast<double>(bytes) / copy.seconds() / 1e9);
    }
  }
  result measured = summarize(samples);
  measured.counters["h2d_gb_per_s"] = median(bandwidths);
  return measured;
}

}  // namespace bench
