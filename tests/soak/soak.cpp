// A server under load: `holdfast_soak SECONDS`. It fails on a wrong word, a stall, a diagnostic or
// a leak, and prints memory and latency for each minute, or for each fifth of a shorter run.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <exception>
#include <functional>
#include <string>
#include <thread>

#include "soak/worker.hpp"

namespace holdfast::test::soak {
namespace {

using namespace std::chrono_literals;

constexpr unsigned tenant_count = 4;
constexpr unsigned worker_count = 16;

/// Ends the process, since other threads may be stuck.
[[noreturn]] void fail(std::string_view what) {
  std::fprintf(stderr, "FAILED: %.*s\n", static_cast<int>(what.size()), what.data());
  std::_Exit(1);
}

/// Repeats a step on a thread of its own.
class routine {
 public:
  explicit routine(std::function<void()> step)
      : thread_([this, step = std::move(step)](const std::stop_token& stop) {
          try {
            use_device();
            for (; !stop.stop_requested(); last_step_ = clock::now()) step();
          } catch (const std::exception& failure) {
            fail(failure.what());
          }
          has_ended_ = true;
        }) {}

  void stop() { thread_.request_stop(); }
  bool has_ended() const { return has_ended_; }
  double seconds_in_step() const { return has_ended_ ? 0 : seconds_since(last_step_); }

 private:
  std::atomic<clock::time_point> last_step_ = clock::now();
  std::atomic<bool> has_ended_ = false;
  std::jthread thread_;
};

class soak {
 public:
  soak() {
    // The first often has to spill. The others meet the budget before their own limits.
    for (unsigned i = 0; i < tenant_count; ++i)
      tenants_.emplace_back(server_, (i == 0 ? 2 : 3) * kib * server_.unit);
    for (unsigned i = 0; i < worker_count; ++i) {
      workers_.emplace_back(server_, tenants_[i % tenant_count], i + 1);
    }
  }

  void run(double seconds) {
    for (worker& each : workers_) routines_.emplace_back([&each] { each.serve_request(); });
    routines_.emplace_back([this] { pause_next_tenant(); });
    routines_.emplace_back([this] { use_foreign_memory(); });

    logbook::print_heading();
    const double period = std::min(60.0, seconds / 5);
    const clock::time_point start = clock::now();
    // How far the simulated driver gets in that time depends on the machine.
    const auto needs_longer = [&] { return sim::active() && !server_.log.has_seen_everything(); };
    for (int periods = 1; seconds_since(start) < seconds || needs_longer(); ++periods) {
      do {
        watch();
      } while (seconds_since(start) < periods * period);
      server_.log.print_period(seconds_since(start), server_.host.stats().reserved_bytes);
    }
    std::ranges::for_each(routines_, &routine::stop);
    while (!std::ranges::all_of(routines_, &routine::has_ended)) watch();
    server_.log.print_totals();
    std::printf("The longest step of any thread, with pauses, took %.2f s.\n", longest_step_);
    wind_down();
    if (!server_.log.has_seen_everything()) fail("the run was too short to do everything");
  }

 private:
  void pause_next_tenant() {
    std::this_thread::sleep_for(sim::active() ? 200ms : 2s);
    tenant& chosen = tenants_[pauses_++ % tenant_count];
    // Always the same one keeps its host copy, so that the host's memory settles early.
    const bool retains = &chosen == &tenants_.front();
    chosen.pause_for(50ms, retains ? host_copy::retain : host_copy::release, [&] {
      for (tenant& other : tenants_) {
        if (&other != &chosen) other.spill();
      }
    });
  }

  // As a library does that knows only cudaMalloc. Each free waits for the whole device.
  void use_foreign_memory() {
    const relaxed_capture_scope relaxed;
    const auto count = static_cast<word>(64 * server_.unit / sizeof(word));
    const word first = server_.new_pattern();
    CUdeviceptr address = 0;
    CU(cuMemAlloc(&address, count * sizeof(word)));
    auto* const words = reinterpret_cast<word*>(address);
    launch_count(foreign_stream_, words, first, count);
    std::this_thread::sleep_for(250ms);
    server_.check(foreign_stream_, words, first, count);
    CU(cuMemFree(address));
    server_.log.count(logbook::foreign_block);
  }

  void watch() {
    std::this_thread::sleep_for(20ms);
    const std::size_t reserved = server_.shared.reserved_bytes();
    server_.log.sample(reserved);
    if (reserved > server_.shared.limit()) fail("the tenants exceed their budget");
    if (server_.has_seen_wrong_word()) fail("a kernel found a wrong word");
    for (const routine& each : routines_)
      longest_step_ = std::max(longest_step_, each.seconds_in_step());
    if (longest_step_ > (sim::active() ? 60 : 5)) fail("a thread has stalled");
  }

  void wind_down() {
    std::ranges::for_each(workers_, &worker::retire_all);
    std::ranges::for_each(tenants_, &tenant::retire_all);
    workers_.clear();
    CU(cuCtxSynchronize());
    watch();
    for (const tenant& each : tenants_) {
      each.arena.validate();
      each.arena.trim();
    }
    server_.host.trim();
    if (server_.shared.reserved_bytes() + server_.host.stats().reserved_bytes != 0) {
      fail("memory stays reserved with nothing in use");
    }
  }

  server server_;
  std::deque<tenant> tenants_;
  std::deque<worker> workers_;
  const stream foreign_stream_;
  unsigned pauses_ = 0;
  double longest_step_ = 0;
  std::deque<routine> routines_;
};

}  // namespace
}  // namespace holdfast::test::soak

int main(int argc, char** argv) try {
  using namespace holdfast::test;
  const double seconds = argc == 2 ? std::atof(argv[1]) : 0;
  if (!(seconds > 0)) soak::fail("usage: holdfast_soak SECONDS");
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  holdfast::set_diagnostic_handler(
      [](holdfast::severity, std::string_view message) { soak::fail(message); });
  use_device();
  load_kernels();
  soak::soak().run(seconds);
  std::puts("No wrong word, no stall and no leak.");
} catch (const std::exception& failure) {
  holdfast::test::soak::fail(failure.what());
}
