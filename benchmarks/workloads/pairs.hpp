// Allocate a block and free it at once. The time is for both calls, as one thread sees it.
#pragma once

#include <benchmark/benchmark.h>

#include <array>
#include <cstddef>

#include "harness/timing.hpp"
#include "workloads/allocator.hpp"

namespace bench {

template <allocator A>
void allocate_and_free(A& source, CUstream stream, std::size_t bytes) {
  void* pointer = source.allocate(stream, bytes);
  benchmark::DoNotOptimize(pointer);
  source.deallocate(stream, pointer, bytes);
}

/// The threads share the allocator, and each has its own stream.
template <allocator A>
result pair(sizing size, std::size_t bytes, std::size_t threads) {
  A source(size);
  return summarize(time_rounds(threads, [&source, bytes](turn given) {
    CUstream stream = shared_stream(given.thread);
    for (std::size_t i = 0; i < given.steps; ++i) allocate_and_free(source, stream, bytes);
  }));
}

/// One thread, which moves to the next of eight streams after every pair.
template <allocator A>
result pair_over_streams(std::size_t bytes) {
  std::array<CUstream, 8> streams{};
  for (std::size_t i = 0; i < streams.size(); ++i) streams[i] = shared_stream(i);
  A source(room_for(streams.size() * bytes));
  const auto take = [&source, streams, bytes](turn given) {
    for (std::size_t i = 0; i < given.steps; ++i) {
      for (CUstream stream : streams) allocate_and_free(source, stream, bytes);
    }
  };
  return summarize(time_rounds(1, take), streams.size());
}

template <has_sync_calls A>
result sync_pair(std::size_t bytes) {
  A source(room_for(bytes));
  return summarize(time_rounds(1, [&source, bytes](turn given) {
    for (std::size_t i = 0; i < given.steps; ++i) {
      void* pointer = source.allocate_sync(bytes);
      benchmark::DoNotOptimize(pointer);
      source.deallocate_sync(pointer, bytes);
    }
  }));
}

/// A pair around a kernel that writes to the block. The baseline is the launch alone.
template <allocator A>
result pair_around_launch(std::size_t bytes, std::size_t threads) {
  A source(room_for(threads * bytes));
  const device_buffer fixed(threads * bytes);
  const auto take = [&source, &fixed, bytes](turn given) {
    CUstream stream = shared_stream(given.thread);
    if (given.round % 2 == 0) {
      void* target = fixed.at(given.thread * bytes);
      for (std::size_t i = 0; i < given.steps; ++i) launch_store(stream, target);
      return;
    }
    for (std::size_t i = 0; i < given.steps; ++i) {
      void* pointer = source.allocate(stream, bytes);
      launch_store(stream, pointer);
      source.deallocate(stream, pointer, bytes);
    }
  };
  launch_store(shared_stream(0), fixed.at(0));  // Loads the kernel, or throws with no block live.
  return time_beside_baseline(threads, take);
}

}  // namespace bench
