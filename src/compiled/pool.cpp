// See Note [Compiled].
#include <holdfast/pool/make_pool.hpp>
