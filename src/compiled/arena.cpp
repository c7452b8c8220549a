// See Note [Compiled].
#include <holdfast/arena/make_arena.hpp>
