// What the soak's threads count, and the line that is printed for each period.
#pragma once

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <numeric>

#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::test::soak {

using clock = std::chrono::steady_clock;

inline double seconds_since(clock::time_point start) {
  return std::chrono::duration<double>(clock::now() - start).count();
}

/// A histogram, so that the soak's own memory does not grow with its length. Thread-safe.
class latencies {
 public:
  template <class Call>
  auto time(const Call& call) {
    const detail::scope_guard count([&, start = clock::now()] {
      const double nanoseconds = std::max(1.0, 1e9 * seconds_since(start));
      ++counts_.at(static_cast<std::size_t>(per_octave * std::log2(nanoseconds)));
    });
    return call();
  }

  /// Prints the number of calls and their percentiles in microseconds, and starts again.
  void print_and_reset() {
    std::array<std::uint64_t, buckets> up_to{};
    std::ranges::transform(counts_, up_to.begin(), [](auto& count) { return count.exchange(0); });
    std::partial_sum(up_to.begin(), up_to.end(), up_to.begin());
    const auto calls = static_cast<double>(up_to.back());
    std::printf("%10.0f", calls);
    for (const double share : {0.5, 0.99, 0.999, 1.0}) {
      const auto rank = static_cast<std::uint64_t>(std::ceil(share * calls));
      const auto bucket = std::ranges::lower_bound(up_to, rank) - up_to.begin();
      std::printf("%11.2f", std::exp2((static_cast<double>(bucket) + 0.5) / per_octave) / 1e3);
    }
  }

 private:
  static constexpr int per_octave = 8;
  static constexpr std::size_t buckets = 40 * per_octave;

  std::array<std::atomic<std::uint64_t>, buckets> counts_{};
};

class logbook {
 public:
  enum event : std::size_t {
    short_stream,
    large_block,
    stitched_block,
    capture,
    update,
    launch,
    growth,
    shrinking,
    spill,
    pause,
    foreign_block,
    refusal
  };

  latencies allocations;

  void count(event which) { ++counts_[which]; }

  /// A run without one of these would prove less than it claims. Refusals are up to chance.
  bool has_seen_everything() const {
    return std::all_of(counts_.begin(), counts_.begin() + refusal,
                       [](const auto& count) { return count != 0; });
  }

  void sample(std::size_t reserved_bytes) {
    reserved_sum_ += reserved_bytes;
    reserved_peak_ = std::max(reserved_peak_, reserved_bytes);
    ++samples_;
  }

  static void print_heading() {
    std::puts(
        "            reserved, MiB            host, MiB                       an allocation, us\n"
        "  second    mean    peak  pinned resident    heap     calls     median        p99      "
        "p99.9    slowest");
  }

  void print_period(double second, std::size_t pinned_bytes) {
    std::size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    const struct mallinfo2 heap = mallinfo2();
    std::printf("%8.0f%8zu%8zu%8zu%9zu%8.1f", second, reserved_sum_ / samples_ >> 20,
                reserved_peak_ >> 20, pinned_bytes >> 20,
                pages * static_cast<std::size_t>(getpagesize()) >> 20,
                static_cast<double>(heap.uordblks + heap.hblkhd) / (1 << 20));
    allocations.print_and_reset();
    std::puts("");
    reserved_sum_ = reserved_peak_ = samples_ = 0;
  }

  void print_totals() const {
    for (std::size_t i = 0; i < names.size(); ++i) {
      std::printf("%zu %s%s", counts_[i].load(), names[i], i == refusal ? "\n" : ", ");
    }
  }

 private:
  static constexpr std::array names{"short-lived streams",
                                    "large blocks",
                                    "sampled and found stitched",
                                    "captures",
                                    "updates",
                                    "launches",
                                    "growths",
                                    "shrinkings",
                                    "spills",
                                    "pauses",
                                    "foreign blocks",
                                    "refusals"};

  std::array<std::atomic<std::size_t>, names.size()> counts_{};
  std::size_t reserved_sum_ = 0;
  std::size_t reserved_peak_ = 0;
  std::size_t samples_ = 0;
};

}  // namespace holdfast::test::soak
