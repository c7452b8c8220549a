// Managed memory: the concurrent-access check, and hints that are safe to give anywhere.
#pragma once

#include <atomic>
#include <cstddef>
#include <string>

#include <holdfast/core/options.hpp>
#include <holdfast/driver/capture.hpp>
#include <holdfast/driver/device.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// Whether the CPU may touch managed memory while kernels run. False on WSL and most Jetsons.
inline bool has_concurrent_managed_access(int device = current_device()) {
  return driver::attribute(device, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) != 0;
}

namespace detail {

[[gnu::visibility("default")]] inline std::atomic<bool> warned_of_managed_access{false};

inline void check_managed_access(const driver::device& device, bool required) {
  device.require(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, "managed memory");
  if (has_concurrent_managed_access(device.ordinal())) return;
  const std::string message =
      "device " + std::to_string(device.ordinal()) +
      " lacks concurrent managed access: touching managed memory from the host while any kernel "
      "runs will crash. Synchronize the device before each host access, or use pinned memory";
  if (required) throw error(CUDA_ERROR_NOT_SUPPORTED, message);
  const std::string warning = "holdfast: " + message;
  if (!warned_of_managed_access.exchange(true)) diagnose(severity::warning, warning);
}

// Hints change no result, so they are dropped where the driver would fail them or a capture.
inline void prefetch(const driver::device& device, stream_ref stream, const void* block,
                     std::size_t bytes, location to) {
  if (bytes == 0 || !has_concurrent_managed_access(device.ordinal())) return;
  const auto active = driver::scope::current_or(device.primary().get());
  if (driver::capture_of(stream.get()).state != driver::stream_state::eager) return;
  driver::api().managed_prefetch(reinterpret_cast<CUdeviceptr>(block), bytes, to.native, 0,
                                 stream.get());
}

inline void advise(const driver::device& device, const void* block, std::size_t bytes,
                   CUmem_advise advice, location where) {
  if (bytes == 0 || !has_concurrent_managed_access(device.ordinal())) return;
  const auto active = device.activate();
  // A managed pool takes no advice: its preferred location is set when it is made.
  driver::api().managed_advise.unless(
      CUDA_ERROR_NOT_SUPPORTED, reinterpret_cast<CUdeviceptr>(block), bytes, advice, where.native);
}

}  // namespace detail
}  // namespace holdfast::inline HOLDFAST_RELEASE
