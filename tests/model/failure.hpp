// How a random program fails: at once, from any thread, saying how to run it again.
#pragma once

#include <signal.h>  // NOLINT(modernize-deprecated-headers): sigaction is POSIX
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace holdfast::test::model {

inline std::array<char, 160> replay_line{};

inline void name_program(std::uint64_t seed, unsigned threads) {
  std::snprintf(replay_line.data(), replay_line.size(),
                "Run it again with HOLDFAST_MODEL_SEED=%llu HOLDFAST_MODEL_THREADS=%u\n",
                static_cast<unsigned long long>(seed), threads);
}

/// Ends the process: unwinding through open captures and shut gates would bury the first failure.
[[noreturn]] inline void fail(const std::string& what) {
  std::fprintf(stderr, "FAILED: %s\n%s", what.c_str(), replay_line.data());
  std::_Exit(1);
}

inline void require(bool holds, const char* otherwise) {
  if (!holds) fail(otherwise);
}

/// Prints the seed, and then leaves the signal to its earlier handler, which may be a sanitizer's.
template <int Signal>
void name_program_on() {
  static struct sigaction earlier{};
  struct sigaction action{};
  action.sa_handler = [](int) {
    [[maybe_unused]] const auto written =
        write(STDERR_FILENO, replay_line.data(), std::strlen(replay_line.data()));
    sigaction(Signal, &earlier, nullptr);
  };
  sigaction(Signal, &action, &earlier);
}

}  // namespace holdfast::test::model
