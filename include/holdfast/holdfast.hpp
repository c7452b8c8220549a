// Everything but the opt-in headers under interop/.
#pragma once

#include <holdfast/adaptor/checking.hpp>
#include <holdfast/adaptor/tracing.hpp>
#include <holdfast/arena/arena.hpp>
#include <holdfast/container/any_resource.hpp>
#include <holdfast/container/buffer.hpp>
#include <holdfast/container/growable_buffer.hpp>
#include <holdfast/core/event.hpp>
#include <holdfast/core/stream.hpp>
#include <holdfast/default_resource.hpp>
#include <holdfast/graph/graph.hpp>
#include <holdfast/graph/graph_memory.hpp>
#include <holdfast/graph/scratch_group.hpp>
#include <holdfast/pool/pool.hpp>
