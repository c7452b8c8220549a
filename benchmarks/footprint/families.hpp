// The workloads: seeded families, and recorded traces.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "footprint/workload.hpp"
#include "harness/trace.hpp"

namespace bench::footprint {

/// One workload of each shape of each family. The seed decides their parameters and their calls.
std::vector<workload> families(std::uint64_t seed);

/// Its survivors are the blocks that are live at the trace's last allocation.
workload from_trace(const trace& recorded, std::size_t passes);

}  // namespace bench::footprint
