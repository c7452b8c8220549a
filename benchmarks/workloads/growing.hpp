// A buffer that grows by small steps: how far it gets, and what a step costs.
#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstddef>
#include <new>
#include <string>
#include <vector>

#include "harness/gpu.hpp"
#include "harness/suite.hpp"

namespace bench {

/// `Vector(limit)` starts empty, on an allocator of its own. "reached" is its last size over the
/// limit, "peak" the most memory that it took over that size, and "spare_mib" the most that it took
/// beyond its size at any step. Only the counters mean anything.
template <class Vector>
result largest_buffer(std::size_t limit) {
  constexpr std::size_t step = 5'000'000;
  Vector vector(limit);
  std::size_t size = 0;
  std::size_t spare = 0;
  const stopwatch watch;
  try {
    while (true) {
      vector.resize(size + step);
      size += step;
      spare = std::max(spare, vector.peak_bytes() - size);
    }
  } catch (const std::bad_alloc&) {
    const auto ratio = [](std::size_t a, std::size_t b) {
      return static_cast<double>(a) / static_cast<double>(b);
    };
    return {watch.seconds(),
            {{"reached", ratio(size, limit)},
             {"peak", ratio(vector.peak_bytes(), size)},
             {"spare_mib", ratio(spare, mib)}}};
  }
}

template <class Vector>
void add_largest_buffer(suite& all, const std::string& name) {
  all.add("largest_buffer/1GiB", name, [] { return largest_buffer<Vector>(gib); });
}

/// The mean step from nothing to 4 GiB. Each one maps new memory.
template <class Vector>
result growth_step(std::size_t step) {
  constexpr std::size_t most = 4 * gib;
  std::vector<double> samples(3);
  for (double& sample : samples) {
    Vector vector(most);
    const stopwatch watch;
    for (std::size_t size = step; size <= most; size += step) vector.resize(size);
    sample = watch.seconds();
  }
  return summarize(samples, most / step);
}

template <class Vector>
void add_growth_steps(suite& all, const std::string& name) {
  all.add("growth_step/2MiB", name, [] { return growth_step<Vector>(2 * mib); });
  all.add("growth_step/64MiB", name, [] { return growth_step<Vector>(64 * mib); });
}

template <class Vector>
result growth_within_a_page() {
  Vector vector(gib);
  return summarize(time_rounds(1, [&vector](turn given) {
    for (std::size_t i = 0; i < given.steps; ++i) {
      vector.resize(1 + i % mib);
      benchmark::DoNotOptimize(vector);
    }
  }));
}

}  // namespace bench
