// PyTorch's caching allocator, through its C++ interface.
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <cstddef>
#include <stdexcept>

#include "contenders/contenders.hpp"
#include "workloads/catalog.hpp"

// c10 leaves this hook for libtorch_cuda to set, and without it throws on freeing a block that a
// second stream has used. It is exported but in no header.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*query)(DeviceIndex));
}

namespace bench {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

constexpr c10::DeviceIndex device = 0;

/// There is one allocator a process, so "constructing" it sets it up and "destroying" it empties
/// it. The kind of segment can change only while it is empty.
template <bool Expandable>
class adaptor {
 public:
  explicit adaptor(sizing size) {
    caching::init(c10::cuda::device_count_ensure_non_zero());
    c10::CachingAllocator::setAllocatorSettings(Expandable ? "expandable_segments:True"
                                                           : "expandable_segments:False");
    caching::setMemoryFraction(1, device);
    confirm_kind_of_segment();
    caching::resetPeakStats(device);
    if (size.limit != 0) {
      std::size_t total = 0;
      BENCH_CU(cuDeviceTotalMem, &total, device);
      const double fraction = static_cast<double>(size.limit) / static_cast<double>(total);
      caching::setMemoryFraction(std::min(1.0, fraction), device);
    }
  }
  adaptor(const adaptor&) = delete;
  adaptor& operator=(const adaptor&) = delete;

  ~adaptor() {
    try {
      caching::emptyCache();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the next call will fail too.
    }
  }

  void* allocate(CUstream stream, std::size_t bytes) {
    return allocator_->raw_alloc_with_stream(bytes, stream);
  }
  void deallocate(CUstream /*stream*/, void* pointer, std::size_t /*bytes*/) {
    allocator_->raw_delete(pointer);
  }

  /// A plain free would let the allocating stream reuse the block while `stream` still works on it.
  void deallocate_on_other_stream(CUstream stream, void* pointer) {
    const c10::DataPtr owner(pointer, pointer, allocator_->raw_deleter(),
                             c10::Device(c10::kCUDA, device));
    allocator_->recordStream(owner, c10::cuda::getStreamFromExternal(stream, device));
  }

  std::size_t peak_reserved_bytes() const {
    constexpr auto all_pools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return static_cast<std::size_t>(caching::getDeviceStats(device).reserved_bytes[all_pools].peak);
  }

 private:
  /// This also takes the allocator's once-a-process set-up out of the cold replay.
  void confirm_kind_of_segment() {
    void* probe = allocate(shared_stream(0), 1);
    const auto segments = caching::snapshot().segments;
    allocator_->raw_delete(probe);
    caching::emptyCache();
    const auto wrong_kind = [](const auto& segment) { return segment.is_expandable != Expandable; };
    if (std::ranges::any_of(segments, wrong_kind)) {
      throw std::runtime_error("PyTorch did not switch its kind of segment");
    }
  }

  caching::CUDAAllocator* allocator_ = caching::get();
};

}  // namespace

void add_torch(suite& all) {
  c10::cuda::_internal::setHasPrimaryContext(
      [](c10::DeviceIndex index) { return index == device; });
  add_device_workloads<adaptor<false>>(all, "torch");
  add_device_workloads<adaptor<true>>(all, "torch_expandable");
}

}  // namespace bench
