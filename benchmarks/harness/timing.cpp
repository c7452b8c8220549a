#include "harness/timing.hpp"

#include <algorithm>
#include <barrier>
#include <future>

#include "harness/gpu.hpp"

namespace bench {
namespace {

constexpr double round_seconds = 15e-3;
constexpr double turn_seconds = 100e-6;
constexpr std::size_t warm_up_rounds = 2;

struct tally {
  double seconds = 0;
  std::size_t steps = 0;
};

/// Leaves in `next` the number of steps that fills a turn.
tally run_round(const std::function<void(turn)>& take, turn& next) {
  tally done;
  const stopwatch watch;
  while (done.seconds < round_seconds) {
    take(next);
    const double lasted = watch.seconds() - done.seconds;
    done.seconds += lasted;
    done.steps += next.steps;
    if (lasted < turn_seconds) next.steps *= 2;
    if (lasted > 4 * turn_seconds && next.steps > 1) next.steps /= 2;
  }
  return done;
}

}  // namespace

double quantile(const std::vector<double>& sorted, double fraction) {
  const double position = fraction * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<std::size_t>(position);
  const std::size_t above = std::min(below + 1, sorted.size() - 1);
  return sorted[below] + (sorted[above] - sorted[below]) * (position - static_cast<double>(below));
}

double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return quantile(samples, 0.5);
}

result summarize(const std::vector<double>& samples, std::size_t operations) {
  std::vector<double> sorted = samples;
  std::ranges::sort(sorted);
  const double middle = quantile(sorted, 0.5);
  return {middle / static_cast<double>(operations),
          {{"spread", (quantile(sorted, 0.75) - quantile(sorted, 0.25)) / middle}}};
}

std::vector<double> time_rounds(std::size_t threads, const std::function<void(turn)>& take,
                                std::size_t rounds) {
  std::barrier start(static_cast<std::ptrdiff_t>(threads));
  const auto run_thread = [&](std::size_t thread) {
    std::vector<tally> tallies;
    try {
      bind_context();
      turn next{.thread = thread, .round = 0, .steps = 1};
      for (std::size_t i = 0; i < warm_up_rounds + rounds; ++i) {
        const bool warm = i >= warm_up_rounds;
        next.round = warm ? i - warm_up_rounds : i;
        start.arrive_and_wait();
        const tally done = run_round(take, next);
        if (warm) tallies.push_back(done);
        BENCH_CU(cuStreamSynchronize, shared_stream(thread));
      }
    } catch (...) {
      start.arrive_and_drop();
      throw;
    }
    return tallies;
  };

  std::vector<std::future<std::vector<tally>>> running;
  running.reserve(threads);
  for (std::size_t thread = 0; thread < threads; ++thread) {
    running.push_back(std::async(std::launch::async, run_thread, thread));
  }

  // Summing before dividing keeps a lock that starves most threads from looking fast.
  std::vector<tally> totals(rounds);
  for (auto& thread : running) {
    const std::vector<tally> tallies = thread.get();
    for (std::size_t round = 0; round < rounds; ++round) {
      totals[round].seconds += tallies[round].seconds;
      totals[round].steps += tallies[round].steps;
    }
  }
  std::vector<double> samples(rounds);
  std::ranges::transform(totals, samples.begin(), [](const tally& total) {
    return total.seconds / static_cast<double>(total.steps);
  });
  return samples;
}

result time_beside_baseline(std::size_t threads, const std::function<void(turn)>& take,
                            std::size_t operations) {
  const std::vector<double> samples = time_rounds(threads, take, 18);
  std::vector<double> baseline;
  std::vector<double> subject;
  for (std::size_t round = 0; round < samples.size(); ++round) {
    (round % 2 == 0 ? baseline : subject).push_back(samples[round]);
  }
  result measured = summarize(subject, operations);
  measured.counters["baseline_ns"] = 1e9 * summarize(baseline, operations).seconds;
  return measured;
}

}  // namespace bench
