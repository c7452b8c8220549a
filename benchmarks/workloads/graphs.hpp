#pragma once

#include "harness/suite.hpp"

namespace bench {

/// Graphs whose kernels each need a temporary, with four ways to provide it.
void add_graphs(suite& all);

}  // namespace bench
