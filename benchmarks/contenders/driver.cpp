// The driver's own allocators, called directly.
#include <cstddef>
#include <limits>

#include "contenders/contenders.hpp"
#include "harness/bare_pages.hpp"
#include "workloads/catalog.hpp"
#include "workloads/growing.hpp"

namespace bench {
namespace {

constexpr CUmemLocation device_zero{CU_MEM_LOCATION_TYPE_DEVICE, 0};

/// A `CUmemoryPool` that keeps all that is freed.
class pool {
 public:
  pool(CUmemAllocationType type, CUmemLocation location, std::size_t limit) {
    CUmemPoolProps properties{};
    properties.allocType = type;
    properties.location = location;
    properties.maxSize = limit;
    BENCH_CU(cuMemPoolCreate, &handle_, &properties);
    cuuint64_t threshold = std::numeric_limits<cuuint64_t>::max();
    BENCH_CU(cuMemPoolSetAttribute, handle_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
  }
  pool(const pool&) = delete;
  pool& operator=(const pool&) = delete;

  ~pool() {
    BENCH_CU_UNCHECKED(cuCtxSynchronize);
    BENCH_CU_UNCHECKED(cuMemPoolDestroy, handle_);
  }

  void* allocate(CUstream stream, std::size_t bytes) {
    CUdeviceptr address = 0;
    BENCH_CU(cuMemAllocFromPoolAsync, &address, bytes, handle_, stream);
    return pointer_to(address);
  }
  void deallocate(CUstream stream, void* pointer, std::size_t /*bytes*/) {
    BENCH_CU_UNCHECKED(cuMemFreeAsync, address_of(pointer), stream);
  }

  void* allocate_sync(std::size_t bytes) {
    void* pointer = allocate(sync_stream_, bytes);
    BENCH_CU(cuStreamSynchronize, sync_stream_);
    return pointer;
  }
  void deallocate_sync(void* pointer, std::size_t bytes) {
    deallocate(sync_stream_, pointer, bytes);
  }

  std::size_t peak_reserved_bytes() const {
    cuuint64_t bytes = 0;
    BENCH_CU(cuMemPoolGetAttribute, handle_, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &bytes);
    return bytes;
  }

  void trim() { BENCH_CU(cuMemPoolTrimTo, handle_, 0); }

  CUmemoryPool handle() const { return handle_; }

 private:
  CUstream sync_stream_ = shared_stream(0);
  CUmemoryPool handle_ = nullptr;
};

struct device_pool : pool {
  explicit device_pool(sizing size)
      : pool(CU_MEM_ALLOCATION_TYPE_PINNED, device_zero, size.limit) {}
};

struct pinned_pool : pool {
  static constexpr CUmemLocation host{
      CUDA_VERSION >= 13000 ? CU_MEM_LOCATION_TYPE_HOST : CU_MEM_LOCATION_TYPE_HOST_NUMA, 0};

  explicit pinned_pool(sizing size) : pool(CU_MEM_ALLOCATION_TYPE_PINNED, host, size.limit) {
    const CUmemAccessDesc access{device_zero, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    BENCH_CU(cuMemPoolSetAccess, handle(), &access, 1);
  }
};

#if CUDA_VERSION >= 13000
/// The driver refuses a limit on this kind.
struct managed_pool : pool {
  explicit managed_pool(sizing /*size*/) : pool(CU_MEM_ALLOCATION_TYPE_MANAGED, device_zero, 0) {}
};
#endif

struct host_alloc {
  explicit host_alloc(sizing /*size*/) {}

  void* allocate(CUstream /*stream*/, std::size_t bytes) {
    void* pointer = nullptr;
    BENCH_CU(cuMemHostAlloc, &pointer, bytes, 0);
    return pointer;
  }
  void deallocate(CUstream /*stream*/, void* pointer, std::size_t /*bytes*/) {
    BENCH_CU_UNCHECKED(cuMemFreeHost, pointer);
  }
};

/// Makes one page for each step.
class bare_vector {
 public:
  explicit bare_vector(std::size_t limit) : pages_(limit) {}

  void resize(std::size_t bytes) {
    pages_.extend(bytes - size_, bytes - size_);
    size_ = bytes;
  }

 private:
  bare_pages pages_;
  std::size_t size_ = 0;
};

/// No allocator, but the floor for one that is safe under capture and across recycled stream
/// handles: each call has to ask whether the stream is capturing, and which stream it is.
struct stream_queries {
  explicit stream_queries(sizing /*size*/) {}

  void* allocate(CUstream stream, std::size_t /*bytes*/) {
    identify(stream);
    return nullptr;
  }
  void deallocate(CUstream stream, void* /*pointer*/, std::size_t /*bytes*/) { identify(stream); }

  static void identify(CUstream stream) {
    CUstreamCaptureStatus status{};
    unsigned long long id = 0;
    BENCH_CU(cuStreamIsCapturing, stream, &status);
    BENCH_CU(cuStreamGetId, stream, &id);
  }
};

}  // namespace

void add_driver(suite& all) {
  add_device_workloads<device_pool>(all, "driver_pool");
  add_tail_workloads<device_pool>(all, "driver_pool");
  add_growth_steps<bare_vector>(all, "bare_calls");
  add_small_pairs<stream_queries>(all, "stream_queries");

  add_pinned_pair<pinned_pool>(all, "driver_pinned_pool");
  add_pinned_pair<synchronized<pinned_pool>>(all, "driver_pinned_pool_synced");
  add_first_pinned_block<pinned_pool>(all, "driver_pinned_pool");
  add_first_pinned_block<host_alloc>(all, "driver_host_alloc");

#if CUDA_VERSION >= 13000
  add_managed_pair<managed_pool>(all, "driver_managed_pool");
#endif
}

}  // namespace bench
