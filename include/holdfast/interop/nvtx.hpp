// Include this in any one source file of a program, or compile one with
// `-include holdfast/interop/nvtx.hpp`. Growth, trim and waits then show as NVTX ranges, and under
// Compute Sanitizer the arenas tell it about each block. Needs NVTX 3.2, as in CUDA 12.9 and later.
#pragma once

#include <nvtx3/nvToolsExtMem.h>

#include <cstddef>
#include <cstdlib>
#include <iterator>
#include <map>
#include <mutex>
#include <set>
#include <string_view>

#include <holdfast/core/observer.hpp>
#include <holdfast/driver/api.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class nvtx_observer final : public observer {
 public:
  // A profiler must see the arena as it really runs.
  bool watches_blocks() const noexcept override {
    const char* const tool = std::getenv("NVTX_INJECTION64_PATH");
    return tool != nullptr && std::string_view(tool).find("sanitizer") != std::string_view::npos;
  }

  void segment_added(const void* begin, std::size_t bytes) noexcept override {
    const nvtxMemVirtualRangeDesc_t span{bytes, begin};
    auto heap = blank<nvtxMemHeapDesc_t>();
    heap.usage = NVTX_MEM_HEAP_USAGE_TYPE_SUB_ALLOCATOR;
    heap.type = NVTX_MEM_TYPE_VIRTUAL_ADDRESS;
    heap.typeSpecificDescSize = sizeof span;
    heap.typeSpecificDesc = &span;
    locked([&] { segments_[begin] = {bytes, nvtxMemHeapRegister(domain(), &heap)}; });
  }

  void segment_removed(const void* begin) noexcept override {
    locked([&] {
      const auto found = segments_.find(begin);
      if (found == segments_.end()) return;
      unregister(begin, found->second.bytes);
      nvtxMemHeapUnregister(domain(), found->second.heap);
      segments_.erase(found);
    });
  }

  void block_added(const void* begin, std::size_t bytes) noexcept override {
    locked([&] {
      const auto after = segments_.upper_bound(begin);
      if (after == segments_.begin()) return;
      const nvtxMemVirtualRangeDesc_t span{bytes, begin};
      auto batch = blank<nvtxMemRegionsRegisterBatch_t>();
      batch.regionType = NVTX_MEM_TYPE_VIRTUAL_ADDRESS;
      batch.heap = std::prev(after)->second.heap;
      batch.regionCount = 1;
      batch.regionDescElementSize = sizeof span;
      batch.regionDescElements = &span;
      blocks_.insert(begin);
      nvtxMemRegionsRegister(domain(), &batch);
    });
  }

  void blocks_removed(const void* begin, std::size_t bytes) noexcept override {
    locked([&] { unregister(begin, bytes); });
  }

  void activity_began(const char* name) noexcept override { nvtxRangePushA(name); }
  void activity_ended() noexcept override { nvtxRangePop(); }

 private:
  struct segment {
    std::size_t bytes;
    nvtxMemHeapHandle_t heap;
  };

  template <class Description>
  static Description blank() noexcept {
    Description made{};
    made.extCompatID = NVTX_EXT_COMPATID_MEM;
    made.structSize = sizeof made;
    return made;
  }

  template <class Step>
  void locked(const Step& step) noexcept {
    const std::lock_guard lock(mutex_);
    driver::guarded(step);
  }

  // Made late: the sanitizer attaches to NVTX only once the driver is initialised.
  nvtxDomainHandle_t domain() {
    if (domain_ == nullptr) domain_ = nvtxDomainCreateA("holdfast");
    return domain_;
  }

  void unregister(const void* begin, std::size_t bytes) {
    const auto end = blocks_.lower_bound(static_cast<const std::byte*>(begin) + bytes);
    for (auto block = blocks_.lower_bound(begin); block != end; block = blocks_.erase(block)) {
      const nvtxMemRegionRef_t region{*block};
      auto batch = blank<nvtxMemRegionsUnregisterBatch_t>();
      batch.refType = NVTX_MEM_REGION_REF_TYPE_POINTER;
      batch.refCount = 1;
      batch.refElementSize = sizeof region;
      batch.refElements = &region;
      nvtxMemRegionsUnregister(domain(), &batch);
    }
  }

  std::mutex mutex_;
  nvtxDomainHandle_t domain_ = nullptr;
  std::map<const void*, segment> segments_;
  std::set<const void*> blocks_;
};

// Runs before the program's own globals, which may be arenas. The observer outlives them too.
[[gnu::constructor(101)]] inline void install_nvtx_observer() {
  if (installed_observer.load() == nullptr) installed_observer = new nvtx_observer;
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
