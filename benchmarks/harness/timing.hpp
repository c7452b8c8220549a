// Wall-clock measurement in rounds of bounded length, so that a slow contender costs no more time
// than a fast one and is set up only once.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace bench {

class stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(clock::now() - start_).count(); }

 private:
  using clock = std::chrono::steady_clock;
  clock::time_point start_ = clock::now();
};

struct result {
  double seconds = 0;
  std::map<std::string, double> counters{};
};

double quantile(const std::vector<double>& sorted, double fraction);
double median(std::vector<double> samples);

/// The median of `samples` over `operations`, and as "spread" their relative interquartile range.
result summarize(const std::vector<double>& samples, std::size_t operations = 1);

/// A request for one thread to take some steps of a workload. It is sized to last about 100 us,
/// which keeps the clock and the indirect call out of the figures.
struct turn {
  std::size_t thread;
  std::size_t round;
  std::size_t steps;
};

/// Hands out turns on `threads` threads at once, first to warm up and then for `rounds` rounds.
/// Returns the seconds that a step took a thread in each round. Rethrows what `take` throws.
std::vector<double> time_rounds(std::size_t threads, const std::function<void(turn)>& take,
                                std::size_t rounds = 7);

/// For a difference that is smaller than the machine's drift: the even rounds are a baseline, whose
/// median becomes the counter "baseline_ns", and the odd ones give the result.
result time_beside_baseline(std::size_t threads, const std::function<void(turn)>& take,
                            std::size_t operations = 1);

}  // namespace bench
