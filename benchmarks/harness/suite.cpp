#include "harness/suite.hpp"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <exception>

#include "harness/gpu.hpp"

namespace bench {
namespace {

// A workload does its own repeating and timing (see timing.hpp), so Google Benchmark sees a single
// iteration with a manual time. Its CPU column means nothing.
void run(benchmark::State& state, const std::function<result()>& measure) {
  try {
    bind_context();
    const result measured = measure();
    BENCH_CU(cuCtxSynchronize);
    while (state.KeepRunning()) state.SetIterationTime(measured.seconds);
    for (const auto& [name, value] : measured.counters) state.counters[name] = value;
  } catch (const std::exception& problem) {
    // PyTorch's messages go on with advice and a stack trace.
    const std::string message = problem.what();
    const std::string first_line = message.substr(0, message.find('\n')).substr(0, 240);
    state.SkipWithError(first_line.c_str());  // NOLINT(readability-redundant-string-cstr)
  }
}

}  // namespace

void suite::add(std::string workload, const std::string& contender,
                std::function<result()> measure) {
  const auto last_rival = std::find_if(entries_.rbegin(), entries_.rend(), [&](const entry& other) {
    return other.workload == workload;
  });
  const auto place = last_rival == entries_.rend() ? entries_.end() : last_rival.base();
  std::string name = workload + "/" + contender;
  entries_.insert(place, {std::move(workload), std::move(name), std::move(measure)});
}

// NOLINTBEGIN(clang-analyzer-cplusplus.NewDeleteLeaks): Google Benchmark takes ownership.
void suite::register_all() const {
  for (const entry& each : entries_) {
    const char* name = each.name.c_str();
    benchmark::RegisterBenchmark(name,
                                 [&each](benchmark::State& state) { run(state, each.measure); })
        ->Iterations(1)
        ->UseManualTime();
  }
}
// NOLINTEND(clang-analyzer-cplusplus.NewDeleteLeaks)

}  // namespace bench
