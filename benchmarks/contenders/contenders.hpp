// Each library has a translation unit of its own, since their headers need not get along.
#pragma once

#include "harness/suite.hpp"

namespace bench {

void add_holdfast(suite& all);
void add_c_api(suite& all);
void add_driver(suite& all);
void add_rmm(suite& all);
void add_thrust(suite& all);
void add_torch(suite& all);

}  // namespace bench
