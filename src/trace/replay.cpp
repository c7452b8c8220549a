// Measures each chosen resource on a recording and prints the results side by side.
#include "replay.hpp"

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <map>

#include <holdfast/holdfast.hpp>

#include "driver_pool.hpp"
#include "player.hpp"

namespace holdfast::trace {
namespace {

using std::chrono::steady_clock;

struct measurement {
  std::chrono::nanoseconds first{}, warm{};
  std::size_t peak_reserved_bytes = 0;
};

template <class Resource, class Options>
measurement measure(const recording& trace, const std::string& name,
                    const replay_options& options) {
  Resource resource(Options{.device = options.device, .limit = options.limit.value_or(unlimited)});
  player<Resource> calls(trace, resource, *options.device);

  auto last_report = steady_clock::now();
  const auto play = [&](int pass) {
    return calls.play([&](std::size_t done) {
      const std::chrono::duration<double> silence = steady_clock::now() - last_report;
      if (silence.count() < options.progress_seconds) return;
      last_report = steady_clock::now();
      std::cerr << name << ": pass " << pass << " of " << options.warm_passes + 1 << ", "
                << 100 * done / trace.calls.size() << "%\n";
    });
  };

  measurement result{.first = play(1)};
  result.peak_reserved_bytes = resource.stats().peak_reserved_bytes;
  std::vector<std::chrono::nanoseconds> warm(static_cast<std::size_t>(options.warm_passes));
  for (int pass = 1; auto& time : warm) time = play(++pass);
  std::ranges::sort(warm);
  result.warm = warm[warm.size() / 2];
  return result;
}

const auto& contenders() {
  using function = measurement(const recording&, const std::string&, const replay_options&);
  static const std::map<std::string, function*> all = {
      {"device_arena", measure<device_arena, arena_options>},
      {"pinned_arena", measure<pinned_arena, arena_options>},
      {"managed_arena", measure<managed_arena, arena_options>},
      {"device_pool", measure<device_pool, pool_options>},
      {"pinned_pool", measure<pinned_pool, pool_options>},
      {"managed_pool", measure<managed_pool, pool_options>},
      {"driver_pool", measure<driver_pool, pool_options>}};
  return all;
}

void print_row(const std::string& name, const measurement& m, const recording& trace) {
  const auto ratio = [](auto a, auto b) { return static_cast<double>(a) / static_cast<double>(b); };
  std::cout << std::left << std::setw(13) << name << std::right << std::fixed
            << std::setprecision(1) << std::setw(15) << ratio(m.first.count(), 1'000'000)
            << std::setw(14) << ratio(m.warm.count(), trace.calls.size()) << std::setw(19)
            << ratio(m.peak_reserved_bytes, 1 << 20) << std::setprecision(3) << std::setw(15)
            << ratio(m.peak_reserved_bytes, trace.peak_live_bytes) << '\n';
}

}  // namespace

std::vector<std::string> resource_names() {
  std::vector<std::string> names;
  for (const auto& contender : contenders()) names.push_back(contender.first);
  return names;
}

bool replay(const recording& trace, const replay_options& options) {
  if (trace.blocks.empty()) throw std::runtime_error("the trace has no allocations to replay");
  const driver::device device(options.device);
  const driver::scope active = device.activate();
  replay_options resolved = options;
  resolved.device = device.ordinal();

  std::cout << "device " << device.ordinal() << ": " << device_name(device.ordinal()) << "\n\n"
            << "resource       first pass ms  warm ns/call  peak reserved MiB  reserved/live\n";
  bool all_finished = true;
  for (const std::string& name : options.resources) {
    try {
      print_row(name, contenders().at(name)(trace, name, resolved), trace);
    } catch (const std::exception& e) {
      std::cout << std::left << std::setw(13) << name << "  failed: " << e.what() << '\n';
      all_finished = false;
    }
    std::cout.flush();
  }
  return all_finished;
}

}  // namespace holdfast::trace
