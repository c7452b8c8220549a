// What an owning buffer and type erasure cost on top of a resource.
#pragma once

#include <benchmark/benchmark.h>

#include <cstddef>
#include <string>

#include "harness/suite.hpp"
#include "workloads/allocator.hpp"

namespace bench {

/// `Maker::make(stream, bytes)` returns a buffer.
template <class Maker>
result create_and_destroy(std::size_t bytes, std::size_t threads = 1) {
  Maker source(room_for(bytes));
  return summarize(time_rounds(threads, [&source, bytes](turn given) {
    CUstream stream = shared_stream(given.thread);
    for (std::size_t i = 0; i < given.steps; ++i) {
      auto made = source.make(stream, bytes);
      benchmark::DoNotOptimize(made);
    }
  }));
}

/// One call through `Erased`. The baseline calls the same resource directly.
template <class Resource, class Erased>
result erased_call(std::size_t bytes) {
  const Resource direct;
  Erased erased = direct;
  benchmark::DoNotOptimize(erased);  // Or the compiler would see through it.
  const auto take = [&direct, &erased, bytes](turn given) {
    const auto pairs = [&, stream = shared_stream(0)](const auto& source) {
      for (std::size_t i = 0; i < given.steps; ++i) {
        source.deallocate(stream, source.allocate(stream, bytes), bytes);
      }
    };
    given.round % 2 == 0 ? pairs(direct) : pairs(erased);
  };
  return time_beside_baseline(1, take, 2);
}

template <class Maker>
void add_buffer_workloads(suite& all, const std::string& name) {
  all.add("buffer/4KiB", name, [] { return create_and_destroy<Maker>(4 * kib); });
  all.add("buffer/4KiB_16threads", name, [] { return create_and_destroy<Maker>(4 * kib, 16); });
  all.add("buffer/64MiB", name, [] { return create_and_destroy<Maker>(64 * mib); });
}

template <class Resource, class Erased>
void add_erasure_workloads(suite& all, const std::string& name) {
  all.add("erased_call/4KiB", name, [] { return erased_call<Resource, Erased>(4 * kib); });
  all.add("erased_call/64MiB", name, [] { return erased_call<Resource, Erased>(64 * mib); });
}

}  // namespace bench
