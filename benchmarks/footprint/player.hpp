// Plays a workload on a contender, and measures the memory that this takes.
#pragma once

#include <cstddef>
#include <string>

#include "footprint/contender.hpp"
#include "footprint/workload.hpp"

namespace bench::footprint {

/// Summed over the tenants.
struct usage {
  std::size_t live = 0;      ///< As the workload asked for it.
  std::size_t reserved = 0;  ///< By the contender's own count.
  std::size_t taken = 0;     ///< By the fall in the device's free memory.
};

struct measurement {
  usage peak;
  usage trimmed;           ///< At the end, with the survivors still live.
  std::size_t passes = 0;  ///< Those that were completed.
  double seconds = 0;      ///< Until the device had finished them.
  std::string error;       ///< Why it stopped early, or empty.
};

measurement play(const workload& work, const contender& who);

}  // namespace bench::footprint
