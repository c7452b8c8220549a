// PyTorch's caching allocator with expandable segments as a contender.
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <stdexcept>

#include "footprint/contender.hpp"
#include "harness/gpu.hpp"

// c10 leaves this hook for libtorch_cuda to set, and without it throws on freeing a block that a
// second stream has used. It is exported but in no header.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*query)(DeviceIndex));
}

namespace bench::footprint {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

constexpr c10::DeviceIndex device = 0;

/// The allocator lasts as long as the process, so constructing this only empties it.
class expandable_source : public source {
 public:
  explicit expandable_source(std::size_t limit) {
    c10::cuda::_internal::setHasPrimaryContext(
        [](c10::DeviceIndex index) { return index == device; });
    caching::init(c10::cuda::device_count_ensure_non_zero());
    c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
    caching::setMemoryFraction(1, device);
    require_expandable_segments();
    caching::emptyCache();
    caching::resetPeakStats(device);
    if (limit != 0) {
      std::size_t total = 0;
      BENCH_CU(cuDeviceTotalMem, &total, device);
      const double fraction = static_cast<double>(limit) / static_cast<double>(total);
      caching::setMemoryFraction(std::min(1.0, fraction), device);
    }
  }

  void* allocate(CUstream stream, std::size_t bytes) override {
    return caching::raw_alloc_with_stream(bytes, stream);
  }

  void deallocate(CUstream stream, const block& freed) override {
    const c10::DataPtr owner(freed.pointer, freed.pointer, caching::get()->raw_deleter(),
                             {c10::kCUDA, device});
    if (stream != freed.stream) {
      caching::recordStream(owner, c10::cuda::getStreamFromExternal(stream, device));
    }
  }

  void trim() override { caching::emptyCache(); }

  reserved_bytes reserved() const override {
    constexpr auto all = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const auto bytes = caching::getDeviceStats(device).reserved_bytes[all];
    return {static_cast<std::size_t>(bytes.current), static_cast<std::size_t>(bytes.peak)};
  }

 private:
  static void require_expandable_segments() {
    void* probe = caching::raw_alloc_with_stream(1, shared_stream(0));
    const auto segments = caching::snapshot().segments;
    caching::raw_delete(probe);
    if (!std::ranges::all_of(segments, &caching::SegmentInfo::is_expandable)) {
      throw std::runtime_error("PyTorch did not switch to expandable segments");
    }
  }
};

}  // namespace

contender torch_expandable() {
  return {.name = "torch_expandable",
          .plays = suits_device,
          .make = [](std::size_t limit) -> std::unique_ptr<source> {
            return std::make_unique<expandable_source>(limit);
          },
          .one_source = true};
}

}  // namespace bench::footprint
