// Page mapping by hand: the least that pausing and growing in place can cost.
#pragma once

#include <cstddef>

#include "harness/gpu.hpp"

namespace bench {

/// Reserved addresses that are mapped from their start.
class bare_pages {
 public:
  explicit bare_pages(std::size_t most_bytes) : most_bytes_(most_bytes) {
    BENCH_CU(cuMemAddressReserve, &begin_, most_bytes, 0, 0, 0);
  }
  bare_pages(const bare_pages&) = delete;
  bare_pages& operator=(const bare_pages&) = delete;
  ~bare_pages() {
    unmap();
    BENCH_CU_UNCHECKED(cuMemAddressFree, begin_, most_bytes_);
  }

  void extend(std::size_t bytes, std::size_t page_size) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    const CUdeviceptr first = begin_ + mapped_;
    for (; begin_ + mapped_ < first + bytes; mapped_ += page_size) {
      CUmemGenericAllocationHandle page{};
      BENCH_CU(cuMemCreate, &page, page_size, &properties, 0);
      BENCH_CU(cuMemMap, begin_ + mapped_, page_size, 0, page, 0);
      BENCH_CU(cuMemRelease, page);
    }
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    BENCH_CU(cuMemSetAccess, first, bytes, &access, 1);
  }

  void unmap() noexcept {
    if (mapped_ != 0) BENCH_CU_UNCHECKED(cuMemUnmap, begin_, mapped_);
    mapped_ = 0;
  }

 private:
  std::size_t most_bytes_;
  CUdeviceptr begin_ = 0;
  std::size_t mapped_ = 0;
};

}  // namespace bench
