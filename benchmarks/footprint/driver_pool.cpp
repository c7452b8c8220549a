// The driver's pool as a contender. It keeps all that is freed until it is trimmed.
#include <cstddef>
#include <limits>
#include <memory>

#include "footprint/contender.hpp"
#include "harness/gpu.hpp"

namespace bench::footprint {
namespace {

class pool_source : public source {
 public:
  explicit pool_source(std::size_t limit) {
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    properties.maxSize = limit;
    BENCH_CU(cuMemPoolCreate, &pool_, &properties);
    cuuint64_t threshold = std::numeric_limits<cuuint64_t>::max();
    BENCH_CU(cuMemPoolSetAttribute, pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
  }
  pool_source(const pool_source&) = delete;
  pool_source& operator=(const pool_source&) = delete;
  ~pool_source() override { BENCH_CU_UNCHECKED(cuMemPoolDestroy, pool_); }

  void* allocate(CUstream stream, std::size_t bytes) override {
    CUdeviceptr address = 0;
    BENCH_CU(cuMemAllocFromPoolAsync, &address, bytes, pool_, stream);
    return pointer_to(address);
  }
  void deallocate(CUstream stream, const block& freed) override {
    BENCH_CU(cuMemFreeAsync, address_of(freed.pointer), stream);
  }
  void trim() override { BENCH_CU(cuMemPoolTrimTo, pool_, 0); }
  reserved_bytes reserved() const override {
    return {read(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), read(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)};
  }

 private:
  std::size_t read(CUmemPool_attribute attribute) const {
    cuuint64_t bytes = 0;
    BENCH_CU(cuMemPoolGetAttribute, pool_, attribute, &bytes);
    return bytes;
  }

  CUmemoryPool pool_ = nullptr;
};

}  // namespace

contender driver_pool() {
  return {"driver_pool", suits_device, [](std::size_t limit) -> std::unique_ptr<source> {
            return std::make_unique<pool_source>(limit);
          }};
}

}  // namespace bench::footprint
