#include "contenders/torch_backend.hpp"

#include "torch/backend.hpp"

namespace bench {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

/// The backend follows the native allocator with a tracker, which would slow that contender down.
class untracked final : public holdfast::torch::native_front {
 public:
  using native_front::native_front;
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker /*tracker*/) override {}
};

}  // namespace

caching::CUDAAllocator& torch_backend() {
  static auto& library = *holdfast_framework_library(holdfast::framework::interface_version);
  static auto& native = *new untracked(library, *caching::get());
  static auto& backend = *new holdfast::torch::backend(library, native);
  backend.init(c10::cuda::device_count_ensure_non_zero());
  return backend;
}

}  // namespace bench
