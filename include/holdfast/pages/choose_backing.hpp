#pragma once

#include <cstddef>
#include <memory>

#include <holdfast/pages/mapped_backing.hpp>
#include <holdfast/pages/pinned_backing.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

inline std::unique_ptr<backing> choose_backing(memory_kind kind, const driver::device& device,
                                               region_map& regions, std::size_t limit,
                                               observer* watcher, const arena_options& options) {
  refuse_option(options.backing != arena_backing::automatic && kind != memory_kind::device,
                "backing", "is for device arenas");
  refuse_option(options.prefetch && kind != memory_kind::managed, "prefetch",
                "is for managed memory");
  refuse_option(options.shared_with_forks && kind != memory_kind::pinned, "shared_with_forks",
                "is for pinned memory");
  const auto active = device.activate();
  if (kind == memory_kind::pinned) {
    return std::make_unique<pinned_backing>(device, regions, limit, watcher, options.numa_node,
                                            options.shared_with_forks);
  }
  if (kind == memory_kind::managed) {
    return std::make_unique<managed_backing>(device, regions, limit, watcher, options);
  }
  constexpr auto mapping = CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
  refuse_option(options.fabric_handles && options.backing == arena_backing::classic,
                "fabric_handles", "needs mapped pages");
  const bool must_map = options.backing == arena_backing::mapped || options.fabric_handles;
  if (must_map) device.require(mapping, "mapping pages");
  // Compute Sanitizer follows blocks only inside plain allocations.
  const bool mapped =
      watcher == nullptr &&
      (must_map || (options.backing == arena_backing::automatic && device.has(mapping) &&
                    limit >= device_pages(device).granule()));
  if (mapped)
    return std::make_unique<mapped_backing>(device, regions, limit, options.fabric_handles);
  return std::make_unique<classic_backing>(device, regions, limit, watcher);
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
