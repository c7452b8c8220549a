// PyTorch's caching allocator and holdfast's backend for it, through PyTorch's C++ interface.
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <cstddef>
#include <exception>
#include <stdexcept>
#include <string>

#include "contenders/contenders.hpp"
#include "contenders/torch_backend.hpp"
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

/// The kind of segment can change only while the allocator is empty.
template <bool Expandable>
caching::CUDAAllocator& native() {
  caching::init(c10::cuda::device_count_ensure_non_zero());
  c10::CachingAllocator::setAllocatorSettings(Expandable ? "expandable_segments:True"
                                                         : "expandable_segments:False");
  caching::setMemoryFraction(1, device);
  void* probe = caching::raw_alloc_with_stream(1, shared_stream(0));
  const auto segments = caching::snapshot().segments;
  caching::raw_delete(probe);
  const auto wrong_kind = [](const auto& segment) { return segment.is_expandable != Expandable; };
  if (std::ranges::any_of(segments, wrong_kind)) {
    throw std::runtime_error("PyTorch did not switch its kind of segment");
  }
  return *caching::get();
}

using allocator_source = caching::CUDAAllocator& (*)();

/// An allocator lasts as long as the process, so "constructing" it sets it up and "destroying" it
/// empties it.
template <allocator_source Source>
class raw_calls {
 public:
  explicit raw_calls(sizing size) {
    allocator_.setMemoryFraction(1, device);
    // This takes the allocator's once-a-process set-up out of the cold replay.
    allocator_.raw_delete(allocate(shared_stream(0), 1));
    allocator_.emptyCache();
    allocator_.resetPeakStats(device);
    if (size.limit != 0) {
      std::size_t total = 0;
      BENCH_CU(cuDeviceTotalMem, &total, device);
      const double fraction = static_cast<double>(size.limit) / static_cast<double>(total);
      allocator_.setMemoryFraction(std::min(1.0, fraction), device);
    }
  }
  raw_calls(const raw_calls&) = delete;
  raw_calls& operator=(const raw_calls&) = delete;

  ~raw_calls() {
    try {
      allocator_.emptyCache();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next call will fail too.
    }
  }

  void* allocate(CUstream stream, std::size_t bytes) {
    return allocator_.raw_alloc_with_stream(bytes, stream);
  }
  void deallocate(CUstream /*stream*/, void* pointer, std::size_t /*bytes*/) {
    allocator_.raw_delete(pointer);
  }

  /// A plain free would let the allocating stream reuse the block while `stream` still works on it.
  void deallocate_on_other_stream(CUstream stream, void* pointer) {
    allocator_.recordStream(owner_of(pointer), c10::cuda::getStreamFromExternal(stream, device));
  }

  std::size_t peak_reserved_bytes() const {
    constexpr auto all = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return static_cast<std::size_t>(allocator_.getDeviceStats(device).reserved_bytes[all].peak);
  }

  c10::DataPtr allocate_on_current_stream(std::size_t bytes) { return allocator_.allocate(bytes); }
  c10::DataPtr owner_of(void* pointer) const {
    return {pointer, pointer, deleter_, {c10::kCUDA, device}};
  }

 private:
  caching::CUDAAllocator& allocator_ = Source();
  c10::DeleterFnPtr deleter_ = allocator_.raw_deleter();
};

void make_current(CUstream stream) {
  static constinit thread_local CUstream current = nullptr;
  if (stream == current) return;
  c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromExternal(stream, device));
  current = stream;
}

/// As a tensor does it: `allocate` finds the current stream, and a `DataPtr` frees the block.
template <allocator_source Source>
class data_pointers {
 public:
  explicit data_pointers(sizing size) : calls_(size) {}

  void* allocate(CUstream stream, std::size_t bytes) {
    make_current(stream);
    return calls_.allocate_on_current_stream(bytes).release_context();
  }
  void deallocate(CUstream /*stream*/, void* pointer, std::size_t /*bytes*/) {
    calls_.owner_of(pointer).clear();
  }

 private:
  raw_calls<Source> calls_;
};

template <allocator_source Source>
void add_both_interfaces(suite& all, const std::string& name) {
  add_device_workloads<raw_calls<Source>>(all, name);
  add_main_workloads<data_pointers<Source>>(all, name + "_dataptr");
}

}  // namespace

void add_torch(suite& all) {
  c10::cuda::_internal::setHasPrimaryContext(
      [](c10::DeviceIndex index) { return index == device; });
#ifdef BENCH_WITH_TORCH_BACKEND
  add_both_interfaces<torch_backend>(all, "backend");
#endif
  add_both_interfaces<native<false>>(all, "torch");
  add_both_interfaces<native<true>>(all, "torch_expandable");
}

}  // namespace bench
