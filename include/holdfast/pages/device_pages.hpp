// Makes a device's pages.
#pragma once

#include <cstddef>

#include <holdfast/driver/device.hpp>
#include <holdfast/pages/map_page.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// For one thread at a time.
class device_pages {
 public:
  /// Pages are made so that NCCL and network adapters can register them.
  explicit device_pages(const driver::device& device) : device_(device) {
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location = {CU_MEM_LOCATION_TYPE_DEVICE, device.ordinal()};
    if (device.has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) {
      properties_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    }
    properties_.allocFlags.gpuDirectRDMACapable =
        device.has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ? 1 : 0;
  }

  /// Call it before the first page is made.
  void allow_fabric_handles() {
    device_.require(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, "fabric handles");
    properties_.requestedHandleTypes = static_cast<CUmemAllocationHandleType>(
        properties_.requestedHandleTypes | CU_MEM_HANDLE_TYPE_FABRIC);
    if (try_to_create(granule()) != CUDA_ERROR_NOT_PERMITTED) return;
    throw error(CUDA_ERROR_NOT_PERMITTED,
                "fabric handles need an IMEX channel, and this process has access to none");
  }

  std::size_t granule() const {
    std::size_t size = 0;
    driver::api().page_size(&size, &properties_, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    return size;
  }

  /// False if memory is short.
  bool map(range page) {
    // Under WSL some cards report RDMA and then refuse it. That shows with the first page.
    if (!is_proven_ && properties_.allocFlags.gpuDirectRDMACapable != 0) {
      const CUresult code = try_to_create(page.size);
      if (code == CUDA_ERROR_OUT_OF_MEMORY) return false;
      if (code == CUDA_ERROR_INVALID_DEVICE || code == CUDA_ERROR_NOT_SUPPORTED) {
        properties_.allocFlags.gpuDirectRDMACapable = 0;
      } else if (code != CUDA_SUCCESS) {
        driver::fail(driver::api().page_create.name, code);
      }
    }
    is_proven_ = true;
    const bool made = map_page(page, properties_);
    has_been_short_ = has_been_short_ || !made;
    return made;
  }

  /// Spares a large request, or any once memory has been short, the mapping and unmapping of all
  /// that is free. The free figure leaves out what pools and an integrated GPU's system would give
  /// up, so only the driver can say no.
  bool are_hopeless(std::size_t bytes) const {
    return bytes > (has_been_short_ ? 2U << 20 : 1U << 30) && bytes > device_.free_memory() &&
           try_to_create(bytes) == CUDA_ERROR_OUT_OF_MEMORY;
  }

 private:
  CUresult try_to_create(std::size_t size) const {
    CUmemGenericAllocationHandle handle{};
    const CUresult code = driver::api().page_create.raw(&handle, size, &properties_, 0);
    if (code == CUDA_SUCCESS) driver::api().page_release.or_report(handle);
    return code;
  }

  const driver::device& device_;
  CUmemAllocationProp properties_{};
  bool is_proven_ = false;
  bool has_been_short_ = false;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
