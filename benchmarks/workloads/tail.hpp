// The slowest allocations of a busy server. The time is the 99.9th percentile of one allocation.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <deque>
#include <exception>
#include <future>
#include <iterator>
#include <thread>
#include <utility>
#include <vector>

#include "harness/timing.hpp"
#include "workloads/allocator.hpp"
#include "workloads/churn.hpp"

namespace bench {

struct tail_shape {
  std::size_t threads = 16;
  std::size_t quota = 64 * mib;  ///< Each thread keeps as close below this as its blocks allow.
  std::size_t min_bytes = 256;
  std::size_t max_bytes = 4 * mib;
  double seconds = 0.3;
};

inline tail_shape nearly_full() {
  return {.quota = free_device_bytes() / 100 * 98 / 16,
          .min_bytes = 64 * kib,
          .max_bytes = 64 * mib,
          .seconds = 1};
}

/// Writes to each block that it gets. That sets the pace, so that a fast allocator cannot hide its
/// stalls among many more calls.
template <allocator A>
class tail_client {
 public:
  tail_client(A& source, const tail_shape& shape, std::size_t thread)
      : source_(source),
        stream_(shared_stream(thread)),
        quota_(shape.quota),
        steps_(churn_steps({1024, shape.max_bytes, shape.threads, shape.min_bytes}, thread + 1)) {}
  tail_client(const tail_client&) = delete;
  tail_client& operator=(const tail_client&) = delete;
  ~tail_client() {
    while (!blocks_.empty()) free(0);
  }

  void fill() {
    while (live_ + next_step().bytes <= quota_ && refusals == 0) request();
  }

  /// Returns the seconds that the allocation took, granted or not.
  double request() {
    const churn_step step = next_step();
    ++taken_;
    while (live_ + step.bytes > quota_) free(step.slot % blocks_.size());
    const stopwatch watch;
    void* const block = try_to_allocate(step.bytes);
    const double seconds = watch.seconds();
    if (block != nullptr) {
      blocks_.emplace_back(block, step.bytes);
      live_ += step.bytes;
      BENCH_CU(cuMemsetD32Async, address_of(block), 0, 1, stream_);
    }
    if (taken_ % 64 == 0) BENCH_CU(cuStreamSynchronize, stream_);
    return seconds;
  }

  std::size_t refusals = 0;

 private:
  churn_step next_step() const { return steps_[taken_ % steps_.size()]; }

  void* try_to_allocate(std::size_t bytes) {
    try {
      return source_.allocate(stream_, bytes);
    } catch (const std::exception&) {
      ++refusals;
      return nullptr;
    }
  }

  void free(std::size_t index) {
    std::swap(blocks_[index], blocks_.back());
    const auto [block, bytes] = blocks_.back();
    blocks_.pop_back();
    live_ -= bytes;
    source_.deallocate(stream_, block, bytes);
  }

  A& source_;
  CUstream stream_;
  std::size_t quota_;
  std::vector<churn_step> steps_;
  std::vector<std::pair<void*, std::size_t>> blocks_;
  std::size_t live_ = 0;
  std::size_t taken_ = 0;
};

/// What a further thread does meanwhile, with a break of a millisecond between the rounds.
template <allocator A>
struct neighbour {
  static constexpr std::size_t most_rounds = 512;

  A& source;
  CUstream stream;
  block_table<A> blocks{source, stream, most_rounds};
  std::size_t round = 0;
};

template <allocator A>
void grow(neighbour<A>& other) {
  other.blocks.allocate(other.round, 32 * mib);
}

template <allocator A>
void grow_and_trim(neighbour<A>& other) {
  other.blocks.allocate(0, 256 * mib);
  other.blocks.free(0);
  BENCH_CU(cuStreamSynchronize, other.stream);
  other.source.trim();
}

template <allocator A>
void make_and_destroy_graph(neighbour<A>& other) {
  constexpr std::size_t temporaries = 64;
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  BENCH_CU(cuStreamBeginCapture, other.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  for (std::size_t i = 0; i < temporaries; ++i) {
    BENCH_CU(cuMemsetD32Async, address_of(other.blocks.allocate(i, mib)), 0, 1, other.stream);
  }
  for (std::size_t i = 0; i < temporaries; ++i) other.blocks.free(i);
  BENCH_CU(cuStreamEndCapture, other.stream, &graph);
  BENCH_CU(cuGraphInstantiateWithFlags, &executable, graph, 0);
  BENCH_CU(cuGraphLaunch, executable, other.stream);
  BENCH_CU(cuGraphExecDestroy, executable);
  BENCH_CU(cuGraphDestroy, graph);
}

/// The first third of the time is for warming up, without the neighbour.
template <allocator A>
result tail(const tail_shape& shape, void (*disturb)(neighbour<A>&) = nullptr) {
  A source(sizing{});
  std::deque<tail_client<A>> clients;
  for (std::size_t thread = 0; thread < shape.threads; ++thread) {
    clients.emplace_back(source, shape, thread).fill();
  }
  const double warm = shape.seconds / 2;
  const double end = warm + shape.seconds;
  const stopwatch watch;
  std::vector<std::future<std::vector<double>>> running;
  running.reserve(clients.size());
  for (tail_client<A>& client : clients) {
    running.push_back(std::async(std::launch::async, [&] {
      bind_context();
      std::vector<double> samples;
      while (watch.seconds() < warm) client.request();
      while (watch.seconds() < end || samples.size() < 64) samples.push_back(client.request());
      return samples;
    }));
  }
  neighbour<A> other{source, shared_stream(63)};
  while (disturb != nullptr && watch.seconds() < end && other.round < other.most_rounds) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (watch.seconds() < warm) continue;
    disturb(other);
    ++other.round;
  }

  std::vector<double> samples;
  for (auto& thread : running) std::ranges::copy(thread.get(), std::back_inserter(samples));
  std::ranges::sort(samples);
  std::size_t refusals = 0;
  for (const tail_client<A>& client : clients) refusals += client.refusals;
  return {quantile(samples, 0.999),
          {{"median_ns", 1e9 * quantile(samples, 0.5)},
           {"slowest_ns", 1e9 * samples.back()},
           {"calls", static_cast<double>(samples.size())},
           {"refusals", static_cast<double>(refusals)}}};
}

}  // namespace bench
