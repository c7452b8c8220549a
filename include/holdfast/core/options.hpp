// Options are plain aggregates. One that does not apply to a resource's kind is refused.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>

#include <holdfast/core/budget.hpp>
#include <holdfast/core/resource.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// Where managed memory should live.
struct location {
  CUmemLocation native{};

  static constexpr location device(int ordinal) { return {{CU_MEM_LOCATION_TYPE_DEVICE, ordinal}}; }
  static constexpr location host() { return {{CU_MEM_LOCATION_TYPE_HOST, 0}}; }
  static constexpr location numa_node(int node) { return {{CU_MEM_LOCATION_TYPE_HOST_NUMA, node}}; }
};

/// Runs when all else has failed, under no lock. It may free memory, and returns true for a retry.
/// In a capture, allocating on that capture or queueing a buffer's work in it throws the failure.
using out_of_memory_callback = std::function<bool(const out_of_memory&)>;

struct pool_options {
  std::optional<int> device{};                     // the current device, else device 0
  std::size_t limit = unlimited;                   // on used bytes
  std::size_t initial_size = 0;                    // reserved at construction
  std::optional<std::size_t> release_threshold{};  // by default, freed memory is kept
  std::optional<int> numa_node{};                  // pinned
  std::optional<location> preferred_location{};    // managed
  bool require_concurrent_access = false;          // managed: an error, not a warning
  bool shareable = false;                          // device and pinned: can be exported for IPC
  bool memory_nodes = false;                       // device: captures get the driver's memory nodes
  out_of_memory_callback on_out_of_memory{};
  bool fabric_handles = false;  // device: can be exported to other nodes over NVLink
};

enum class arena_backing {
  automatic,  // mapped where the device can map pages, else classic
  mapped,     // pages in a reserved range of addresses
  classic,    // cuMemAlloc segments
};

struct arena_options {
  std::optional<int> device{};                       // the current device, else device 0
  std::size_t limit = unlimited;                     // on reserved bytes
  std::size_t initial_size = 0;                      // reserved at construction
  std::optional<holdfast::budget> budget{};          // shared with other arenas
  arena_backing backing = arena_backing::automatic;  // device
  std::optional<int> numa_node{};                    // pinned; by default the device's node
  std::optional<location> preferred_location{};      // managed
  bool prefetch = false;                   // managed: move new memory there, else to the device
  bool require_concurrent_access = false;  // managed: an error, not a warning
  out_of_memory_callback on_out_of_memory{};
  bool shared_with_forks = false;  // pinned: a forked child sees it, but it is slower to get
  bool fabric_handles = false;     // mapped: pages can be exported to other nodes over NVLink
};

/// What a pause does with an arena's data.
enum class contents { keep, discard };
/// What a resume does with the host memory that held it. One that is retained serves the next
/// pause.
enum class host_copy { release, retain };

namespace detail {

inline void refuse_option(bool misused, const char* name, const char* reason) {
  if (misused) throw std::invalid_argument(std::string("holdfast: `") + name + "` " + reason);
}

template <class Options>
void check_shared_options(memory_kind kind, const Options& options) {
  const bool managed = kind == memory_kind::managed;
  refuse_option(options.numa_node && kind != memory_kind::pinned, "numa_node",
                "is for pinned memory");
  refuse_option(options.numa_node.value_or(0) < 0, "numa_node", "is negative");
  refuse_option(options.preferred_location && !managed, "preferred_location",
                "is for managed memory");
  refuse_option(options.require_concurrent_access && !managed, "require_concurrent_access",
                "is for managed memory");
  refuse_option(options.fabric_handles && kind != memory_kind::device, "fabric_handles",
                "is for device memory");
  refuse_option(options.initial_size > options.limit, "initial_size", "is above the limit");
}

}  // namespace detail
}  // namespace holdfast::inline HOLDFAST_RELEASE
