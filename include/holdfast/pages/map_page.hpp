#pragma once

#include <holdfast/driver/api.hpp>
#include <holdfast/placement/range.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Keeps the page that is mapped there alive until `release_page`.
inline CUmemGenericAllocationHandle retain_page(address mapped) {
  CUmemGenericAllocationHandle handle{};
  driver::api().page_retain(&handle, reinterpret_cast<void*>(mapped));
  return handle;
}

inline void release_page(CUmemGenericAllocationHandle handle) noexcept {
  const auto release = [&] { driver::api().page_release(handle); };
  if (!driver::guarded(release)) driver::guarded(release);
}

/// Maps a new page at reserved addresses, which alone keeps it alive. False if memory is short.
inline bool map_page(range page, const CUmemAllocationProp& properties) {
  const driver::table& cuda = driver::api();
  CUmemGenericAllocationHandle handle{};
  if (!cuda.page_create.unless(CUDA_ERROR_OUT_OF_MEMORY, &handle, page.size, &properties, 0)) {
    return false;
  }
  const CUresult mapped = cuda.page_map.raw(page.begin, page.size, 0, handle, 0);
  release_page(handle);
  if (mapped != CUDA_SUCCESS && mapped != CUDA_ERROR_OUT_OF_MEMORY) {
    driver::fail(cuda.page_map.name, mapped);
  }
  return mapped == CUDA_SUCCESS;
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
