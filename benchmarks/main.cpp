#include <benchmark/benchmark.h>

#include <algorithm>
#include <array>
#include <exception>
#include <filesystem>
#include <iostream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "contenders/contenders.hpp"
#include "harness/gpu.hpp"
#include "workloads/graphs.hpp"

namespace {

constexpr std::string_view trace_flag = "--trace=";

void print_help() {
  benchmark::PrintDefaultHelp();
  std::cout << "          [--trace=<a further trace: CSV with the columns op,id,bytes>]...\n";
}

/// The traces beside the program, then those named among the arguments that Google Benchmark left.
std::vector<bench::trace> read_traces(const std::vector<std::string_view>& arguments) {
  const auto folder = std::filesystem::canonical("/proc/self/exe").parent_path() / "traces";
  std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(folder), {});
  std::ranges::sort(files);
  for (const std::string_view argument : arguments) {
    if (!argument.starts_with(trace_flag)) {
      throw std::runtime_error("unknown argument " + std::string(argument) + "; try --help");
    }
    files.emplace_back(argument.substr(trace_flag.size()));
  }
  std::vector<bench::trace> traces;
  std::ranges::transform(files, std::back_inserter(traces), bench::read_trace);
  return traces;
}

std::string describe_gpu() {
  try {
    bench::bind_context();
    std::array<char, 256> name{};
    int version = 0;
    BENCH_CU(cuDeviceGetName, name.data(), static_cast<int>(name.size()), 0);
    BENCH_CU(cuDriverGetVersion, &version);
    return std::string(name.data()) + ", CUDA " + std::to_string(version / 1000) + "." +
           std::to_string(version % 1000 / 10);
  } catch (const std::runtime_error& problem) {
    return std::string("unknown (") + problem.what() + ")";  // Listing benchmarks needs no GPU.
  }
}

}  // namespace

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv, print_help);
  benchmark::AddCustomContext("gpu", describe_gpu());

  bench::suite all(read_traces({argv + 1, argv + argc}));
  bench::add_holdfast(all);
#ifdef BENCH_WITH_C_API
  bench::add_c_api(all);
#endif
  bench::add_driver(all);
#ifdef BENCH_WITH_RMM
  bench::add_rmm(all);
#endif
#ifdef BENCH_WITH_THRUST
  bench::add_thrust(all);
#endif
#ifdef BENCH_WITH_TORCH
  bench::add_torch(all);
#endif
  bench::add_graphs(all);
  all.register_all();

  const bool ran = benchmark::RunSpecifiedBenchmarks() != 0;
  benchmark::Shutdown();
  return ran ? 0 : 1;
} catch (const std::exception& problem) {
  std::cerr << "holdfast-benchmarks: " << problem.what() << '\n';
  return 1;
}
