// What the backend's tests share. They reach it only through PyTorch's interface.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <memory>

#include "support/support.hpp"
#include "torch/backend.hpp"

/// An allocator is installed for good, so each test has a process of its own.
#define TORCH_TEST(name)                                \
  void name();                                          \
  TEST(TORCH_SUITE, name) { in_fresh_process((name)); } \
  void name()

// c10 leaves this hook for libtorch_cuda to set. It is exported but in no header.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*query)(DeviceIndex));
}

namespace holdfast::test {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAGuard;
using c10::cuda::CUDAStream;
using c10::cuda::CUDAStreamGuard;
using torch::DeviceStats;
using torch::SegmentInfo;
using torch::TraceEntry;

inline constexpr MempoolId_t graph_pool{1, 0};
inline constexpr MempoolId_t user_pool{0, 1};

inline bool has_context(DeviceIndex device) {
  unsigned flags = 0;
  int active = 0;
  CU(cuDevicePrimaryCtxGetState(device, &flags, &active));
  return active != 0;
}

/// What PyTorch does at its first use of CUDA.
inline void start_cuda() {
  c10::cuda::_internal::setHasPrimaryContext(has_context);
  caching::init(c10::cuda::device_count_ensure_non_zero());
}

/// Puts the backend in place, and returns the allocator that it replaced.
inline caching::CUDAAllocator& install() {
  caching::CUDAAllocator& native = *caching::get();
  caching::allocator =
      new torch::backend(*holdfast_framework_library(framework::interface_version), native);
  start_cuda();
  return native;
}

inline DataPtr allocate(std::size_t bytes) { return caching::get()->allocate(bytes); }

inline DataPtr allocate_on(DeviceIndex device, std::size_t bytes) {
  const CUDAGuard guard(device);
  return allocate(bytes);
}

inline DataPtr allocate_on(CUDAStream stream, std::size_t bytes) {
  const CUDAStreamGuard guard(stream);
  return allocate(bytes);
}

/// Whether one of the current stream's next few blocks overlaps the range.
inline bool is_reused(const void* begin, std::size_t bytes) {
  std::array<DataPtr, 8> blocks;
  return std::ranges::any_of(blocks, [&](DataPtr& each) {
    each = allocate(bytes);
    return overlap(each.get(), bytes, begin, bytes);
  });
}

inline CUDAStream side_stream() { return c10::cuda::getStreamFromPool(); }
inline CUstream current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }
inline stream_ref legacy_stream() { return CU_STREAM_LEGACY; }

inline std::size_t now(const c10::CachingAllocator::StatArray& figure) {
  return static_cast<std::size_t>(figure[0].current);
}
inline DeviceStats stats(DeviceIndex device = 0) { return caching::getDeviceStats(device); }
inline std::size_t allocated(DeviceIndex device = 0) { return now(stats(device).allocated_bytes); }
inline std::size_t active(DeviceIndex device = 0) { return now(stats(device).active_bytes); }
inline std::size_t reserved(DeviceIndex device = 0) { return now(stats(device).reserved_bytes); }

/// Sends all of device 0's allocations to a pool while it lives, as `use_mem_pool` does.
class using_pool {
 public:
  explicit using_pool(MempoolId_t pool) : pool_(pool) {
    caching::beginAllocateToPool(0, pool, [](cudaStream_t) { return true; });
  }
  using_pool(const using_pool&) = delete;
  using_pool& operator=(const using_pool&) = delete;
  ~using_pool() {
    caching::endAllocateToPool(0, pool_);
    caching::releasePool(0, pool_);
  }

 private:
  MempoolId_t pool_;
};

inline DataPtr allocate_in(MempoolId_t pool, std::size_t bytes) {
  const using_pool route(pool);
  return allocate(bytes);
}

/// Captures as `CUDAGraph` does. The caller then has a reference to the pool.
inline std::unique_ptr<native_graph> capture(CUDAStream stream, MempoolId_t pool,
                                             const std::function<void()>& work) {
  const CUDAStreamGuard guard(stream);
  caching::beginAllocateToPool(0, pool, [](cudaStream_t each) {
    CUstreamCaptureStatus status{};
    CU(cuStreamIsCapturing(each, &status));
    return status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
  auto graph = std::make_unique<native_graph>(stream.stream(), [&] {
#if HOLDFAST_TORCH_SINCE(13)
    caching::get()->markCaptureBegin(0);
    const auto end = c10::make_scope_exit([] { caching::get()->markCaptureEnd(0); });
#endif
    work();
  });
  caching::endAllocateToPool(0, pool);
  return graph;
}

inline std::shared_ptr<c10::GatheredContext> gather_stack() {
  return std::make_shared<c10::GatheredContext>();
}

inline void record_history() {
  caching::get()->recordHistory(true, gather_stack, 100'000, torch::RecordContext::ALL, true, {});
}

}  // namespace holdfast::test
