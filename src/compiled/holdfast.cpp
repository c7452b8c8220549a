// See Note [Compiled].
#define HOLDFAST_DEFINES_SLOW_PATHS
#include <holdfast/holdfast.hpp>
