#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "trace.hpp"

namespace holdfast::trace {

struct replay_options {
  std::vector<std::string> resources{"device_arena", "device_pool", "driver_pool"};
  std::optional<int> device;
  std::optional<std::size_t> limit;
  int warm_passes = 3;
  double progress_seconds = 2;
};

std::vector<std::string> resource_names();

/// Prints a table on standard output and progress on standard error. A resource that fails does not
/// stop the others, but makes the result false. Throws if there is no driver or no such device.
bool replay(const recording& trace, const replay_options& options);

}  // namespace holdfast::trace
