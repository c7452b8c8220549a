// holdfast-footprint: plays workloads on contenders, and prints a row of CSV for each pair.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <iostream>
#include <iterator>
#include <regex>
#include <stdexcept>
#include <string>
#include <vector>

#include <CLI/CLI.hpp>

#include "footprint/families.hpp"
#include "footprint/player.hpp"

namespace bench::footprint {
namespace {

constexpr std::size_t limited_passes = 100;
constexpr std::size_t limit_percent = 103;

struct settings {
  std::vector<std::filesystem::path> traces;
  std::string filter;
  std::uint64_t seeds = 3;
  std::uint64_t first_seed = 1;
  std::size_t passes = 0;
  bool limited = false;
};

std::vector<workload> choose_workloads(const settings& given) {
  std::vector<workload> all;
  for (std::uint64_t i = 0; !given.limited && i < given.seeds; ++i) {
    std::ranges::move(families(given.first_seed + i), std::back_inserter(all));
  }
  const std::size_t usual_passes = given.limited ? limited_passes : 3;
  for (const auto& file : given.traces) {
    workload& work = all.emplace_back(
        from_trace(read_trace(file), given.passes != 0 ? given.passes : usual_passes));
    if (given.limited) {
      work.name.replace(0, work.name.find('/'), "limited");
      work.limit = work.peak_live_bytes * limit_percent / 100;
    }
  }
  return all;
}

std::vector<contender> all_contenders() {
  std::vector<contender> all = arenas();
  all.push_back(driver_pool());
#ifdef BENCH_WITH_TORCH
  all.push_back(torch_expandable());
#endif
  return all;
}

void print_row(const workload& work, const contender& who, const measurement& got) {
  std::string error = got.error.substr(0, got.error.find('\n'));
  std::ranges::replace(error, '"', '\'');
  std::cout << work.name << ',' << work.seed << ',' << who.name;
  for (const usage& bytes : {got.peak, got.trimmed}) {
    std::cout << ',' << bytes.live << ',' << bytes.reserved << ',' << bytes.taken;
  }
  std::cout << ',' << got.passes << ',' << got.seconds << ",\"" << error << "\"\n" << std::flush;
}

void run(const settings& given) {
  const std::regex filter(given.filter);
  const std::vector<workload> workloads = choose_workloads(given);
  std::cout << "workload,seed,contender,peak_live,peak_reserved,peak_taken,"
               "trimmed_live,trimmed_reserved,trimmed_taken,passes,seconds,error\n";
  bool matched = false;
  for (const contender& who : all_contenders()) {
    for (const workload& work : workloads) {
      if (!who.plays(work) || !std::regex_search(work.name + '/' + who.name, filter)) continue;
      matched = true;
      print_row(work, who, play(work, who));
    }
  }
  if (!matched) throw std::runtime_error("no workload/contender matches the filter");
}

}  // namespace
}  // namespace bench::footprint

int main(int argc, char** argv) {
  bench::footprint::settings given;
  CLI::App app("Measures the memory that allocators hold on families of workloads and on traces.");
  auto* traces = app.add_option("traces", given.traces, "CSV files with the columns op,id,bytes")
                     ->check(CLI::ExistingFile);
  app.add_option("--filter", given.filter, "A regular expression to find in workload/contender");
  app.add_option("--seeds", given.seeds, "How many seeds of each family (default 3)")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--first-seed", given.first_seed, "The first of them (default 1)");
  app.add_option("--passes", given.passes, "Passes of each trace (default 3, or 100 if limited)")
      ->check(CLI::PositiveNumber);
  app.add_flag("--limited", given.limited, "Only the traces, within 1.03 times their live bytes")
      ->needs(traces);
  CLI11_PARSE(app, argc, argv);
  try {
    bench::footprint::run(given);
  } catch (const std::exception& failure) {
    std::cerr << "holdfast-footprint: " << failure.what() << '\n';
    return 1;
  }
}
