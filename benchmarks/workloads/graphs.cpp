// The differences here are a few per cent, less than a GPU drifts between two benchmarks. So the
// contenders are measured together, in shuffled order, and each benchmark reports its share.
#include "workloads/graphs.hpp"

#include <holdfast/holdfast.hpp>

#include <algorithm>
#include <array>
#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "harness/gpu.hpp"

namespace bench {
namespace {

constexpr std::size_t temporary_bytes = mib;
constexpr int warm_up_rounds = 3;
constexpr int rounds = 61;
constexpr int burst = 50;

constexpr std::array contender_names{"holdfast_graph", "owned_capture", "user_capture",
                                     "preallocated", "driver_memory_nodes"};
constexpr std::array metric_names{"graph_replay", "graph_launch_call", "graph_build"};

/// Seconds, in the order of `metric_names`.
using timings = std::array<double, metric_names.size()>;

/// A capture begun and instantiated by hand.
class native_graph {
 public:
  template <class Body>
  native_graph(CUstream stream, const Body& body) {
    BENCH_CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    try {
      body();
    } catch (...) {
      BENCH_CU_UNCHECKED(cuStreamEndCapture, stream, &graph_);
      if (graph_ != nullptr) BENCH_CU_UNCHECKED(cuGraphDestroy, graph_);
      throw;
    }
    BENCH_CU(cuStreamEndCapture, stream, &graph_);
    BENCH_CU(cuGraphInstantiateWithFlags, &executable_, graph_, 0);
  }
  native_graph(const native_graph&) = delete;
  native_graph& operator=(const native_graph&) = delete;

  ~native_graph() {
    BENCH_CU_UNCHECKED(cuGraphExecDestroy, executable_);
    BENCH_CU_UNCHECKED(cuGraphDestroy, graph_);
  }

  void launch(CUstream stream) const { BENCH_CU(cuGraphLaunch, executable_, stream); }

 private:
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
};

/// One whose memory has an owner.
class owned_graph {
 public:
  template <class Body>
  owned_graph(CUstream stream, const Body& body)
      : stream_(stream), graph_(stream, [&] {
          memory_ = holdfast::graph_memory(stream);
          body();
        }) {}
  ~owned_graph() {
    holdfast::driver::guarded([&] { memory_.release(stream_); });
  }

  void launch(CUstream stream) const { graph_.launch(stream); }

 private:
  CUstream stream_;
  holdfast::graph_memory memory_;
  native_graph graph_;
};

/// Builds a graph and launches it once, then replays it back to back. Building anew each round
/// puts the luck of one instantiation into the spread instead of the median.
template <class Build>
timings time_graph(CUstream stream, const Build& build) {
  const stopwatch building;
  auto graph = build();
  graph.launch(stream);
  BENCH_CU(cuStreamSynchronize, stream);
  const double built = building.seconds();

  for (int i = 0; i < 3; ++i) graph.launch(stream);
  BENCH_CU(cuStreamSynchronize, stream);

  const stopwatch replaying;
  for (int i = 0; i < burst; ++i) graph.launch(stream);
  const double launched = replaying.seconds();
  BENCH_CU(cuStreamSynchronize, stream);
  return {replaying.seconds() / burst, launched / burst, built};
}

struct outcome {
  std::vector<double> samples;
  std::exception_ptr failure;
};

/// Keyed by the positions in `metric_names` and `contender_names`.
using outcomes = std::map<std::pair<std::size_t, std::size_t>, outcome>;
using contenders = std::array<std::function<timings()>, contender_names.size()>;

outcomes interleave(const contenders& all) {
  outcomes measured;
  std::array<std::size_t, contender_names.size()> order{0, 1, 2, 3, 4};
  std::mt19937 random(1);
  for (int round = -warm_up_rounds; round < rounds; ++round) {
    std::ranges::shuffle(order, random);
    for (const std::size_t contender : order) {
      if (measured[{0, contender}].failure) continue;
      timings taken{};
      std::exception_ptr failure;
      try {
        taken = all[contender]();
      } catch (const std::exception&) {
        failure = std::current_exception();
      }
      for (std::size_t metric = 0; metric < taken.size(); ++metric) {
        outcome& so_far = measured[{metric, contender}];
        so_far.failure = failure;
        if (round >= 0) so_far.samples.push_back(taken[metric]);
      }
    }
  }
  return measured;
}

outcomes compare(std::size_t temporaries) {
  CUstream stream = shared_stream(0);
  holdfast::device_arena arena;
  const device_buffer buffers(temporaries * temporary_bytes);
  launch_store(stream, buffers.at(0));  // The kernel must be loaded before any capture.
  BENCH_CU(cuStreamSynchronize, stream);

  // A store takes a tenth more or less time by where in the GPU its address lies. Temporaries that
  // share memory would all have the same luck, so each uses another offset.
  const auto store_in = [&](void* temporary, std::size_t i) {
    launch_store(stream, static_cast<char*>(temporary) + i * (temporary_bytes / 128));
  };
  const auto from_arena = [&] {
    for (std::size_t i = 0; i < temporaries; ++i) {
      void* temporary = arena.allocate(stream, temporary_bytes);
      store_in(temporary, i);
      arena.deallocate(stream, temporary, temporary_bytes);
    }
  };
  const auto from_buffers = [&] {
    for (std::size_t i = 0; i < temporaries; ++i) {
      store_in(buffers.at(i * temporary_bytes), i);
    }
  };
  const auto from_memory_nodes = [&] {
    for (std::size_t i = 0; i < temporaries; ++i) {
      CUdeviceptr temporary = 0;
      BENCH_CU(cuMemAllocAsync, &temporary, temporary_bytes, stream);
      store_in(pointer_to(temporary), i);
      BENCH_CU(cuMemFreeAsync, temporary, stream);
    }
  };
  const auto time_native = [stream](const auto& body) {
    return time_graph(stream, [&] { return native_graph(stream, body); });
  };
  const auto capture_with_holdfast = [&] { return holdfast::graph::capture(stream, from_arena); };

  return interleave(
      {[&] { return time_graph(stream, capture_with_holdfast); },
       [&] { return time_graph(stream, [&] { return owned_graph(stream, from_arena); }); },
       [&] { return time_native(from_arena); }, [&] { return time_native(from_buffers); },
       [&] { return time_native(from_memory_nodes); }});
}

/// The n-th repetitions of all contenders report the same comparison, in whatever order they run.
result report(std::vector<outcomes>& comparisons, std::size_t temporaries,
              const outcomes::key_type& key) {
  auto next =
      std::ranges::find_if(comparisons, [&](const outcomes& each) { return each.contains(key); });
  if (next == comparisons.end()) next = comparisons.insert(next, compare(temporaries));
  const outcome taken = std::move(next->extract(key).mapped());
  if (taken.failure) std::rethrow_exception(taken.failure);
  return summarize(taken.samples);
}

}  // namespace

void add_graphs(suite& all) {
  for (const std::size_t temporaries : std::array<std::size_t, 3>{1, 16, 128}) {
    const auto unreported = std::make_shared<std::vector<outcomes>>();
    for (std::size_t metric = 0; metric < metric_names.size(); ++metric) {
      for (std::size_t contender = 0; contender < contender_names.size(); ++contender) {
        all.add(std::string(metric_names[metric]) + "/" + std::to_string(temporaries),
                contender_names[contender],
                [=] { return report(*unreported, temporaries, {metric, contender}); });
      }
    }
  }
}

}  // namespace bench
