// PyTorch's own allocator, taught to open tensors that a process on holdfast has sent.
#pragma once

#include <c10/cuda/CUDAFunctions.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "release.hpp"

namespace holdfast::torch {

/// A process that only receives tensors gets this class, which changes nothing else. `backend`
/// replaces the calls that concern the arena. Every virtual function of a supported release is
/// here, so a new one needs a decision in both classes before that release is accepted.
class native_front : public caching::CUDAAllocator {
 public:
  native_front(framework::library& library, caching::CUDAAllocator& native) noexcept
      : library_(library), native_(native) {}

  caching::CUDAAllocator& native() const noexcept { return native_; }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    std::shared_ptr<void> pages = library_.import_shared(handle, c10::cuda::current_device());
    return pages ? pages : native_.getIpcDevPtr(std::move(handle));
  }

  // Without peer access, only the peer copy reaches mapped pages.
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device,
                          std::size_t bytes, cudaStream_t stream, bool has_peer_access) override {
    if (has_peer_access || to_device == from_device) {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    recordStream(pointer, c10::cuda::CUDAStream(stream));
  }

  c10::DataPtr allocate(std::size_t bytes) override { return native_.allocate(bytes); }
  c10::DeleterFnPtr raw_deleter() const override { return native_.raw_deleter(); }
  bool is_simple_data_ptr(const c10::DataPtr& pointer) const override {
    return native_.is_simple_data_ptr(pointer);
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    native_.copy_data(to, from, bytes);
  }
  void* raw_alloc(std::size_t bytes) override { return native_.raw_alloc(bytes); }
  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
    return native_.raw_alloc_with_stream(bytes, stream);
  }
  void raw_delete(void* begin) override { native_.raw_delete(begin); }
  void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) override {
    native_.recordStream(pointer, stream);
  }

  std::string name() override { return native_.name(); }
  void init(int device_count) override { native_.init(device_count); }
  bool initialized() override { return native_.initialized(); }
  void enable(bool value) override { native_.enable(value); }
  bool isEnabled() const override { return native_.isEnabled(); }
  double getMemoryFraction(DeviceIndex device) override {
    return native_.getMemoryFraction(device);
  }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    native_.setMemoryFraction(fraction, device);
  }
  void emptyCache(MempoolId_t pool) override { native_.emptyCache(pool); }
  void cacheInfo(DeviceIndex device, std::size_t* largest) override {
    native_.cacheInfo(device, largest);
  }
  std::pair<std::size_t, std::size_t> getMemoryInfo(DeviceIndex device) override {
    return native_.getMemoryInfo(device);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return native_.getExpandableSegmentSizes(device);
  }

  DeviceStats getDeviceStats(DeviceIndex device) override { return native_.getDeviceStats(device); }
  void resetAccumulatedStats(DeviceIndex device) override { native_.resetAccumulatedStats(device); }
  void resetPeakStats(DeviceIndex device) override { native_.resetPeakStats(device); }
  caching::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override {
    return native_.snapshot(pool, with_traces);
  }
  bool isHistoryEnabled() override { return native_.isHistoryEnabled(); }
  void recordHistory(bool enabled, CreateContextFn gather, std::size_t most_entries,
                     RecordContext when, bool clears,
                     const std::vector<std::string>& skipped) override {
    native_.recordHistory(enabled, gather, most_entries, when, clears, skipped);
  }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& notes) override {
    native_.recordAnnotation(notes);
  }
  void pushCompileContext(std::string& context) override { native_.pushCompileContext(context); }
  void popCompileContext() override { native_.popCompileContext(); }
  void setUserMetadata(const std::string& metadata) override { native_.setUserMetadata(metadata); }
  std::string getUserMetadata() override { return native_.getUserMetadata(); }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    native_.attachOutOfMemoryObserver(std::move(observer));
  }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    native_.attachAllocatorTraceTracker(std::move(tracker));
  }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    native_.createOrIncrefPool(device, pool, std::move(source));
  }
  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    native_.releasePool(device, pool);
  }
  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    return native_.getPoolUseCount(device, pool);
  }
  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    native_.beginAllocateToPool(device, pool, std::move(filter));
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    native_.endAllocateToPool(device, pool);
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool value) override {
    native_.setUseOnOOM(device, pool, value);
  }
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    native_.setNoSplit(device, pool);
  }
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    return native_.checkPoolLiveAllocations(device, pool, expected);
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device,
                                                              MempoolId_t pool) override {
    return native_.getCheckpointState(device, pool);
  }
  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    return native_.setCheckpointPoolState(device, std::move(state));
  }

  void enablePeerAccess(DeviceIndex reader, DeviceIndex owner) override {
    native_.enablePeerAccess(reader, owner);
  }
  void* getBaseAllocation(void* begin, std::size_t* size) override {
    return native_.getBaseAllocation(begin, size);
  }
  caching::ShareableHandle shareIpcHandle(void* begin) override {
    return native_.shareIpcHandle(begin);
  }

#if HOLDFAST_TORCH_SINCE(12)
  stack_trace getContextForPointer(const void* pointer) override {
    return native_.getContextForPointer(pointer);
  }
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    native_.attachOomRejectionObserver(std::move(observer));
  }
#endif

#if HOLDFAST_TORCH_SINCE(13)
  void markCaptureBegin(DeviceIndex device) override { native_.markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { native_.markCaptureEnd(device); }
  c10::DataPtr allocateWithAddress(std::size_t bytes, void* begin) override {
    return native_.allocateWithAddress(bytes, begin);
  }
#endif

#if HOLDFAST_TORCH_SINCE(14)
  bool supportsUserMetadata() override { return native_.supportsUserMetadata(); }
  void annotateMemory(const void* begin, const std::string& metadata) override {
    native_.annotateMemory(begin, metadata);
  }
#endif

#if HOLDFAST_TORCH_SINCE(16)
  bool isCaptureContext(DeviceIndex device) override { return native_.isCaptureContext(device); }
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(
      const void* begin) const override {
    return native_.allocation_stream_info(begin);
  }
  void restoreExpandableSegment(
      DeviceIndex device, cudaStream_t stream, MempoolId_t pool, bool is_small, std::size_t address,
      std::size_t reserved, std::size_t page, caching::Expandable_Segments_Handle_Type handles,
      const std::vector<std::pair<std::size_t, std::size_t>>& mapped) override {
    native_.restoreExpandableSegment(device, stream, pool, is_small, address, reserved, page,
                                     handles, mapped);
  }
#endif

 protected:
  framework::library& library_;
  caching::CUDAAllocator& native_;
};

}  // namespace holdfast::torch
