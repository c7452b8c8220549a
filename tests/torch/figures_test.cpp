// Statistics and peaks, against a model that is one plain counter for each figure.
#include <atomic>
#include <barrier>
#include <random>
#include <thread>
#include <vector>

#include "helpers.hpp"

namespace holdfast::test {
namespace {

using c10::CachingAllocator::Stat;

constexpr std::array block_figures{&DeviceStats::allocation, &DeviceStats::active,
                                   &DeviceStats::allocated_bytes, &DeviceStats::active_bytes,
                                   &DeviceStats::requested_bytes};

std::array<std::int64_t, 4> fields(const Stat& stat) {
  return {stat.current, stat.peak, stat.allocated, stat.freed};
}

/// Allocates, frees and resets at random, and keeps the figures that should result.
class counting_model {
 public:
  explicit counting_model(unsigned seed) : random_(seed) {}

  void step() {
    const auto choice = random_() % 100;
    if (choice < 3) {
      caching::resetPeakStats(0);
      for_each_stat(&Stat::reset_peak);
    } else if (choice < 4) {
      caching::resetAccumulatedStats(0);
      for_each_stat(&Stat::reset_accumulated);
    } else if (random_() % 40 >= live_.size()) {
      const std::size_t bytes =
          choice < 8 ? mib + choice % 2 : 1 + random_() % (64U << choice % 17);
      live_.emplace_back(allocate(bytes), bytes);
      count(bytes, &Stat::increase);
    } else {
      std::swap(live_[random_() % live_.size()], live_.back());
      count(live_.back().second, &Stat::decrease);
      live_.pop_back();
    }
  }

  testing::AssertionResult agrees() const {
    const DeviceStats found = stats();
    for (std::size_t figure = 0; figure < block_figures.size(); ++figure) {
      for (std::size_t kind = 0; kind < 3; ++kind) {
        const auto is = fields((found.*block_figures[figure])[kind]);
        const auto should_be = fields((expected_.*block_figures[figure])[kind]);
        if (is == should_be) continue;
        return testing::AssertionFailure()
               << "figure " << figure << ", kind " << kind << " is " << testing::PrintToString(is)
               << ", not " << testing::PrintToString(should_be);
      }
    }
    return testing::AssertionSuccess();
  }

 private:
  void count(std::size_t bytes, void (Stat::*change)(std::size_t)) {
    const std::size_t rounded = (bytes + 511) & ~std::size_t{511};
    const std::array<std::size_t, 5> amounts{1, 1, rounded, rounded, bytes};
    for (std::size_t figure = 0; figure < block_figures.size(); ++figure) {
      auto& kinds = expected_.*block_figures[figure];
      (kinds[0].*change)(amounts[figure]);
      (kinds[bytes <= mib ? 1 : 2].*change)(amounts[figure]);
    }
  }

  void for_each_stat(void (Stat::*reset)()) {
    for (const auto figure : block_figures) {
      for (Stat& each : expected_.*figure) (each.*reset)();
    }
  }

  std::mt19937 random_;
  std::vector<std::pair<DataPtr, std::size_t>> live_;
  DeviceStats expected_;
};

void on_threads(std::size_t count, const std::function<void(std::size_t)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    threads.emplace_back([&work, i] {
      c10::cuda::set_device(0, true);
      const CUDAStreamGuard guard(side_stream());
      work(i);
    });
  }
}

/// The threads take turns of three steps, so each frees what the others have allocated.
void expect_exact_figures_in_turns(std::size_t threads, int rounds) {
  counting_model model(static_cast<unsigned>(threads));
  std::atomic<std::size_t> turn{0};
  on_threads(threads, [&](std::size_t own) {
    for (int round = 0; round < rounds; ++round) {
      for (std::size_t seen = turn; seen != own; seen = turn) turn.wait(seen);
      for (int step = 0; step < 3 && !testing::Test::HasFailure(); ++step) {
        model.step();
        EXPECT_TRUE(model.agrees()) << "in round " << round << " of thread " << own;
      }
      turn = (own + 1) % threads;
      turn.notify_all();
    }
  });
}

TORCH_TEST(figures_are_exact_on_one_thread) {
  install();
  expect_exact_figures_in_turns(1, 2000);
}

TORCH_TEST(figures_are_exact_as_blocks_pass_between_threads) {
  install();
  expect_exact_figures_in_turns(4, 500);
}

TORCH_TEST(figures_are_exact_with_more_threads_than_shards) {
  install();
  expect_exact_figures_in_turns(40, 15);
}

// No more blocks are ever live than there are permits, and all of them are at the start.
TORCH_TEST(racing_threads_neither_lose_nor_invent_a_peak) {
  install();
  constexpr std::int64_t permits = 6;
  constexpr std::size_t threads = 4;
  std::atomic<std::int64_t> unused{permits};
  std::atomic<std::int64_t> total{0};
  std::barrier together(threads);
  on_threads(threads, [&](std::size_t own) {
    std::array<DataPtr, permits> blocks;
    const auto take_and_return = [&] {
      std::int64_t held = 0;
      for (DataPtr& each : blocks) {
        if (--unused < 0) {
          ++unused;
          break;
        }
        each = allocate(kib);
        ++held;
      }
      blocks = {};
      total += held;
      unused += held;
    };
    if (own == 0) take_and_return();
    together.arrive_and_wait();
    for (int round = 0; round < 5000; ++round) take_and_return();
  });
  EXPECT_EQ(fields(stats().allocation[0]), fields({0, permits, total, total}));
  EXPECT_EQ(stats().allocated_bytes[0].peak, permits * 1024);
}

TORCH_TEST(a_peak_that_threads_reach_together_is_exact) {
  install();
  constexpr std::size_t threads = 4;
  constexpr std::size_t each_holds = 50;
  std::barrier together(threads);
  on_threads(threads, [&](std::size_t own) {
    for (int round = 0; round < 100; ++round) {
      std::array<DataPtr, each_holds> blocks;
      for (DataPtr& each : blocks) each = allocate(kib);
      together.arrive_and_wait();
      blocks = {};
      together.arrive_and_wait();
      if (own == 0) {
        EXPECT_EQ(stats().allocation[0].peak, threads * each_holds);
        caching::resetPeakStats(0);
      }
      together.arrive_and_wait();
    }
  });
}

TORCH_TEST(reserved_bytes_are_what_the_device_has_lost) {
  install();
  c10::cuda::set_device(0, true);
  const auto taken = [] {
    const auto [free, total] = caching::get()->getMemoryInfo(0);
    return total - free;
  };
  const std::size_t before = taken();
  DataPtr large = allocate(300 * mib);
  const DataPtr small = allocate(1);
  const std::size_t most = reserved();
  EXPECT_EQ(most, taken() - before);
  large.clear();
  caching::emptyCache();
  EXPECT_EQ(reserved(), taken() - before);
  EXPECT_LE(reserved(), most - 300 * mib);
  EXPECT_EQ(stats().reserved_bytes[0].peak, most);
  caching::resetPeakStats(0);
  EXPECT_EQ(stats().reserved_bytes[0].peak, reserved());
}

}  // namespace
}  // namespace holdfast::test
