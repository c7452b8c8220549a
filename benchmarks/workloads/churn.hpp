// Keep many blocks live; free a random one and allocate another. The time is for both calls.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "harness/timing.hpp"
#include "workloads/allocator.hpp"

namespace bench {

struct churn_shape {
  std::size_t live;       ///< Blocks that each thread holds.
  std::size_t max_bytes;  ///< Sizes are log-uniform from `min_bytes` to this.
  std::size_t threads = 1;
  std::size_t min_bytes = 256;

  double log_range() const {
    return std::log(static_cast<double>(max_bytes) / static_cast<double>(min_bytes));
  }

  std::size_t mean_live_bytes() const {
    const double mean = static_cast<double>(max_bytes - min_bytes) / log_range();
    return threads * live * static_cast<std::size_t>(mean);
  }
};

struct churn_step {
  std::uint32_t slot;
  std::uint32_t bytes;
};

/// A power-of-two number of steps, several times the live blocks. The standard distributions are
/// not used because they differ between libraries.
inline std::vector<churn_step> churn_steps(const churn_shape& shape, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const double log_range = shape.log_range();
  std::vector<churn_step> steps(std::bit_ceil(std::max(4 * shape.live, 256 * kib / shape.threads)));
  for (churn_step& step : steps) {
    const double uniform = static_cast<double>(random() >> 11) * 0x1p-53;
    step.bytes = static_cast<std::uint32_t>(static_cast<double>(shape.min_bytes) *
                                            std::exp(uniform * log_range));
    step.slot = static_cast<std::uint32_t>(random() % shape.live);
  }
  return steps;
}

/// One thread's blocks and its place in its steps, on cache lines of their own.
template <allocator A>
class alignas(128) churner {
 public:
  churner(A& source, const churn_shape& shape, std::size_t thread)
      : steps_(churn_steps(shape, thread + 1)), blocks_(source, shared_stream(thread), shape.live) {
    constexpr double patience_seconds = 4;
    const stopwatch watch;
    for (; next_ < shape.live; ++next_) {
      blocks_.allocate(next_, steps_[next_].bytes);
      if (next_ % 1024 == 0 && watch.seconds() > patience_seconds) {
        throw std::runtime_error("too slow to allocate the live blocks");
      }
    }
  }

  void advance(std::size_t count) {
    const std::size_t mask = steps_.size() - 1;
    const std::size_t end = next_ + count;
    for (std::size_t i = next_; i != end; ++i) {
      // A miss in the benchmark's own table is not the allocator's cost.
      blocks_.prefetch(steps_[(i + 16) & mask].slot);
      const churn_step step = steps_[i & mask];
      blocks_.free(step.slot);
      blocks_.allocate(step.slot, step.bytes);
    }
    next_ = end;
  }

  /// Takes `count` steps, or as many as fit the time, and returns the seconds that one took.
  double time_steps(std::size_t count, double patience_seconds) {
    constexpr std::size_t stride = 256;
    std::size_t taken = 0;
    const stopwatch watch;
    for (; taken < count && watch.seconds() < patience_seconds; taken += stride) advance(stride);
    return watch.seconds() / static_cast<double>(taken);
  }

 private:
  std::vector<churn_step> steps_;
  block_table<A> blocks_;
  std::size_t next_ = 0;
};

template <allocator A>
result churn(const churn_shape& shape) {
  A source(room_for(shape.mean_live_bytes()));
  std::vector<std::unique_ptr<churner<A>>> churners(shape.threads);

  // Ageing replaces most blocks before the timing starts. A contender that runs out of time for it
  // is timed while less fragmented than it would become, which is in its favour.
  const std::size_t ageing_steps = std::max(2 * shape.live, 50'000 / shape.threads);
  const double ageing_seconds =
      (shape.live > 100'000 ? 2 : 0.5) / static_cast<double>(shape.threads);
  for (std::size_t thread = 0; thread < shape.threads; ++thread) {
    churners[thread] = std::make_unique<churner<A>>(source, shape, thread);
    churners[thread]->time_steps(ageing_steps, ageing_seconds);
  }
  return summarize(time_rounds(
      shape.threads, [&churners](turn given) { churners[given.thread]->advance(given.steps); }));
}

/// The first 100,000 steps after the blocks are allocated, with any growth that they cause.
template <allocator A>
result first_churn(const churn_shape& shape) {
  A source(room_for(shape.mean_live_bytes()));
  return {churner<A>(source, shape, 0).time_steps(100'000, 0.2)};
}

}  // namespace bench
