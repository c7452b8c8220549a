// The allocator that `holdfast.torch.install()` gives PyTorch.
#pragma once

#include <c10/util/env.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "device_allocator.hpp"
#include "native_front.hpp"

namespace holdfast::torch {

/// There is one in a process, and it is never destroyed. Its calls are in three files: blocks in
/// backend_blocks.cpp, pools in backend_pools.cpp, and figures in backend_figures.cpp.
class backend final : public native_front {
 public:
  backend(framework::library& library, caching::CUDAAllocator& native);

  /// See `device_allocator`.
  void begin_choice(holdfast_resource* resource);

  c10::DataPtr allocate(std::size_t bytes) override;
  c10::DeleterFnPtr raw_deleter() const override;
  void* raw_alloc(std::size_t bytes) override;
  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override;
  void raw_delete(void* begin) override;
  using native_front::recordStream;
  void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) override;

  std::string name() override { return "holdfast"; }
  void init(int device_count) override;
  void enable(bool value) override;
  double getMemoryFraction(DeviceIndex device) override;
  void setMemoryFraction(double fraction, DeviceIndex device) override;
  void emptyCache(MempoolId_t pool) override;
  void cacheInfo(DeviceIndex device, std::size_t* largest) override;
  void enablePeerAccess(DeviceIndex reader, DeviceIndex owner) override;
  void* getBaseAllocation(void* begin, std::size_t* size) override;
  caching::ShareableHandle shareIpcHandle(void* begin) override;

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override;
  void releasePool(DeviceIndex device, MempoolId_t pool) override;
  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override;
  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override;
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override;
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool value) override;
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override;
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override;
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device,
                                                              MempoolId_t pool) override;
  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override;

  DeviceStats getDeviceStats(DeviceIndex device) override;
  void resetAccumulatedStats(DeviceIndex device) override;
  void resetPeakStats(DeviceIndex device) override;
  caching::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override;
  void recordHistory(bool enabled, CreateContextFn gather, std::size_t most_entries,
                     RecordContext when, bool clears,
                     const std::vector<std::string>& skipped) override;
  void pushCompileContext(std::string& context) override;
  void popCompileContext() override;
  void setUserMetadata(const std::string& metadata) override;
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override;
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override;

#if HOLDFAST_TORCH_SINCE(12)
  stack_trace getContextForPointer(const void* pointer) override;
#endif
#if HOLDFAST_TORCH_SINCE(13)
  c10::DataPtr allocateWithAddress(std::size_t bytes, void* begin) override;
#endif
#if HOLDFAST_TORCH_SINCE(14)
  void annotateMemory(const void* begin, const std::string& metadata) override;
#endif
#if HOLDFAST_TORCH_SINCE(16)
  // With no answer, PyTorch copies at once where it might have deferred the copy.
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void*) const override {
    return {};
  }
  void restoreExpandableSegment(
      DeviceIndex device, cudaStream_t stream, MempoolId_t pool, bool is_small, std::size_t address,
      std::size_t reserved, std::size_t page, caching::Expandable_Segments_Handle_Type handles,
      const std::vector<std::pair<std::size_t, std::size_t>>& mapped) override;
#endif

 private:
  /// Graph trees need every block to have this one deleter.
  static void delete_block(void* begin);
  static c10::DataPtr owner_of(void* begin, DeviceIndex device) {
    return {begin, begin, delete_block, {c10::kCUDA, device}};
  }

  DeviceIndex current_device() const;
  device_allocator& on(DeviceIndex device);
  struct holder {
    device_allocator* device;
    framework::device_memory* memory;
  };
  /// Who has a live block there.
  std::optional<holder> holder_of(const void* begin);
  bool free_if_held(void* begin);
  [[gnu::noinline]] bool free_if_chosen(void* begin);
  /// See Note [Native pools].
  bool is_native(DeviceIndex device, MempoolId_t pool);
  void add_native_reference(DeviceIndex device, MempoolId_t pool,
                            std::shared_ptr<CUDAAllocator> source);
  void tell_native_of_route(DeviceIndex device, int change);

  static inline backend* only_ = nullptr;
  const c10::DeleterFnPtr native_deleter_ = native_.raw_deleter();
  const bool came_late_ = native_.initialized();
  const bool may_cache_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") != true;
  std::atomic<bool> caches_{may_cache_ && native_.isEnabled()};
  std::vector<std::unique_ptr<device_allocator>> devices_;  // filled once, before any other call
  std::mutex native_pools_mutex_;
  std::set<std::pair<DeviceIndex, MempoolId_t>> native_pools_;
  std::map<DeviceIndex, int> arena_routes_;
};

}  // namespace holdfast::torch
